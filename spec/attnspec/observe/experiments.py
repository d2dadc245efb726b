"""Put one of the paper's steps in an attention's own place, and measure how far its output moves.

Each measure is the move of the output's worst row, relative to its size. It is infinite where it cannot be taken.
"""

import numpy as np
import torch
from torch import Tensor

from attnspec.observe.projections import constant_gain, is_scaling, map_results
from attnspec.observe.replays import Replays
from attnspec.observe.scores import Scores
from attnspec.observe.sites import Site
from attnspec.paper import oracle
from attnspec.paper.oracle import Array
from attnspec.paper.tolerance import ROUNDING, error, row_errors
from attnspec.parts.attention import Attention, Step
from attnspec.trace.graph import Gather
from attnspec.trace.tape import Node

_MOST_KEYS = 8  # only so many are tried, since the code may fix a long sequence


class Experiments:
    def __init__(self, attention: Attention, scores: Scores, replays: Replays, right_inputs: list[Node]) -> None:
        """`right_inputs` are the sequences that Q, K and V should read."""
        self.attention, self.scores, self.replays, self.right_inputs = attention, scores, replays, right_inputs
        self.site, self.graph = scores.site, scores.site.graph

    def moved_by(self, step: Step) -> float:
        if step == "order":
            return self._by_order()
        if step == "inputs":
            return self._by_right_inputs()
        given = self.replays.as_sources(*self.attention.inputs)
        expected = self._values_by_the_paper(step, given)
        return _distance(self.attention.output, self.replays.output(given | expected)) if expected else np.inf

    def _values_by_the_paper(self, step: Step, given: dict[Node, Tensor]) -> dict[Node, Tensor]:
        """The values that the paper's step gives from the attention's own previous stage."""
        a, site, scores = self.attention, self.site, self.scores
        match step:
            case "scores":
                return scores.logits.scatter(np.where(a.visible, oracle.scores(a.q, a.k) + a.bias, a.logits))
            case "bias":
                return scores.logits.scatter(a.logits - a.uneven_bias)
            case "softmax":
                return scores.softmax.scatter(oracle.softmax(oracle.hide(a.logits, a.visible)))
            case "weights":  # a constant factor on V or on the heads may be there to undo one on the weights
                gain = self.replays.gains[2] * constant_gain(self._steps_after_the_heads())
                return site.weights.scatter(a.softmax / (gain or 1))
        return self._only_rearranged("QKV".index(step), given)

    def _steps_after_the_heads(self) -> list[Node]:
        """The steps from the heads to the output, and the factors right after it.

        Without a W^O, the output comes before those factors.
        """
        last = self.site.out
        while len(last.children) == 1 and is_scaling(last.children[0]):
            last = last.children[0]
        return self.site.steps(self.site.mixes, [last])

    def _only_rearranged(self, index: int, given: dict[Node, Tensor]) -> dict[Node, Tensor]:
        """What Q, K or V would be if the results of its linear map were only rearranged and scaled by its gain."""
        starts, operands = map_results(self.site.feeds[index]), self.site.rows[index].nodes
        count = sum(node.value.numel() for node in starts)
        results = Gather(starts, np.arange(count))
        (numbers,) = self.site.read(given, results)
        labels = {node: label.numpy() for node, label in results.scatter(results.index).items()}
        carried = self.graph.carry(labels, operands)
        if not all(node in carried for node in operands):
            return {}
        gain = self.replays.gains[index]
        return {node: torch.tensor(gain * numbers[carried[node]], dtype=node.value.dtype) for node in operands}

    def _by_right_inputs(self) -> float:
        """How far the output moves when Q, K and V read the sequences that they should.

        The recorded sequences are used, since random ones would not be related as those are.
        """
        site, graph = self.site, self.graph
        operands: dict[Node, Tensor] = {}
        for feed, right, rows in zip(site.feeds, self.right_inputs, site.rows, strict=True):
            x = graph.sequence(right)
            if x.shape != graph.sequence(feed.source).shape:
                return np.inf
            values = site.replay({feed.source: graph.native(feed.source, x)}, rows.nodes)
            operands |= dict(zip(rows.nodes, values, strict=True))
        recorded = {source: source.value for source in site.sources}
        return _distance(self.replays.output(recorded), self.replays.output(recorded | operands))

    def _by_order(self) -> float:
        """Shuffle the first sample and replace the others. The paper's outputs for it would just be shuffled too."""
        a = self.attention
        if not a.visible.all() or a.has_positions:
            return np.inf
        is_first = (np.arange(a.sizes.B) == 0)[:, None, None]
        changed = [np.where(is_first, _shuffled(x), 1 - 2 * x) for x in a.inputs]
        return _distance(a.run(*changed)[0], _shuffled(a.output)[0])


def _shuffled(x: Array) -> Array:
    """The positions in an order that is neither a shift nor a reversal, so that code which does either is noticed."""
    length = x.shape[1]
    return x[:, [1, *range(length - 1, 1, -1), 0]] if length > 1 else x


def _distance(observed: Array, expected: Array) -> float:
    """The error between two outputs. NaN in both, as for a query that sees no key, is no difference."""
    is_known = np.isfinite(expected)
    if not is_known.any() or not np.array_equal(is_known, np.isfinite(observed)):
        return np.inf
    return error(observed, expected)


def moved_by_keys(site: Site, cells: Array) -> float:
    """How far a head's output for a query moves when a key and its value change, at worst among these cells.

    Large vectors are tried too, since a score of −20 hides a key from small ones only.
    """
    moved = _moved_by_keys(site, cells, size=1)
    return moved if moved > ROUNDING else _moved_by_keys(site, cells, size=10)


def _moved_by_keys(site: Site, cells: Array, size: float) -> float:
    random = np.random.default_rng(0)
    queries, keys, values = site.rows
    q, k, v = (random.normal(scale=size, size=rows.index.shape) for rows in site.rows)

    def heads(signs: Array | float) -> Array:
        return site.read(queries.scatter(q) | keys.scatter(k * signs) | values.scatter(v * signs), site.heads)[0]

    usual = heads(1)
    if not np.isfinite(usual[cells.any(-1)]).all():
        return np.inf
    moves = []
    for key in np.flatnonzero(cells.any((0, 1, 2)))[:_MOST_KEYS]:
        negated = heads(np.where(np.arange(site.S) == key, -1, 1)[:, None])
        moves.append(row_errors(negated, usual)[cells[..., key]].max())
    return float(max(moves, default=0))
