"""Which tokens one position's logits are computed from."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from attnspec.paper.oracle import Array
from attnspec.parts.watched import MaskForm, Sight
from attnspec.watch.masks import find_mend, origin
from attnspec.watch.replay import Changes, Probe, grid_of
from attnspec.watch.values import Value, ancestors, descendants, is_attention, key_count, masks_of, token_lookups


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
    suspect = _least_masked(attentions, end)
    others = int(np.delete(seen, sample, axis=0).any(axis=1).sum())
    positions = np.flatnonzero(seen[sample]).tolist()
    sight = Sight(position, length, positions, others, attentions[0].place, origin(suspect), _mask_form(suspect))
    sight.is_along_the_batch = others > 0 and not np.delete(seen, position, axis=1).any()
    if sight.later or others:
        forbidden = np.ones_like(seen)
        forbidden[sample, : position + 1] = False
        sight.moved = probe.moved([row], tokens.lookup, tokens.upright(forbidden))
    if sight.later and not others:
        sight.mend = find_mend(attentions, is_causal_with)
    return sight


def _triangles(attention: Value) -> list[Tensor]:
    """Its square masks that tell the first query from the last."""
    squares = [mask.tensor for mask in masks_of(attention) if len(mask.shape) > 1 and mask.shape[-1] == mask.shape[-2]]
    return [square for square in squares if (square[..., 0, :] != square[..., -1, :]).any()]


def _mask_form(attention: Value) -> MaskForm:
    if attention.op == "scaled_dot_product_attention" and attention.argument(5, "is_causal"):
        return "triangle"
    if triangles := _triangles(attention):
        is_high = all((each[..., 0, 0] == each[..., 0, 1]).all() for each in triangles)
        return "high triangle" if is_high else "triangle"
    return "no triangle" if masks_of(attention) else "none"


def _least_masked(attentions: list[Value], end: Value) -> Value:
    """The first, which is a self-attention. Where all are, it is the first that has no triangle."""
    first = attentions[0]
    has_source = len(token_lookups(ancestors([end]))) > len(token_lookups(ancestors([first])))
    bare = [each for each in attentions if _mask_form(each) in ("none", "no triangle")]
    is_alike = all(key_count(each) == key_count(first) for each in attentions)
    return bare[0] if bare and is_alike and not has_source else first
