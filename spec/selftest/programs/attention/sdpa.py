"""Torch's fused kernel, with a causal flag in the call."""

import torch.nn.functional as F
from torch import nn


class FlashAttention(nn.Module):
    def __init__(self, hidden_size, n_heads, dropout_p=0.0):
        super().__init__()
        self.n_heads, self.dropout_p = n_heads, dropout_p
        self.o_proj = nn.Linear(hidden_size, hidden_size)
        self.v_proj = nn.Linear(hidden_size, hidden_size)
        self.k_proj = nn.Linear(hidden_size, hidden_size)
        self.q_proj = nn.Linear(hidden_size, hidden_size)

    def forward(self, query, key, value, attn_mask=None, is_causal=False):
        q = self.q_proj(query).unflatten(-1, (self.n_heads, -1)).transpose(1, 2)
        k = self.k_proj(key).unflatten(-1, (self.n_heads, -1)).transpose(1, 2)
        v = self.v_proj(value).unflatten(-1, (self.n_heads, -1)).transpose(1, 2)
        p = self.dropout_p if self.training else 0.0
        y = F.scaled_dot_product_attention(q, k, v, attn_mask, dropout_p=p, is_causal=is_causal)
        return self.o_proj(y.transpose(1, 2).flatten(-2))
