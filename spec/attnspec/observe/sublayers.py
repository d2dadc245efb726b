"""The sub-layers of a recorded pass, and the residual sum of each, however its terms are ordered."""

from dataclasses import dataclass, field
from itertools import pairwise

from attnspec.observe.blocks import Block, end_of_chain, is_linear_step, norm_that_gives
from attnspec.trace.graph import Graph, is_dense, upstream
from attnspec.trace.tape import Node
from attnspec.trace.vocabulary import MOVES, SUMS

_RESIDUAL_SUMS = SUMS | {"lerp", "addcmul"}


@dataclass(eq=False)
class TracedSublayer:
    """A sub-layer's block, with the norms and the residual sum that belong to it."""

    block: Block
    memory: Node | None = None  # what a cross-attention reads of the source's side
    norm_before: Block | None = None
    norm_on_branch: Block | None = None
    norm_after: Block | None = None
    sum: Node | None = None
    skip: Node | None = None  # the sum's other term
    second_sum: Node | None = None  # one that adds the skip once more
    beside: list["TracedSublayer"] = field(default_factory=list)  # the sub-layers that read its input and share its sum
    adapter: "TracedSublayer | None" = None  # a network with a residual of its own, between its block and its sum

    @property
    def output(self) -> Node:
        return self.adapter.result if self.adapter else self.block.end

    @property
    def branch(self) -> Node:
        """What it gives to its sum."""
        return self.norm_on_branch.end if self.norm_on_branch else self.output

    @property
    def norm(self) -> Block | None:
        return self.norm_before or self.norm_after or self.norm_on_branch

    @property
    def entry(self) -> Node:
        return self.norm_before.start if self.norm_before else self.block.start

    @property
    def result(self) -> Node:
        return self.norm_after.end if self.norm_after else self.second_sum or self.sum or self.block.end

    @property
    def is_attention(self) -> bool:
        return self.block.kind == "attention"


TracedLayer = list[TracedSublayer]
TracedStack = list[TracedLayer]


@dataclass
class Sums:
    """Finds the residual sums of sub-layers."""

    graph: Graph
    norms: list[Block]
    in_blocks: set[Node]  # all that is inside a block

    def find_sum(self, sublayer: TracedSublayer, sublayers: list[TracedSublayer]) -> None:
        """Give a sub-layer the first sum that its output reaches without passing another block or linear map."""
        out = sublayer.output
        if total := self._first_sum(out, [other.block.end for other in sublayers if other is not sublayer]):
            sublayer.sum = total
            sublayer.skip = next((term for term in total.live_parents if not term.follows(out)), total.live_parents[0])
            on_branch = (norm for norm in self.norms if norm.start.follows(out) and total.follows(norm.end))
            sublayer.norm_on_branch = next(on_branch, None)
            sublayer.second_sum = self._second_sum(total, sublayer.skip)

    def _first_sum(self, out: Node, other_ends: list[Node]) -> Node | None:
        onward = [node for node in self.graph.live if node.follows(out) and node not in self.in_blocks]
        barriers = [*(end for end in other_ends if end.follows(out)), *filter(is_dense, onward)]
        sums = (node for node in onward if node is not out and node.op in _RESIDUAL_SUMS and len(node.live_parents) > 1)
        return next((node for node in sums if self.graph.axes(node) and not any(map(node.follows, barriers))), None)

    def without_adapters(self, sublayers: list[TracedSublayer]) -> list[TracedSublayer]:
        """Make each adapter a part of the sub-layer whose output it changes."""
        networks = [sublayer for sublayer in sublayers if not sublayer.is_attention]
        for sublayer in sublayers:
            if sublayer.sum or not (adapter := next((n for n in networks if self._adapts(n, sublayer)), None)):
                continue
            sublayer.adapter = adapter
            self.find_sum(sublayer, sublayers)
            # With no sum after it, or no other network, this is a feed-forward sub-layer after a missing residual.
            skip = sublayer.skip
            goes_around = skip and sublayer.block.start.follows(self.graph.origin(skip) or skip)
            if not goes_around or len(networks) == 1:
                sublayer.adapter = sublayer.sum = sublayer.skip = sublayer.second_sum = sublayer.norm_on_branch = None
        return [sublayer for sublayer in sublayers if all(sublayer is not other.adapter for other in sublayers)]

    def _adapts(self, network: TracedSublayer, sublayer: TracedSublayer) -> bool:
        """Whether a network reads a block's output, and adds its own to that."""
        out = sublayer.block.end
        return network.skip is not None and network.block.start.follows(out) and self.graph.equal(network.skip, out)

    def attentions_first(self, sublayers: list[TracedSublayer]) -> list[TracedSublayer]:
        """A layer begins with its attention, even if a network beside it happens to run first."""
        ordered = list(sublayers)
        for at, (first, second) in enumerate(pairwise(sublayers)):
            is_pair = second.is_attention and not first.is_attention and self._read_one_input(first, second)
            if is_pair and self._shared_sum([first, second]):
                ordered[at : at + 2] = second, first
        return ordered

    def join_side_by_side(self, layer: TracedLayer) -> None:
        """Give one sum to sub-layers that read the same input, in whatever order the code adds up its terms.

        They are a whole layer, or networks alone. Any other pair is more likely to have been given a stale tensor.
        """
        for group in (layer, [sublayer for sublayer in layer if not sublayer.is_attention]):
            if len(group) < 2 or not all(self._read_one_input(*pair) for pair in pairwise(group)):
                continue
            if total := self._shared_sum(group):
                skip = self._skip_into(total, group, self._input_before_norm(group[0]))
                for sublayer in group:
                    sublayer.beside = [other for other in group if other is not sublayer]
                    sublayer.sum, sublayer.skip, sublayer.second_sum = total, skip, None
                return

    def _skip_into(self, total: Node, group: list[TracedSublayer], x: Node) -> Node | None:
        """The term of their sum that is none of these sub-layers' outputs."""
        terms = upstream([total], lambda node: not is_linear_step(node) or self.graph.equal(node, x))
        return next((term for term in terms if not any(term.follows(sublayer.block.key) for sublayer in group)), None)

    def _read_one_input(self, first: TracedSublayer, second: TracedSublayer) -> bool:
        is_chained = second.block.start.follows(first.block.end)
        return not is_chained and self.graph.equal(self._input_before_norm(first), self._input_before_norm(second))

    def _input_before_norm(self, sublayer: TracedSublayer) -> Node:
        norm = norm_that_gives(sublayer.block.start, self.norms)
        return norm.start if norm else sublayer.block.start

    def _shared_sum(self, group: list[TracedSublayer]) -> Node | None:
        """The sum that first holds all these sub-layers' outputs, or the last sum in an unbranched chain after it."""
        reached = {sublayer.branch for sublayer in group}
        for node in self.graph.live:
            if node not in self.in_blocks and is_linear_step(node) and not reached.isdisjoint(node.live_parents):
                reached.add(node)
                if all(node.follows(sublayer.output) for sublayer in group):
                    return self._last_sum_from(node)
        return None

    def _last_sum_from(self, total: Node) -> Node:
        node = total
        while len(node.children) == 1 and (node := node.children[0]) not in self.in_blocks and is_linear_step(node):
            total = node if node.op == "add" else total
        return total

    def _second_sum(self, total: Node, skip: Node) -> Node | None:
        normed = next((norm.end for norm in self.norms if norm.start is total), total)
        match end_of_chain(normed, MOVES).children:
            case [node] if node.op == "add" and any(self.graph.equal(term, skip) for term in node.live_parents):
                return node
        return None
