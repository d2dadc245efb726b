"""Where two attentions part, name the choice that they make differently: the rotation, the grouping or the window."""

from collections.abc import Iterator

from attnspec.comparison.alignment import Parting
from attnspec.comparison.sides import Side
from attnspec.observe.specimen import Pass
from attnspec.parts.attention import Attention
from attnspec.parts.design import design_of
from attnspec.parts.rotary import Turn
from attnspec.rules import Unchecked
from attnspec.trace.errors import Unreadable
from attnspec.trace.graph import is_dense, upstream
from attnspec.trace.tape import Node

_PAIRS = {"neighbours": "its neighbour", "halves": "its match in the other half", "other": "another one"}


def other_choice(parting: Parting, kind: str, a: tuple[Side, Pass], b: tuple[Side, Pass]) -> str | None:
    """A sentence, if the attentions around the parting can be measured, and differ in a way that fits its kind."""
    try:
        in_a, in_b = _attention(*a, parting.link.a), _attention(*b, parting.link.b)
        return next(_sentences(parting, kind, in_a, in_b), None) if in_a and in_b else None
    except (Unreadable, Unchecked):
        return None


def _attention(side: Side, run: Pass, node: Node) -> Attention | None:
    """The one that has this value between its linear maps and its heads."""
    for number, site in enumerate(run.sites):
        if node in run.tape.between(upstream(site.mixes, is_dense), site.mixes):
            return side.attentions[number] if number < len(side.attentions) else None
    return None


def _sentences(parting: Parting, kind: str, a: Attention, b: Attention) -> Iterator[str]:
    if kind == "other-mask":
        in_a, in_b = (f"{each.window.behind + 1} positions" if each.window else "none" for each in (a, b))
        if in_a != in_b:
            yield f"The window, with a position itself counted, is {in_a} in A and {in_b} in B."
    elif parting.kind == "rearranged" and a.grouping != b.grouping:
        in_a, in_b = (" ".join(map(str, each.grouping)) for each in (a, b))
        yield f"The query heads read the key heads {in_a} in A, and {in_b} in B."
    elif not any(node.op == "softmax" for node in upstream([parting.link.b], _is_softmax_or_map)):
        if a.rotary and b.rotary:
            yield from _of_rotations(a.rotary, b.rotary)
        in_a, in_b = (design_of(each).get("rotary positions", "none") for each in (a, b))
        if in_a != in_b:
            yield f"The rotation in A: {in_a}. In B: {in_b}."


def _is_softmax_or_map(node: Node) -> bool:
    return node.op == "softmax" or is_dense(node)


def _of_rotations(a: Turn, b: Turn) -> Iterator[str]:
    if a.turned != b.turned:
        yield f"The rotation turns {a.turned} features of a head in A, and {b.turned} in B."
    if a.has_growing_frequencies != b.has_growing_frequencies:  # the angles that were measured lack whole turns
        yield f"The rotation's frequencies grow from pair to pair only in {'A' if a.has_growing_frequencies else 'B'}."
    if a.base and b.base and a.base != b.base:
        yield f"The rotary base is {a.base:.0f} in A and {b.base:.0f} in B."
    if a.pairing != b.pairing:
        yield f"A feature is rotated with {_PAIRS[a.pairing]} in A, and with {_PAIRS[b.pairing]} in B."
