"""A divergence from a smoothed target that is built by hand, on a model that reads the whole target."""

import torch
from torch.nn import functional as F

import attnspec

BLANK, EPS = 3, 0.2


def smoothed(gold, size):
    dist = torch.full((*gold.shape, size), EPS / (size - 2))
    dist.scatter_(-1, gold[..., None], 1 - EPS)
    dist[..., BLANK] = 0
    return dist


def compute(net, x, y):
    scores = net(x, y, x != BLANK)[:, :-1]
    gold = y[:, 1:]
    keep = gold != BLANK
    each = F.kl_div(scores.log_softmax(-1), smoothed(gold, scores.size(-1)), reduction="none").sum(-1)
    return (each * keep).sum() / keep.sum()


offer = attnspec.training(loss=compute, pad_id=BLANK, smoothing=EPS)
