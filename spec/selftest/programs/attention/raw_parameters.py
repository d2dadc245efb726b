"""Per-head matrices as raw parameters, contracted with einsum."""

import math

import torch
from torch import nn


class Attn(nn.Module):
    def __init__(self, d_model, n_heads, d_head):
        super().__init__()
        self.d_head = d_head
        self.W_Q = nn.Parameter(torch.randn(n_heads, d_model, d_head) * 0.02)
        self.W_K = nn.Parameter(torch.randn(n_heads, d_model, d_head) * 0.02)
        self.W_V = nn.Parameter(torch.randn(n_heads, d_model, d_head) * 0.02)
        self.W_O = nn.Parameter(torch.randn(n_heads, d_head, d_model) * 0.02)
        self.b_K = nn.Parameter(torch.zeros(n_heads, d_head))

    def forward(self, resid):
        q = torch.einsum("bpm,hmd->bphd", resid, self.W_Q)
        k = torch.einsum("bpm,hmd->bphd", resid, self.W_K) + self.b_K
        v = torch.einsum("bpm,hmd->bphd", resid, self.W_V)
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(self.d_head)
        position = torch.arange(resid.size(1), device=resid.device)
        visible = position[None, :] <= position[:, None]
        pattern = torch.where(visible, scores, -1e5).softmax(-1)
        z = torch.einsum("bhqk,bkhd->bqhd", pattern, v)
        return torch.einsum("bqhd,hdm->bqm", z, self.W_O)
