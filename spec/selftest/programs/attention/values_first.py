"""Called as (values, keys, query, mask), with einsum and the heads on the third axis."""

import torch
from torch import nn


class SelfAttention(nn.Module):
    def __init__(self, embed_size, heads):
        super().__init__()
        self.embed_size, self.heads, self.head_dim = embed_size, heads, embed_size // heads
        self.fc_out = nn.Linear(embed_size, embed_size)
        self.to_values, self.to_keys, self.to_query = (nn.Linear(embed_size, embed_size) for _ in range(3))

    def forward(self, values, keys, query, mask):
        shape = (query.shape[0], -1, self.heads, self.head_dim)
        v = self.to_values(values).reshape(shape)
        k = self.to_keys(keys).reshape(shape)
        q = self.to_query(query).reshape(shape)
        energy = torch.einsum("nqhd,nkhd->nhqk", [q, k])
        if mask is not None:
            energy = energy.masked_fill(mask == 0, float("-1e20"))
        attention = torch.softmax(energy / self.head_dim ** (1 / 2), dim=3)
        out = torch.einsum("nhqk,nkhd->nqhd", [attention, v]).flatten(2)
        return self.fc_out(out)
