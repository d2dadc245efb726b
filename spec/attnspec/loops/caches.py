"""A subject's decoder, run with its key/value cache and without; and why the two differ."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnspec.callbacks import call, place_of
from attnspec.loops.toys import Tokens
from attnspec.paper.oracle import Array, causal
from attnspec.result import Picture
from attnspec.rules import Diagnosis, Unchecked
from attnspec.subject import Place

SINGLY, CHUNKED = (1, 1, 1, 1, 1, 1), (2, 3, 1)  # tokens per call
ROWS, TURN = [2, 0, 0], 3  # after TURN tokens, sample i goes on from sample ROWS[i]


@dataclass
class Cache:
    place: Place
    forward: Callable[[Tensor, Tensor], Tensor]
    step: Callable[[Tensor, Tensor, Any], tuple[Tensor, Any]]
    reorder: Callable[[Any, Tensor], Any] | None
    chunks: bool
    tokens: Tokens

    @property
    def feeds(self) -> tuple[tuple[int, ...], ...]:
        return (SINGLY, CHUNKED) if self.chunks else (SINGLY,)

    @cached_property
    def words(self) -> Tensor:
        return torch.tensor(self.tokens.words[:8])

    @cached_property
    def source(self) -> Tensor:
        source = self.words[torch.tensor([[0, 5, 2, 7], [6, 1, 4, 3], [3, 3, 0, 1]])]
        source[1, -1] = self.tokens.pad
        return source

    @cached_property
    def target(self) -> Tensor:
        return self.words[torch.tensor([[0, 3, 6, 1, 4, 7], [1, 5, 2, 0, 7, 3], [2, 7, 4, 6, 3, 5]])]

    def changed(self, row: int | slice, column: int | slice) -> Tensor:
        """The target, with other tokens there."""
        target = self.target.clone()
        target[row, column] = torch.where(target[row, column] == self.words[0], self.words[1], self.words[0])
        return target

    @torch.no_grad()
    def uncached(self, target: Tensor) -> Array:
        signature = "uncached(source, target) -> (B, T, V) logits"
        logits: Array = call(signature, lambda: _logits(self.forward(self.source.clone(), target.clone()), target))
        return logits

    @torch.no_grad()
    def cached(
        self,
        target: Tensor,
        source: Tensor | None = None,
        feed: tuple[int, ...] = SINGLY,
        rows: list[int] | None = None,
    ) -> Array:
        """With `rows`, the cache is reordered after TURN calls."""
        given = self.source if source is None else source

        def decode() -> Array:
            state, logits = None, []
            for turn, tokens in enumerate(target.split(list(feed), dim=1)):
                if rows and self.reorder and turn == TURN:
                    moved = self.reorder(state, torch.tensor(rows))
                    state = state if moved is None else moved
                out, state = self.step(given.clone(), tokens.clone(), state)
                logits.append(_logits(out, tokens))
            return np.concatenate(logits, axis=1)

        logits: Array = call("cached(source, new_tokens, state) -> (logits, state)", decode)
        return logits

    @property
    def one_source(self) -> Tensor:
        """A beam's hypotheses share their source, so its keys and values need not move."""
        return self.source[:1].repeat(len(ROWS), 1)

    @cached_property
    def tolerance(self) -> float:
        """Far above rounding, and far below what the past does to the logits."""
        logits = self.uncached(self.target)
        tolerance = 1e-4 * float(logits.std())
        if not np.abs(self.uncached(self.target) - logits).max() <= tolerance:
            raise Unchecked("two uncached runs differ, or are not finite. Put the model in eval() mode.")
        if np.abs(self.uncached(self.changed(slice(None), 1)) - logits)[:, 2:].max() < 10 * tolerance:
            raise Unchecked("earlier tokens hardly move the uncached logits. Give the model larger random weights.")
        return tolerance

    def differ(self, a: Array, b: Array) -> Array:
        """By sample and position."""
        differing: Array = ~(np.abs(a - b) <= self.tolerance).all(axis=-1)
        return differing

    def dependence(self, feed: tuple[int, ...]) -> Array:
        """Row i, column j: does token j move the cached logits at position i?"""
        logits = self.cached(self.target, feed=feed)
        moved = (np.abs(self.cached(self.changed(slice(None), j), feed=feed) - logits) for j in range(sum(feed)))
        return np.stack([change.max(axis=(0, 2)) > self.tolerance / 10 for change in moved], axis=1)


def _logits(out: Tensor, tokens: Tensor) -> Array:
    if out.dtype not in (torch.float32, torch.float64):
        raise TypeError(f"the logits are {out.dtype}, whose rounding would hide faults: use float32")
    return out.double().reshape(*tokens.shape, out.size(-1)).numpy(force=True)


def why_cache(cache: Cache) -> Iterator[Diagnosis]:
    name, triangle = cache.place.component, causal(sum(SINGLY))
    seen = {feed: cache.dependence(feed) for feed in cache.feeds}
    explained = {feed: np.array_equal(seen[feed], triangle) for feed in seen}
    for feed in seen:
        # The i-th token of a call sees the first i + 1 keys; its own token still reaches it by the skip connection.
        always = triangle[np.concatenate([np.arange(size) for size in feed])] | np.eye(len(triangle), dtype=bool)
        unless_alone = np.where(np.repeat(feed, feed)[:, None] == 1, triangle, always)  # a lone token gets no mask
        if not explained[feed] and any(np.array_equal(seen[feed], top_left) for top_left in (always, unless_alone)):
            explained[feed] = True
            picture = Picture("Cached decoding", "mask", (triangle * 1.0).tolist(), (seen[feed] * 1.0).tolist())
            message = f"In {name}, a new token sees only the first keys, as if there were no cached ones before it."
            yield Diagnosis("cache-causal-top-left", message, cache.place, picture)
    # One token at position 0, however often it is attended to, gives what it gives alone.
    repeated = cache.target[:, :1].repeat(1, len(triangle))
    uncached, cached = cache.uncached(repeated), cache.cached(repeated)
    as_first = not cache.differ(cached[:, :2], uncached[:, :1]).any()
    if explained[SINGLY] and as_first and cache.differ(uncached[:, 1], uncached[:, 0]).all():
        message = f"{name} gives the second token position 0, like the first: the cached tokens are not counted."
        yield Diagnosis("cache-position-offset", message, cache.place)


def why_reorder(cache: Cache) -> Iterator[Diagnosis]:
    """Nothing goes on from sample 1, so its past should no longer matter."""
    targets = cache.target, cache.changed(1, slice(TURN))
    before, after = (cache.cached(target, cache.one_source, rows=ROWS) for target in targets)
    if cache.differ(before, after)[:, TURN:].any(axis=1).tolist() == [False, True, False]:
        message = f"After a reorder by rows={ROWS}, sample 1 of {cache.place.component} still reads its own old past."
        place = place_of(cache.reorder, "reorder") if cache.reorder else cache.place
        yield Diagnosis("cache-not-reordered", message, place)
