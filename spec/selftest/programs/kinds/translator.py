"""The paper's model with no variant, in short lines that are easy to rewrite. The padding id is 1."""

import math

import torch
from torch import nn


class Attention(nn.Module):
    def __init__(self, d_model, n_heads):
        super().__init__()
        self.n_heads, self.d_k = n_heads, d_model // n_heads
        self.w_q, self.w_k, self.w_v, self.w_o = (nn.Linear(d_model, d_model) for _ in range(4))

    def split(self, x):
        return x.unflatten(-1, (self.n_heads, self.d_k)).transpose(1, 2)

    def forward(self, x, context, mask):
        q = self.split(self.w_q(x))
        k, v = self.split(self.w_k(context)), self.split(self.w_v(context))
        scores = q @ k.transpose(-2, -1) / math.sqrt(self.d_k)
        if mask is not None:
            scores = scores.masked_fill(mask == 0, -1e9)
        weights = scores.softmax(-1)
        heads = weights @ v
        return self.w_o(heads.transpose(1, 2).flatten(2))


class Norm(nn.Module):
    def __init__(self, d_model):
        super().__init__()
        self.gain, self.bias = nn.Parameter(torch.ones(d_model)), nn.Parameter(torch.zeros(d_model))

    def forward(self, x):
        centred = x - x.mean(-1, keepdim=True)
        unit = centred / torch.sqrt(centred.pow(2).mean(-1, keepdim=True) + 1e-5)
        return self.gain * unit + self.bias


def feed_forward(d_model, d_ff):
    return nn.Sequential(nn.Linear(d_model, d_ff), nn.ReLU(), nn.Linear(d_ff, d_model))


class Positions(nn.Module):
    def __init__(self, d_model, max_len):
        super().__init__()
        angles = torch.arange(max_len)[:, None] / 10000 ** (torch.arange(0, d_model, 2) / d_model)
        self.register_buffer("table", torch.stack([angles.sin(), angles.cos()], -1).flatten(1))

    def forward(self, x):
        return x + self.table[: x.size(1)]


class EncoderLayer(nn.Module):
    def __init__(self, d_model, n_heads, d_ff, dropout):
        super().__init__()
        self.attention = Attention(d_model, n_heads)
        self.ffn = feed_forward(d_model, d_ff)
        self.first, self.second, self.drop = Norm(d_model), Norm(d_model), nn.Dropout(dropout)

    def forward(self, x, mask):
        x = self.first(x + self.drop(self.attention(x, x, mask)))
        return self.second(x + self.drop(self.ffn(x)))


class DecoderLayer(nn.Module):
    def __init__(self, d_model, n_heads, d_ff, dropout):
        super().__init__()
        self.own, self.cross = Attention(d_model, n_heads), Attention(d_model, n_heads)
        self.ffn, self.drop = feed_forward(d_model, d_ff), nn.Dropout(dropout)
        self.norms = nn.ModuleList(Norm(d_model) for _ in range(3))

    def forward(self, y, memory, src_mask, tgt_mask):
        y = self.norms[0](y + self.drop(self.own(y, y, tgt_mask)))
        y = self.norms[1](y + self.drop(self.cross(y, memory, src_mask)))
        return self.norms[2](y + self.drop(self.ffn(y)))


class Translator(nn.Module):
    def __init__(self, vocab_size, d_model=64, n_heads=4, n_layers=2, d_ff=128, max_len=50, dropout=0.1, pad_id=1):
        super().__init__()
        self.pad_id, self.scale = pad_id, math.sqrt(d_model)
        self.embedding = nn.Embedding(vocab_size, d_model)
        self.positions, self.drop = Positions(d_model, max_len), nn.Dropout(dropout)
        self.encoder = nn.ModuleList(EncoderLayer(d_model, n_heads, d_ff, dropout) for _ in range(n_layers))
        self.decoder = nn.ModuleList(DecoderLayer(d_model, n_heads, d_ff, dropout) for _ in range(n_layers))

    def embed(self, tokens):
        vectors = self.embedding(tokens)
        return self.drop(self.positions(vectors * self.scale))

    def forward(self, src, tgt):
        src_mask = (src != self.pad_id)[:, None, None, :]
        tgt_mask = torch.ones(tgt.size(1), tgt.size(1), dtype=torch.bool, device=tgt.device).tril()
        memory, y = self.embed(src), self.embed(tgt)
        for layer in self.encoder:
            memory = layer(memory, src_mask)
        for layer in self.decoder:
            y = layer(y, memory, src_mask, tgt_mask)
        return y @ self.embedding.weight.T
