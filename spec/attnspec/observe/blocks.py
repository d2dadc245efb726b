"""Find the norms and feed-forward networks in a graph, however they are written."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from torch import nn

from attnspec.observe.sites import Site
from attnspec.paper.oracle import Map
from attnspec.parts.layers import FeedForward, Norm
from attnspec.subject import Place
from attnspec.trace.frames import Call, common
from attnspec.trace.graph import (
    ACTIVATIONS,
    Gather,
    Graph,
    array,
    dominator,
    is_choice,
    is_dense,
    is_shift,
    on_source_side,
    settled,
    upstream,
)
from attnspec.trace.source import anywhere, assignment, behind, methods
from attnspec.trace.tape import MOVES, Node

_NORMS = frozenset({"layer_norm", "rms_norm", "batch_norm", "group_norm", "instance_norm", "normalize"})
_REDUCTIONS = frozenset(
    {"mean", "var", "std", "sum", "norm", "linalg_norm", "vector_norm", "linalg_vector_norm", "var_mean", "std_mean"}
)


@dataclass(eq=False)
class Block:
    """A stretch of the graph from one sequence to another. `key` is the step that makes it what it is."""

    graph: Graph
    kind: str
    start: Node
    end: Node
    key: Node
    call: Call

    @cached_property
    def inside(self) -> list[Node]:
        return self.graph.between([self.start], [self.end])

    @cached_property
    def weights(self) -> list[Node]:
        constants = [c for node in self.inside for c in node.constants if c.learned]
        leaves = (node for node in self.graph.tape.nodes if node.learned and not node.parents)
        return [leaf for leaf in leaves if any(c.follows(leaf) and not _from_input(self.graph, c) for c in constants)]

    @property
    def identity(self) -> frozenset[int]:
        return frozenset(leaf.tensor.data_ptr() for leaf in self.weights)


def _from_input(graph: Graph, node: Node) -> bool:
    return bool(graph.live) and node.follows(graph.live[0])


def attention_block(site: Site) -> Block:
    """It starts at its queries; or, if the memory is mistaken for them, at whatever it reads of its own sequence."""
    start = min((feed.source for feed in site.feeds), key=on_source_side)
    block = Block(site.graph, "attention", start, site.out, site.mixes[0], site.call)
    block.inside = sorted(site.inside, key=lambda node: node.number)
    return block


def find_norms(graph: Graph, taken: set[Node]) -> Iterator[Block]:
    for node in graph.live:
        start = None if node in taken or graph.is_routed(node) else _norm_input(graph, node)
        end = start and graph.as_sequence(_with_gain(_last_of_norm(graph, node)))
        if start and end:
            block = Block(graph, "norm", start, graph.origin(end) or end, node, node.call)
            taken = taken | set(block.inside)
            yield block


def _norm_input(graph: Graph, node: Node) -> Node | None:
    """A norm is one of torch's, a sequence divided by a statistic of itself, or tanh with learned factors."""
    if node.op in _NORMS:
        given = node.live_parents[0]
        start = _before_centring(graph, given) if node.op == "normalize" else graph.origin(given)
        return given if start and graph.axes(given) and start.value.numel() > given.value.numel() else start  # a slice
    if node.op == "tanh" and (scaled := node.live_parents[0]).op == "mul" and _with_gain(node) is not node:
        return graph.origin(scaled.live_parents[0]) if any(c.learned for c in scaled.constants) else None
    if node.op not in ("div", "mul") or len(node.live_parents) != 2 or not (start := dominator(node.live_parents)):
        return None
    steps = graph.between([start], [node])
    if not any(step.op in _REDUCTIONS for step in steps) or any(is_dense(s) or s.op == "exp" for s in steps):
        return None
    return _before_centring(graph, start)


def _before_centring(graph: Graph, start: Node) -> Node | None:
    if is_shift(start):
        start = dominator(start.live_parents) or start
    return graph.origin(start)


def _last_of_norm(graph: Graph, node: Node) -> Node:
    """A module that is called a norm, and reads one tensor, is one to its end, however wrongly it goes on."""
    owner = node.call.owner()
    if node.op in _NORMS or "norm" not in owner.name.lower():
        return node
    inside = [other for other in graph.live if owner in other.call.chain()]
    entering = {parent for other in inside for parent in other.live_parents} - set(inside)
    return inside[-1] if len(entering) == 1 and all(other.call.owner() is owner for other in inside) else node


def _with_gain(node: Node) -> Node:
    """With the factors and terms that follow; but once it has learned ones, none from outside its module."""
    while len(node.children) == 1 and len((child := node.children[0]).live_parents) == 1:
        if any(c.learned for c in node.constants) and child.call.owner() is not node.call.owner():
            break
        small = all(sum(side > 1 for side in constant.shape) <= 1 for constant in child.constants)
        if not (child.op in ("mul", "add", "addcmul") and small) and child.op not in ("to", "type_as", "type", "float"):
            break
        node = child
    return node


def find_mixtures(graph: Graph) -> Iterator[Block]:
    for call in graph.routers:
        nodes = [node for node in graph.live if call in node.call.chain()]
        entered = dominator(parent for node in nodes for parent in node.live_parents if parent not in nodes)
        start, width = entered and graph.origin(entered), entered.shape[-1] if entered else 0
        end = next((node for node in reversed(nodes) if graph.axes(node) and node.shape[-1] == width), None)
        if start and end:
            yield Block(
                graph,
                "mixture",
                start,
                graph.origin(end) or end,
                next(node for node in graph.tape.nodes if is_choice(node) and call in node.call.chain()).parents[0],
                call,
            )


def find_feed_forwards(graph: Graph, taken: set[Node]) -> list[Block]:
    """One that is run on each position or sample in turn is one."""
    return list({(block.start, block.identity, block.key.place): block for block in _networks(graph, taken)}.values())


def _networks(graph: Graph, taken: set[Node]) -> Iterator[Block]:
    """Two or more dense maps in a row, or side by side under a gate, which end at the width where they began."""
    free = [node for node in graph.live if node not in taken and not graph.is_routed(node)]
    starts: dict[Node, Node | None] = {}
    claimed: set[Node] = set()
    for key in (node for node in free if (is_dense(node) or _is_last_gate(node)) and node not in claimed):
        reached = upstream(key.live_parents, lambda node: is_dense(node) or node in taken)
        if not all(node in starts for node in reached) or (not is_dense(key) and len(reached) < 2):
            if is_dense(key):
                starts[key] = graph.origin(key.live_parents[0])
            continue
        start, *others = {starts[node] for node in reached}
        starts[key] = None if others else start
        last = _last_of_network(key, taken)
        end = graph.as_sequence(last)
        if (
            start
            and end
            and not others
            and not _gates(last, taken)
            and not _goes_on(last, taken)
            and graph.sequence(start).shape == graph.sequence(end).shape
        ):
            steps = graph.between([start], [key])
            claimed.update(graph.between([key], [last]))
            for step in steps:
                starts.pop(step, None)
            call = common(*(node.call for node in steps if is_dense(node)))
            yield Block(graph, "feed-forward", start, graph.origin(end) or end, key, call)


def run_of(node: Node, ops: Collection[str]) -> Node:
    """The end of the steps of these kinds that follow a value, with nothing branching off."""
    while len(node.children) == 1 and node.children[0].op in ops:
        node = node.children[0]
    return node


def _last_of_network(key: Node, taken: set[Node]) -> Node:
    """With any square map that follows at once, since two linear maps are one; and with any activation."""
    last = settled(key)
    match run_of(last, {"dropout"}).children:
        case [dense] if (
            is_dense(dense) and dense not in taken and dense.shape == last.shape and not _gates(dense, taken)
        ):
            return _last_of_network(dense, taken)
    last = run_of(last, ACTIVATIONS | {"dropout"})
    while last.op == "dropout":
        last = last.live_parents[0]
    return last


def _goes_on(last: Node, taken: set[Node]) -> bool:
    """Whether it leads only into more maps that come back to this width. Such a chain is one network."""
    node = last
    while len(node.children) == 1 and (node := node.children[0]) not in taken:
        if is_dense(node) and node.shape == last.shape:
            return True
        if not (is_dense(node) or node.op in MOVES | ACTIVATIONS):
            break
    return False


def _is_last_gate(node: Node) -> bool:
    """A product of two branches that goes into a sum, with no map after it."""
    readers = run_of(node, {"dropout"}).children
    sums = bool(readers) and all(reader.op == "add" and len(reader.live_parents) > 1 for reader in readers)
    return node.op == "mul" and len(node.live_parents) > 1 and sums


def _gates(node: Node, taken: set[Node]) -> bool:
    """Whether it goes on to be multiplied with another branch, and so is no network's end."""
    free = (child for child in node.children if child not in taken and not is_dense(child))
    return any(child.op == "mul" if len(child.live_parents) > 1 else _gates(child, taken) for child in free)


def observe_norm(block: Block) -> Norm:
    graph, module = block.graph, block.call.owner().module
    last_reduction = next((node for node in reversed(block.inside) if node.op in _REDUCTIONS), block.key)
    told_to = isinstance(module, nn.LayerNorm) and len(module.normalized_shape) > 1
    return Norm(
        place=block.key.place,
        op=block.key.op,
        input=graph.random.standard_normal(graph.sequence(block.start).shape),
        run=graph.function(block.start, block.end),
        parameters=[array(leaf.value).ravel() for leaf in block.weights],
        statistics_at=_built_at(block) if told_to else last_reduction.place,
        built_at=partial(_built_at, block),
    )


def _built_at(norm: Block) -> Place:
    """The line that makes a norm's module. A norm that is written out in a layer has only its own."""
    owner = norm.call.owner()
    inside = (node for node in norm.graph.live if owner in node.call.chain())
    if not any(map(is_dense, inside)):
        for holder in (call.module for call in owner.chain() if isinstance(call.module, nn.Module)):
            for name, child in holder.named_children():
                if any(module is owner.module for module in child.modules()):
                    return assignment(holder, name, norm.key.place)
    return norm.key.place


def observe_feed_forward(block: Block) -> FeedForward:
    graph = block.graph
    firsts = [settled(node) for node in upstream(block.key.live_parents, is_dense)]
    hidden = block.key.live_parents[0] if is_dense(block.key) else block.key
    last = settled(block.key)

    def between(starts: list[Node], end: Node) -> tuple[Map, int]:
        flat = Gather(starts, np.arange(sum(node.value.numel() for node in starts)))
        return lambda numbers: array(graph.replay(flat.scatter(numbers), [end])[0]).ravel(), len(flat.index)

    activation, hidden_width = between(firsts, hidden)
    ending, ending_width = between([last], block.end)
    active = [node for node in graph.between(firsts, [hidden]) if node.op not in MOVES]
    late = [node for node in graph.between([last], [block.end]) if node.op not in MOVES]
    return FeedForward(
        place=_written_at((active or [block.key])[0], block),
        last_place=_written_at((late or [block.key])[0], block),
        input=graph.random.standard_normal(graph.sequence(block.start).shape),
        run=graph.function(block.start, block.end),
        activation=activation,
        hidden_width=hidden_width,
        gated=hidden_width > hidden.value.numel(),
        normed=any(_norm_input(graph, node) for node in active),
        ending=ending,
        ending_width=ending_width,
    )


def _written_at(node: Node, block: Block) -> Place:
    """The line in the network's own class, not in an activation's; or where an `nn.Sequential` is put together."""
    owner, place = block.call.owner(), node.place
    if isinstance(owner.module, nn.Sequential):
        if type(owner.module) is not nn.Sequential and (written := list(methods(owner.module))):
            return behind(Place(owner.name, written[0][0], written[0][1].body[-1].lineno), "Linear|Conv1d")
        holder = next(
            (c.module for c in owner.chain() if c.module is not None and owner.module in c.module.children()), None
        )
        names = [name for name, module in holder.named_children() if module is owner.module] if holder else []
        place = assignment(holder, names[0], place) if holder else place
        return anywhere(behind(place, r"Sequential\("), r"Sequential\(.*(Linear|Conv1d).*(Linear|Conv1d)")
    chain = list(node.call.chain())
    inner = next((i for i, call in enumerate(chain) if call.module is owner.module), 0)
    return chain[inner - 1].site if inner else place
