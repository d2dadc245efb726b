"""Measure a mixture of experts. Its output is linear in theirs, so a gradient gives each one's weight in any form."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor

from attnspec.observe.blocks import Block
from attnspec.observe.feed_forwards import observe_feed_forward
from attnspec.observe.layers import called_at
from attnspec.observe.specimen import Pass
from attnspec.paper.tolerance import TOLERANCE, close
from attnspec.parts.feed_forwards import FeedForward
from attnspec.parts.mixtures import Loss, Mixture, Share
from attnspec.rules import Unchecked
from attnspec.subject import Place
from attnspec.trace.frames import common
from attnspec.trace.graph import array, is_dense, upstream, with_bias
from attnspec.trace.tape import Node
from attnspec.trace.vocabulary import ORDERINGS, PICKS, PRODUCTS, RESHAPES

_MOST_SHARES = 64
_NORMALISINGS = ("softmax", "sigmoid", "div", "normalize")
_ASSIGNMENTS = frozenset({"setitem", "index_put", "index_copy"})
_WRITES = _ASSIGNMENTS | {"scatter", "masked_scatter", "where", "overwrite"}


def _is_an_experts_map(node: Node) -> bool:
    """Whether a step is a linear map, which may take the router's weights as a further factor."""
    return is_dense(node) or (node.op in PRODUCTS | {"grouped_mm"} and any(c.learned for c in node.constants))


class Experts:
    """The steps of one mixture, sorted into the router's and the experts'."""

    def __init__(self, block: Block) -> None:
        self.block, self.graph, graph = block, block.graph, block.graph
        inside = set(block.inside)
        self.steps = [node for node in graph.live if block.call in node.call.chain() or node in inside]
        self.scores = upstream([block.key], is_dense)[0]
        self.choice = self._choice_of_experts()
        self.maps = [node for node in self.steps if _is_an_experts_map(node) and not block.key.follows(node)]
        self.token_grid, width = graph.sequence(block.start).shape[:2], graph.sequence(block.start).shape[2]
        inner = {earlier for node in self.maps for earlier in upstream(node.live_parents, _is_an_experts_map)}
        self.outputs = [node for node in self.maps if node not in inner and _rows(node.value).shape[1] == width]
        comparisons = (node for node in graph.tape.nodes if node.op in ORDERINGS and block.call in node.call.chain())
        self._recorded_comparisons = {node: node.value for node in comparisons}

    def _choice_of_experts(self) -> Node:
        """The ranking that picks the experts. A router may choose groups before it, or fill each expert after it."""
        block, count = self.block, self.scores.shape[-1]
        choices = [node for node in self.graph.choices if block.call in node.call.chain()]
        of_experts = (node for node in reversed(choices) if node.parents[0].shape[-1] == count)
        return next(filter(block.end.follows, of_experts), choices[0])

    def mixture(self) -> Mixture:
        routing, results = self._made_of([self.scores]), self._made_of(self.outputs)
        weighings = [node for node in routing if node in results]
        weighing = next((node for node in weighings if node in self.block.inside), None)
        normalisings = [node for node in routing if node not in results and node.op in _NORMALISINGS]
        combining = next((node for node in (*weighings, *filter(_combines_outputs, results))), self.block.end)
        return Mixture(
            place=self.choice.place,
            chosen=self.chosen,
            combined_at=self._own_line(combining),
            weighed_at=self._picked_at(weighing, routing, results) if weighing else None,
            normalised_at=(normalisings or [self.choice])[-1].place,
            by_other_tokens=cache(self._by_other_tokens),
            router_gradient=cache(self._router_gradient),
            shares=cache(lambda: list(self._shares())),
            losses=cache(lambda: [*self._dropped(), *self._overwritten()]),
        )

    def networks(self, run: Pass) -> Iterator[FeedForward]:
        """One expert of each kind, such as a routed and a shared one."""
        by_rows = sorted((node for node in self.outputs if node.value.numel()), key=lambda node: node.value.numel())
        for last in {(node.place, node.live_parents[0].shape[-1]): node for node in by_rows}.values():
            firsts = upstream(last.live_parents, is_dense)
            if is_dense(last) and all(first in self.maps for first in firsts):
                call = common(*(node.call for node in (*firsts, last)))
                block = Block(self.graph, "feed-forward", self.block.start, with_bias(last), last, call)
                yield replace(observe_feed_forward(run, block), run=None)

    @property
    def chosen(self) -> int:
        if self.choice.op in ("sort", "argsort"):
            return max(1, sum(len(_rows(node.value)) for node in self.outputs) // np.prod(self.token_grid).item())
        return self.choice.shape[-1] if self.choice.op == "topk" else 1

    def _made_of(self, starts: list[Node]) -> list[Node]:
        """The steps whose numbers, and not just whose indices, come from these."""
        reached = set(starts)
        for node in self.steps:
            if not reached.isdisjoint(node.live_parents):
                reached.add(node)
        return [node for node in self.steps if node in reached and node not in starts]

    def _own_line(self, node: Node) -> Place:
        """The step's line; or, if that is in an expert's class, the mixture's line that calls the expert."""
        is_in_an_expert = any(
            node.call.owner() is each.call.owner() for each in self.maps if len(each.constants[0].shape) < 3
        )
        return called_at(node.call, self.block.call, node.place) if is_in_an_expert else node.place

    def _picked_at(self, weighing: Node, routing: list[Node], results: list[Node]) -> Place:
        factors = [parent for parent in weighing.live_parents if parent in routing and parent not in results]
        picks = (node for node in upstream(factors, lambda node: node.op in PICKS) if node.op in PICKS)
        return next((node for node in picks if node.call is weighing.call), weighing).place

    def _replay(self, given: dict[Node, Tensor], wanted: list[Node]) -> list[Tensor]:
        return self.graph.replay(self._recorded_comparisons | given, wanted)

    @cached_property
    def _routes_tokens(self) -> bool:
        """Whether the router chooses for each token, and not for a whole sample."""
        return len(_rows(self.scores.value)) == np.prod(self.token_grid)

    def _by_other_tokens(self) -> tuple[Place, float]:
        """Where, and how far, a token's output moves with other tokens.

        Half of the tokens are changed and then the other half, and no number may move both times.
        """
        graph, block = self.graph, self.block
        x, usual = graph.sequence(block.start), graph.sequence(block.end)
        if usual.shape != x.shape:
            raise Unchecked(f"The mixture at {self.choice.place.cited} gives another shape than it takes.")
        half = np.random.default_rng(0).permutation(x[..., 0].size).reshape(self.token_grid) % 2 == 0
        if not self._routes_tokens:
            half = np.indices(self.token_grid)[0] == 0
        moved, replays = 0.0, []
        for chosen in (half, ~half):
            changed = graph.native(block.start, x + chosen[..., None] * graph.random.standard_normal(x.shape))
            replays.append(self._replay({block.start: changed}, block.inside))
            distance = np.abs(graph.sequence(block.end, replays[-1][-1]) - usual)[~chosen]
            moved = max(moved, float(distance.max(initial=0) / np.abs(usual).max()))
        triples = zip(block.inside, *replays, strict=True)
        mixes = (node for node, one, other in triples if (_differ(one, node) & _differ(other, node)).any())
        first = next(mixes, None)  # a sum is not blamed: it may only add a shared expert to misplaced tokens
        return (first if first and first.op != "add" else self._last_reordering()).place, moved

    def _last_reordering(self) -> Node:
        """The step that most likely puts tokens in each other's places."""
        after = [self.block.end, *(child for child in self.block.end.children if child in self.steps)]
        flips = [n for n in (*self.block.inside, *after) if n.op == "transpose" and self.graph.axes(n)]
        indexed = [node for node in self.block.inside if any(not parent.real for parent in node.parents)]
        return (flips or indexed or [node for node in after if node.op in RESHAPES] or after)[-1]

    def _router_gradient(self) -> float | None:
        """The size of the gradient that reaches the router's scores.

        None if the router has no weights or is detached. Another clause judges a detached path.
        """
        end, way = self.block.end, self._made_of([self.scores])
        if not any(constant.learned for constant in self.scores.constants) or any(n.op == "detach" for n in way):
            return None
        if not self.outputs:
            raise Unchecked(f"The experts that the router at {self.choice.place.cited} chooses could not be found.")
        if end not in way:
            return 0.0
        with torch.enable_grad():
            scores = self.scores.value.clone().requires_grad_()
            (output,) = self._replay({self.scores: scores}, [end])
            (gradient,) = torch.autograd.grad((output * self.graph.noise(end)).sum(), scores, materialize_grads=True)
        return float(gradient.norm() / end.value.norm())

    @torch.enable_grad()
    def _shares(self) -> Iterator[Share]:
        """The weight with which each routed output enters the sum, and the score that it rises with."""
        if not (used := self._outputs_before_weighing()):
            return
        given = {node: node.value.clone().requires_grad_() for node in (self.scores, *used)}
        (output,) = self._replay(given, [self.block.end])
        gradients = torch.autograd.grad(output.sum(), [given[node] for node in used], create_graph=True)
        rows = [(node, row) for node, each in zip(used, gradients, strict=True) for row in _rows(each) if row.any()]
        if not all(close(array(row), float(row[0].detach())) for _, row in rows):
            return  # a norm or a map follows the sum
        routed = [(node, row[0]) for node, row in rows if row.requires_grad][:_MOST_SHARES]
        has_several = len({node for node, _ in routed}) > 1
        for node, weight in routed:
            (slopes,) = torch.autograd.grad(weight, given[self.scores], retain_graph=True, materialize_grads=True)
            if slopes.max() > TOLERANCE:
                score = divmod(int(slopes.argmax()), self.scores.shape[-1])
                network = self._fingerprint_of(node) if has_several else None
                yield Share(float(weight.detach()), score, network, self._own_line(node))

    def _outputs_before_weighing(self) -> list[Node]:
        """The experts' outputs that reach the sum. There are none if the router's weights are already in them."""
        used = [node for node in self.outputs if node in self.block.inside and node.value.numel()]
        weighted = self._made_of([self.scores])
        return used if used and self._routes_tokens and not any(node in weighted for node in used) else []

    def _fingerprint_of(self, output: Node) -> object:
        """The first number of each of an expert's matrices. None if all experts' matrices are one stacked tensor.

        Numbers tell the experts apart where addresses would not, since each call may copy its matrices.
        """
        maps = [node for node in self.graph.between([self.block.start], [output]) if node in self.maps]
        matrices = [constant.value for node in maps for constant in node.constants if constant.value.dim() > 1]
        if any(matrix.dim() > 2 for matrix in matrices):
            return None
        return tuple(float(matrix[0, 0]) for matrix in matrices)

    def _dropped(self) -> Iterator[Loss]:
        """Outputs that are weighted, and then go nowhere."""
        weighted = self._made_of([self.scores])
        for output in (node for node in self.outputs if node not in self.block.inside and node.value.numel()):
            if ends := [node for node in self._made_of([output]) if node in weighted]:
                yield Loss(ends[-1].place, len(_rows(output.value)))

    def _overwritten(self) -> Iterator[Loss]:
        """Outputs that a later write replaces. That is no loss if each token has only one expert."""
        results = [node for node in self._made_of(self.outputs) if node in self.block.inside]
        writes = [node for node in results if node.op in _WRITES]
        if self.chosen == 1 or not writes:
            return
        noisy = {node: node.value + self.graph.noise(node) for node in self.outputs}
        with_noise = dict(zip(results, self._replay(noisy, results), strict=True))
        for write in writes:
            old = write.parents[-1 if write.op == "where" else 0]
            is_a_result = old in with_noise and old.shape == write.shape
            count = self._lost_in(write, old, _differ(with_noise[old], old)) if is_a_result else 0
            if count := count or _written_twice(write):
                yield Loss(write.place, count // _rows(self.outputs[0].value).shape[1])

    def _lost_in(self, write: Node, old: Node, holds_outputs: Tensor) -> int:
        """How many numbers of outputs this write replaces, if they reach the sum in no other way."""
        replaced, end = holds_outputs & (write.value != old.value), self.block.end
        if not replaced.any():
            return 0
        (output,) = self._replay({old: old.value + replaced}, [end])
        return 0 if _differ(output, end).any() else int(replaced.sum())


def _rows(value: Tensor) -> Tensor:
    """The value as a matrix of rows, without the last axis of 1 that a product with column vectors leaves."""
    value = value.squeeze(-1) if value.dim() > 2 else value
    return value.reshape(-1, value.shape[-1])


def _differ(value: Tensor, node: Node) -> Tensor:
    """Where a value differs from the recorded one. NaN, which an empty buffer may hold, counts as no difference."""
    return (value - node.value).abs() > 1e-6 * (1 + node.value.abs())


def _combines_outputs(node: Node) -> bool:
    is_a_sum = node.op == "add" and not any(constant.learned for constant in node.constants)
    return is_a_sum or node.op in _WRITES | PRODUCTS | {"index_add", "scatter_add", "sum", "mean"}


def _written_twice(write: Node) -> int:
    """How many numbers an assignment loses because its index names a row more than once, as in `out[rows] += y`."""
    source = write.parents[-1]
    if write.op not in _ASSIGNMENTS or not source.roots:
        return 0

    def read(node: Node) -> Tensor:
        return torch.full_like(node.value, float(node is source)) if node.real else node.value

    return max(source.value.numel() - int(write.again(read).sum()), 0)
