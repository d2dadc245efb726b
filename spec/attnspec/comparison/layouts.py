"""Compare two tensors that may hold the same numbers with their axes in another order, merged or split."""

from functools import lru_cache
from itertools import accumulate, permutations
from math import inf, prod
from operator import mul

import torch
from torch import Tensor

from attnspec.paper import tolerance

Shape = tuple[int, ...]
Layout = Tensor  # in the shape of B's value, the flat position of each of its numbers in A's
HIDDEN = -5e3  # a number below this stands for −∞
_MARK = 8.0  # takes the place of what is not finite. It is of the size of ordinary numbers, so it drowns none
_MOST_AXES = 6


def plain(value: Tensor) -> Tensor:
    """With one number for −∞, −1e9 and −1e4, which hide a key equally well, and another for NaN and ∞."""
    if value.is_complex():
        value = value.real + 2 * value.imag
    value = value.detach().float().nan_to_num(_MARK, _MARK, -_MARK)
    return value.masked_fill(value < HIDDEN, -_MARK)


def distance(observed: Tensor, expected: Tensor) -> float:
    """The worst row's error, as everywhere."""
    if observed.shape != expected.shape:
        return inf
    if torch.equal(observed, expected):
        return 0.0
    return tolerance.error(*(torch.atleast_1d(plain(value)).numpy() for value in (observed, expected)))


def laid_out(value: Tensor, layout: Layout) -> Tensor:
    return value.reshape(-1)[layout]


def ranked(a: Tensor, b: Tensor) -> list[tuple[float, Layout]]:
    """Each way to read A's value in B's shape, with B's distance from it, the nearest first."""
    found = [(distance(b, laid_out(a, layout)), layout) for layout in layouts(tuple(a.shape), tuple(b.shape))]
    return sorted(found, key=lambda each: each[0])


@lru_cache(maxsize=256)
def layouts(a: Shape, b: Shape) -> list[Layout]:
    """The sizes of the inputs all differ, so few orders of the axes fit. Equal shapes are taken to mean equal axes."""
    if prod(a) != prod(b):
        return []
    flat, long_a, long_b = torch.arange(prod(a), dtype=torch.int32), _long(a), _long(b)
    found = []
    if long_a != long_b:
        found += [flat.view(long_a).permute(order).reshape(b) for order in _orders(long_a, long_b)]
        for order in _orders(long_b, long_a):
            back = [order.index(axis) for axis in range(len(order))]
            found.append(flat.view([long_b[axis] for axis in order]).permute(back).reshape(b))
    return list({layout.numpy().tobytes(): layout.contiguous() for layout in found}.values()) or [flat.view(b)]


def _long(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _orders(shape: Shape, goal: Shape) -> list[Shape]:
    """The orders of a shape's axes from which merging neighbours gives the goal."""
    if len(shape) > _MOST_AXES:
        return []
    cuts = set(accumulate(goal, mul))
    every = permutations(range(len(shape)))
    return [order for order in every if cuts <= set(accumulate((shape[axis] for axis in order), mul))]
