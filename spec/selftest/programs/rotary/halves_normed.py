"""Halves that turn against each other, after a norm of Q and K, with a module for the table and torch's kernel."""

import torch
import torch.nn.functional as F
from torch import nn


class Angles(nn.Module):
    def __init__(self, head_dim, base=10000):
        super().__init__()
        exponents = torch.arange(0, head_dim, 2) / head_dim
        self.register_buffer("inv_freq", base**-exponents, persistent=False)

    def forward(self, x):
        positions = torch.arange(x.size(1), device=x.device, dtype=torch.float32)
        angles = positions[:, None] * self.inv_freq.float()
        angles = torch.cat((angles, angles), dim=-1)
        return angles.cos().to(x.dtype), angles.sin().to(x.dtype)


def rotate_half(x):
    half = x.size(-1) // 2
    return torch.cat((-x[..., half:], x[..., :half]), dim=-1)


def apply_rotary(q, k, cos, sin):
    q = q * cos + rotate_half(q) * sin
    k = k * cos + rotate_half(k) * sin
    return q, k


class GroupedAttention(nn.Module):
    def __init__(self, d_model, n_heads=8, n_kv_heads=2):
        super().__init__()
        self.head_dim, self.n_rep = d_model // n_heads, n_heads // n_kv_heads
        self.q_proj, self.o_proj = nn.Linear(d_model, d_model), nn.Linear(d_model, d_model)
        self.kv_proj = nn.Linear(d_model, 2 * n_kv_heads * self.head_dim)
        self.q_norm, self.k_norm = nn.RMSNorm(self.head_dim), nn.RMSNorm(self.head_dim)
        self.angles = Angles(self.head_dim)

    def forward(self, x):
        q = self.q_norm(self.q_proj(x).unflatten(-1, (-1, self.head_dim))).transpose(1, 2)
        k, v = self.kv_proj(x).unflatten(-1, (2, -1, self.head_dim)).permute(2, 0, 3, 1, 4)
        q, k = apply_rotary(q, self.k_norm(k), *self.angles(x))
        k = k.repeat(1, self.n_rep, 1, 1)
        v = v.repeat(1, self.n_rep, 1, 1)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.o_proj(heads.transpose(1, 2).flatten(2))
