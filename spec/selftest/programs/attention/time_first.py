"""Time first, heads folded into the batch, an additive mask and a padding mask."""

import torch
import torch.nn.functional as F
from torch import nn


class MultiheadAttention(nn.Module):
    """Inputs are (time, batch, channel). key_padding_mask is (batch, time), and True on padding."""

    def __init__(self, embed_dim, num_heads, dropout=0.0):
        super().__init__()
        self.num_heads, self.head_dim, self.dropout = num_heads, embed_dim // num_heads, dropout
        self.k_proj, self.v_proj, self.q_proj, self.out_proj = (nn.Linear(embed_dim, embed_dim) for _ in range(4))

    def fold(self, x):
        return x.contiguous().view(x.size(0), -1, self.head_dim).transpose(0, 1)

    def forward(self, query, key, value, key_padding_mask=None, attn_mask=None):
        q = self.fold(self.q_proj(query) * self.head_dim**-0.5)
        k, v = self.fold(self.k_proj(key)), self.fold(self.v_proj(value))
        weights = torch.bmm(q, k.transpose(1, 2))
        if attn_mask is not None:
            weights = weights + attn_mask.unsqueeze(0)
        if key_padding_mask is not None:
            padding = key_padding_mask.repeat_interleave(self.num_heads, dim=0)
            weights = weights.masked_fill(padding.unsqueeze(1), float("-inf"))
        weights = F.softmax(weights, dim=-1)
        attn = torch.bmm(F.dropout(weights, p=self.dropout, training=self.training), v)
        attn = attn.transpose(0, 1).contiguous().view(query.shape)
        return self.out_proj(attn), weights
