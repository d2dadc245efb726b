"""Run B's tape beside A's, and find for each of B's values one of A's that holds the same numbers."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from attnspec.comparison.layouts import HIDDEN, Layout, distance, laid_out, plain, ranked
from attnspec.comparison.steps import is_move
from attnspec.paper.tolerance import TOLERANCE
from attnspec.trace.errors import Unreadable
from attnspec.trace.tape import Node, Tape


class Match(NamedTuple):
    node: Node  # of A
    error: float
    layout: Layout | None = None  # None if the numbers are in an order that no change of axes gives


class Matching:
    """B goes on from A's value wherever they match, so rounding does not pile up from stage to stage."""

    def __init__(self, a: Tape, b: Tape, tolerance: float) -> None:
        self.a, self.b, self.tolerance = a, b, tolerance
        self.matches: dict[Node, Match] = {}
        self.right: set[Node] = set()  # B's values that match, and rearrangements of those
        self._values: dict[Node, Tensor] = {}  # B's, where they are not the recorded ones
        self._fixed: set[Node] = set()
        self._by_count: dict[int, list[tuple[float, Node]]] = defaultdict(list)
        for node in a.nodes:
            if node.roots:
                self._by_count[node.value.numel()].append((_size(node.value), node))
        self._sweep({}, everything=True)

    def value(self, node: Node) -> Tensor:
        """What one of B's values is now."""
        return self._values.get(node, node.value)

    def agree(self, observed: Tensor, expected: Tensor) -> bool:
        return distance(observed, expected) <= self.tolerance

    def fix(self, values: Mapping[Node, Tensor]) -> None:
        """Give these of B's values A's numbers for good, and run what follows them again."""
        self._fixed.update(values)
        self._sweep(values)

    def replayed(self, given: Mapping[Node, Tensor], end: Node) -> Tensor:
        """What one of B's values would now be, with these put in."""
        values = dict(given)
        for node in self.b.between(given, [end]):
            values[node] = _again(node, values, self._values)
        return values.get(end, self.value(end))

    def found_in_b(self) -> set[Node]:
        """A's values that B has too, with the rearrangements of those."""
        found = {match.node for match in self.matches.values()}
        for node in reversed(self.a.nodes):
            if node in found and is_move(node) and node.value.numel() >= node.live_parents[0].value.numel():
                found.update(node.live_parents)
        for node in self.a.nodes:
            if is_move(node) and found.issuperset(node.live_parents):
                found.add(node)
        return found

    def _sweep(self, given: Mapping[Node, Tensor], everything: bool = False) -> None:
        self._values.update(given)
        changed = set(given)
        for node in self.b.nodes:
            if node not in self._fixed and not changed.isdisjoint(node.parents):
                value = _again(node, {}, self._values)
                if not torch.equal(value, self.value(node)):
                    self._values[node] = value
                    changed.add(node)
            if node.roots and (everything or node in changed or is_move(node)) and self._look_up(node):
                changed.add(node)

    def _look_up(self, node: Node) -> bool:
        """Whether the value was replaced by A's."""
        self.matches.pop(node, None)
        self.right.discard(node)
        if is_move(node) and self.right.issuperset(node.live_parents):
            self.right.add(node)
            return False
        value = self.value(node)
        if not (match := self._match(value)):
            return False
        self.matches[node] = match
        self.right.add(node)
        if not match.error or match.layout is None or value.is_complex() or match.node.value.is_complex():
            return False
        theirs = laid_out(match.node.value, match.layout).to(value.dtype)
        self._values[node] = torch.where((theirs > HIDDEN) & (value > HIDDEN), theirs, value).contiguous()
        return True

    def _match(self, value: Tensor) -> Match | None:
        size, best = _size(value), None
        near = [n for its, n in self._by_count[value.numel()] if abs(its - size) <= 2 * self.tolerance * its]
        for node in near:
            error, layout = ranked(node.value, value)[0]
            if error <= self.tolerance and (best is None or error < best.error / 2):
                best = Match(node, error, layout)
            if not error:
                break
        if best or self.tolerance > TOLERANCE:  # at half precision any two sorted values look alike
            return best
        for node in near:
            if (error := distance(_sorted(value), _sorted(node.value))) <= self.tolerance / 8:
                return Match(node, error)
        return None


def _size(value: Tensor) -> float:
    return float(torch.linalg.vector_norm(plain(value), dtype=torch.float64))


def _sorted(value: Tensor) -> Tensor:
    return plain(value).flatten().sort().values


def _again(node: Node, first: Mapping[Node, Tensor], second: Mapping[Node, Tensor]) -> Tensor:
    try:
        return node.again(lambda parent: first.get(parent, second.get(parent, parent.value))).contiguous()
    except (RuntimeError, IndexError) as error:  # such as a size that was recorded for another choice of experts
        raise Unreadable(f"the step at {node.place.cited} cannot be run on A's values") from error
