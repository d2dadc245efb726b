import torch
import torch.nn.functional as F
from torch import nn


class Mixture(nn.Module):
    def __init__(self, d_model, d_ff, n_experts=6, top_k=2):
        super().__init__()
        self.top_k = top_k
        self.router = nn.Linear(d_model, n_experts, bias=False)
        self.up = nn.Parameter(torch.randn(n_experts, d_model, d_ff))
        self.down = nn.Parameter(torch.randn(n_experts, d_ff, d_model))
        self.shared = nn.Sequential(nn.Linear(d_model, d_ff), nn.ReLU(), nn.Linear(d_ff, d_model))

    def forward(self, x):
        batch, length, width = x.shape
        flat = x.reshape(-1, width)
        affinity = self.router(flat).sigmoid()
        top, chosen = affinity.topk(self.top_k)
        top = top / top.sum(-1, keepdim=True)
        gates = torch.zeros_like(affinity).scatter(1, chosen, top)
        hidden = F.relu(torch.einsum("td,edf->tef", flat, self.up))
        outputs = torch.einsum("tef,efd->ted", hidden, self.down)
        routed = torch.einsum("te,ted->td", gates, outputs)
        return routed.view(batch, length, width) + self.shared(x)
