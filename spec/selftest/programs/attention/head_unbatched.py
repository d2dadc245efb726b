"""A single head of raw matrices, on one sentence."""

import torch
from torch import nn


class SelfAttention(nn.Module):
    def __init__(self, d_in, d_out):
        super().__init__()
        self.W_query = nn.Parameter(torch.rand(d_in, d_out))
        self.W_key = nn.Parameter(torch.rand(d_in, d_out))
        self.W_value = nn.Parameter(torch.rand(d_in, d_out))

    def forward(self, sentence):
        queries, keys, values = sentence @ self.W_query, sentence @ self.W_key, sentence @ self.W_value
        omega = queries @ keys.T
        alpha = torch.softmax(omega / keys.shape[-1] ** 0.5, dim=-1)
        return alpha @ values
