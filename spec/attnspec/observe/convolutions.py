"""Convolutions among a model's layers, which mix positions on purpose."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from attnspec.observe.blocks import Block
from attnspec.trace.errors import Unreadable
from attnspec.trace.graph import Graph, is_product, is_spatial
from attnspec.trace.tape import Node

Tap = Callable[[int], int]  # from a kernel's size to one place in it

# Where a kernel meets the position that it computes: with padding on the right, on both sides, or on the left.
_OWN_TAPS: tuple[Tap, ...] = (lambda n: 0, lambda n: (n - 1) // 2, lambda n: n // 2, lambda n: n - 1)


def refuse_convolutions(graph: Graph) -> None:
    """Refuse convolutions within or between the layers, which mix positions on purpose."""
    if inner := inner_convolutions(graph):
        raise Unreadable(f"it convolves or pools among its layers at {inner[0].place.cited}, which no rule covers")


def inner_convolutions(graph: Graph) -> list[Node]:
    """The convolutions and poolings that are in neither the front nor the head."""
    spatial = filter(is_spatial, graph.live)
    return [node for node in spatial if not _is_in_front(graph, node) and not _is_in_head(graph, node)]


def _is_in_head(graph: Graph, node: Node) -> bool:
    """The head is all that comes after the last attention and the last residual sum."""
    later = (step for step in graph.live if step.follows(node))
    return not any(is_product(step) or (step.op == "add" and len(step.live_parents) > 1) for step in later)


def _is_in_front(graph: Graph, node: Node) -> bool:
    """For an input of tokens or vectors, the front is all that comes before the first attention."""
    if graph.signal_starts:
        return node in graph.fronts or node in graph.signal_starts.values()
    return not any(node.follows(product) for product in graph.live if is_product(product))


def mixing_convolution(network: Block) -> Node | None:
    """The network's first convolution over several positions, if nothing but its kernels mixes them."""
    convolutions = [node for node in network.inside if node.op == "conv1d" and is_spatial(node)]
    kernels = [node.parents[1] for node in convolutions]
    for tap in _OWN_TAPS if kernels else ():
        if _keeps_positions_apart(network, {kernel: _cut_to(tap, kernel.value) for kernel in kernels}):
            return convolutions[0]
    return None


def _cut_to(tap: Tap, kernel: Tensor) -> Tensor:
    size = kernel.shape[-1]
    return kernel * (torch.arange(size) == tap(size))


def _keeps_positions_apart(network: Block, kernels: dict[Node, Tensor]) -> bool:
    """Whether, with these kernels, a change at one position moves the output there and nowhere else."""
    graph, start, end = network.graph, network.start, network.end
    usual, changed = graph.sequence(start), graph.sequence(start).copy()
    changed[0, 1] += graph.random.standard_normal(usual.shape[-1])
    before, after = (
        graph.sequence(end, graph.replay({start: graph.native(start, x), **kernels}, [end])[0])
        for x in (usual, changed)
    )
    return bool(np.argwhere(~np.isclose(before, after).all(-1)).tolist() == [[0, 1]])
