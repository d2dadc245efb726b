"""Sizes are set under __main__ only. The residual and the norm are inside; True hides a key."""

import numpy as np
import torch
from torch import nn


class ScaledDotProductAttention(nn.Module):
    def forward(self, Q, K, V, attn_mask):
        scores = torch.matmul(Q, K.transpose(-1, -2)) / np.sqrt(d_k)
        scores.masked_fill_(attn_mask, -1e9)
        attn = nn.Softmax(dim=-1)(scores)
        return torch.matmul(attn, V), attn


class MultiHeadAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.W_Q = nn.Linear(d_model, d_k * n_heads)
        self.W_K = nn.Linear(d_model, d_k * n_heads)
        self.W_V = nn.Linear(d_model, d_v * n_heads)
        self.fc = nn.Linear(n_heads * d_v, d_model)
        self.ln = nn.LayerNorm(d_model)

    def forward(self, input_Q, input_K, input_V, attn_mask):
        n = input_Q.size(0)
        Q = self.W_Q(input_Q).view(n, -1, n_heads, d_k).transpose(1, 2)
        K = self.W_K(input_K).view(n, -1, n_heads, d_k).transpose(1, 2)
        V = self.W_V(input_V).view(n, -1, n_heads, d_v).transpose(1, 2)
        attn_mask = attn_mask.unsqueeze(1).repeat(1, n_heads, 1, 1)
        context, attn = ScaledDotProductAttention()(Q, K, V, attn_mask)
        context = context.transpose(1, 2).reshape(n, -1, n_heads * d_v)
        return self.ln(self.fc(context) + input_Q), attn


if __name__ == "__main__":
    d_model = 64
    d_k = d_v = 16
    n_heads = 4
    x = torch.randn(2, 5, d_model)
    print(MultiHeadAttention()(x, x, x, torch.zeros(2, 5, 5, dtype=torch.bool))[0].shape)
