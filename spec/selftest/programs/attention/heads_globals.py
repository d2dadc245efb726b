"""A list of causal heads, sized by module globals."""

import torch
import torch.nn.functional as F
from torch import nn

n_embd = 48
block_size = 32
dropout = 0.2


class Head(nn.Module):
    def __init__(self, head_size):
        super().__init__()
        self.to_k = nn.Linear(n_embd, head_size, bias=False)
        self.to_q = nn.Linear(n_embd, head_size, bias=False)
        self.to_v = nn.Linear(n_embd, head_size, bias=False)
        self.register_buffer("allowed", torch.tril(torch.ones(block_size, block_size)))
        self.drop = nn.Dropout(dropout)

    def forward(self, x):
        T = x.shape[1]
        k, q = self.to_k(x), self.to_q(x)
        affinity = q @ k.transpose(-2, -1) * k.shape[-1] ** -0.5
        affinity = affinity.masked_fill(self.allowed[:T, :T] == 0, float("-inf"))
        affinity = self.drop(F.softmax(affinity, dim=-1))
        return affinity @ self.to_v(x)


class MultiHead(nn.Module):
    def __init__(self, num_heads, head_size):
        super().__init__()
        self.heads = nn.ModuleList([Head(head_size) for _ in range(num_heads)])
        self.mix = nn.Linear(num_heads * head_size, n_embd)

    def forward(self, x):
        joined = torch.cat([head(x) for head in self.heads], dim=-1)
        return self.mix(joined)
