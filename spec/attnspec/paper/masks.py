"""Questions about a mask as a grid, which is True where a query may see a key."""

from typing import Literal, NamedTuple

import numpy as np

from attnspec.paper.oracle import Array, causal


class Triangle(NamedTuple):
    kind: Literal["inverse", "too wide", "too narrow", "flipped"]
    ahead: int = 0  # how far a query sees beyond its own position


def other_triangle(sees: Array) -> Triangle | None:
    """Which triangle a grid is, if it is one and is not the causal one. An empty grid is the inverse of a full one."""
    size = sees.shape[-1]
    if not sees.any():
        return Triangle("inverse")
    if sees.shape[-2] != size:
        return None
    if (sees == ~causal(size)).all():
        return Triangle("inverse")
    for ahead in range(-size + 1, size - 1):
        lower = np.tri(size, k=ahead, dtype=bool)
        if ahead and (sees == lower).all():
            return Triangle("too wide" if ahead > 0 else "too narrow", ahead)
        if (sees == lower.T).all():
            return Triangle("flipped")
    return None


class Window(NamedTuple):
    """How many keys a query sees on each side of its own position."""

    behind: int
    ahead: int


def window_of(sees: Array) -> Window | None:
    """If the grid is a band around the diagonal that leaves out some of the past."""
    queries, keys = sees.shape[-2:]
    back = np.subtract.outer(np.arange(queries), np.arange(keys))
    seen = back[sees[0, 0]]
    behind, ahead = int(seen.max(initial=0)), -int(seen.min(initial=0))
    is_a_band = queries == keys and (sees == ((-ahead <= back) & (back <= behind))).all()
    return Window(behind, ahead) if is_a_band and behind < queries - 1 else None


def is_window(sees: Array) -> bool:
    """Whether each query sees the keys within some distance, on both sides or in the past alone, and not all keys."""
    queries, keys = sees.shape[-2:]
    distance = np.abs(np.subtract.outer(np.arange(queries), np.arange(keys)))
    band = distance <= distance[sees[0, 0]].max(initial=0)
    if band.all() or band.sum() <= queries or other_triangle(sees):
        return False
    return bool((sees == band).all() or (sees == band & np.tri(queries, keys, dtype=bool)).all())


def is_sparse(sees: Array) -> bool:
    """Whether it has the regular form of a strided, blocked or global mask, which no slip gives.

    It is the same for every sample. A query sees itself and some others, but not all that a plain mask would show.
    Either it sees only the past, or any two positions see each other or neither does. Or it sees every
    position but its own.
    """
    size = sees.shape[-1]
    own, order = np.eye(size, dtype=bool), causal(size)
    if sees.shape[-2] == size > 2 and (sees != own).all():
        return True
    if sees.shape[-2] != size or (sees != sees[0]).any() or not sees[..., own].all() or not sees[..., ~own].any():
        return False
    if sees[..., ~order].any():
        return bool((sees == sees.swapaxes(-1, -2)).all() and not sees.all())
    return not sees[..., order].all()


def is_borrowed(sees: Array, allowed: Array) -> bool:
    """Whether every head has the grid of some sample, be it its own or not."""
    return bool((sees[:, :, None] == allowed[:, 0]).all((-1, -2)).any(-1).all())


def is_causal_or_padding(allows: Array, keep: Array) -> bool:
    """Whether, for the real queries, a (B, L, L) mask is the causal one, a padding mask, or both together."""
    order, real_keys = causal(keep.shape[1]), keep[:, None, :]
    return any((allows == mask)[keep].all() for mask in (order, real_keys, order & real_keys))
