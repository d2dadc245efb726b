"""Run a watched computation again: in float32, with no dropout, and with some of its values changed."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnspec.errors import describe
from attnspec.paper.oracle import Array
from attnspec.trace.errors import Unreadable
from attnspec.trace.remedies import HALVES
from attnspec.watch.recorder import mapped
from attnspec.watch.values import RATES, Value, ancestors, ids_of, mixes_positions

Changes = Mapping[Value, Callable[[Tensor], Tensor]]
_BASE = 128  # so many powers of two fit well within float32's range
_UNSEEN = 1e-6  # of the largest gradient. Below this it may be the rounding of terms that cancel.


@contextmanager
def apart() -> Iterator[None]:
    """For experiments in the middle of the user's run, whose modes they must not inherit nor random streams use."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with (
        torch.random.fork_rng(devices=gpus),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
    ):
        yield


def replay(end: Value, changes: Changes | None = None, given: Mapping[Value, Tensor] | None = None) -> Tensor:
    """`given` values are not computed. Each of `changes` is applied to its value as soon as that has been."""
    changes, tensors = changes or {}, dict(given or {})
    steps = [value for value in ancestors([end], tensors.__contains__) if value not in tensors]
    last_use = {parent: value for value in steps for parent in value.parents}
    changed = set(tensors) | set(changes)
    for value in steps:
        if value.held is None or not changed.isdisjoint(value.parents):
            tensor = _again(value, tensors)
            changed.add(value)
        else:
            tensor = value.held.detach()
        tensor = tensor.clone() if tensor.is_inference() else tensor
        tensor = tensor.float() if tensor.dtype in HALVES else tensor
        tensors[value] = changes[value](tensor) if value in changes else tensor
        for parent in value.parents:
            if last_use[parent] is value:
                tensors.pop(parent, None)
    return tensors[end]


def _again(value: Value, tensors: Mapping[Value, Tensor]) -> Tensor:
    if value.func is None:
        raise Unreadable(f"the value at {value.place.cited} was written to through another view of it")
    args, kwargs = mapped((list(value.args), value.kwargs), Value, tensors.__getitem__)
    if value.op == "dropout":
        return tensors[value.parents[0]]
    if value.op in RATES:
        _set(args, kwargs, *RATES[value.op], 0.0)
    elif value.op == "batch_norm":  # it would move the running statistics
        args, kwargs = mapped((args, kwargs), Tensor, torch.clone)
    elif value.op == "lookup" and kwargs.get("max_norm"):  # it would change the table
        kwargs["max_norm"] = None
    try:
        result = Tensor.reshape(*args, **kwargs) if _is_plain_view(value) else value.func(*args, **kwargs)
    except (RuntimeError, TypeError, ValueError, IndexError, AssertionError) as error:
        raise Unreadable(f"the step at {value.place.cited} cannot be repeated ({describe(error)})") from error
    tensor: Tensor = result if value.item is None else result[value.item]
    return tensor


def _is_plain_view(value: Value) -> bool:
    """The replay's layout in memory may differ from the run's."""
    return value.op == "view" and not value.kwargs and not isinstance(value.args[-1], torch.dtype)


def _set(args: list[Any], kwargs: dict[str, Any], position: int, name: str, value: object) -> None:
    if position < len(args):
        args[position] = value
    else:
        kwargs[name] = value


def noise(like: Tensor, seed: int = 0) -> Tensor:
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(like.shape, np.float32)).to(like)


def distance(observed: Tensor, expected: Tensor) -> float:
    """Relative to the size of what is expected."""
    return float((observed - expected).norm() / expected.norm().clamp(min=1e-12))


def grid_of(lookup: Value) -> Array:
    """Its ids, on two axes."""
    return np.atleast_2d(ids_of(lookup).tensor.cpu().numpy())


class Probe:
    """One replay, whose gradients tell which tokens each row of `end` is computed from.

    A row is a vector along the last axis. A cell is one token's place in the ids of a lookup.
    """

    def __init__(self, end: Value, lookups: list[Value], changes: Changes | None = None, width: int = 0) -> None:
        self._end, self._width = end, width or end.shape[-1]
        self._embedded: dict[Value, Tensor] = {}
        self._is_cut = False
        values = ancestors([end])
        self._changes = {value: _awake for value in values if value.op == "weight"} | dict(changes or {})
        entries = {lookup: partial(self._enter, lookup) for lookup in lookups}
        cuts = {value: self._cuttable for value in values if mixes_positions(value)}
        self.rows = replay(end, {**self._changes, **entries, **cuts}).reshape(-1, self._width)

    def _enter(self, lookup: Value, embedded: Tensor) -> Tensor:
        self._embedded[lookup] = _small(embedded.detach()).requires_grad_()
        return self._embedded[lookup]

    def _cuttable(self, mixed: Tensor) -> Tensor:
        if mixed.requires_grad:
            mixed.register_hook(lambda gradient: torch.zeros_like(gradient) if self._is_cut else gradient)
        return mixed

    def _reach(self, weights: Array, is_cut: bool) -> dict[Value, Array]:
        """For each cell, the size of the gradient of a weighted sum of the rows."""
        if not self.rows.requires_grad:
            raise Unreadable(f"no gradient leads from {self._end.place.cited} back to the tokens")
        self._is_cut = is_cut
        outer = torch.from_numpy(weights).to(self.rows)[:, None] * noise(self.rows[0])
        embedded = list(self._embedded.values())
        gradients = torch.autograd.grad(self.rows, embedded, outer, retain_graph=True, materialize_grads=True)
        sizes = [np.atleast_2d(gradient.abs().amax(-1).cpu().double().numpy()) for gradient in gradients]
        if not all(np.isfinite(size).all() for size in sizes):
            raise Unreadable("its gradients are not finite")
        return dict(zip(self._embedded, sizes, strict=True))

    def seen_by(self, rows: Array | list[int]) -> dict[Value, Array]:
        """Whether any of these rows is computed from each cell."""
        weights = np.zeros(len(self.rows))
        weights[rows] = 1
        sizes = self._reach(weights, is_cut=False)
        largest = max(size.max() for size in sizes.values())
        return {lookup: size > _UNSEEN * largest for lookup, size in sizes.items()}

    def owners(self) -> dict[Value, Array]:
        """The row that each cell reaches by the skip connections alone, or −1.

        Each row is weighted by a power of two, which no rounding changes, and so its number is read at its cell.
        """
        numbers = np.arange(len(self.rows))
        plain = self._reach(np.ones(len(numbers)), is_cut=True)
        owners = {lookup: np.zeros(size.shape) for lookup, size in plain.items()}
        unit = 1
        while unit < len(numbers):
            weighted = self._reach(2.0 ** (numbers // unit % _BASE - _BASE // 2), is_cut=True)
            with np.errstate(all="ignore"):
                for lookup, size in weighted.items():
                    digit = np.log2(size / plain[lookup]) + _BASE // 2
                    owners[lookup] += np.where(np.abs(digit - digit.round()) < 1e-3, digit.round() * unit, np.nan)
            unit *= _BASE
        is_known = {
            lookup: (plain[lookup] > 0) & (owner >= 0) & (owner < len(numbers)) for lookup, owner in owners.items()
        }
        return {lookup: np.where(is_known[lookup], owner, -1).astype(int) for lookup, owner in owners.items()}

    def moved(self, rows: Array | list[int], lookup: Value, cells: Array) -> float:
        """How far these rows move when the embeddings of these cells are replaced."""
        given = {each: embedded.detach() for each, embedded in self._embedded.items()}
        old = given[lookup]
        where = torch.from_numpy(np.ascontiguousarray(cells)).to(old.device).reshape(*old.shape[:-1], 1)
        given[lookup] = torch.where(where, noise(old, 1) * old.std(), old)
        after = replay(self._end, self._changes, given).reshape(-1, self._width)
        return distance(after[rows], self.rows.detach()[rows])


def _small(embedded: Tensor) -> Tensor:
    """Large embeddings saturate the softmax, and then a key that is not masked gets no gradient either."""
    size = float(embedded.square().mean().sqrt()) * embedded.shape[-1] ** 0.5
    return embedded / max(size, 1.0)


def _awake(weight: Tensor) -> Tensor:
    """A weight that starts at zero hides what goes through it."""
    return weight if weight.flatten()[:8].any() or weight.any() else 0.02 * noise(weight)
