"""Heads first, four cloned Linears, a mask without a head axis, and the weights kept for plotting."""

import copy

import torch.nn.functional as F
from torch import nn


class MultiHeadedAttention(nn.Module):
    def __init__(self, h, d_model, p=0.0):
        super().__init__()
        self.h, self.d_k, self.p = h, d_model // h, p
        self.maps = nn.ModuleList([copy.deepcopy(nn.Linear(d_model, d_model)) for _ in range(4)])
        self.last_weights = None

    def forward(self, query, key, value, mask=None):
        n = query.size(0)
        projected = [f(t) for f, t in zip(self.maps, (query, key, value), strict=False)]
        q, k, v = (t.view(n, -1, self.h, self.d_k).transpose(1, 2) for t in projected)
        e = q @ k.transpose(-2, -1) / self.d_k**0.5
        if mask is not None:
            e = e.masked_fill(mask.unsqueeze(1) == 0, -1e9)
        a = e.softmax(dim=-1)
        self.last_weights = a.detach()
        a = F.dropout(a, self.p, self.training)
        out = (a @ v).transpose(1, 2).reshape(n, -1, self.h * self.d_k)
        return self.maps[-1](out)
