"""Separate key and value widths, with the heads folded into the batch sample by sample."""

import math

import torch
from torch import nn


class MultiHeadAttention(nn.Module):
    def __init__(self, d_model, d_k, d_v, h):
        super().__init__()
        self.d_k, self.d_v, self.h = d_k, d_v, h
        self.fc_q = nn.Linear(d_model, h * d_k)
        self.fc_k = nn.Linear(d_model, h * d_k)
        self.fc_v = nn.Linear(d_model, h * d_v)
        self.fc_o = nn.Linear(h * d_v, d_model)

    def forward(self, queries, keys, values, attention_mask=None):
        b, nq, nk = queries.size(0), queries.size(1), keys.size(1)
        q = self.fc_q(queries).view(b, nq, self.h, self.d_k).transpose(1, 2).flatten(0, 1)
        k = self.fc_k(keys).view(b, nk, self.h, self.d_k).transpose(1, 2).flatten(0, 1)
        v = self.fc_v(values).view(b, nk, self.h, self.d_v).transpose(1, 2).flatten(0, 1)
        att = torch.bmm(q, k.transpose(1, 2)) / math.sqrt(self.d_k)
        if attention_mask is not None:
            att = att.masked_fill(attention_mask.repeat_interleave(self.h, dim=0), -math.inf)
        out = torch.bmm(torch.softmax(att, -1), v).view(b, self.h, nq, self.d_v)
        return self.fc_o(out.transpose(1, 2).reshape(b, nq, self.h * self.d_v))
