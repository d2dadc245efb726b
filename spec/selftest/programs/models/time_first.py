"""A time-first encoder–decoder on nn.MultiheadAttention, with one tied matrix. True hides a key."""

import torch
import torch.nn.functional as F
from torch import nn


class SinusoidalPositions(nn.Module):
    def __init__(self, d_model, max_len=256):
        super().__init__()
        position = torch.arange(max_len).unsqueeze(1)
        rates = torch.pow(10000.0, -torch.arange(0, d_model, 2) / d_model)
        pe = torch.zeros(max_len, 1, d_model)
        pe[:, 0, 0::2] = torch.sin(position * rates)
        pe[:, 0, 1::2] = torch.cos(position * rates)
        self.register_buffer("pe", pe)

    def forward(self, x):
        """x is (length, batch, d_model)."""
        return x + self.pe[: x.size(0)]


class Layer(nn.Module):
    def __init__(self, d_model, nhead, dim_feedforward, dropout, cross=False):
        super().__init__()
        self.self_attn = nn.MultiheadAttention(d_model, nhead, dropout=dropout)
        self.enc_attn = nn.MultiheadAttention(d_model, nhead, dropout=dropout) if cross else None
        self.linear1 = nn.Linear(d_model, dim_feedforward)
        self.linear2 = nn.Linear(dim_feedforward, d_model)
        self.norms = nn.ModuleList(nn.LayerNorm(d_model) for _ in range(2 + cross))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x, padding, future=None, memory=None, memory_padding=None):
        residual = x
        x, _ = self.self_attn(x, x, x, attn_mask=future, key_padding_mask=padding)
        x = self.norms[0](residual + self.dropout(x))
        if self.enc_attn is not None:
            residual = x
            x, _ = self.enc_attn(x, memory, memory, key_padding_mask=memory_padding)
            x = self.norms[1](residual + self.dropout(x))
        residual = x
        x = self.linear2(F.relu(self.linear1(x)))
        return self.norms[-1](residual + self.dropout(x))


class Translator(nn.Module):
    def __init__(self, ntoken, d_model, nhead, nlayers, dim_feedforward, pad_id=2, dropout=0.1):
        super().__init__()
        self.pad_id, self.d_model, self.p = pad_id, d_model, dropout
        self.tokens = nn.Embedding(ntoken, d_model)
        self.positions = SinusoidalPositions(d_model)
        sizes = d_model, nhead, dim_feedforward, dropout
        self.encoders = nn.ModuleList(Layer(*sizes) for _ in range(nlayers))
        self.decoders = nn.ModuleList(Layer(*sizes, cross=True) for _ in range(nlayers))

    def embed(self, ids):
        x = self.positions(self.tokens(ids) * self.d_model**0.5)
        return F.dropout(x, self.p, self.training)

    def forward(self, src, tgt):
        """src and tgt are (length, batch)."""
        src_padding, tgt_padding = src.eq(self.pad_id).t(), tgt.eq(self.pad_id).t()
        future = torch.ones(len(tgt), len(tgt), dtype=torch.bool, device=tgt.device).triu(1)
        memory, x = self.embed(src), self.embed(tgt)
        for encoder in self.encoders:
            memory = encoder(memory, src_padding)
        for decoder in self.decoders:
            x = decoder(x, tgt_padding, future, memory, src_padding)
        return F.linear(x, self.tokens.weight)
