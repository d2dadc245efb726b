"""Measure what positions do to Q, K or V, by giving every position the same vector after the linear map."""

from collections.abc import Callable
from functools import cache
from typing import Literal

import numpy as np
import torch

from attnspec.observe.sites import Site
from attnspec.paper.oracle import Array
from attnspec.paper.tolerance import close
from attnspec.parts.projections import Projection
from attnspec.parts.rotary import TABLE_ROUNDING, Table, Turn, TurnPlaces
from attnspec.subject import Place
from attnspec.trace.graph import array
from attnspec.trace.tape import Node, tensors_in
from attnspec.trace.vocabulary import MOVES, SUMS

_FEW = 2  # how many measurements are made of all heads
_SPARE = 6  # the first head gets so many more than it has features, so that its matrices are well determined
_MOST_POSITIONS = 64

TableOf = Callable[[Node], Table]  # gives the table that a step multiplies by


class RotationSteps:
    """The `steps` from the results of a linear map, `starts`, to Q, K or V."""

    def __init__(self, site: Site, index: int, starts: list[Node], steps: list[Node]) -> None:
        self.site, self.index, self.starts, self.steps = site, index, starts, steps
        self.products = [node for node in steps if any(c.real and c.value.numel() > 1 for c in node.constants)]

    def turn(self, projection: Projection, factor: float, table_of: TableOf) -> Turn | None:
        """The rotation that these steps make, right or wrong. None if they are no rotation."""
        if projection.is_plain or not projection.is_linear or not self.products or (projection.positions < 0).any():
            return None
        measure = self._measurer()
        vectors = np.array([measure(seed) for seed in range(_FEW)])
        if not (along := _turning_axis(vectors, projection.image_of_ones)):
            return None

        def first_head() -> Array:
            """Many measurements of the first head, which layers that turn alike share."""
            known, key = self.site.graph.located, ("turn", vectors[:, 0, 0].tobytes())
            if key not in known:
                seeds = range(vectors.shape[-1] + _SPARE)
                known[key] = [np.array([measure(seed)[0, 0, :_MOST_POSITIONS] for seed in seeds])]
            return known[key][0]

        return Turn(
            places=self._places(projection.places.change_asked),
            along=along,
            vectors=vectors,
            first_head=first_head,
            factor=factor,
            is_learned=any(constant.tracked for node in self.products for constant in node.constants),
            table=cache(lambda: table_of(self.products[0])),
        )

    def _measurer(self) -> Callable[[int], Array]:
        """A function from a seed to the turned vectors, less any offset, for one random input at every position."""
        site, operand = self.site, self.site.rows[self.index]
        uniform = site.replay(site.new_sources(lambda zeros: zeros + np.cos(np.arange(zeros.shape[2]))), self.starts)
        shapes = [_shape_of_what_varies(array(value)) for value in uniform]
        (offset,) = site.read({node: torch.zeros_like(node.value) for node in self.starts}, operand)

        def measure(seed: int) -> Array:
            random = np.random.default_rng(seed)
            drawn = (
                np.broadcast_to(random.standard_normal(s), n.shape) for n, s in zip(self.starts, shapes, strict=True)
            )
            given = {n: torch.tensor(x, dtype=n.value.dtype) for n, x in zip(self.starts, drawn, strict=True)}
            vectors: Array = site.read(given, operand)[0] - offset
            return vectors

        return measure

    def _places(self, asked: Place) -> TurnPlaces:
        first = self.products[0]
        call = asked if asked.file else first.place
        joins = (node for node in self.steps if node.op in ("cat", "stack", "flip", "roll", "index_select"))
        swaps = [node for node in joins if self._only_one_term_reads(node)]
        sums = [node for node in self.steps if node.op in SUMS and len(node.live_parents) == 2]
        # Of two sums, the first is a·cos − b·sin and the second a·sin + b·cos.
        wrong_sum = sums[-1:] if all(node.op == "sub" for node in sums) else sums[:1]
        return TurnPlaces(
            call=call,
            beside=lambda: self._beside_the_other() or call,
            swap=swaps[-1].place if swaps else None,
            sum=(wrong_sum or [first])[0].place,
        )

    def _only_one_term_reads(self, node: Node) -> bool:
        return {product.follows(node) for product in self.products} == {True, False}

    def _beside_the_other(self) -> Place | None:
        """The line in a helper that is handed both Q and K, if that helper turns this one and not the other."""
        site, first = self.site, self.products[0]
        others, line = site.rows[1 - self.index].nodes, first.place
        for call in first.call.chain():
            if call is site.call:
                break
            given = (n for tensor in tensors_in(list(call.arguments.values())) for n in site.graph.tape.known(tensor))
            for node in (n for n in given if n.roots and not first.follows(n) and others[0].follows(n)):
                work = (step for step in site.graph.live if step.follows(node) and call in step.call.chain())
                return line if all(step.op in MOVES for step in work) else None
            line = call.made_at
        return None


def _shape_of_what_varies(values: Array) -> tuple[int, ...]:
    return tuple(size if _varies(values, axis) else 1 for axis, size in enumerate(values.shape))


def _varies(values: Array, axis: int) -> bool:
    return bool(values.size) and not close(values, np.broadcast_to(values.take([0], axis), values.shape))


def _turning_axis(vectors: Array, image_of_ones: Array) -> Literal["positions", "heads", "samples"] | None:
    """The axis along which the vectors change direction. A gain for each position, head or feature turns nothing."""
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    if _varies(vectors / np.where(lengths, lengths, 1), axis=3):
        return "positions"
    first, lengths = image_of_ones[0, 0, 0], np.linalg.norm(image_of_ones, axis=-1)
    if not close(np.abs(first), abs(first[0])) or not close(lengths, lengths[0, 0, 0], TABLE_ROUNDING):
        return None
    if _varies(image_of_ones, axis=1):
        return "heads"
    return "samples" if _varies(image_of_ones, axis=0) else None
