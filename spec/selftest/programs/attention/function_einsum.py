"""A function with an additive bias and a causal flag that aligns bottom-right."""

import torch


def sdp(q, k, v, bias=None, causal=False):
    n, m = q.shape[-2], k.shape[-2]
    logits = torch.einsum("...id,...jd->...ij", q * q.shape[-1] ** -0.5, k)
    if bias is not None:
        logits = logits + bias
    if causal:
        future = torch.ones(n, m, dtype=torch.bool, device=q.device).triu(m - n + 1)
        logits = logits.masked_fill(future, -torch.inf)
    return torch.einsum("...ij,...jd->...id", logits.softmax(-1), v)
