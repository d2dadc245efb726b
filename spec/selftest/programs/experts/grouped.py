import torch
import torch.nn.functional as F
from torch import nn


class GroupedExperts(nn.Module):
    """Tokens are sorted by their experts, and each expert takes at most `capacity` of them."""

    def __init__(self, d_model, d_ff, n_experts=4, top_k=2, capacity=7):
        super().__init__()
        self.top_k, self.capacity = top_k, capacity
        self.router = nn.Linear(d_model, n_experts)
        self.w_in = nn.Parameter(torch.randn(n_experts, 2 * d_ff, d_model))
        self.w_out = nn.Parameter(torch.randn(n_experts, d_model, d_ff))

    def expert(self, number, x):
        gate, up = F.linear(x, self.w_in[number]).chunk(2, dim=-1)
        return F.linear(F.gelu(gate) * up, self.w_out[number])

    def forward(self, x):
        flat = x.flatten(0, 1)
        weights, chosen = self.router(flat).softmax(-1).topk(self.top_k)
        order = chosen.flatten().argsort(stable=True)
        counts = chosen.flatten().bincount(minlength=len(self.w_in)).tolist()
        groups = [group[: self.capacity] for group in order.split(counts)]
        outputs = torch.cat([self.expert(number, flat[group // self.top_k]) for number, group in enumerate(groups)])
        kept = torch.cat(groups)
        weighted = outputs * weights.flatten()[kept, None]
        out = torch.zeros_like(flat)
        out.index_add_(0, kept // self.top_k, weighted)
        return out.view_as(x)
