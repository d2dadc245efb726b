"""Pre-norm, assembled from built parts, with encode and decode but no forward. The caller builds the masks."""

import copy
import math

import torch
import torch.nn.functional as F
from torch import nn


def padding_mask(tokens, pad=0):
    return (tokens != pad).unsqueeze(-2)


def subsequent_mask(size):
    return torch.triu(torch.ones(1, size, size), diagonal=1) == 0


def target_mask(tokens, pad=0):
    return padding_mask(tokens, pad) & subsequent_mask(tokens.size(-1)).to(tokens.device)


class Norm(nn.Module):
    def __init__(self, features, eps=1e-6):
        super().__init__()
        self.alpha = nn.Parameter(torch.ones(features))
        self.beta = nn.Parameter(torch.zeros(features))
        self.eps = eps

    def forward(self, x):
        mean, std = x.mean(-1, keepdim=True), x.std(-1, keepdim=True)
        return self.alpha * (x - mean) / (std + self.eps) + self.beta


class Positions(nn.Module):
    """Scales the embeddings, then adds the sinusoids."""

    def __init__(self, d_model, dropout, max_len=200):
        super().__init__()
        angles = torch.arange(max_len)[:, None] / 10000 ** (torch.arange(0, d_model, 2) / d_model)
        self.register_buffer("table", torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        x = x * math.sqrt(x.size(-1))
        return self.dropout(x + self.table[: x.size(1)])


class AttentionBlock(nn.Module):
    def __init__(self, h, d_model, dropout):
        super().__init__()
        self.h = h
        self.to_q, self.to_k, self.to_v, self.to_out = (nn.Linear(d_model, d_model, bias=False) for _ in range(4))
        self.dropout = nn.Dropout(dropout)

    def forward(self, q, k, v, mask):
        q, k, v = (t.unflatten(2, (self.h, -1)).transpose(1, 2) for t in (self.to_q(q), self.to_k(k), self.to_v(v)))
        scores = q @ k.transpose(2, 3) / math.sqrt(q.size(-1))
        if mask is not None:
            scores.masked_fill_(mask.unsqueeze(1) == 0, -1e9)
        return self.to_out((self.dropout(scores.softmax(-1)) @ v).transpose(1, 2).flatten(2))


class Residual(nn.Module):
    def __init__(self, features, dropout):
        super().__init__()
        self.norm = Norm(features)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x, sublayer):
        return x + self.dropout(sublayer(self.norm(x)))


class EncoderBlock(nn.Module):
    def __init__(self, features, attention, feed_forward, dropout):
        super().__init__()
        self.attention, self.feed_forward = attention, feed_forward
        self.skips = nn.ModuleList([Residual(features, dropout) for _ in range(2)])

    def forward(self, x, mask):
        x = self.skips[0](x, lambda x: self.attention(x, x, x, mask))
        return self.skips[1](x, self.feed_forward)


class DecoderBlock(nn.Module):
    def __init__(self, features, self_attention, cross_attention, feed_forward, dropout):
        super().__init__()
        self.self_attention, self.cross_attention, self.feed_forward = self_attention, cross_attention, feed_forward
        self.skips = nn.ModuleList([Residual(features, dropout) for _ in range(3)])

    def forward(self, x, memory, src_mask, tgt_mask):
        x = self.skips[0](x, lambda x: self.self_attention(x, x, x, tgt_mask))
        x = self.skips[1](x, lambda x: self.cross_attention(x, memory, memory, src_mask))
        return self.skips[2](x, self.feed_forward)


class Stack(nn.Module):
    def __init__(self, features, block, n):
        super().__init__()
        self.blocks = nn.ModuleList([copy.deepcopy(block) for _ in range(n)])
        self.norm = Norm(features)

    def forward(self, x, *rest):
        for block in self.blocks:
            x = block(x, *rest)
        return self.norm(x)


class Seq2Seq(nn.Module):
    def __init__(self, encoder, decoder, src_embed, tgt_embed, generator):
        super().__init__()
        self.encoder, self.decoder = encoder, decoder
        self.src_embed, self.tgt_embed, self.generator = src_embed, tgt_embed, generator

    def encode(self, src, src_mask):
        return self.encoder(self.src_embed(src), src_mask)

    def decode(self, memory, src_mask, tgt, tgt_mask):
        return self.decoder(self.tgt_embed(tgt), memory, src_mask, tgt_mask)

    def project(self, x):
        return torch.log_softmax(self.generator(x), dim=-1)


def build_model(src_vocab_size, tgt_vocab_size, N=6, d_model=512, d_ff=2048, h=8, dropout=0.1):
    c = copy.deepcopy
    attention = AttentionBlock(h, d_model, dropout)
    ff = nn.Sequential(nn.Linear(d_model, d_ff), nn.ReLU(), nn.Dropout(dropout), nn.Linear(d_ff, d_model))
    encoder = Stack(d_model, EncoderBlock(d_model, c(attention), c(ff), dropout), N)
    decoder = Stack(d_model, DecoderBlock(d_model, c(attention), c(attention), c(ff), dropout), N)
    src_embed = nn.Sequential(nn.Embedding(src_vocab_size, d_model), Positions(d_model, dropout))
    tgt_embed = nn.Sequential(nn.Embedding(tgt_vocab_size, d_model), Positions(d_model, dropout))
    model = Seq2Seq(encoder, decoder, src_embed, tgt_embed, nn.Linear(d_model, tgt_vocab_size))
    for p in model.parameters():
        if p.dim() > 1:
            nn.init.xavier_uniform_(p)
    return model


def loss_of(model, src, tgt):
    src_mask, inputs = padding_mask(src), tgt[:, :-1]
    hidden = model.decode(model.encode(src, src_mask), src_mask, inputs, target_mask(inputs))
    return F.cross_entropy(model.project(hidden).flatten(0, 1), tgt[:, 1:].flatten(), ignore_index=0)
