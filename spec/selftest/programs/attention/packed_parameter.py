"""One packed weight and bias, applied with F.linear. The key bias gets no gradient."""

import math

import torch
import torch.nn.functional as F
from torch import nn


class PackedAttention(nn.Module):
    def __init__(self, size, nhead):
        super().__init__()
        self.nhead = nhead
        self.weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(3 * size, size)))
        self.bias = nn.Parameter(torch.zeros(3 * size))
        self.out = nn.Linear(size, size)

    def forward(self, x, memory, query_mask=None, memory_mask=None):
        """The masks are (batch, length), and True on real positions."""
        (wq, wk, wv), (bq, bk, bv) = self.weight.chunk(3), self.bias.chunk(3)
        q, k, v = F.linear(x, wq, bq), F.linear(memory, wk, bk), F.linear(memory, wv, bv)
        q, k, v = (t.view(t.size(0), t.size(1), self.nhead, -1) for t in (q, k, v))
        logits = torch.einsum("bihd,bjhd->bijh", q, k) / math.sqrt(q.size(-1))
        if memory_mask is not None:
            logits = logits.masked_fill(~memory_mask[:, None, :, None], -1e9)
        y = self.out(torch.einsum("bijh,bjhd->bihd", logits.softmax(dim=2), v).flatten(2))
        return y if query_mask is None else y * query_mask[..., None]
