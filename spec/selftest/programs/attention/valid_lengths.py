"""The mask is each sample's number of valid keys; the heads are folded into the batch."""

import math

import torch
from torch import nn


class LengthAttention(nn.Module):
    def __init__(self, num_hiddens, num_heads, dropout, bias=False):
        super().__init__()
        self.num_heads = num_heads
        self.W_q, self.W_k, self.W_v, self.W_o = (nn.Linear(num_hiddens, num_hiddens, bias=bias) for _ in range(4))
        self.dropout = nn.Dropout(dropout)

    def fold(self, X):
        return X.unflatten(2, (self.num_heads, -1)).transpose(1, 2).flatten(0, 1)

    def forward(self, queries, keys, values, valid_lens=None):
        Q, K, V = self.fold(self.W_q(queries)), self.fold(self.W_k(keys)), self.fold(self.W_v(values))
        scores = torch.bmm(Q, K.transpose(1, 2)) / math.sqrt(Q.shape[-1])
        if valid_lens is not None:
            lens = torch.repeat_interleave(valid_lens, self.num_heads, dim=0)
            beyond = torch.arange(K.shape[1], device=K.device)[None, None, :] >= lens[:, None, None]
            scores = scores.masked_fill(beyond, -1e6)
        out = torch.bmm(self.dropout(scores.softmax(-1)), V)
        return self.W_o(out.unflatten(0, (-1, self.num_heads)).transpose(1, 2).flatten(2))
