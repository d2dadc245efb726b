"""A classifier of series with one number a step, and a class token in front."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, d_model, n_heads, d_ff):
        super().__init__()
        self.attention = nn.MultiheadAttention(d_model, n_heads, batch_first=True)
        self.ffn = nn.Sequential(nn.Linear(d_model, d_ff), nn.ReLU(), nn.Linear(d_ff, d_model))
        self.first, self.second = nn.LayerNorm(d_model), nn.LayerNorm(d_model)

    def forward(self, x):
        x = self.first(x + self.attention(x, x, x)[0])
        return self.second(x + self.ffn(x))


class SeriesTransformer(nn.Module):
    def __init__(self, d_model, n_heads, d_ff, max_len, n_classes):
        super().__init__()
        self.widen = nn.Linear(1, d_model)
        self.class_token = nn.Parameter(torch.randn(1, 1, d_model))
        self.positions = nn.Parameter(torch.randn(max_len + 1, d_model))
        self.lower = Block(d_model, n_heads, d_ff)
        self.upper = nn.TransformerEncoderLayer(d_model, n_heads, d_ff, dropout=0.0, batch_first=True)
        self.head = nn.Linear(d_model, n_classes)

    def forward(self, x):
        x = torch.cat([self.class_token.expand(x.size(0), -1, -1), self.widen(x)], 1)
        x = self.lower(x + self.positions[: x.size(1)])
        return self.head(self.upper(x)[:, 0])
