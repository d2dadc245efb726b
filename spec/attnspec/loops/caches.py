"""The `cache` part: a subject's decoder, run with its key/value cache and without."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from attnspec.callables import call, offered_at
from attnspec.loops.toys import Tokens
from attnspec.paper.oracle import Array
from attnspec.rules import Unchecked
from attnspec.subject import Place

SINGLY, CHUNKED = (1, 1, 1, 1, 1, 1), (2, 3, 1)  # tokens per call


@dataclass
class Cache:
    place: Place
    forward: Callable[[Tensor, Tensor], Tensor]
    step: Callable[[Tensor, Tensor, Any], tuple[Tensor, Any]]
    reorder: Callable[[Any, Tensor], Any] | None
    chunks: bool
    tokens: Tokens
    rows: ClassVar = [2, 0, 0]  # a reorder makes sample i go on from sample rows[i]
    turn: ClassVar = 3  # the number of tokens before the reorder

    @property
    def reorder_place(self) -> Place:
        return offered_at(self.reorder, "reorder") if self.reorder else self.place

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
        return call(signature, lambda: _logits(self.forward(self.source.clone(), target.clone()), target))

    @torch.no_grad()
    def cached(
        self,
        target: Tensor,
        source: Tensor | None = None,
        feed: tuple[int, ...] = SINGLY,
        reordered: bool = False,
    ) -> Array:
        """`feed` has the number of tokens in each call."""
        given = self.source if source is None else source

        def decode() -> Array:
            state, logits = None, []
            for turn, tokens in enumerate(target.split(list(feed), dim=1)):
                if reordered and self.reorder and turn == self.turn:
                    moved = self.reorder(state, torch.tensor(self.rows))
                    state = state if moved is None else moved
                out, state = self.step(given.clone(), tokens.clone(), state)
                logits.append(_logits(out, tokens))
            return np.concatenate(logits, axis=1)

        return call("cached(source, new_tokens, state) -> (logits, state)", decode)

    @property
    def one_source(self) -> Tensor:
        """A beam's hypotheses share their source, so its keys and values need not move."""
        return self.source[:1].repeat(len(self.rows), 1)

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

    @cached_property
    def dependence(self) -> dict[tuple[int, ...], Array]:
        """For each feed. Row i, column j: does token j move the cached logits at position i?"""
        return {feed: self._dependence(feed) for feed in self.feeds}

    def _dependence(self, feed: tuple[int, ...]) -> Array:
        logits = self.cached(self.target, feed=feed)
        moved = (np.abs(self.cached(self.changed(slice(None), j), feed=feed) - logits) for j in range(sum(feed)))
        return np.stack([change.max(axis=(0, 2)) > self.tolerance / 10 for change in moved], axis=1)


def _logits(out: Tensor, tokens: Tensor) -> Array:
    if out.dtype not in (torch.float32, torch.float64):
        raise TypeError(f"the logits are {out.dtype}, whose rounding would hide faults: use float32")
    return out.double().reshape(*tokens.shape, out.size(-1)).numpy(force=True)
