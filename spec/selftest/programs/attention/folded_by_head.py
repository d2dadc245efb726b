"""Heads are cut from the features and stacked along the batch, head by head."""

import torch
import torch.nn.functional as F
from torch import nn


class MultiHeadAttention(nn.Module):
    def __init__(self, num_units, num_heads=8):
        super().__init__()
        self.num_heads, self.size = num_heads, num_units // num_heads
        self.query_layer = nn.Linear(num_units, num_units)
        self.key_layer = nn.Linear(num_units, num_units)
        self.value_layer = nn.Linear(num_units, num_units)
        self.output_layer = nn.Linear(num_units, num_units)

    def forward(self, query, keys, mask=None):
        Q, K, V = self.query_layer(query), self.key_layer(keys), self.value_layer(keys)
        Q, K, V = (torch.cat(t.split(self.size, dim=2), dim=0) for t in (Q, K, V))
        outputs = torch.matmul(Q, K.transpose(1, 2)) / self.size**0.5
        if mask is not None:
            outputs = outputs.masked_fill(mask.repeat(self.num_heads, 1, 1).eq(0), -(2**32) + 1)
        outputs = torch.matmul(F.softmax(outputs, dim=-1), V)
        outputs = torch.cat(outputs.chunk(self.num_heads, dim=0), dim=2)
        return self.output_layer(outputs)
