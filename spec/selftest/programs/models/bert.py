"""A BERT-style encoder that is rightly not causal. The mask is 1 on real tokens."""

import math

import torch
import torch.nn.functional as F
from torch import nn


class Embeddings(nn.Module):
    def __init__(self, vocab_size, hidden, max_positions, dropout):
        super().__init__()
        self.token = nn.Embedding(vocab_size, hidden, padding_idx=0)
        self.segment = nn.Embedding(2, hidden)
        self.position = nn.Parameter(torch.randn(1, max_positions, hidden) * 0.02)
        self.norm = nn.LayerNorm(hidden, eps=1e-12)
        self.dropout = nn.Dropout(dropout)

    def forward(self, input_ids, token_type_ids):
        x = self.token(input_ids) + self.segment(token_type_ids) + self.position[:, : input_ids.size(1)]
        return self.dropout(self.norm(x))


class SelfAttention(nn.Module):
    def __init__(self, hidden, attn_heads):
        super().__init__()
        self.size = hidden // attn_heads
        self.query, self.key, self.value = (nn.Linear(hidden, hidden) for _ in range(3))

    def forward(self, x, bias):
        q, k, v = (f(x).unflatten(-1, (-1, self.size)) for f in (self.query, self.key, self.value))
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(self.size) + bias
        return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v).flatten(2)


class AddAndNorm(nn.Module):
    """Holds W^O after the attention, and the second map after the activation."""

    def __init__(self, width, hidden, dropout):
        super().__init__()
        self.dense = nn.Linear(width, hidden)
        self.dropout = nn.Dropout(dropout)
        self.LayerNorm = nn.LayerNorm(hidden, eps=1e-12)

    def forward(self, branch, skip):
        return self.LayerNorm(self.dropout(self.dense(branch)) + skip)


class BertLayer(nn.Module):
    def __init__(self, hidden, attn_heads, dropout):
        super().__init__()
        self.attention = SelfAttention(hidden, attn_heads)
        self.attention_output = AddAndNorm(hidden, hidden, dropout)
        self.intermediate = nn.Linear(hidden, 4 * hidden)
        self.output = AddAndNorm(4 * hidden, hidden, dropout)

    def forward(self, x, bias):
        attended = self.attention_output(self.attention(x, bias), x)
        return self.output(F.gelu(self.intermediate(attended)), attended)


class Bert(nn.Module):
    def __init__(self, vocab_size, hidden=768, n_layers=12, attn_heads=12, max_positions=512, dropout=0.1):
        super().__init__()
        self.embeddings = Embeddings(vocab_size, hidden, max_positions, dropout)
        self.layers = nn.ModuleList(BertLayer(hidden, attn_heads, dropout) for _ in range(n_layers))
        self.pooler = nn.Linear(hidden, hidden)

    def forward(self, input_ids, attention_mask=None, token_type_ids=None):
        if attention_mask is None:
            attention_mask = input_ids > 0
        if token_type_ids is None:
            token_type_ids = torch.zeros_like(input_ids)
        x = self.embeddings(input_ids, token_type_ids)
        bias = (1.0 - attention_mask[:, None, None, :].to(x.dtype)) * -10000.0
        for layer in self.layers:
            x = layer(x, bias)
        return x, torch.tanh(self.pooler(x[:, 0]))
