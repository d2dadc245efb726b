"""The line of each side at which a parting can be mended."""

from collections.abc import Iterable
from functools import cached_property

import torch
from torch import Tensor

from attnspec.comparison.alignment import Parting
from attnspec.comparison.matching import Matching
from attnspec.comparison.sides import Side
from attnspec.comparison.steps import behind, core, is_move, leaves, weights_of
from attnspec.observe.constructor_lines import factor_set_at
from attnspec.observe.members import stored_at
from attnspec.subject import Place
from attnspec.trace.frames import Call, common
from attnspec.trace.graph import is_dense
from attnspec.trace.origins import Formula, origin
from attnspec.trace.tape import Node, Tape
from attnspec.trace.vocabulary import FILLS, REARRANGEMENTS, SCALINGS


class Constants:
    """What one side computes without its input, in a run or when it is built."""

    def __init__(self, side: Side, tape: Tape) -> None:
        self.side, self.tape = side, tape

    @cached_property
    def _nodes(self) -> list[Node]:
        return [n for n in (*self.tape.nodes, *self.side.construction.nodes) if not n.roots and not n.learned]

    def has(self, node: Node) -> bool:
        """One mask may equal another by chance, so it must also be made by the same operation."""
        return any((node.real or own.op == node.op) and _is_equal(node.value, own.value) for own in self._nodes)

    def tables_of(self, step: Node) -> list[Node]:
        """With those that are kept as frozen parameters."""
        weights = set(map(id, self.side.weights.values()))
        frozen = [c for c in weights_of(step) if all(id(leaf.tensor) not in weights for leaf in leaves(c))]
        return tables_of(step) + frozen

    def made_at(self, constant: Node, others: "Constants") -> Place | None:
        """The first step towards a constant whose result the other side does not have."""
        steps = behind([constant], lambda node: not node.roots and not others.has(node), constants=True)
        if not steps:
            return None
        first = next((step for step in steps if step.op == "leaf" and step.value.numel() > 1), None)
        return self.stored_at(first, others) if first else _first_computed(steps).place

    def maker(self, leaf: Node) -> Node | None:
        """The constructor's step that made a tensor which a run only reads."""
        steps = reversed(self.side.construction.nodes) if leaf.op == "leaf" else ()
        return next((step for step in steps if _is_equal(step.value, leaf.value)), None)

    def stored_at(self, leaf: Node, others: "Constants") -> Place:
        """As `made_at`, for such a tensor."""
        if not (made := self.maker(leaf)):
            return stored_at(self.side.module, leaf.tensor, leaf.place) or leaf.place
        first = _first_computed(behind([made], lambda node: not others.has(node), constants=True) or [made])
        is_from_outside = first.op in ("leaf", "tensor", "as_tensor") or "leaf" in (each.op for each in first.parents)
        if is_from_outside and first.real and first.value.numel() > 1:  # as a table from NumPy is
            return Formula(first.place, None, []).exponent
        return first.place


def _first_computed(steps: list[Node]) -> Node:
    return next((step for step in steps if step.parents), steps[0])


def _is_equal(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    return torch.allclose(a, b, rtol=1e-6, atol=1e-7) if a.is_floating_point() or a.is_complex() else torch.equal(a, b)


def tables_of(step: Node) -> list[Node]:
    """The masks and tables that a step takes."""
    return [c for c in step.constants if not c.learned and c.value.numel() > 1 and not _is_chosen(c)]


def _is_chosen(constant: Node) -> bool:
    """Whether it is made from live values, as the choice of experts is."""
    return any(parent.roots for node in _sources(constant) for parent in node.parents)


def first_step(steps: list[Node], otherwise: Node) -> Node:
    return next((step for step in steps if not is_move(step)), otherwise)


def places(parting: Parting, matching: Matching, a: Constants, b: Constants) -> tuple[Place, Place]:
    """In A and in B."""
    if parting.kind == "rearranged":
        in_a = _moved_at(parting.steps_a, parting.steps_b, a, b) or _reader(parting, 0).place
        return in_a, _moved_at(parting.steps_b, parting.steps_a, b, a) or _reader(parting, 1).place
    if parting.kind == "taken":
        return first_step(parting.steps_a, _reader(parting, 0)).place, _taken_at(parting, matching)
    step_a, step_b = first_step(parting.steps_a, _reader(parting, 0)), first_step(parting.steps_b, parting.link.b)
    return _computed_at(step_a, step_b, a, b), _computed_at(step_b, step_a, b, a)


def _reader(parting: Parting, side: int) -> Node:
    return (parting.readers or parting.link[:2])[side]


def _computed_at(step: Node, other: Node, own: Constants, others: Constants) -> Place:
    if step.op != other.op:
        return step.place
    for tables in zip(own.tables_of(step), others.tables_of(other), strict=False):
        if _is_equal(tables[0].value, tables[1].value):
            continue
        table, theirs = _first_unequal(*tables)
        if (made := own.maker(table)) and (theirs_made := others.maker(theirs)):
            first, _ = _first_unequal(made, theirs_made)
            if others.has(first):
                return first.place
        if place := own.made_at(table, others):
            return place
        if table.op == "leaf":
            return own.stored_at(table, others)
        if any(_is_equal(table.value, source.value) for source in _sources(theirs)):  # the other goes on from it
            return table.place
        return _passed_at(step, _sources(tables[0]), other, _sources(tables[1]))
    if tables_of(other) and not tables_of(step) and (place := _switched_off_at(other, step)):
        return place
    if step.op in SCALINGS and len(step.live_parents) == 1:
        return factor_set_at(step)
    return origin(step) if step.op in FILLS else step.place


def _first_unequal(ours: Node, theirs: Node) -> tuple[Node, Node]:
    """Go back from two constants for as long as they come of the same operation on other operands."""
    while ours.op == theirs.op and len(ours.parents) == len(theirs.parents):
        operands = zip(ours.parents, theirs.parents, strict=True)
        if not (unequal := next((pair for pair in operands if not _is_equal(pair[0].value, pair[1].value)), None)):
            break
        ours, theirs = unequal
    return ours, theirs


def _sources(constant: Node) -> list[Node]:
    return behind([constant], lambda node: not node.roots, constants=True)


def _moved_at(moves: list[Node], their_moves: list[Node], own: Constants, others: Constants) -> Place | None:
    """The first that the other side does not make, or makes with other indices. Or else the last."""
    moves, known = [move for move in moves if move.op in REARRANGEMENTS], set(map(_form, their_moves))
    odd = next((move for move in moves if _form(move) not in known), None)
    if odd:  # the wrong one of several results is picked by the step that reads it
        is_another_item = odd.item is not None and any(_form(move)[:-1] == _form(odd)[:-1] for move in their_moves)
        return None if is_another_item else odd.place
    indices = (own.made_at(table, others) for move in moves for table in tables_of(move) if not table.real)
    return next(filter(None, indices), moves[-1].place if moves else None)


def _form(move: Node) -> tuple[object, ...]:
    constants = [each for each in (*move.args, *move.kwargs.values()) if isinstance(each, int | slice)]
    return move.op, move.shape, repr(constants), move.item


def _taken_at(parting: Parting, matching: Matching) -> Place:
    link, reader_a, reader_b = parting.link, _reader(parting, 0), _reader(parting, 1)
    unread = (node for node, match in matching.matches.items() if match.node is core(link.a) and not node.children)
    if dropped := next((node for node in unread if node.live_parents), None):
        return _seen_from(common(dropped.call, reader_b.call), dropped)
    made_again = is_dense(core(link.b)) and sum(match.node is parting.taken for match in matching.matches.values()) > 1
    if parting.is_repeated or made_again:
        return core(link.b).place
    if parting.taken and parting.steps_a:
        step, makers = first_step(parting.steps_a[::-1], link.a), (parting.taken, core(link.b))
        return _switched_off_at(step, reader_b) or _missing_at(step, (reader_a, reader_b), makers, matching)
    return _passed_at(reader_b, _with_sources(link.b), reader_a, _with_sources(link.a))


def _with_sources(node: Node) -> list[Node]:
    return [core(node), *behind([node], is_move)]


def _passed_at(step: Node, values: list[Node], other: Node, its_values: list[Node]) -> Place:
    """The outermost call that hands a step the wrong value, in the parameter in which the other side has the right."""
    place = step.place
    for call, its_call in zip(step.call.chain(), other.call.chain(), strict=False):
        names, its_names = _holding(call, values), _holding(its_call, its_values)
        had_the_right_one = any(isinstance(call.arguments.get(name), Tensor) for name in its_names - names)
        if not names or not its_names or had_the_right_one or not call.made_at.file:
            break
        place = call.made_at
    return place


def _holding(call: Call, nodes: Iterable[Node]) -> set[str]:
    tensors = {id(node.tensor) for node in nodes}
    return {name for name, value in call.arguments.items() if id(value) in tensors}


def _switched_off_at(missing: Node, reader: Node) -> Place | None:
    """The outermost call that leaves out an argument, such as a mask, which A passes on the way to its step."""
    place = None
    for call, its_call in zip(reader.call.chain(), missing.call.chain(), strict=False):
        given = [name for name, value in its_call.arguments.items() if isinstance(value, Tensor) or value is True]
        if any(_is_off(call.arguments.get(name, True)) for name in given):
            place = call.made_at if call.made_at.file else place
    return place


def _is_off(argument: object) -> bool:
    return argument is None or (isinstance(argument, int | float) and not argument)


def _missing_at(step: Node, readers: tuple[Node, Node], makers: tuple[Node, Node], matching: Matching) -> Place:
    """Where B would have A's step: on the line that has the other steps of A's line, or else on the reader's."""
    frame = max((common(step.call, in_a.call) for in_a, _ in (readers, makers)), key=lambda call: len([*call.chain()]))
    others = ((match.node, node) for node, match in matching.matches.items())
    inside = [(in_a, in_b) for in_a, in_b in (readers, makers, *others) if frame in in_a.call.chain()]
    beside = (pair for pair in inside if _seen_from(frame, pair[0]) == _seen_from(frame, step))
    in_a, in_b = next(beside, inside[0])
    lines = _lines(in_b)
    place = lines[min([*in_a.call.chain()].index(frame), len(lines) - 1)]
    return place if place.file else readers[1].place


def _seen_from(frame: Call, node: Node) -> Place:
    """The line that a call around a step is at."""
    place = _lines(node)[[*node.call.chain()].index(frame)]
    return place if place.file else node.place


def _lines(node: Node) -> list[Place]:
    return [node.place, *(call.made_at for call in node.call.chain())]
