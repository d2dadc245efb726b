"""Find the feed-forward networks in a recorded pass, however they are written, and measure them."""

from collections.abc import Iterator
from functools import cache

import numpy as np
import torch
from torch import nn

from attnspec.observe.blocks import Block, end_of_chain
from attnspec.observe.constructor_lines import network_built_at
from attnspec.observe.convolutions import mixing_convolution
from attnspec.observe.norms import norm_input
from attnspec.observe.replacing import output_moves
from attnspec.observe.specimen import Pass
from attnspec.parts.feed_forwards import GATE_INPUTS, FeedForward, Gate, Stage
from attnspec.subject import Place
from attnspec.trace.frames import common
from attnspec.trace.graph import Gather, Graph, array, dominator, is_dense, upstream, with_bias
from attnspec.trace.settings import setting_that_runs
from attnspec.trace.tape import Node
from attnspec.trace.vocabulary import ACTIVATIONS, MOVES, PRODUCTS


def find_mixtures(graph: Graph) -> Iterator[Block]:
    """A mixture of experts is one block, from its router's input to its last sequence of the same width."""
    for call in graph.routers:
        nodes = [node for node in graph.live if call in node.call.chain()]
        given = dominator(parent for node in nodes for parent in node.live_parents if parent not in nodes)
        if not given or not (start := graph.origin(given)):
            continue
        if end := _end_of_mixture(graph, nodes, width=given.shape[-1]):
            choice = next(node for node in graph.choices if call in node.call.chain())
            yield Block(graph, "mixture", start, graph.origin(end) or end, choice.parents[0], call)


def _end_of_mixture(graph: Graph, nodes: list[Node], width: int) -> Node | None:
    """The last sequence of this width. The mixture's caller may be the first to lay the result out as one."""
    moved = [child for node in nodes for child in node.children if child.op in MOVES and child not in nodes]
    return next((node for node in reversed(nodes + moved) if graph.axes(node) and node.shape[-1] == width), None)


def find_feed_forwards(graph: Graph, taken: set[Node]) -> list[Block]:
    """The networks outside `taken`, the steps of other blocks.

    One that is run on each position or sample in turn counts once.
    """
    return list({(block.start, block.identity, block.key.place): block for block in _networks(graph, taken)}.values())


def _networks(graph: Graph, taken: set[Node]) -> Iterator[Block]:
    """Two or more linear maps in a row, or side by side under a gate, which end at the width where they began."""
    starts: dict[Node, Node | None] = {}  # for each map of an unfinished network, the sequence where that began
    finished: set[Node] = set()
    for node in graph.live:
        if node in taken or node in finished or not _is_a_map_or_gate(graph, node):
            continue
        earlier = upstream(node.live_parents, lambda other: is_dense(other) or other in taken)
        if not all(other in starts for other in earlier):
            if is_dense(node):
                starts[node] = graph.origin(node.live_parents[0])
        elif is_dense(node) or len(earlier) > 1:
            start, *other_starts = {starts[other] for other in earlier}
            starts[node] = start = None if other_starts else start
            last = _last_step(node, taken)
            if start and (end := _end(graph, start, last, taken)):
                steps = graph.between([start], [node])
                starts = {step: its_start for step, its_start in starts.items() if step not in steps}
                finished.update(graph.between([node], [last]))
                if not _attends_to_constants(steps):
                    call = common(*(step.call for step in filter(is_dense, steps)))
                    yield Block(graph, "feed-forward", start, end, node, call)


def _is_a_map_or_gate(graph: Graph, node: Node) -> bool:
    return not graph.is_routed(node) and (is_dense(node) or _is_final_gate(node))


def _attends_to_constants(steps: list[Node]) -> bool:
    """Constant keys and values look like two more linear maps, with a softmax between them."""
    return any(step.op == "softmax" for step in steps) and sum(step.op in PRODUCTS for step in steps) > 2


def _end(graph: Graph, start: Node, last: Node, taken: set[Node]) -> Node | None:
    """The network's output, if it can end with this step."""
    end = graph.as_sequence(last)
    if not end or _leads_to_gate(last, taken) or _leads_to_more_maps(last, taken):
        return None
    return (graph.origin(end) or end) if graph.sequence(start).shape == graph.sequence(end).shape else None


def _last_step(key: Node, taken: set[Node]) -> Node:
    """The network's last step. That takes in any square map right after `key`, and any activation after that."""
    last = with_bias(key)
    match end_of_chain(last, {"dropout"}).children:
        case [child] if is_dense(child) and child not in taken and child.shape == last.shape:
            if not _leads_to_gate(child, taken):
                return _last_step(child, taken)
    last = end_of_chain(last, ACTIVATIONS | {"dropout"})
    while last.op == "dropout":
        last = last.live_parents[0]
    return last


def _leads_to_more_maps(last: Node, taken: set[Node]) -> bool:
    """Whether it leads only into maps that come back to this width. Such a chain is one network."""
    node = last
    while len(node.children) == 1 and (node := node.children[0]) not in taken:
        if is_dense(node) and node.shape == last.shape:
            return True
        if not (is_dense(node) or node.op in MOVES | ACTIVATIONS):
            break
    return False


def _leads_to_gate(node: Node, taken: set[Node]) -> bool:
    """Whether it goes on to be multiplied with another branch."""
    onward = (child for child in node.children if child not in taken and not is_dense(child))
    return any(child.op == "mul" if len(child.live_parents) > 1 else _leads_to_gate(child, taken) for child in onward)


def _is_final_gate(node: Node) -> bool:
    """Whether a step is a product of two branches that goes into a sum, with no map after it."""
    if node.op != "mul" or len(node.live_parents) < 2:
        return False
    readers = end_of_chain(node, {"dropout"}).children
    return bool(readers) and all(reader.op == "add" and len(reader.live_parents) > 1 for reader in readers)


def observe_feed_forward(run: Pass, block: Block) -> FeedForward:
    graph, key = block.graph, block.key
    first_maps = [with_bias(node) for node in upstream(key.live_parents, is_dense)]
    hidden = key.live_parents[0] if is_dense(key) else key
    activation, last_steps = _stage(block, first_maps, hidden), graph.between([with_bias(key)], [block.end])
    last_activations = [node for node in last_steps if node.op in ACTIVATIONS]
    is_gated = activation.width > hidden.value.numel()
    return FeedForward(
        input=graph.random.standard_normal(graph.sequence(block.start).shape),
        run=graph.function(block.start, block.end),
        between_maps=activation,
        after_maps=_stage(block, [with_bias(key)], block.end),
        is_gated=is_gated,
        gate=cache(lambda: _gate(block, first_maps, hidden) if is_gated else None),
        has_norm=any(norm_input(graph, node) for node in graph.between(first_maps, [hidden])),
        convolves_at=lambda: _line_in_network(node, block) if (node := mixing_convolution(block)) else None,
        setting_of_end=lambda: setting_that_runs(last_activations[0].place) if last_activations else None,
        moved_by_a_relu=lambda: output_moves(run, {node: node.value.relu() for node in first_maps}),
        moved_by_a_plain_end=lambda: _moved_without(run, last_steps),
    )


def _gate(block: Block, first_maps: list[Node], hidden: Node) -> Gate | None:
    """The first hidden unit, as a function of the two numbers that it is made of. None if it is made of more."""
    graph, steps = block.graph, block.graph.between(first_maps, [hidden])
    joins = [node for node in steps if len(node.live_parents) > 1 and node.op not in MOVES]
    if not joins or sum(node.value.numel() for node in first_maps) != 2 * hidden.value.numel():
        return None
    with torch.enable_grad():
        ones = {node: torch.ones_like(node.value, requires_grad=True) for node in first_maps}
        unit = graph.replay(ones, [hidden])[0].flatten()[0]
        slopes = torch.autograd.grad(unit, list(ones.values()), materialize_grads=True)
    read = Gather(first_maps, torch.cat([slope.flatten() for slope in slopes]).nonzero().flatten().numpy())
    if len(read.index) not in (1, 2):
        return None

    def unit_at(a: float, b: float) -> float:
        return float(graph.replay(read.scatter(np.array([a, b])[: len(read.index)]), [hidden])[0].flatten()[0])

    numbers = read(node.value for node in first_maps)  # both are 0 in an expert that is given a blanked position
    activation = next((node for node in reversed(steps) if node.op in ACTIVATIONS), joins[-1])
    return Gate(
        place=_line_in_network(joins[-1], block),
        activation_at=_line_in_network(activation, block),
        second_branch_at=_line_in_network(first_maps[1] if len(first_maps) > 1 else joins[-1], block),
        has_two_branches=len(numbers) == 2 and (numbers[0] != numbers[1] or not numbers.any()),
        table=np.array([[unit_at(a, b) for b in GATE_INPUTS] for a in GATE_INPUTS]),
    )


def _moved_without(run: Pass, steps: list[Node]) -> float:
    """How far the output moves with the activations among these steps left out. NaN if none is a known activation."""
    if not (activations := [node for node in steps if node.op in ACTIVATIONS]):
        return np.nan
    plain = activations[0].live_parents[0].value
    return output_moves(run, {node: plain.reshape(node.shape) for node in activations})


def _stage(block: Block, starts: list[Node], end: Node) -> Stage:
    graph, width = block.graph, sum(node.value.numel() for node in starts)
    inputs = Gather(starts, np.arange(width))
    first_step = next((node for node in graph.between(starts, [end]) if node.op not in MOVES), block.key)
    return Stage(
        place=_line_in_network(first_step, block),
        width=width,
        run=lambda numbers: array(graph.replay(inputs.scatter(numbers), [end])[0]).ravel(),
    )


def _line_in_network(node: Node, network: Block) -> Place:
    """The line in the network's own class, not in an activation's; or where an `nn.Sequential` is put together."""
    owner = network.call.owner()
    if isinstance(owner.module, nn.Sequential):
        return network_built_at(owner.module, owner, node.place)
    place = node.place
    for call in node.call.chain():
        if call.module is owner.module:
            return place
        place = call.made_at
    return node.place
