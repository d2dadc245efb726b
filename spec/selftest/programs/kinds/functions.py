"""Attention as functions: given a scale, given d_k, given its weights, and given two masks."""

import math

import torch


def scaled_attention(q, k, v, scale):
    return torch.softmax(q @ k.transpose(-2, -1) * scale, -1) @ v


def sized_attention(q, k, v, d_k):
    return torch.softmax(q @ k.transpose(-2, -1) / math.sqrt(d_k), -1) @ v


def projected_attention(x, w_q, w_k, w_v):
    q, k, v = x @ w_q, x @ w_k, x @ w_v
    return torch.softmax(q @ k.transpose(-2, -1) / math.sqrt(k.size(-1)), -1) @ v


def masked_attention(q, k, v, attn_mask=None, key_padding_mask=None):
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(q.size(-1))
    if attn_mask is not None:
        scores = scores.masked_fill(attn_mask == 0, -math.inf)
    if key_padding_mask is not None:
        scores = scores.masked_fill(key_padding_mask[:, None, None, :], -math.inf)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v)
