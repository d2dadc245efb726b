"""Straight-through estimators: a step function's value, given the gradient of its argument on purpose."""

from collections.abc import Collection, Iterator
from itertools import permutations
from typing import NamedTuple

from attnspec.trace.tape import Node
from attnspec.trace.vocabulary import SUMS

_STEPS = ("round", "floor", "ceil", "trunc", "sign", "sgn", "heaviside", "bernoulli")
_DEPTH = 3  # as in `hard - soft.detach() + soft`


class _Term(NamedTuple):
    value: Node
    sign: int
    cuts: tuple[Node, ...]  # between it and the sum


def straight_through(nodes: list[Node], cuts: Collection[Node]) -> list[Node]:
    """The cuts in sums like `a + (b - a).detach()`, where b is made from a by rounding, comparing or choosing.

    Also those in a factor whose value is always 1.
    """
    steps = [node for node in nodes if node.op in _STEPS or not node.real]
    found: list[Node] = []
    for total in (node for node in nodes if node.op in SUMS and node.tracked):
        found += _estimating_cuts(list(_terms(total, cuts, 1, (), _DEPTH)), steps)
    return found + [cut for node in nodes if _is_a_unit_factor(node) for cut in _cuts_near(node, cuts, _DEPTH)]


def _is_a_unit_factor(node: Node) -> bool:
    """Whether it is 1 and has a gradient, as `w / w.detach()` has. An expert that was not chosen may get 0."""
    if not node.tracked or node.op not in SUMS | {"div"}:
        return False
    is_one = (node.value - 1).abs() < 1e-3
    return bool(is_one.any() and (is_one | (node.value == 0)).all())


def _cuts_near(node: Node, cuts: Collection[Node], depth: int) -> Iterator[Node]:
    for parent in node.parents if depth else ():
        yield from [parent] if parent in cuts else _cuts_near(parent, cuts, depth - 1)


def _estimating_cuts(terms: list[_Term], steps: list[Node]) -> Iterator[Node]:
    """The cuts of a sum in which a term is added, and taken away behind a cut. `steps` round, compare or choose."""
    for added, taken in permutations(terms, 2):
        cancels = added.value is taken.value and (added.sign, taken.sign) == (1, -1)
        if cancels and taken.cuts and not added.cuts:
            made = [step for step in steps if step.follows(added.value) and step is not added.value]
            hard = [term for term in terms if term.value.op not in SUMS and any(map(term.value.follows, made))]
            yield from (cut for term in hard for cut in (*term.cuts, *taken.cuts))


def _terms(node: Node, cuts: Collection[Node], sign: int, way: tuple[Node, ...], depth: int) -> Iterator[_Term]:
    """What a sum is made of."""
    signs = {"add": (1, 1), "sub": (1, -1), "neg": (-1,), "detach": (1,)}.get(node.op, ())
    if depth and len(signs) == len(node.parents):
        way = (*way, node) if node in cuts else way
        for parent, factor in zip(node.parents, signs, strict=True):
            yield _Term(parent, sign * factor, way)
            yield from _terms(parent, cuts, sign * factor, way, depth - 1)
