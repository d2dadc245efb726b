"""Projections as convolutions of width 1, with the channels first inside."""

import math

import torch.nn.functional as F
from torch import nn


class ConvAttention(nn.Module):
    def __init__(self, channels, n_heads):
        super().__init__()
        self.n_heads, self.width = n_heads, channels // n_heads
        self.conv_q = nn.Conv1d(channels, channels, 1)
        self.conv_k = nn.Conv1d(channels, channels, 1)
        self.conv_v = nn.Conv1d(channels, channels, 1)
        self.conv_o = nn.Conv1d(channels, channels, 1)

    def forward(self, x, context, attn_mask=None):
        b, t, c = x.shape
        x, context = x.transpose(1, 2), context.transpose(1, 2)
        q = self.conv_q(x).view(b, self.n_heads, self.width, -1)
        k = self.conv_k(context).view(b, self.n_heads, self.width, -1)
        v = self.conv_v(context).view(b, self.n_heads, self.width, -1)
        scores = q.transpose(2, 3) @ k / math.sqrt(self.width)
        if attn_mask is not None:
            scores = scores.masked_fill(attn_mask == 0, -1e4)
        out = v @ F.softmax(scores, dim=-1).transpose(2, 3)
        return self.conv_o(out.reshape(b, c, t)).transpose(1, 2)
