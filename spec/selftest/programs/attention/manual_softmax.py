"""A softmax written out, and a loop over slices of the projections."""

import torch
from torch import nn


class LoopAttention(nn.Module):
    def __init__(self, model_dim, head_count, key_dim, value_dim):
        super().__init__()
        self.head_count, self.key_dim, self.value_dim = head_count, key_dim, value_dim
        self.query = nn.Linear(model_dim, head_count * key_dim)
        self.key = nn.Linear(model_dim, head_count * key_dim)
        self.value = nn.Linear(model_dim, head_count * value_dim)
        self.final = nn.Linear(head_count * value_dim, model_dim)

    def forward(self, x, mask=None):
        queries, keys = self.query(x).split(self.key_dim, -1), self.key(x).split(self.key_dim, -1)
        values = self.value(x).split(self.value_dim, -1)
        heads = []
        for i in range(self.head_count):
            s = queries[i] @ keys[i].transpose(1, 2) / self.key_dim**0.5
            if mask is not None:
                s = s.masked_fill(mask.logical_not(), -1e30)
            e = (s - s.amax(-1, keepdim=True).detach()).exp()
            w = e / e.sum(-1, keepdim=True)
            heads.append(w @ values[i])
        return self.final(torch.cat(heads, -1))
