"""Where Q, K and V part ways, if that is before their projections. The sequence that they share is their stem."""

from dataclasses import dataclass
from itertools import permutations
from typing import Literal

import numpy as np

from attnspec.trace.errors import Unreadable
from attnspec.trace.graph import Graph, dominator, is_dense, is_product, on_source_side
from attnspec.trace.tape import Node


@dataclass
class Stems:
    nodes: list[Node]  # for Q, K and V
    kind: Literal["positions", "own maps"] | None = None  # what lies between them and the projections


def find_stems(graph: Graph, sources: list[Node], out: Node) -> Stems:
    """`sources` are the sequences that Q, K and V are projected from."""
    if sources[1] is sources[2]:
        return Stems(sources)
    return _before_positions(graph, sources, out) or _before_own_maps(graph, sources) or Stems(sources)


def _before_positions(graph: Graph, sources: list[Node], out: Node) -> Stems | None:
    """The stems if K reads what V reads plus a constant.

    Q may get a constant too, if only this attention reads that sum.
    """
    queries, keys, values = sources
    bare_queries, bare_keys = (_without_a_constant(graph, source) for source in (queries, keys))
    if not bare_keys or not graph.equal(bare_keys, values):
        return None
    is_for_it_alone = set(graph.between(sources, [out])).issuperset(queries.children)
    return Stems([bare_queries if bare_queries and is_for_it_alone else queries, bare_keys, values], "positions")


def _without_a_constant(graph: Graph, node: Node) -> Node | None:
    if node.op != "add" or len(node.live_parents) != 1 or not any(len(c.shape) > 1 for c in node.constants):
        return None
    return graph.origin(node.live_parents[0])


def _before_own_maps(graph: Graph, sources: list[Node]) -> Stems | None:
    """The stems if each source on the keys' side is made from one sequence, starting with a linear map of its own."""
    branches = [source for source in sources if on_source_side(source) == on_source_side(sources[1])]
    fork = dominator(branches)
    stem = fork and graph.origin(fork)
    if not stem or any(a.follows(b) or graph.equal(a, b) for a, b in permutations(branches, 2)):
        return None
    ways = [graph.between([stem], [branch]) for branch in branches]
    if not all(any(map(is_dense, way)) and not any(map(is_product, way)) for way in ways):
        return None
    for branch in branches:
        if not _is_position_wise(graph, stem, branch):
            raise Unreadable(f"the value at {branch.place.cited} mixes positions on the way to Q, K or V")
    return Stems([stem if source in branches else source for source in sources], "own maps")


def _is_position_wise(graph: Graph, start: Node, end: Node) -> bool:
    x = graph.sequence(start).copy()
    x[0, 1] = np.nan
    is_spoiled = np.isnan(graph.function(start, end)(x)).any(-1)
    return np.argwhere(is_spoiled).tolist() == [[0, 1]]
