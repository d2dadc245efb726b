"""Attentions that are awkward to build: by odd configs, by foreign names, and from torch's own."""

from dataclasses import dataclass, field

from torch import nn
from torch.nn import functional as F


@dataclass
class Widths:
    d_model: int = 64
    n_heads: int = 4


@dataclass
class Recipe:
    attention: Widths = field(default_factory=Widths)
    dropout: float = 0.0


def attend(packed, n_heads):
    q, k, v = packed.unflatten(-1, (3, n_heads, -1)).permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


class TypedAttention(nn.Module):
    def __init__(self, blueprint: Widths):
        super().__init__()
        self.n_heads = blueprint.n_heads
        self.qkv = nn.Linear(blueprint.d_model, 3 * blueprint.d_model)
        self.out = nn.Linear(blueprint.d_model, blueprint.d_model)

    def forward(self, x):
        return self.out(attend(self.qkv(x), self.n_heads))


class NestedAttention(nn.Module):
    def __init__(self, config: Recipe):
        super().__init__()
        width, self.n_heads = config.attention.d_model, config.attention.n_heads
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.drop = nn.Dropout(config.dropout)

    def forward(self, x):
        return self.drop(self.out(attend(self.qkv(x), self.n_heads)))


class KeptAttention(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.knobs = config
        self.qkv = nn.Linear(self.knobs.n_embd, 3 * self.knobs.n_embd)
        self.out = nn.Linear(self.knobs.n_embd, self.knobs.n_embd)

    def forward(self, x):
        return self.out(attend(self.qkv(x), self.knobs.n_head))


class Aufmerksamkeit(nn.Module):
    def __init__(self, koepfe, breite, ausfall):
        super().__init__()
        self.koepfe, self.drop = koepfe, nn.Dropout(ausfall)
        self.qkv, self.out = nn.Linear(breite, 3 * breite), nn.Linear(breite, breite)

    def forward(self, x):
        return self.drop(self.out(attend(self.qkv(x), self.koepfe)))


class SelfAttention(nn.MultiheadAttention):
    def __init__(self, d_model, n_heads):
        super().__init__(d_model, n_heads, batch_first=True)

    def forward(self, x):
        return super().forward(x, x, x, need_weights=False)[0]
