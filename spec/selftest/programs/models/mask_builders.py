"""Mask builders alone. With no attention beside them, either polarity is right."""

import torch


def create_padding_mask(seq, pad_idx):
    return (seq == pad_idx)[:, None, None, :]


def create_look_ahead_mask(size):
    return torch.ones(size, size, dtype=torch.bool).triu(diagonal=1)


def additive_causal_mask(length, device=None):
    allowed = torch.tril(torch.ones(length, length, device=device))
    return torch.zeros_like(allowed).masked_fill(allowed == 0, float("-inf"))
