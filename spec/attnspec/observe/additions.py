"""Steps that some designs add to an attention. A replay can leave them out, so that the rest is judged as usual."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from attnspec.paper.tolerance import same
from attnspec.trace.errors import Unreadable
from attnspec.trace.graph import Graph, array, is_shift
from attnspec.trace.tape import Node
from attnspec.trace.vocabulary import ORDERINGS, PRODUCTS

_MASKED = -1e3  # a score below this is a mask's fill


@dataclass
class AddedStep:
    kind: Literal["top-k", "talking heads", "sink"]
    node: Node
    without: dict[Node, Tensor]  # given these values, the step changes nothing


def head_mixing_matrix(node: Node) -> Node | None:
    """The matrix of a step that could mix the heads of (B, h, L, L) scores."""
    if len(node.shape) != 4 or len(node.live_parents) != 1 or node.op not in PRODUCTS | {"conv2d"}:
        return None
    matrices = (constant for constant in node.constants if constant.learned and len(constant.shape) > 1)
    return next((matrix for matrix in matrices if matrix.value.numel() == matrix.shape[0] ** 2), None)


def find_added_steps(
    graph: Graph, products: list[Node], path: list[Node], weights: list[Node], h: int
) -> list[AddedStep]:
    """`path` leads from the products QKᵀ to the weights."""
    mixings = [_talking_heads(node, matrix, h) for node in path if (matrix := head_mixing_matrix(node))]
    rankings = (child for node in (*products, *path) for child in node.children if child.op in ("topk", "kthvalue"))
    choices = (_top_k(graph, ranking, weights) for ranking in rankings)
    return [*mixings, *filter(None, choices), *filter(None, (_sink(graph, products, node) for node in path))]


def _sink(graph: Graph, products: list[Node], node: Node) -> AddedStep | None:
    """The attention sink at this step, if there is one.

    A sink is one more score in each row, which belongs to no key. In a softmax by hand it is one more exponential in
    the sum.
    """
    if node.op == "cat" and len(node.live_parents) == len(node.constants) == 1:
        sink, is_exponential = node.constants[0], any(step.op == "exp" for step in graph.between(products, [node]))
        if sink.shape == (*node.shape[:-1], 1) and not is_exponential:
            return AddedStep("sink", node, {sink: torch.full_like(sink.value, torch.finfo(sink.value.dtype).min)})
    if node.op == "add" and len(node.parents) == 2:
        for total, term in (node.parents, node.parents[::-1]):
            is_a_row_sum = total.op == "sum" and total.roots and total.parents[0].op == "exp"
            if is_a_row_sum and term.op == "exp" and term.learned:
                return AddedStep("sink", node, {term: torch.zeros_like(term.value)})
    return None


def _talking_heads(node: Node, matrix: Node, h: int) -> AddedStep:
    """The step that mixes the heads' scores. With the identity for its matrix and no bias, each keeps its own."""
    scores = node.live_parents[0].value
    without = {constant: torch.zeros_like(constant.value) for constant in node.constants}
    without[matrix] = torch.eye(matrix.shape[0], dtype=scores.dtype).reshape(matrix.shape)
    if scores.min() < _MASKED:
        raise Unreadable(f"the step at {node.place.cited} mixes scores that are already masked")
    unmixed = node.again(lambda operand: without.get(operand, operand.value))
    if matrix.shape[0] != h or not same(array(scores), array(unmixed)):
        raise Unreadable(f"the scores go through a linear map at {node.place.cited}")
    return AddedStep("talking heads", node, without)


def _top_k(graph: Graph, ranking: Node, weights: list[Node]) -> AddedStep | None:
    """The step that keeps each query's best keys, or None if this ranking does not reach the weights.

    To leave it out, a replay marks every key as the best key of its row is marked.
    """
    scores = ranking.live_parents[0]
    results = [node for node in graph.tape.nodes if node.func is ranking.func and node.args is ranking.args]
    made_of_it = (node for node in graph.tape.nodes if any(map(node.follows, results)))
    used = [node for node in made_of_it if any(each.follows(node) for each in weights)]
    if not used:
        return None
    marks = [node for node in used if node.op in ORDERINGS | {"scatter"} and node.shape == scores.shape]
    if not marks or marks[0].roots:
        raise Unreadable(f"the attention at {ranking.place.cited} picks out each query's best keys")
    at_the_best = marks[0].value.gather(-1, scores.value.argmax(-1, keepdim=True))
    return AddedStep("top-k", ranking, {marks[0]: at_the_best.expand(scores.shape)})


def zeros_for_cancelled_shifts(graph: Graph, steps: list[Node], out: Node) -> dict[Node, Tensor]:
    """Zeros for each statistic whose subtraction the softmax cancels, such as the mean of the keys."""
    zeros: dict[Node, Tensor] = {}
    for operand, statistic in (node.live_parents for node in steps if is_shift(node)):
        if statistic.value.numel() < operand.value.numel():
            trial = zeros | {statistic: torch.zeros_like(statistic.value)}
            if same(array(out.value), array(graph.replay(trial, [out])[0])):
                zeros = trial
    return zeros
