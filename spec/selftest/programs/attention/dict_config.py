"""Sizes from a dict; the causal mask is a buffer that is True on the future."""

import torch
from torch import nn

SETTINGS = {"emb_dim": 96, "n_heads": 6, "context_length": 64, "drop_rate": 0.1, "qkv_bias": False}


class MaskedAttention(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        d = cfg["emb_dim"]
        self.n_heads, self.head_dim = cfg["n_heads"], d // cfg["n_heads"]
        self.proj = nn.ModuleDict({name: nn.Linear(d, d, bias=cfg["qkv_bias"]) for name in "qkv"})
        self.out = nn.Linear(d, d)
        self.drop = nn.Dropout(cfg["drop_rate"])
        ones = torch.ones(cfg["context_length"], cfg["context_length"])
        self.register_buffer("future", torch.triu(ones, diagonal=1).bool())

    def forward(self, x):
        b, n, d = x.shape
        q, k, v = (self.proj[name](x).view(b, n, self.n_heads, self.head_dim).transpose(1, 2) for name in "qkv")
        scores = q @ k.transpose(2, 3)
        scores.masked_fill_(self.future[:n, :n], -torch.inf)
        weights = self.drop(torch.softmax(scores / self.head_dim**0.5, dim=-1))
        return self.out((weights @ v).transpose(1, 2).reshape(b, n, d))
