"""A list of heads that call one shared function."""

import math

import torch
import torch.nn.functional as F
from torch import nn


def scaled_dot_product(q, k, v, mask):
    sim = torch.bmm(q, k.transpose(1, 2)) / math.sqrt(k.size(-1))
    if mask is not None:
        sim = sim.masked_fill(~mask, float("-inf"))
    return torch.bmm(F.softmax(sim, dim=-1), v)


class OneHead(nn.Module):
    def __init__(self, embed_dim, head_dim):
        super().__init__()
        self.wq = nn.Linear(embed_dim, head_dim)
        self.wk = nn.Linear(embed_dim, head_dim)
        self.wv = nn.Linear(embed_dim, head_dim)

    def forward(self, q, k, v, mask=None):
        return scaled_dot_product(self.wq(q), self.wk(k), self.wv(v), mask)


class ManyHeads(nn.Module):
    def __init__(self, num_heads, embed_dim):
        super().__init__()
        self.heads = nn.ModuleList(OneHead(embed_dim, embed_dim // num_heads) for _ in range(num_heads))
        self.linear = nn.Linear(embed_dim, embed_dim)

    def forward(self, q, k, v, mask=None):
        outputs = [head(q, k, v, mask) for head in self.heads]
        return self.linear(torch.cat(outputs, dim=-1))
