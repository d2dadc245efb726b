"""A block: the stretch of a recorded pass that makes up one attention, feed-forward network or norm."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from attnspec.observe.sites import Site
from attnspec.trace.frames import Call
from attnspec.trace.graph import Graph, on_source_side
from attnspec.trace.tape import Node
from attnspec.trace.vocabulary import MOVES, SCALINGS


@dataclass(eq=False)
class Block:
    graph: Graph
    kind: Literal["attention", "feed-forward", "mixture", "norm"]
    start: Node  # the sequence that it reads
    end: Node  # the sequence that it gives
    key: Node  # the step that makes it what it is, such as a norm's division
    call: Call

    @cached_property
    def inside(self) -> list[Node]:
        return self.graph.between([self.start], [self.end])

    @cached_property
    def weights(self) -> list[Node]:
        """The parameters that the block uses."""
        first_input = self.graph.live[0]
        learned = [c for node in self.inside for c in node.constants if c.learned and not c.follows(first_input)]
        return [node for node in self.graph.tape.ancestors(learned) if node.learned and not node.parents]

    @property
    def identity(self) -> frozenset[int]:
        """Equal for two blocks that use the same parameters, and empty for one that has none."""
        return frozenset(parameter.tensor.data_ptr() for parameter in self.weights)


def attention_block(site: Site) -> Block:
    """The block of an attention.

    It starts at an input on the attention's own side of the model, even if the queries are taken from the memory by
    mistake.
    """
    start = min(site.stems.nodes, key=on_source_side)
    block = Block(site.graph, "attention", start, site.out, site.mixes[0], site.call)
    block.inside = sorted(site.inside, key=lambda node: node.number)
    return block


def norm_that_gives(value: Node, norms: list[Block]) -> Block | None:
    """The last of these norms whose result is this value, in whatever layout."""
    earlier = (norm for norm in reversed(norms) if value.follows(norm.end))
    return next((norm for norm in earlier if norm.graph.equal(norm.end, value)), None)


def end_of_chain(node: Node, ops: Collection[str]) -> Node:
    """Follow a value through steps of these kinds, for as long as nothing branches off."""
    while len(node.children) == 1 and node.children[0].op in ops:
        node = node.children[0]
    return node


def is_linear_step(node: Node) -> bool:
    """Whether a step is a sum of live values, a constant or learned factor on one, or a rearrangement."""
    if len(node.live_parents) > 1:
        return node.op == "add"
    return node.op in MOVES | SCALINGS or (node.op == "add" and not node.constants)


def has_learned_factor(node: Node) -> bool:
    return node.op in ("mul", "lerp") and any(constant.learned for constant in node.constants)
