"""`mask` is a constructor flag that makes the attention causal."""

import torch
import torch.nn.functional as F
from torch import nn


class WideAttention(nn.Module):
    def __init__(self, emb, heads=4, mask=False):
        super().__init__()
        self.heads, self.mask = heads, mask
        self.tokeys, self.toqueries, self.tovalues = (nn.Linear(emb, emb * heads, bias=False) for _ in range(3))
        self.unify = nn.Linear(emb * heads, emb)

    def forward(self, x):
        b, t, e = x.size()
        q, k, v = (f(x).view(b, t, self.heads, e).transpose(1, 2) for f in (self.toqueries, self.tokeys, self.tovalues))
        dot = (q / e**0.25) @ (k / e**0.25).transpose(2, 3)
        if self.mask:
            rows, columns = torch.triu_indices(t, t, offset=1)
            dot[..., rows, columns] = float("-inf")
        return self.unify((F.softmax(dot, dim=3) @ v).transpose(1, 2).reshape(b, t, -1))
