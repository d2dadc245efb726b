"""A decoder with learned positions, which returns its keys and values as a list of pairs."""

import torch
from torch import nn
from torch.nn import functional as F

import attnspec


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(11, 8), nn.Embedding(16, 8)
        self.blocks = nn.ModuleList(nn.Linear(8, 24) for _ in range(2))
        self.head, self.drop = nn.Linear(8, 11), nn.Dropout(0.1)

    def forward(self, src, ids, past=None):
        seen = past[0][0].size(1) if past else 0
        x = self.words(ids) + self.places(seen + torch.arange(ids.size(1))) + self.words(src).mean(1, keepdim=True)
        present = []
        for i, block in enumerate(self.blocks):
            q, k, v = block(x).chunk(3, -1)
            if past:
                k, v = torch.cat([past[i][0], k], 1), torch.cat([past[i][1], v], 1)
            present.append((k, v))
            allowed = torch.ones(q.size(1), k.size(1), dtype=torch.bool).tril(seen)
            x = x + F.scaled_dot_product_attention(q, k, v, attn_mask=allowed)
        return self.head(self.drop(x)), present


def follow(past, rows):
    return [(k[rows], v[rows]) for k, v in past]


net = Net().eval()
offer = attnspec.decoding(uncached=lambda src, ids: net(src, ids)[0], cached=net, reorder=follow, chunks=True)
