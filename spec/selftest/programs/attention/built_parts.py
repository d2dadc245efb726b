"""The constructor takes a built module, and copies it for each projection."""

import copy
import math

from torch import nn


class MultiHeadAttentionLayer(nn.Module):
    def __init__(self, d_model, h, projection):
        super().__init__()
        self.d_k = d_model // h
        self.q_fc, self.k_fc, self.v_fc, self.out_fc = (copy.deepcopy(projection) for _ in range(4))

    def forward(self, *, query, key, value, mask=None):
        pairs = (self.q_fc, query), (self.k_fc, key), (self.v_fc, value)
        q, k, v = (fc(t).unflatten(-1, (-1, self.d_k)).transpose(1, 2) for fc, t in pairs)
        score = q @ k.transpose(-2, -1) / math.sqrt(self.d_k)
        if mask is not None:
            score[(mask == 0).expand_as(score)] = -1e9
        return self.out_fc((score.softmax(-1) @ v).transpose(1, 2).flatten(2))


def build_attention(d_model=512, h=8):
    return MultiHeadAttentionLayer(d_model, h, nn.Linear(d_model, d_model))
