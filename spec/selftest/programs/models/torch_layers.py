"""A time-first language model on nn.TransformerEncoder."""

import math

import torch
from torch import nn


class LanguageModel(nn.Module):
    def __init__(self, vocab_size, d_model=200, nhead=2, d_hid=200, num_layers=2, dropout=0.2, max_len=128):
        super().__init__()
        self.d_model = d_model
        self.embedding = nn.Embedding(vocab_size, d_model)
        angle = torch.arange(max_len)[:, None] * 1e-4 ** (torch.arange(d_model) // 2 * 2 / d_model)
        self.register_buffer("pe", torch.where(torch.arange(d_model) % 2 == 0, angle.sin(), angle.cos()))
        self.dropout = nn.Dropout(dropout)
        layer = nn.TransformerEncoderLayer(d_model, nhead, d_hid, dropout)
        self.stack = nn.TransformerEncoder(layer, num_layers, enable_nested_tensor=False)
        self.head = nn.Linear(d_model, vocab_size)

    def forward(self, src):
        """src is (length, batch)."""
        x = self.embedding(src) * math.sqrt(self.d_model)
        x = self.dropout(x + self.pe[: len(src), None])
        mask = torch.full((len(src), len(src)), float("-inf"), device=src.device).triu(diagonal=1)
        return self.head(self.stack(x, mask))
