"""One projection, interleaved by head; the weights are returned on request."""

import math

import torch.nn.functional as F
from torch import nn


class SelfAttention(nn.Module):
    def __init__(self, input_dim, embed_dim, num_heads):
        super().__init__()
        self.num_heads, self.head_dim = num_heads, embed_dim // num_heads
        self.qkv_layer = nn.Linear(input_dim, 3 * embed_dim)
        self.out_layer = nn.Linear(embed_dim, input_dim)

    def forward(self, x, mask=None, return_attention=False):
        batch, length, _ = x.shape
        qkv = self.qkv_layer(x).reshape(batch, length, self.num_heads, 3 * self.head_dim).permute(0, 2, 1, 3)
        q, k, v = qkv.chunk(3, dim=-1)
        scaled = q @ k.transpose(-1, -2) / math.sqrt(self.head_dim)
        if mask is not None:
            scaled += mask
        attention = F.softmax(scaled, dim=-1)
        values = (attention @ v).permute(0, 2, 1, 3).reshape(batch, length, -1)
        out = self.out_layer(values)
        return (out, attention) if return_attention else out
