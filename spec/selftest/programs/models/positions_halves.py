"""Sines, then cosines, at tensor2tensor's frequencies. It takes token ids and returns the table."""

import math

import torch
from torch import nn


class TimingSignal(nn.Module):
    def __init__(self, channels):
        super().__init__()
        half = channels // 2
        self.register_buffer("inverse", torch.exp(torch.arange(half) * -math.log(10000) / (half - 1)))

    def forward(self, token_ids):
        scaled = torch.arange(token_ids.size(1), device=token_ids.device)[:, None] * self.inverse
        return torch.cat([scaled.sin(), scaled.cos()], dim=1)
