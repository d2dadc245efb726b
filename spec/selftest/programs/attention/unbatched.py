"""Several heads on one sequence, with no batch axis."""

import math

import torch
from torch import nn


class MHA(nn.Module):
    def __init__(self, d, h):
        super().__init__()
        self.h = h
        self.wq, self.wk, self.wv, self.wo = (nn.Linear(d, d, bias=False) for _ in range(4))

    def forward(self, x, mask=None):
        n, d = x.shape
        q, k, v = (w(x).view(n, self.h, d // self.h).transpose(0, 1) for w in (self.wq, self.wk, self.wv))
        s = q @ k.mT / math.sqrt(d // self.h)
        if mask is not None:
            s = s.masked_fill(mask, -math.inf)
        return self.wo((torch.softmax(s, -1) @ v).transpose(0, 1).reshape(n, d))
