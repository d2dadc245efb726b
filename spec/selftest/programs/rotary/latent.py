"""Keys and values from a normalised latent, with a rotary key that all heads share, a sink, and a gate before W^O."""

import torch
from torch import nn


def rotate(x):
    first, second = x.chunk(2, dim=-1)
    rates = 100.0 ** -(torch.arange(first.size(-1), device=x.device) / first.size(-1))
    angles = torch.arange(x.size(-2), device=x.device)[:, None] * rates
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1).to(x.dtype)


class LatentAttention(nn.Module):
    rank, turned = 10, 4

    def __init__(self, d_model, n_heads):
        super().__init__()
        self.n_heads, self.width = n_heads, d_model // n_heads
        self.w_q = nn.Linear(d_model, n_heads * (self.width + self.turned))
        self.down, self.norm = nn.Linear(d_model, self.rank + self.turned), nn.RMSNorm(self.rank)
        self.up = nn.Linear(self.rank, 2 * d_model)
        self.sinks = nn.Parameter(torch.zeros(n_heads, 1, 1))
        self.gate, self.w_o = nn.Linear(d_model, d_model), nn.Linear(d_model, d_model)

    def forward(self, x):
        q, q_turned = self.w_q(x).unflatten(-1, (self.n_heads, -1)).transpose(1, 2).split([self.width, self.turned], -1)
        latent, k_turned = self.down(x).split([self.rank, self.turned], dim=-1)
        k, v = self.up(self.norm(latent)).unflatten(-1, (self.n_heads, -1)).transpose(1, 2).chunk(2, dim=-1)
        q = torch.cat([q, rotate(q_turned)], dim=-1)
        k = torch.cat([k, rotate(k_turned)[:, None].expand(-1, self.n_heads, -1, -1)], dim=-1)
        scores = q @ k.mT * (self.width + self.turned) ** -0.5
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
        weights = torch.cat([scores, self.sinks.expand(*scores.shape[:-1], 1)], dim=-1).softmax(-1)[..., :-1]
        heads = (weights @ v).transpose(1, 2).flatten(2)
        return self.w_o(heads * self.gate(x).sigmoid())
