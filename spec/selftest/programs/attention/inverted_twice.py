"""The mask is inverted on the way in, and again where it is used. Causality is a flag."""

import math

import torch
from torch import nn


def weigh(scores, blocked):
    if blocked is not None:
        scores = torch.where(~blocked, scores, torch.full_like(scores, -1e9))
    return scores.log_softmax(-1).exp()


class Attention(nn.Module):
    def __init__(self, n_units, n_head, is_causal=False):
        super().__init__()
        self.n_head, self.is_causal = n_head, is_causal
        self.inner = nn.Linear(n_units, 3 * n_units)
        self.outer = nn.Linear(n_units, n_units)

    def forward(self, x, keep=None):
        n = x.size(1)
        q, k, v = (t.unflatten(-1, (self.n_head, -1)).transpose(1, 2) for t in self.inner(x).chunk(3, -1))
        scores = q @ k.mT / math.sqrt(q.size(-1))
        if self.is_causal:
            scores = scores + torch.full((n, n), -math.inf, device=x.device).triu(1)
        weights = weigh(scores, None if keep is None else ~keep.bool()[:, None, None, :])
        return self.outer((weights @ v).transpose(1, 2).flatten(2))
