"""Find each step at which B parts from A, once.

A value of B is *lost* if neither it nor anything on some way from it to the output is among A's values. The first lost
step that has the weights of a step of A, and does the same with them, is a point where the two should agree. From there
both tapes are followed back while their steps do the same. What is left is a parting. B is then given A's values, and
what follows is judged afresh.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice, permutations, product
from typing import Literal, NamedTuple

from torch import Tensor

from attnspec.comparison.layouts import Layout, distance, laid_out, ranked
from attnspec.comparison.matching import Matching
from attnspec.comparison.steps import behind, core, depths, is_idle, is_move, weights_of
from attnspec.trace.errors import Unreadable
from attnspec.trace.graph import dominators, is_dense
from attnspec.trace.tape import Node

MOST_ROUNDS = 64
_MOST_TRIED = 12  # of A's steps for one of B's, and of the layouts of a step's operands
_LONGEST_STRETCH = 10


class Link(NamedTuple):
    """A value of each, which should be equal."""

    a: Node
    b: Node
    layout: Layout

    @property
    def expected(self) -> Tensor:
        return laid_out(self.a.value, self.layout).to(self.b.value.dtype)


@dataclass
class Parting:
    """`kind` says whether B computes other numbers, has the same in another order, or takes another of A's values."""

    kind: Literal["computed", "rearranged", "taken"]
    link: Link
    observed: Tensor  # what B makes of A's values
    steps_a: list[Node]  # that lead to the link's value, and whose results the other does not have
    steps_b: list[Node]
    readers: tuple[Node, Node] | None  # the steps of A and B that read the value; None for an output
    taken: Node | None = None  # the value of A that B has in its place
    given: dict[Node, Tensor] = field(default_factory=dict)  # the values of A that B's steps were given
    trail: list[tuple[Link, Tensor]] = field(default_factory=list)  # the links after it, each with B's value
    inputs: list[Tensor] = field(default_factory=list)  # B's values that all of it is computed from, the nearest first

    @property
    def is_repeated(self) -> bool:
        """Whether B has done already what the step that reads the value does."""
        return bool(self.taken and self.readers and core(self.taken) is self.readers[0])

    @property
    def error(self) -> float:
        return distance(self.observed, self.link.expected)


class Alignment:
    def __init__(self, matching: Matching, outputs: list[Link]) -> None:
        self.matching, self.outputs = matching, outputs
        self.partings: list[Parting] = []
        self.stopped: str | None = None  # why the end was not reached
        self._depths = depths(matching.a) | depths(matching.b)
        self._blamed: set[Node] = set()
        self._lost: set[Node] = set()
        self._unmatched: set[Node] = set()  # the same of A
        self._fixes: dict[Node, Tensor] = {}
        self._followed: set[tuple[Node, Node]] = set()
        try:
            for _ in range(MOST_ROUNDS):
                if not self._next_round():
                    return
            self.stopped = f"they part at over {MOST_ROUNDS} points"
        except Unreadable as error:
            self.stopped = str(error)

    def _next_round(self) -> bool:
        matching, found = self.matching, self.matching.found_in_b()
        lost = behind((link.b for link in self.outputs), lambda node: node not in matching.right)
        unmatched = behind((link.a for link in self.outputs), lambda node: node not in found)
        self._lost, self._unmatched, self._fixes = set(lost), set(unmatched), {}
        meeting = next(self._meetings(lost, unmatched), None)
        for link in [meeting] if meeting else self.outputs:
            self._follow(link, None, [])
        if meeting:
            matching.fix(self._fixes)
        return meeting is not None

    def _meetings(self, lost: list[Node], unmatched: list[Node]) -> Iterator[Link]:
        """Steps that do the same with the same weights. Those at the same depth come first."""
        for at_one_depth in (True, False):
            for b in filter(_weight_count, lost):
                alike = (a for a in unmatched if a.value.numel() == b.value.numel())
                alike = (a for a in alike if _weight_count(a) == _weight_count(b) and (a, b) not in self._followed)
                alike = (a for a in alike if (self._depths[a] == self._depths[b]) == at_one_depth)
                for a in islice(alike, _MOST_TRIED):
                    links = (Link(a, b, layout) for _, layout in ranked(a.value, self.matching.value(b)))
                    yield from (link for link in links if self._same_step(link))

    def _follow(self, link: Link, readers: tuple[Node, Node] | None, trail: list[tuple[Link, Tensor]]) -> None:
        """Go back from a link that does not hold, to the steps that are the cause."""
        matching, (a, b, _) = self.matching, link
        if (a, b) in self._followed or matching.agree(matching.value(b), link.expected):
            return
        self._followed.add((a, b))
        if b in self._lost or self._does_nothing_here(link):
            self._fixes[b] = link.expected
            operands = self._same_step(link) or self._same_stretch(link)
        elif not (operands := self._same_step(link) if is_idle(core(b)) else []):
            self._add(self._misread(link, readers), trail)
            return
        if not operands:
            parting, operands = self._miscomputed(link, readers)
            self._add(parting, trail)
        operands = [each for each in operands if not matching.agree(matching.value(each.b), each.expected)]
        # Where one operand is wrong, another may only be in an order that the weights make up for.
        for operand in [each for each in operands if not self._is_only_reordered(each)] or operands:
            self._follow(operand, (core(a), core(b)), [(link, matching.value(b)), *trail])

    def _does_nothing_here(self, link: Link) -> bool:
        """Whether B takes A's step, and it changes nothing in B and something in A."""
        a, b = core(link.a), core(link.b)
        if a.op != b.op or not is_idle(b) or is_idle(a):
            return False
        return any(all(map(self._may_hold, operands)) for operands in self._operand_choices(a, b))

    def _is_only_reordered(self, link: Link) -> bool:
        match = self.matching.matches.get(core(link.b))
        return link.b not in self._lost and match is not None and core(match.node) is core(link.a)

    def _add(self, parting: Parting | None, trail: list[tuple[Link, Tensor]]) -> None:
        if parting:
            parting.trail = trail
            parting.inputs = [self.matching.value(node) for node in _stretch_starts(parting.link.b)]
            self.partings.append(parting)

    def _operand_choices(self, a: Node, b: Node) -> list[list[Link]]:
        """The ways to pair the live operands of two steps, those under which B is nearest to A first."""
        if not a.live_parents or len(a.live_parents) != len(b.live_parents):
            return []
        choices: list[tuple[tuple[float, Link], ...]] = []
        for order in permutations(a.live_parents) if len(a.live_parents) == 2 else [a.live_parents]:
            pairs = zip(order, b.live_parents, strict=True)
            choices += islice(product(*(self._links(*pair) for pair in pairs)), _MOST_TRIED)
        choices.sort(key=lambda choice: sum(min(error, 1) for error, _ in choice))
        return [[link for _, link in choice] for choice in choices]

    def _links(self, a: Node, b: Node) -> list[tuple[float, Link]]:
        if a.value.is_complex() != b.value.is_complex():
            return []
        return [(error, Link(a, b, layout)) for error, layout in ranked(a.value, self.matching.value(b))]

    def _result(self, operands: list[Link], end: Node) -> Tensor:
        return self.matching.replayed({link.b: link.expected for link in operands}, end)

    def _same_step(self, link: Link) -> list[Link]:
        """The operands of the last step of each, if B's gives A's result when it is given A's operands."""
        choices = self._operand_choices(core(link.a), core(link.b))
        return next((c for c in choices if self.matching.agree(self._result(c, link.b), link.expected)), [])

    def _same_stretch(self, link: Link) -> list[Link]:
        """The same for several steps with one input, as when one side writes a norm out and the other does not."""
        starts_a, starts_b = (_stretch_starts(core(node)) for node in link[:2])
        for a, b in product(starts_a, starts_b):
            if self._depths[a] == self._depths[link.a] and self._depths[b] == self._depths[link.b]:
                for _, start in self._links(a, b)[:2]:
                    if self.matching.agree(self._result([start], link.b), link.expected):
                        return [start]
        return []

    def _miscomputed(self, link: Link, readers: tuple[Node, Node] | None) -> tuple[Parting | None, list[Link]]:
        """The parting at a lost value, and the links before it if the steps correspond all the same."""
        matching, a, b = self.matching, core(link.a), core(link.b)
        for _, inner in self._links(a, b) if (a, b) != link[:2] else ():
            if operands := self._same_step(inner):
                moves_a, moves_b = matching.a.between([a], [link.a]), matching.b.between([b], [link.b])
                observed = self._result(operands, link.b)
                return Parting("rearranged", link, observed, moves_a, moves_b, readers), operands
        if a.op == b.op or (is_dense(a) and is_dense(b)):
            for operands in self._operand_choices(a, b):
                if all(map(self._may_hold, operands)):
                    self._blamed.add(b)
                    given = {operand.b: operand.expected for operand in operands}
                    observed = matching.replayed(given, link.b)
                    return Parting("computed", link, observed, [a], [b], readers, given=given), operands
        steps = behind([link.b], self._lost.__contains__)
        firsts = [step for step in steps if self._lost.isdisjoint(step.live_parents) and step not in self._blamed]
        self._blamed.update(firsts)
        if not firsts:  # it only follows from what is known
            return None, []
        own = [step for step in steps if any(map(step.follows, firsts))]
        steps_a = behind([link.a], self._unmatched.__contains__)
        return Parting("computed", link, matching.value(link.b), steps_a, own, readers), []

    def _may_hold(self, link: Link) -> bool:
        """Whether it holds, or both of its values are without a match so far."""
        is_open = link.b in self._lost and link.a in self._unmatched
        return is_open or self.matching.agree(self.matching.value(link.b), link.expected)

    def _misread(self, link: Link, readers: tuple[Node, Node] | None) -> Parting:
        """B's value is made of A's numbers, but is not the one that belongs here."""
        matching, source = self.matching, link.b
        while source not in matching.matches and is_move(source):
            source = source.live_parents[0]
        taken = matching.matches[source].node if source in matching.matches else None
        observed = matching.value(link.b)
        moves_a, moves_b = behind([link.a], is_move), behind([link.b], is_move)
        if taken and any(core(taken) is core(node) for node in (link.a, *moves_a, *_sources(moves_a))):
            return Parting("rearranged", link, observed, moves_a, moves_b, readers)
        has_it_too = any(match.node is core(link.a) for match in matching.matches.values())
        between = matching.a.between([taken], [link.a]) if taken and not has_it_too else []
        skipped = [step for step in between if not is_idle(step)]
        return Parting("taken", link, observed, skipped, [], readers, taken)


def _stretch_starts(node: Node) -> list[Node]:
    """The nearest few values that every path to this one passes through."""
    return list(islice(dominators(node.live_parents), _LONGEST_STRETCH))


def _sources(moves: list[Node]) -> list[Node]:
    return [parent for move in moves for parent in move.live_parents]


def _weight_count(node: Node) -> int:
    """The size of the largest weight that a step takes, if it has a live operand too."""
    count = max((weight.value.numel() for weight in weights_of(node)), default=0)
    return count if count > 1 and node.live_parents else 0
