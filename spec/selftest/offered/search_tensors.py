"""Beam search on tensors, with a decoder state of its own and a pool of finished hypotheses."""

import torch

import attnspec


def penalty(n, alpha=0.6):
    return (5 + n) ** alpha / 6**alpha


def translate(model, src, width=5):
    limit = src.size(1) + 50
    seqs, state = torch.ones(width, 1, dtype=torch.long), torch.zeros(width, 0, dtype=torch.long)
    scores, finished = torch.tensor([0.0] + [-1e9] * (width - 1)), []
    for t in range(1, limit + 1):
        state = torch.cat([state, seqs[:, -1:]], 1)
        log_p = model(state).log_softmax(-1)
        scores, flat = (scores[:, None] + log_p).view(-1).topk(width)
        parent, word = flat // log_p.size(1), flat % log_p.size(1)
        seqs = torch.cat([seqs[parent], word[:, None]], 1)
        state = state[parent]
        for i in (word == 2).nonzero()[:, 0]:
            finished.append((float(scores[i]) / penalty(t), seqs[i].tolist()))
            scores[i] = -1e9
        if finished and max(finished)[0] >= scores.max() / penalty(limit):
            break
    return max(finished)[1] if finished else seqs[:1]


offer = attnspec.decoding(beam=translate)
