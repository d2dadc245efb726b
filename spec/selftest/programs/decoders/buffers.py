"""A rotary decoder with grouped heads, whose buffers are written from a start position. A function decodes with it."""

import math

import torch
from torch import nn


def rotate(x, turns):
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turns[:, None]).flatten(3)


class Attention(nn.Module):
    def __init__(self, dim, n_heads, max_batch_size, max_seq_len):
        super().__init__()
        self.head_dim, shared = dim // n_heads, dim // 2
        self.wq, self.wo = nn.Linear(dim, dim), nn.Linear(dim, dim)
        self.wk, self.wv = nn.Linear(dim, shared), nn.Linear(dim, shared)
        self.register_buffer("cache_k", torch.zeros(max_batch_size, max_seq_len, n_heads // 2, self.head_dim))
        self.register_buffer("cache_v", torch.zeros_like(self.cache_k))

    def forward(self, x, start_pos, turns, mask):
        batch, end = len(x), start_pos + x.size(1)
        q, k, v = (w(x).unflatten(-1, (-1, self.head_dim)) for w in (self.wq, self.wk, self.wv))
        q, k = rotate(q, turns), rotate(k, turns)
        if not self.training:
            self.cache_k[:batch, start_pos:end], self.cache_v[:batch, start_pos:end] = k, v
            k, v = self.cache_k[:batch, :end], self.cache_v[:batch, :end]
        k, v = (t.repeat_interleave(2, dim=2).transpose(1, 2) for t in (k, v))
        scores = q.transpose(1, 2) @ k.transpose(2, 3) / math.sqrt(self.head_dim)
        if mask is not None:
            scores = scores + mask
        return self.wo((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, dim, n_heads, max_batch_size, max_seq_len):
        super().__init__()
        self.attention = Attention(dim, n_heads, max_batch_size, max_seq_len)
        self.feed_forward = nn.Sequential(nn.Linear(dim, 2 * dim), nn.ReLU(), nn.Linear(2 * dim, dim))
        self.attention_norm, self.ffn_norm = nn.LayerNorm(dim), nn.LayerNorm(dim)

    def forward(self, x, start_pos, turns, mask):
        x = x + self.attention(self.attention_norm(x), start_pos, turns, mask)
        return x + self.feed_forward(self.ffn_norm(x))


class Transformer(nn.Module):
    def __init__(self, vocab_size, dim, n_heads, n_layers, max_batch_size, max_seq_len):
        super().__init__()
        self.tok_embeddings, self.output = nn.Embedding(vocab_size, dim), nn.Linear(dim, vocab_size)
        self.layers = nn.ModuleList(Block(dim, n_heads, max_batch_size, max_seq_len) for _ in range(n_layers))
        angles = torch.outer(torch.arange(max_seq_len), 1e4 ** -(torch.arange(0, dim // n_heads, 2) * n_heads / dim))
        self.register_buffer("turns", torch.polar(torch.ones_like(angles), angles))

    def forward(self, tokens, start_pos=0):
        h, length = self.tok_embeddings(tokens), tokens.size(1)
        turns = self.turns[start_pos : start_pos + length]
        mask = None
        if length > 1:
            mask = torch.full((length, start_pos + length), -math.inf, device=h.device).triu(start_pos + 1)
        for layer in self.layers:
            h = layer(h, start_pos, turns, mask)
        return self.output(h)


def generate(model, prompt, max_gen_len):
    tokens, done = list(prompt), 0
    for _ in range(max_gen_len):
        logits = model(torch.tensor([tokens[done:]]), done)
        done = len(tokens)
        tokens.append(logits[0, -1].argmax().item())
    return tokens
