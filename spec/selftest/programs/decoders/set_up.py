"""A rotary decoder that runs only after a method has made its tables, and its buffers of a fixed length."""

import torch
import torch.nn.functional as F
from torch import nn


class Slots(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.register_buffer("k", torch.zeros(shape))
        self.register_buffer("v", torch.zeros(shape))

    def write(self, input_pos, k, v):
        self.k[:, :, input_pos], self.v[:, :, input_pos] = k, v
        return self.k, self.v


class Attention(nn.Module):
    def __init__(self, dim, n_head):
        super().__init__()
        self.n_head, self.slots = n_head, None
        self.wqkv, self.wo = nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)

    def forward(self, x, angles, mask, input_pos):
        q, k, v = self.wqkv(x).unflatten(-1, (3, self.n_head, -1)).permute(2, 0, 3, 1, 4)
        q, k = (
            t * angles.cos() + torch.cat([-t.chunk(2, -1)[1], t.chunk(2, -1)[0]], -1) * angles.sin() for t in (q, k)
        )
        if self.slots is not None:
            k, v = self.slots.write(input_pos, k, v)
        y = F.scaled_dot_product_attention(q, k, v, attn_mask=mask[:, : k.size(2)])
        return self.wo(y.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, dim, n_head):
        super().__init__()
        self.attention = Attention(dim, n_head)
        self.mlp = nn.Sequential(nn.Linear(dim, 2 * dim), nn.ReLU(), nn.Linear(2 * dim, dim))
        self.norm1, self.norm2 = nn.LayerNorm(dim), nn.LayerNorm(dim)

    def forward(self, x, angles, mask, input_pos):
        x = x + self.attention(self.norm1(x), angles, mask, input_pos)
        return x + self.mlp(self.norm2(x))


class Transformer(nn.Module):
    def __init__(self, vocab_size, dim, n_head, n_layer):
        super().__init__()
        self.n_head, self.head_dim = n_head, dim // n_head
        self.embed, self.output = nn.Embedding(vocab_size, dim), nn.Linear(dim, vocab_size)
        self.layers = nn.ModuleList(Block(dim, n_head) for _ in range(n_layer))
        self.angles = self.visible = None

    def setup_caches(self, max_batch_size, max_seq_length):
        for layer in self.layers:
            layer.attention.slots = Slots(max_batch_size, self.n_head, max_seq_length, self.head_dim)
        rates = 10000 ** -(torch.arange(0, self.head_dim, 2) / self.head_dim)
        self.angles = torch.outer(torch.arange(max_seq_length), rates).repeat(1, 2)
        self.visible = torch.ones(max_seq_length, max_seq_length, dtype=torch.bool).tril()

    def forward(self, idx, input_pos):
        x = self.embed(idx)
        angles = self.angles[input_pos]
        mask = self.visible[input_pos]
        for layer in self.layers:
            x = layer(x, angles, mask, input_pos)
        return self.output(x)
