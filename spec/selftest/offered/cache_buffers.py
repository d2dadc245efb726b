"""A decoder with sinusoids, which takes one token at a time and writes into buffers made in advance."""

import torch

import attnspec

D, ROOM = 6, 10
EMBED, W_Q, W_K, W_V = torch.randn(11, D), *torch.randn(3, D, D) / D**0.5
WAVES = torch.sin(torch.arange(ROOM)[:, None] * 0.5 ** torch.arange(D) + torch.arange(D))


def whole(src, tgt):
    x = EMBED[tgt] + WAVES[: tgt.size(1)]
    future = torch.full((tgt.size(1), tgt.size(1)), -1e9).triu(1)
    return (x + (x @ W_Q @ (x @ W_K).mT / D**0.5 + future).softmax(-1) @ x @ W_V) @ EMBED.T


def one_more(src, token, memo):
    memo = memo or {"t": 0, "k": torch.zeros(len(token), ROOM, D), "v": torch.zeros(len(token), ROOM, D)}
    t = memo["t"]
    x = EMBED[token[:, -1]] + WAVES[t]
    memo["k"][:, t], memo["v"][:, t], memo["t"] = x @ W_K, x @ W_V, t + 1
    scores = torch.einsum("bd,btd->bt", x @ W_Q, memo["k"]) / D**0.5
    scores[:, t + 1 :] = -1e9
    return (x + torch.einsum("bt,btd->bd", scores.softmax(-1), memo["v"])) @ EMBED.T, memo


def select(memo, rows):
    for name in "k", "v":
        memo[name] = memo[name].index_select(0, rows)


offer = attnspec.decoding(uncached=whole, cached=one_more, reorder=select)
