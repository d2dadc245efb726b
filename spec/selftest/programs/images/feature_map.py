import torch
from torch import nn


class SpatialAttention(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.norm = nn.GroupNorm(4, channels)
        self.q, self.k, self.v = (nn.Conv2d(channels, channels, 1) for _ in range(3))
        self.proj_out = nn.Conv2d(channels, channels, 1)

    def forward(self, x):
        b, c, h, w = x.shape
        normed = self.norm(x)
        q, k, v = (conv(normed).reshape(b, c, h * w) for conv in (self.q, self.k, self.v))
        scores = torch.bmm(q.transpose(1, 2), k) * c**-0.5
        weights = scores.softmax(dim=2)
        mixed = torch.bmm(weights, v.transpose(1, 2))
        return x + self.proj_out(mixed.transpose(1, 2).reshape(b, c, h, w))
