"""§6.1: from a trained model to tokens. Each search takes (B, S) ids and gives B lists, without start or end token."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile

import torch
from torch import Tensor

from attnref.checks import check_sizes, check_tokens
from attnref.model import Cache, Transformer


def length_penalty(length: int, alpha: float = 0.6) -> float:
    """A hypothesis scores its log-probability divided by this. The end token counts; α is 0 or more."""
    return math.pow((5 + length) / 6, alpha)


def greedy(model: Transformer, source: Tensor, start_id: int = 1, end_id: int = 2) -> list[list[int]]:
    """Take the likeliest token at every step."""
    with _evaluating(model):
        memory, mask = model.encode(source)
        limits, cache = _limits(model, source), Cache()
        tokens = source.new_full((len(source), 1), start_id)
        done = torch.zeros_like(limits, dtype=torch.bool)
        while not done.all():
            token = model.decode(tokens[:, -1:], memory, mask, cache)[:, -1].argmax(dim=-1)  # (B,)
            tokens = torch.cat([tokens, token[:, None]], dim=1)
            done |= (token == end_id) | (tokens.size(1) > limits)
    rows = zip(tokens[:, 1:].tolist(), limits.tolist(), strict=True)
    return [list(takewhile(lambda token: token != end_id, row[:limit])) for row, limit in rows]


def beam_search(
    model: Transformer, source: Tensor, start_id: int = 1, end_id: int = 2, beam: int = 4, alpha: float = 0.6
) -> list[list[int]]:
    """Keep the `beam` likeliest unfinished hypotheses at every step, and return the best-scoring finished one."""
    check_tokens("source", source)
    check_sizes(beam=beam)
    with _evaluating(model):
        return [_search(model, sentence[None], start_id, end_id, beam, alpha) for sentence in source]


def _search(model: Transformer, source: Tensor, start_id: int, end_id: int, beam: int, alpha: float) -> list[int]:
    memory, mask = model.encode(source)
    limit, cache = int(_limits(model, source)), Cache()
    tokens, log_p = source.new_full((1, 1), start_id), torch.zeros(1, device=source.device)  # a row per hypothesis
    best, best_score = tokens[0], -math.inf
    for length in range(1, limit + 1):
        logits = model.decode(tokens[:, -1:], memory.expand(len(tokens), -1, -1), mask, cache)[:, -1]
        extended = log_p[:, None] + logits.float().log_softmax(dim=-1)  # (hypotheses, vocab_size)
        log_p, index = extended.flatten().topk(min(2 * beam, extended.numel()))  # at most `beam` of these can end
        rows, token = index // logits.size(-1), index % logits.size(-1)

        scores = log_p.masked_fill(token != end_id, -math.inf) / length_penalty(length, alpha)
        if scores.max() > best_score:
            best, best_score = tokens[rows[scores.argmax()]], float(scores.max())

        rows, token, log_p = (x[token != end_id][:beam] for x in (rows, token, log_p))
        tokens = torch.cat([tokens[rows], token[:, None]], dim=1)
        cache.reorder(rows)
        # log_p can only fall and the penalty only grow, so no hypothesis can ever score more than this.
        if log_p[0] / length_penalty(limit, alpha) <= best_score:
            return best[1:].tolist()
    return tokens[0, 1:].tolist()  # cut off at the limit, where it scores more than any that ended


def _limits(model: Transformer, source: Tensor) -> Tensor:
    """An output is at most 50 tokens longer than its input."""
    return ((source != model.pad_id).sum(dim=1) + 50).clamp(max=model.max_seq_len)


@contextmanager
def _evaluating(model: Transformer) -> Iterator[None]:
    """No dropout and no gradients; afterwards, training goes on as before."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training
