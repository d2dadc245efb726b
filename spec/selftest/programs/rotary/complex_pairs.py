"""A decoder whose pairs of neighbours turn as complex numbers, with grouped heads and attention by hand."""

import math
from dataclasses import dataclass

import torch
from torch import nn


@dataclass
class Args:
    dim: int = 256
    n_layers: int = 2
    n_heads: int = 8
    n_kv_heads: int = 2
    vocab_size: int = 500
    max_seq_len: int = 512
    theta: float = 500000.0


def phases(width, length, theta):
    rates = 1.0 / theta ** (torch.arange(0, width, 2).float() / width)
    steps = torch.arange(length, dtype=torch.float32)
    angles = torch.outer(steps, rates)
    return torch.polar(torch.ones_like(angles), angles)


def turned(x, phase):
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * phase[: x.size(1), None]).flatten(3).type_as(x)


def for_each_query(x, times):
    b, n, groups, width = x.shape
    copies = x[:, :, :, None].expand(b, n, groups, times, width)
    return copies.reshape(b, n, groups * times, width)


class Attention(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.width, self.times = args.dim // args.n_heads, args.n_heads // args.n_kv_heads
        self.wq, self.wo = (nn.Linear(args.dim, args.dim, bias=False) for _ in range(2))
        self.wk, self.wv = (nn.Linear(args.dim, args.n_kv_heads * self.width, bias=False) for _ in range(2))

    def forward(self, x, phase):
        b, n, _ = x.shape
        q, k, v = (w(x).view(b, n, -1, self.width) for w in (self.wq, self.wk, self.wv))
        q, k = turned(q, phase), turned(k, phase)
        k = for_each_query(k, self.times)
        v = for_each_query(v, self.times)
        scores = torch.einsum("bihd,bjhd->bhij", q, k) / math.sqrt(self.width)
        scores = scores + torch.full((n, n), -math.inf, device=x.device).triu(1)
        return self.wo(torch.einsum("bhij,bjhd->bihd", scores.softmax(-1), v).flatten(2))


class Block(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.attention, self.first, self.second = Attention(args), nn.RMSNorm(args.dim), nn.RMSNorm(args.dim)
        self.ffn = nn.Sequential(nn.Linear(args.dim, 4 * args.dim), nn.ReLU(), nn.Linear(4 * args.dim, args.dim))

    def forward(self, x, phase):
        x = x + self.attention(self.first(x), phase)
        return x + self.ffn(self.second(x))


class Decoder(nn.Module):
    def __init__(self, args: Args):
        super().__init__()
        self.words = nn.Embedding(args.vocab_size, args.dim)
        self.blocks = nn.ModuleList(Block(args) for _ in range(args.n_layers))
        self.norm, self.head = nn.RMSNorm(args.dim), nn.Linear(args.dim, args.vocab_size, bias=False)
        self.phase = phases(args.dim // args.n_heads, args.max_seq_len, args.theta)

    def forward(self, tokens):
        x = self.words(tokens)
        for block in self.blocks:
            x = block(x, self.phase.to(x.device))
        return self.head(self.norm(x))

    def loss(self, tokens):
        return nn.functional.cross_entropy(self(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:])
