"""A wrapper around nn.MultiheadAttention, with a causal flag in the constructor."""

import torch
from torch import nn


class SelfAttentionBlock(nn.Module):
    def __init__(self, width, nhead, causal=True):
        super().__init__()
        self.causal = causal
        self.mha = nn.MultiheadAttention(width, nhead, dropout=0.1, batch_first=True)

    def forward(self, x, padding_mask=None):
        n = x.size(1)
        future = torch.ones(n, n, dtype=torch.bool, device=x.device).triu(1) if self.causal else None
        out, _ = self.mha(x, x, x, attn_mask=future, key_padding_mask=padding_mask, need_weights=False)
        return out
