import torch
from torch import nn


class Norm(nn.Module):
    def __init__(self, d_model):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(d_model))

    def forward(self, x):
        rms = (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()
        return x / rms * self.weight


class Switch(nn.Module):
    def __init__(self, d_model, d_ff, n_experts):
        super().__init__()
        self.switch = nn.Linear(d_model, n_experts)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(d_model, d_ff), nn.ReLU(), nn.Linear(d_ff, d_model)) for _ in range(n_experts)
        )

    def forward(self, x):
        flat = x.reshape(-1, x.size(-1))
        share, route = self.switch(flat).softmax(-1).max(dim=-1)
        out = flat.new_zeros(flat.shape)
        for number, expert in enumerate(self.experts):
            rows = (route == number).nonzero().squeeze(1)[:5]
            out[rows] = expert(flat[rows])
        out = out * share[:, None]
        return out.view(x.shape)


class Layer(nn.Module):
    def __init__(self, d_model, n_heads, d_ff, n_experts):
        super().__init__()
        self.attention = nn.MultiheadAttention(d_model, n_heads, batch_first=True)
        self.switch = Switch(d_model, d_ff, n_experts)
        self.norm1, self.norm2 = Norm(d_model), Norm(d_model)

    def forward(self, x):
        x = self.norm1(x + self.attention(x, x, x)[0])
        return self.norm2(x + self.switch(x))
