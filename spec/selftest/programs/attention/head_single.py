"""A single batched head with its own key and value widths. True hides a key."""

import math

from torch import nn


class AttentionHead(nn.Module):
    def __init__(self, dim_in, dim_k, dim_v):
        super().__init__()
        self.q = nn.Linear(dim_in, dim_k)
        self.k = nn.Linear(dim_in, dim_k)
        self.v = nn.Linear(dim_in, dim_v)
        self.norm_factor = 1 / math.sqrt(dim_k)

    def forward(self, query, key, value, mask=None):
        energy = self.q(query).bmm(self.k(key).transpose(1, 2)) * self.norm_factor
        if mask is not None:
            energy.masked_fill_(mask, -1e4)
        return energy.softmax(dim=2).bmm(self.v(value))
