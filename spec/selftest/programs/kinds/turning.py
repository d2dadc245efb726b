"""Causal attention with rotary positions, in short lines that are easy to rewrite."""

import torch
from torch import nn


def rotate(x, sign=1):
    length, width = x.shape[-2:]
    rates = 10000 ** (-torch.arange(0, width, 2, device=x.device) / width)
    angles = torch.arange(length, device=x.device)[:, None] * rates
    cos, sin = angles.cos(), angles.sin()
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], dim=-1)


class Turning(nn.Module):
    def __init__(self, d_model, n_heads):
        super().__init__()
        self.d_k = d_model // n_heads
        self.w_q, self.w_k, self.w_v, self.w_o = (nn.Linear(d_model, d_model) for _ in range(4))

    def split(self, x):
        return x.unflatten(-1, (-1, self.d_k)).transpose(1, 2)

    def forward(self, x):
        q, k = rotate(self.split(self.w_q(x))), rotate(self.split(self.w_k(x)), -1)
        scores = q @ k.mT / self.d_k**0.5
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
        return self.w_o((scores.softmax(-1) @ self.split(self.w_v(x))).transpose(1, 2).flatten(2))
