"""The norms and gates inside an attention. Replays go around them, so that they hide no fault in the rest."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from attnspec.paper.tolerance import close
from attnspec.trace.graph import Graph, array, dominator, is_dense, is_product, is_shift, upstream
from attnspec.trace.tape import Node
from attnspec.trace.vocabulary import CASTS, MOVES, NORMS, SCALINGS


@dataclass(eq=False)
class Bypass:
    """A stretch that a replay skips, by using the value of `start` for `end`. The two have the same shape."""

    kind: Literal["norm", "gate"]
    start: Node
    end: Node
    key: Node  # the step that divides, or that applies the gate
    inside: list[Node]


def norms_among(graph: Graph, steps: list[Node]) -> Iterator[Bypass]:
    """Each norm among these steps, with its gain and bias. A norm gives the same result for a larger input."""
    for key in steps:
        start = _normalised_by(graph, key)
        if start and start.shape == key.shape and _ignores_input_size(graph, start, key):
            end = _last_learned_step(key)
            yield Bypass("norm", start, end, key, graph.between([start], [end]))


def _normalised_by(graph: Graph, key: Node) -> Node | None:
    if key.op in NORMS:
        return key.live_parents[0]
    if key.op not in SCALINGS or len(set(key.live_parents)) != 2 or not (start := dominator(key.live_parents)):
        return None
    if any(is_dense(node) or is_product(node) for node in graph.between([start], [key])):
        return None
    return (dominator(start.live_parents) or start) if is_shift(start) else start


def _ignores_input_size(graph: Graph, start: Node, end: Node) -> bool:
    large = 50 * graph.noise(start)
    usual, tripled = (array(graph.replay({start: factor * large}, [end])[0]) for factor in (1, 3))
    return close(usual, tripled, 1e-2)


def _last_learned_step(key: Node) -> Node:
    """The last learned factor or term after a norm. A constant factor after that may be the scale of the scores."""
    node = end = key
    while len(node.children) == 1 and (node := node.children[0]).op in CASTS | {"mul", "add"}:
        if len(node.live_parents) > 1 or node.shape != key.shape:
            break
        if any(constant.learned for constant in node.constants):
            end = node
    return end


def _gates_among(steps: list[Node], mixes: list[Node], products: list[Node]) -> Iterator[Bypass]:
    """Each product of the heads with another live value. Dividing them by the softmax's sum is no gate."""
    for node in steps:
        heads = [parent for parent in node.live_parents if any(map(parent.follows, mixes))]
        factors = [parent for parent in node.live_parents if parent not in heads]
        if node.op != "mul" or len(heads) != 1 or len(factors) != 1 or heads[0].shape != node.shape:
            continue
        is_made_of_scores = any(map(factors[0].follows, products))
        if not is_made_of_scores or upstream(factors, lambda step: step.op not in MOVES)[0].op == "sigmoid":
            yield Bypass("gate", heads[0], node, node, [node])


def bypasses_before_w_o(graph: Graph, mixes: list[Node], products: list[Node], w_o: list[Node]) -> list[Bypass]:
    steps = graph.between(mixes, [dense.live_parents[0] for dense in w_o])
    return [*norms_among(graph, steps), *_gates_among(steps, mixes, products)]
