"""Tell decoding by its data flow: a token is chosen from logits, and the model's next input goes on from it."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from attnspec.paper.oracle import Array
from attnspec.subject import Place
from attnspec.watch.losses import heads_of, is_vocabulary
from attnspec.watch.replay import grid_of
from attnspec.watch.sight import Sequence
from attnspec.watch.values import Value, ancestors, token_lookups

CHOICES = frozenset({"argmax", "max", "topk", "multinomial", "sort", "argsort", "numpy", "tolist"})
Link = Literal["grown", "slid", "filled", "single", "stuck"]  # how a step's input follows from the last one's
_RECENT = 16  # a beam search may take its hypotheses one by one
_STEERED = 4  # steps at the start of each sentence


@dataclass(eq=False)
class Step:
    tokens: Sequence
    head: Value
    scores: Value  # what the choice is made from
    place: Place  # of the choice
    chosen: Array | None = None
    is_one_for_each_row: bool = False  # unlike the choice of a beam search, which may reorder the rows
    before: "Step | None" = None
    link: Link | None = None
    newest: int = -1  # the position of the token that is new in this step
    is_trained_on: bool = False

    def chain(self) -> list["Step"]:
        """From the first step of its sentence."""
        steps = [self]
        while steps[-1].before:
            steps.append(steps[-1].before)
        return steps[::-1]


class Steps:
    def __init__(self, steers: bool) -> None:
        self.steers, self.has_steered = steers, False
        self.count = 0
        self.linked = 0  # the steps that went on from another
        self.recent: list[Step] = []

    def choose(self, scores: Value, tensor: Tensor, result: Any, op: str, place: Place) -> Step | None:
        """Note a choice from a live tensor. If it is steered, the indices in `result` are changed."""
        head = next(reversed(heads_of(scores)), None)  # a beam's scores hold those of the earlier steps too
        if head is None or tensor.numel() % head.shape[-1] or not tensor.dim():
            return None
        step = self.recent[-1] if self.recent and self.recent[-1].head is head else self._new(head, scores, place)
        indices = result[1] if isinstance(result, tuple) else result
        if step is None or not isinstance(indices, Tensor) or indices.is_floating_point():
            return step
        step.is_one_for_each_row = (
            tensor.shape[-1] == head.shape[-1] and indices.numel() * head.shape[-1] == tensor.numel()
        )
        if self.steers and step.is_one_for_each_row and len(step.chain()) <= _STEERED and not _is_sorted(scores, head):
            self._steer(indices, tensor, op, len(step.chain()))
        step.chosen = None if _is_sorted(scores, head) else indices.cpu().numpy().ravel() % head.shape[-1]
        return step

    def _new(self, head: Value, scores: Value, place: Place) -> Step | None:
        since = self.recent[-1].head.number if self.recent else -1
        fresh = [value for value in ancestors([head], lambda value: value.number < since) if value.number > since]
        lookups = [lookup for lookup in token_lookups(fresh) if is_vocabulary(head, [lookup])]
        if not lookups:
            return None
        step = Step(Sequence(lookups[-1], 1), head, scores, place)
        for earlier in reversed(self.recent):
            if _join(earlier, step, is_last=earlier is self.recent[-1]):
                self.linked += 1
                break
        self.count += 1
        self.recent = [*self.recent[-_RECENT:], step]
        return step

    def _steer(self, indices: Tensor, scores: Tensor, op: str, turn: int) -> None:
        """Give each row a token of its own from the middle of the vocabulary, where no end token is."""
        rows = scores.detach().reshape(indices.numel(), -1)
        third = rows.shape[1] // 3
        if third >= 2:
            wanted = third + (torch.arange(len(rows), device=rows.device) + 2 * turn) % third
            score = rows.gather(1, wanted[:, None])[:, 0]
            is_allowed = score > (0 if op == "multinomial" else -1e4)
            indices.data.copy_(torch.where(is_allowed, wanted, indices.flatten()).view_as(indices))
            self.has_steered = True


def _is_sorted(scores: Value, head: Value) -> bool:
    """Then an index is a rank, and no token."""
    return any(value.op in ("sort", "topk") for value in _since(head, scores)) and not any(
        value.op in ("masked_fill", "setitem", "where") for value in _since(head, scores)
    )


def _since(head: Value, scores: Value) -> list[Value]:
    return [
        value for value in ancestors([scores], lambda value: value.number <= head.number) if value.number > head.number
    ]


def _join(earlier: Step, step: Step, is_last: bool) -> bool:
    """Link the step to an earlier one, if it goes on from that."""
    times = (earlier.tokens.time, 1 - earlier.tokens.time)
    grids = {time: [Sequence(each.tokens.lookup, time).ids for each in (earlier, step)] for time in times}
    links: list[tuple[int, Link, int]] = [(time, "grown", -1) for time in times if _has_grown(earlier, *grids[time])]
    if is_last:
        links += [(time, *found) for time in times if (found := _other_link(earlier, *grids[time]))]
    if not links:
        return False
    time, step.link, newest = links[0]
    step.before, step.tokens.time = earlier, time
    step.newest = newest % grid_of(step.tokens.lookup).shape[time]
    if earlier.before is None:
        earlier.tokens.time = time
    return True


def _has_grown(earlier: Step, old: Array, new: Array) -> bool:
    if new.shape[1] != old.shape[1] + 1 or not (earlier.chosen is None or np.isin(new[:, -1], earlier.chosen).any()):
        return False
    return set(map(tuple, new[:, :-1].tolist())) <= set(map(tuple, old.tolist()))


def _other_link(earlier: Step, old: Array, new: Array) -> tuple[Link, int] | None:
    def was_chosen(column: int) -> bool:
        return earlier.chosen is None or bool(np.isin(new[:, column], earlier.chosen).mean() >= 0.5)

    if new.shape[1] == 1:
        return ("single", 0) if was_chosen(0) else None
    if new.shape != old.shape:
        return None
    if np.array_equal(new[:, :-1], old[:, 1:]) and was_chosen(-1):
        return "slid", -1
    changed = np.flatnonzero((new != old).any(axis=0))
    if len(changed) == 1 and was_chosen(changed[0]):
        return "filled", int(changed[0])
    return ("stuck", -1) if not len(changed) and earlier.link in ("grown", "stuck") else None
