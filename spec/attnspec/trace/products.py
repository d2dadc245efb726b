"""Read any product of two live values, however it is spelt and laid out, as groups of matrices."""

from dataclasses import dataclass
from math import prod

import numpy as np

from attnspec.paper.oracle import Array
from attnspec.trace.errors import Mismatch, Unreadable
from attnspec.trace.graph import TOTALS, is_dense, upstream
from attnspec.trace.tape import Node


@dataclass
class Contraction:
    """A product as (G, M, C) × (G, N, C) → (G, M, N). The arrays hold flat positions in each of the three values."""

    left: Node
    right: Node
    in_left: Array
    in_right: Array
    in_result: Array

    def swapped(self) -> "Contraction":
        return Contraction(self.right, self.left, self.in_right, self.in_left, self.in_result.swapaxes(1, 2))


def contraction(node: Node) -> Contraction:
    left, right = (node.live_parents[0] if node.op in TOTALS else node).live_parents[-2:]
    *factors, result = subscripts(node, len(left.shape), len(right.shape))
    a, b = _long_axes(factors[0], left), _long_axes(factors[1], right)
    size = a | b
    out = [axis for axis in result if axis in size]
    groups = [axis for axis in out if axis in a and axis in b]
    rows, columns = [axis for axis in out if axis not in b], [axis for axis in out if axis not in a]
    summed = [axis for axis in a if axis not in out]

    is_summed_alike = set(summed) == set(b) - set(out)
    if not is_summed_alike and _holds_weights([left, right]):
        raise Mismatch(node.place, "the weights and V are each summed over the keys on their own, and not together")
    if not is_summed_alike or prod(size[axis] for axis in out) != node.value.numel():
        raise _not_plain(node)

    def positions(axes: list[str], *sides: list[str]) -> Array:
        flat = np.arange(prod(size[axis] for axis in axes)).reshape([size[axis] for axis in axes])
        ordered = flat.transpose([axes.index(axis) for side in sides for axis in side])
        return ordered.reshape([prod(size[axis] for axis in side) for side in sides])

    in_left, in_right = positions(list(a), groups, rows, summed), positions(list(b), groups, columns, summed)
    return Contraction(left, right, in_left, in_right, positions(out, groups, rows, columns))


def _long_axes(labels: str, factor: Node) -> dict[str, int]:
    """The size of each axis. One of size 1 is broadcast, so it is as if the factor did not have it."""
    return {label: size for label, size in zip(labels, factor.shape, strict=True) if size > 1}


def _holds_weights(factors: list[Node]) -> bool:
    return any(node.op == "softmax" for node in upstream(factors, lambda node: node.op == "softmax" or is_dense(node)))


def _not_plain(node: Node) -> Unreadable:
    return Unreadable(f"the product at {node.place.cited} is no plain matrix product")


def subscripts(node: Node, left: int, right: int) -> list[str]:
    """The two factors and the result in einsum's notation, with no ellipsis. `left` and `right` count their axes."""
    if node.op in TOTALS:
        labels = "abcdefgh"[: max(left, right)]
        axis = node.kwargs.get("dim", node.kwargs.get("axis", node.args[-1]))
        if not isinstance(axis, int):
            raise _not_plain(node)
        return [labels[-left:], labels[-right:], labels.replace(labels[axis], "")]
    equation = str(node.args[0]) if node.op == "einsum" else "...mc,...cn->...mn"
    terms = equation.replace(" ", "").replace("->", ",").split(",")
    if len(terms) != 3 or min(left, right) < 2 or node.op in ("linear", "conv1d", "tensordot"):
        raise _not_plain(node)
    hidden = [rank - len(term.replace("...", "")) for term, rank in zip(terms, (left, right), strict=False)]
    return [term.replace("...", "012345"[6 - n :]) for term, n in zip(terms, (*hidden, max(hidden)), strict=True)]
