"""Causal attention that keeps its keys and values. It is rotary only if it is given a `theta`."""

import torch
from torch import nn
from torch.nn import functional as F


def rotate(x, start, theta):
    half = x.size(-1) // 2
    steps = torch.arange(start, start + x.size(-2), device=x.device)
    angles = steps[:, None] / theta ** (torch.arange(half, device=x.device) / half)
    a, b = x.chunk(2, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], -1)


class CachedAttention(nn.Module):
    def __init__(self, d_model, n_heads, max_len, batch_size, theta=None):
        super().__init__()
        self.n_heads, self.theta = n_heads, theta
        self.qkv, self.out = nn.Linear(d_model, 3 * d_model), nn.Linear(d_model, d_model)
        self.register_buffer("cache", torch.zeros(batch_size, max_len, d_model * 2), persistent=False)

    def forward(self, x, start_pos=0):
        batch, length, width = x.shape
        q, fresh = self.qkv(x).split([width, 2 * width], -1)
        self.cache[:batch, start_pos : start_pos + length] = fresh.detach()
        k, v = torch.cat([self.cache[:batch, :start_pos], fresh], 1).chunk(2, -1)
        q, k, v = (t.unflatten(-1, (self.n_heads, -1)).transpose(1, 2) for t in (q, k, v))
        if self.theta is not None:
            q, k = rotate(q, start_pos, self.theta), rotate(k, 0, self.theta)
        seen = torch.ones(length, start_pos + length, dtype=torch.bool, device=x.device).tril(start_pos)
        return self.out(F.scaled_dot_product_attention(q, k, v, seen).transpose(1, 2).flatten(2))
