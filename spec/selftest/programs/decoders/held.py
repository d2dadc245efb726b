"""A decoder with sinusoids, whose attentions keep their keys and values while a flag is on."""

import torch
from torch import nn


class Attention(nn.Module):
    def __init__(self, d_model, num_heads, context_length):
        super().__init__()
        self.num_heads, self.past = num_heads, None
        self.query, self.key, self.value, self.out = (nn.Linear(d_model, d_model) for _ in range(4))
        self.register_buffer("future", torch.ones(context_length, context_length, dtype=torch.bool).triu(1))

    def forward(self, x, use_cache=False):
        q, k, v = (w(x).unflatten(2, (self.num_heads, -1)) for w in (self.query, self.key, self.value))
        if use_cache:
            if self.past is not None:
                k, v = torch.cat([self.past[0], k], 1), torch.cat([self.past[1], v], 1)
            self.past = k, v
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / q.size(-1) ** 0.5
        end = k.size(1)
        scores = scores.masked_fill(self.future[end - x.size(1) : end, :end], -torch.inf)
        return self.out(torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v).flatten(2))


class Block(nn.Module):
    def __init__(self, d_model, num_heads, context_length):
        super().__init__()
        self.att = Attention(d_model, num_heads, context_length)
        self.ff = nn.Sequential(nn.Linear(d_model, 2 * d_model), nn.ReLU(), nn.Linear(2 * d_model, d_model))
        self.norm1, self.norm2 = nn.LayerNorm(d_model), nn.LayerNorm(d_model)

    def forward(self, x, use_cache=False):
        x = self.norm1(x + self.att(x, use_cache))
        return self.norm2(x + self.ff(x))


class Model(nn.Module):
    def __init__(self, vocab_size, d_model, num_heads, num_layers, context_length):
        super().__init__()
        self.embed, self.head = nn.Embedding(vocab_size, d_model), nn.Linear(d_model, vocab_size)
        self.blocks = nn.ModuleList(Block(d_model, num_heads, context_length) for _ in range(num_layers))
        angles = torch.arange(context_length)[:, None] / 10000 ** (torch.arange(0, d_model, 2) / d_model)
        self.register_buffer("table", torch.stack([angles.sin(), angles.cos()], -1).flatten(1))
        self.seen = 0

    def forward(self, tokens, use_cache=False):
        first = self.seen if use_cache else 0
        x = self.embed(tokens) + self.table[first : first + tokens.size(1)]
        if use_cache:
            self.seen += tokens.size(1)
        for block in self.blocks:
            x = block(x, use_cache)
        return self.head(x)

    def reset_cache(self):
        self.seen = 0
        for block in self.blocks:
            block.att.past = None

    @torch.no_grad()
    def generate(self, tokens, steps):
        self.reset_cache()
        logits = self(tokens, use_cache=True)
        for _ in range(steps):
            word = logits[:, -1].argmax(-1, keepdim=True)
            tokens = torch.cat([tokens, word], 1)
            logits = self(word, use_cache=True)
        return tokens
