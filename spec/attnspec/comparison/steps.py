"""Questions about one tape's steps that need no part to be recognised."""

from collections.abc import Callable, Iterable

from attnspec.trace.graph import is_product
from attnspec.trace.tape import Node, Tape
from attnspec.trace.vocabulary import MOVES


def is_move(node: Node) -> bool:
    return node.op in MOVES and bool(node.live_parents)


def core(node: Node) -> Node:
    """The step that computed the numbers of which this value is only a rearrangement."""
    while is_move(node) and len(set(node.live_parents)) == 1:
        node = node.live_parents[0]
    return node


def is_idle(node: Node) -> bool:
    """Whether a step happened to change nothing, as a mask does that hides no key."""
    return len(node.live_parents) == 1 and node.value.equal(node.live_parents[0].value.to(node.value.dtype))


def weights_of(node: Node) -> list[Node]:
    return [constant for constant in node.constants if constant.learned]


def leaves(node: Node) -> list[Node]:
    """The weights that a learned constant is made of."""
    return [each for each in behind([node], lambda other: other.learned, constants=True) if not each.parents]


def behind(ends: Iterable[Node], keeps: Callable[[Node], bool], constants: bool = False) -> list[Node]:
    """These values and their live ancestors, in order, as far back as `keeps` holds. Or all their ancestors."""
    pending, found = list(ends), set()
    while pending:
        node = pending.pop()
        if node not in found and keeps(node):
            found.add(node)
            pending += node.parents if constants else node.live_parents
    return sorted(found, key=lambda node: node.number)


def depths(tape: Tape) -> dict[Node, int]:
    """For each live value, the products of two live values on the longest way to it. An attention has two."""
    found: dict[Node, int] = {}
    for node in tape.nodes:
        if node.roots:
            found[node] = max((found[parent] for parent in node.live_parents), default=0) + is_product(node)
    return found
