"""Two classes: a dot product with a temperature, and a sub-layer that adds the residual and normalises."""

import torch
import torch.nn.functional as F
from torch import nn


class DotProduct(nn.Module):
    def __init__(self, d_k):
        super().__init__()
        self.temperature = d_k**0.5

    def forward(self, q, k, v, mask=None):
        attn = torch.matmul(q / self.temperature, k.transpose(2, 3))
        if mask is not None:
            attn = attn.masked_fill(mask == 0, -1e9)
        attn = F.softmax(attn, dim=-1)
        return torch.matmul(attn, v), attn


class AttentionSublayer(nn.Module):
    def __init__(self, n_head, d_model, d_k, d_v, dropout=0.1):
        super().__init__()
        self.n_head, self.d_k, self.d_v = n_head, d_k, d_v
        self.lin_q = nn.Linear(d_model, n_head * d_k, bias=False)
        self.lin_k = nn.Linear(d_model, n_head * d_k, bias=False)
        self.lin_v = nn.Linear(d_model, n_head * d_v, bias=False)
        self.lin_o = nn.Linear(n_head * d_v, d_model, bias=False)
        self.core = DotProduct(d_k)
        self.dropout = nn.Dropout(dropout)
        self.norm = nn.LayerNorm(d_model, eps=1e-6)

    def forward(self, q, k, v, mask=None):
        residual = q
        q = self.lin_q(q).unflatten(-1, (self.n_head, self.d_k)).transpose(1, 2)
        k = self.lin_k(k).unflatten(-1, (self.n_head, self.d_k)).transpose(1, 2)
        v = self.lin_v(v).unflatten(-1, (self.n_head, self.d_v)).transpose(1, 2)
        q, attn = self.core(q, k, v, None if mask is None else mask.unsqueeze(1))
        q = self.dropout(self.lin_o(q.transpose(1, 2).flatten(2)))
        q += residual
        return self.norm(q), attn
