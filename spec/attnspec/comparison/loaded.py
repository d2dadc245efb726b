"""Find the weights that a trained model holds wrongly: transposed, in another's place, or not at all."""

import re
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from attnspec.comparison.alignment import Parting
from attnspec.comparison.building import Pair
from attnspec.comparison.difference import Difference
from attnspec.comparison.matching import Matching
from attnspec.comparison.roles import Key
from attnspec.comparison.sides import Side
from attnspec.comparison.steps import core, leaves, weights_of
from attnspec.subject import Place
from attnspec.trace.graph import is_dense
from attnspec.trace.tape import Node, Tape

_SAMPLES, _ROWS = 8, 1024  # the numbers by which a weight is known; the rows of a table that are compared at a time
_NAMED = 5


def misloaded(parting: Parting, matching: Matching, pair: Pair) -> Difference | None:
    a, b = pair.a, pair.b
    if not (a.is_trained and b.is_trained):
        return None
    steps_a, steps_b = parting.steps_a, parting.steps_b
    if parting.kind == "taken" and not steps_a:  # B's step gives what another of A's does
        steps_a, steps_b = [core(parting.link.a)], [core(parting.link.b)]
    theirs = _with_leaves(steps_a)
    for step, leaf in _with_leaves(steps_b):
        alike = [each for each in theirs if _is_matrix(each[1]) == _is_matrix(leaf)]
        in_place = [each for each in alike if _holds(each[1].value, leaf.value, pair.precision)]
        if not alike or (in_place and not (is_dense(step) and _is_transposed(leaf, parting, matching))):
            continue
        its_step, its_leaf = in_place[0] if in_place else alike[: _leaves_like(step, leaf).index(leaf) + 1][-1]
        name, expected = b.name_of(leaf.tensor), f"A's `{a.name_of(its_leaf.tensor)}`"
        if in_place:
            kind, says = "weight-transposed", f"holds {expected}, but needs its transpose."
        elif other := _held_by(a, leaf.value, pair.precision):
            kind, says = "weight-misplaced", f"holds A's `{other}`, and should hold {expected}."
        else:
            kind, says = "weight-differs", f"does not hold {expected}. {_state(leaf.value)}"
        return Difference(kind, f"B's `{name}` {says}", its_step.place, step.place, weight=name)
    return None


def in_other_roles(pair: Pair) -> Iterator[Difference]:
    """B's matrices that hold what A has in another role. Under A's own name, that is the code's doing."""
    a, b = pair.a, pair.b
    theirs = _matrices(a)
    for key, (step, ours) in _matrices(b).items():
        if key not in theirs or _holds(theirs[key][1], ours, pair.precision):
            continue
        its_step, expected = theirs[key]
        name, others = b.name_of(ours), (w for k, (_, w) in theirs.items() if k != key and w is not expected)
        held = next((a.name_of(other) for other in others if _holds(other, ours, pair.precision)), None)
        if held and held != name:
            says = f"B's `{name}` holds A's `{held}`, and should hold A's `{a.name_of(expected)}`."
            yield Difference("weight-misplaced", says, its_step.place, step.place, weight=name)


def _matrices(side: Side) -> dict[Key, tuple[Node, Tensor]]:
    steps = {key: role.node for key, role in side.first_roles.found.items() if len(role.shape) == 2}
    matrices = ((key, step, leaf) for key, step in steps.items() for leaf in _leaves(step) if _is_matrix(leaf))
    return {key: (step, leaf.tensor) for key, step, leaf in matrices if is_dense(step) and _is_varied(leaf.value)}


def told_once(differences: list[Difference]) -> list[Difference]:
    """A loop that loads a weight wrongly does so in every layer."""
    alike: dict[object, list[Difference]] = {}
    for each in differences:
        key = (each.kind, re.sub(r"\.\d+", "", each.weight, count=1)) if each.weight else id(each)
        alike.setdefault(key, []).append(each)
    return [_with_others(*group) for group in alike.values()]


def _with_others(first: Difference, *others: Difference) -> Difference:
    if not others:
        return first
    names = ", ".join(f"`{each.weight}`" for each in others[:_NAMED])
    more = f" and {len(others) - _NAMED} more" if len(others) > _NAMED else ""
    return replace(first, says=f"{first.says}\nThe same kind of mistake is in {names}{more}.")


def _held_by(a: Side, weight: Tensor, precision: str) -> str | None:
    names = (name for name, own in a.weights.items() if _holds(own, weight, precision))
    return next(names, None) if _is_varied(weight) else None


def _leaves(step: Node) -> list[Node]:
    return [leaf for weight in weights_of(step) for leaf in leaves(weight)]


def _with_leaves(steps: list[Node]) -> list[tuple[Node, Node]]:
    return [(step, leaf) for step in steps for leaf in _leaves(step)]


def _leaves_like(step: Node, leaf: Node) -> list[Node]:
    return [other for other in _leaves(step) if _is_matrix(other) == _is_matrix(leaf)]


def _is_matrix(leaf: Node) -> bool:
    return sum(size > 1 for size in leaf.shape) > 1


def _is_varied(weight: Tensor) -> bool:
    return bool(weight.min() < weight.max())


def _state(weight: Tensor) -> str:
    if _is_varied(weight):
        return "Its numbers are in none of A's weights: it was not loaded, or has been changed since."
    return f"It is {float(weight.min()):g} throughout, as if it was never loaded."


def _holds(one: Tensor, other: Tensor, precision: str) -> bool:
    """Whether the smaller of two weights is part of the larger, in any order, going by a few of its numbers."""
    part, whole = sorted((one.detach(), other.detach()), key=Tensor.numel)
    if whole.numel() % part.numel() or whole.numel() > 4 * part.numel():
        return False
    part, whole = (each.to(getattr(torch, precision)).float() for each in (part, whole))
    if part.numel() == whole.numel() and not part.abs().max().isclose(whole.abs().max()):
        return False
    samples = part.flatten()[:: -(-part.numel() // _SAMPLES)]
    return all(bool((whole == sample).any()) for sample in samples)


def _is_transposed(leaf: Node, parting: Parting, matching: Matching) -> bool:
    """Whether B gives A's value with the weight transposed, or with its numbers read in the other direction."""
    weight, link = leaf.value, parting.link
    if weight.dim() != 2:
        return False
    turned = (weight.T.reshape(weight.shape), weight.reshape(weight.shape[::-1]).T)
    return any(matching.agree(matching.replayed(parting.given | {leaf: t}, link.b), link.expected) for t in turned)


def unseen_rows(a: Side, b: Side, tapes: tuple[Tape, Tape], tolerance: float) -> Iterator[Difference]:
    """A run reads only some rows of a table of tokens or positions, so the tables are compared whole."""
    theirs = _tables(tapes[0])
    for leaf, place in _tables(tapes[1]).items():
        ours = leaf.value.squeeze()
        for its_leaf, its_place in theirs.items():
            wrong = _wrong_rows(its_leaf.value.squeeze(), ours, tolerance)
            if wrong is not None and 0 < len(wrong) < min(len(ours), len(its_leaf.value.squeeze())):
                names = f"B's `{b.name_of(leaf.tensor)}` is not A's `{a.name_of(its_leaf.tensor)}`"
                says = f"{names} in {len(wrong)} of its {len(ours)} rows. The first is row {wrong[0]}."
                yield Difference("weight-differs", says, its_place, place, weight=b.name_of(leaf.tensor))


def _tables(tape: Tape) -> dict[Node, Place]:
    steps = (node for node in tape.nodes if node.roots and not is_dense(node))
    made = (node for node in tape.nodes if node.op == "embedding")
    return {leaf: step.place for step in (*steps, *made) for leaf in _leaves(step) if leaf.value.squeeze().dim() == 2}


def _wrong_rows(theirs: Tensor, ours: Tensor, tolerance: float) -> list[int] | None:
    """None if they are of different widths."""
    if theirs.shape[1] != ours.shape[1]:
        return None
    count, wrong = min(len(theirs), len(ours)), []
    for start in range(0, count, _ROWS):
        one, other = (table[start : min(start + _ROWS, count)] for table in (theirs, ours))
        if not one.equal(other):
            wrong += (start + ((one - other).norm(dim=1) > tolerance * one.norm(dim=1)).nonzero().flatten()).tolist()
    return wrong


def unused(side: Side, used: set[int]) -> dict[str, Tensor]:
    """The matrices that no run has read."""
    return {name: weight for name, weight in side.weights.items() if weight.dim() > 1 and id(weight) not in used}


def has_twin(weight: Tensor, others: dict[str, Tensor], precision: str) -> bool:
    return any(_holds(other, weight, precision) for other in others.values())
