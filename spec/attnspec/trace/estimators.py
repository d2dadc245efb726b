"""Straight-through estimators: a step function's value, given the gradient of its argument on purpose."""

from collections.abc import Collection, Iterator
from itertools import permutations

from attnspec.trace.tape import Node

_STEPS = ("round", "floor", "ceil", "trunc", "sign", "sgn", "heaviside", "bernoulli")
_DEPTH = 3  # as in `hard - soft.detach() + soft`


def straight_through(nodes: list[Node], cuts: Collection[Node]) -> list[Node]:
    """The cuts in sums like `a + (b - a).detach()`, where b is made from a by rounding, comparing or choosing."""
    steps = [node for node in nodes if node.op in _STEPS or not node.real]
    found: list[Node] = []
    for total in (node for node in nodes if node.op in ("add", "sub") and node.tracked):
        terms = list(_terms(total, cuts, 1, (), _DEPTH))
        for (soft, sign, own), (other, other_sign, cancelling) in permutations(terms, 2):
            if soft is other and (sign, other_sign) == (1, -1) and cancelling and not own:
                made = [step for step in steps if step.follows(soft) and step is not soft]
                hard = [way for term, _, way in terms if term.op not in ("add", "sub") and any(map(term.follows, made))]
                found += [cut for way in hard for cut in (*way, *cancelling)]
    return found


def _terms(
    node: Node, cuts: Collection[Node], sign: int, way: tuple[Node, ...], depth: int
) -> Iterator[tuple[Node, int, tuple[Node, ...]]]:
    """What a sum is made of: each value with its sign, and the cuts between it and the sum."""
    signs = {"add": (1, 1), "sub": (1, -1), "neg": (-1,), "detach": (1,), "data": (1,)}.get(node.op, ())
    if depth and len(signs) == len(node.parents):
        way += (node,) * (node in cuts)
        for parent, factor in zip(node.parents, signs, strict=True):
            yield parent, sign * factor, way
            yield from _terms(parent, cuts, sign * factor, way, depth - 1)
