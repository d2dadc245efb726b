"""A language model whose neighbouring features turn by the written-out formula, and which attends within a window."""

import torch
import torch.nn.functional as F
from torch import nn


class Rotation(nn.Module):
    def __init__(self, width, max_len):
        super().__init__()
        rates = torch.exp(-torch.arange(0, width, 2) / width * 9.21034)
        angles = torch.arange(max_len)[:, None] * rates
        self.register_buffer("cosines", angles.cos())
        self.register_buffer("sines", angles.sin())

    def forward(self, x):
        cos, sin = self.cosines[: x.size(-2)], self.sines[: x.size(-2)]
        even, odd = x[..., 0::2], x[..., 1::2]
        first = even * cos - odd * sin
        second = even * sin + odd * cos
        return torch.stack([first, second], dim=-1).flatten(-2)


class Layer(nn.Module):
    def __init__(self, d_model, n_heads, max_len, window):
        super().__init__()
        self.n_heads, self.window, self.rotation = n_heads, window, Rotation(d_model // n_heads, max_len)
        self.qkv, self.out = nn.Linear(d_model, 3 * d_model), nn.Linear(d_model, d_model)
        self.up, self.down = nn.Linear(d_model, 4 * d_model), nn.Linear(4 * d_model, d_model)
        self.first, self.second = nn.LayerNorm(d_model), nn.LayerNorm(d_model)

    def attend(self, x):
        q, k, v = (part.unflatten(-1, (self.n_heads, -1)) for part in self.qkv(x).chunk(3, dim=-1))
        q, k = self.rotation(q.transpose(1, 2)), self.rotation(k.transpose(1, 2))
        steps = torch.arange(x.size(1), device=x.device)
        back = steps[:, None] - steps
        may_see = (back >= 0) & (back < self.window)
        heads = F.scaled_dot_product_attention(q, k, v.transpose(1, 2), attn_mask=may_see)
        return self.out(heads.transpose(1, 2).flatten(2))

    def forward(self, x):
        x = self.first(x + self.attend(x))
        return self.second(x + self.down(self.up(x).relu()))


class LanguageModel(nn.Module):
    def __init__(self, vocab_size, d_model=128, n_heads=4, n_layers=2, max_len=1024, window=128):
        super().__init__()
        self.words, self.head = nn.Embedding(vocab_size, d_model), nn.Linear(d_model, vocab_size)
        self.layers = nn.Sequential(*(Layer(d_model, n_heads, max_len, window) for _ in range(n_layers)))

    def forward(self, tokens):
        return self.head(self.layers(self.words(tokens)))


def loss_of(model, tokens):
    return F.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:])


def train(tokens):
    loss_of(LanguageModel(100), tokens).backward()
