"""Which tokens one position's logits are computed from."""

from dataclasses import dataclass

import numpy as np

from attnspec.paper.oracle import Array
from attnspec.parts.watched import Sight
from attnspec.watch.masks import find_mend, origin
from attnspec.watch.replay import Changes, Probe, grid_of
from attnspec.watch.values import Value, ancestors, descendants, is_attention, key_count, masks_of


@dataclass
class Sequence:
    """The tokens of one lookup, and which of their axes is time."""

    lookup: Value
    time: int

    def upright(self, grid: Array) -> Array:
        """From the lookup's layout to (batch, time), or back."""
        return grid if self.time == 1 else grid.T

    @property
    def ids(self) -> Array:
        return self.upright(grid_of(self.lookup))


def attentions_after(lookup: Value, end: Value) -> list[Value]:
    return list(filter(is_attention, descendants(lookup, ancestors([end]))))


def observe_sight(probe: Probe, end: Value, tokens: Sequence, row: int, cell: tuple[int, int], length: int) -> Sight:
    """`row` of `end` belongs to `cell`, which is a sample and a position."""
    sample, position = cell

    def seen_in(probe: Probe) -> Array:
        return tokens.upright(probe.seen_by([row])[tokens.lookup])

    def is_causal_with(changes: Changes) -> bool:
        seen = seen_in(Probe(end, [tokens.lookup], changes))[sample]
        return not seen[position + 1 :].any() and (position == 0 or seen[:position].any())

    seen, attentions = seen_in(probe), attentions_after(tokens.lookup, end)
    suspect = _least_masked(attentions, tokens)
    others = int(np.delete(seen, sample, axis=0).any(axis=1).sum())
    positions = np.flatnonzero(seen[sample]).tolist()
    sight = Sight(position, length, positions, others, attentions[0].place, origin(suspect), bool(masks_of(suspect)))
    sight.has_triangle = _has_triangle(suspect)
    sight.is_along_the_batch = others > 0 and not np.delete(seen, position, axis=1).any()
    if sight.later or others:
        forbidden = np.ones_like(seen)
        forbidden[sample, : position + 1] = False
        sight.moved = probe.moved([row], tokens.lookup, tokens.upright(forbidden))
    if sight.later and not others:
        sight.mend = find_mend(attentions, is_causal_with)
    return sight


def _has_triangle(attention: Value) -> bool:
    """Whether a square mask hides from its first query some key that it shows to its last."""
    squares = [mask.tensor for mask in masks_of(attention) if len(mask.shape) > 1 and mask.shape[-1] == mask.shape[-2]]
    is_built_in = attention.op == "scaled_dot_product_attention" and attention.argument(5, "is_causal")
    return bool(is_built_in) or any((square[..., 0, :] != square[..., -1, :]).any() for square in squares)


def _least_masked(attentions: list[Value], tokens: Sequence) -> Value:
    """The first self-attention, unless it has a triangle and one of its kind has none."""
    first = attentions[0]
    alike = [each for each in attentions if key_count(each) == tokens.ids.shape[1] and each.op == first.op]
    has_no_source = len(alike) == len(attentions)
    bare = [each for each in alike if not _has_triangle(each)]
    return bare[0] if bare and has_no_source else first
