"""One sequence, one head, and a softmax written out."""

import torch


def softmax(z):
    e = torch.exp(z - z.max(dim=-1, keepdim=True).values)
    return e / e.sum(dim=-1, keepdim=True)


def attend(Q, K, V):
    """Q is (n, d_k), K is (m, d_k) and V is (m, d_v)."""
    S = Q @ K.T / K.shape[1] ** 0.5
    A = softmax(S)
    return A @ V
