"""A position module alone, which adds its table to a batch-first input."""

import torch
from torch import nn


class PositionalEncoding(nn.Module):
    def __init__(self, d_model, dropout=0.1, max_len=64):
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        angles = torch.arange(max_len).unsqueeze(1) / torch.pow(10000, torch.arange(0, d_model, 2) / d_model)
        P = torch.zeros(1, max_len, d_model)
        P[0, :, 0::2] = torch.sin(angles)
        P[0, :, 1::2] = torch.cos(angles[:, : d_model // 2])
        self.register_buffer("P", P)

    def forward(self, X):
        X = X + self.P[:, : X.shape[1]]
        return self.dropout(X)
