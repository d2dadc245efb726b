"""A rotary decoder that is handed an object for its keys and values. Nothing in the file decodes with it."""

import torch
import torch.nn.functional as F
from torch import nn


class KVCache:
    def __init__(self, num_layers):
        self.keys, self.values = [None] * num_layers, [None] * num_layers

    def length(self):
        return 0 if self.keys[0] is None else self.keys[0].size(2)

    def update(self, layer, k, v):
        if self.keys[layer] is not None:
            k, v = torch.cat([self.keys[layer], k], 2), torch.cat([self.values[layer], v], 2)
        self.keys[layer], self.values[layer] = k, v
        return k, v


def rope(x, offset=0):
    half = x.size(-1) // 2
    steps = torch.arange(offset, offset + x.size(2), device=x.device)
    angles = steps[:, None] * 10000 ** -(torch.arange(half, device=x.device) / half)
    a, b = x.chunk(2, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1)


class Layer(nn.Module):
    def __init__(self, d_model, num_heads, index):
        super().__init__()
        self.num_heads, self.index = num_heads, index
        self.qkv, self.out = nn.Linear(d_model, 3 * d_model), nn.Linear(d_model, d_model)
        self.mlp = nn.Sequential(nn.Linear(d_model, 2 * d_model), nn.ReLU(), nn.Linear(2 * d_model, d_model))
        self.norm1, self.norm2 = nn.LayerNorm(d_model), nn.LayerNorm(d_model)

    def attend(self, x, cache, offset):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4)
        q = rope(q, offset)
        k = rope(k, offset)
        if cache is not None:
            k, v = cache.update(self.index, k, v)
        causal = q.size(2) > 1
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=causal).transpose(1, 2).flatten(2))

    def forward(self, x, cache=None, offset=0):
        x = x + self.attend(self.norm1(x), cache, offset)
        return x + self.mlp(self.norm2(x))


class Decoder(nn.Module):
    def __init__(self, vocab_size, d_model, num_heads, num_layers):
        super().__init__()
        self.embed, self.head = nn.Embedding(vocab_size, d_model), nn.Linear(d_model, vocab_size)
        self.layers = nn.ModuleList(Layer(d_model, num_heads, i) for i in range(num_layers))

    def forward(self, tokens, cache=None):
        x = self.embed(tokens)
        offset = 0 if cache is None else cache.length()
        for layer in self.layers:
            x = layer(x, cache, offset)
        return self.head(x)
