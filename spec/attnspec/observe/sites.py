"""One attention's values in the paper's order, (B, h, L, ·), whatever the code's layout.

Which sample and position a row belongs to is measured, by putting NaN at positions of the input and seeing where it
arrives.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnspec.observe.additions import find_added_steps, zeros_for_cancelled_shifts
from attnspec.observe.bypasses import bypasses_before_w_o, norms_among
from attnspec.observe.site_ends import find_feeds, find_output
from attnspec.observe.stems import find_stems
from attnspec.paper.oracle import Array
from attnspec.trace.errors import Unreadable
from attnspec.trace.frames import Call, common
from attnspec.trace.graph import Gather, Graph, is_dense, is_shift, on_source_side
from attnspec.trace.products import Contraction, contraction
from attnspec.trace.tape import Node
from attnspec.trace.vocabulary import MOVES

NOWHERE = -1  # the label of a row that belongs to no one position


@dataclass
class Mix:
    """weights · V, with the products that its weights come from."""

    node: Node
    form: Contraction  # the weights are on the left
    products: list[Node]


def _positions_behind(spoil: Callable[[Array], list[Array]], count: int) -> list[Array]:
    """Which of `count` positions each result depends on, or NOWHERE.

    `spoil` puts NaN at the chosen positions, and says which results are then NaN. Each round finds one bit of each
    position's number.
    """
    labels: list[Array] = []
    for bit in range(max(count - 1, 1).bit_length()):
        chosen = np.arange(count) >> bit & 1 == 1
        ones, zeros = spoil(chosen), spoil(~chosen)
        labels = labels or [np.zeros(one.shape, int) for one in ones]
        for label, one, zero in zip(labels, ones, zeros, strict=True):
            label[...] = np.where((one == zero) | (label == NOWHERE), NOWHERE, label | one.astype(int) << bit)
    return labels


class Operand(NamedTuple):
    """Q, K or V."""

    vectors: Gather  # all its vectors, as (count, width)
    picks: Array  # for each row, the indices of the vectors that it uses


def _as_rows(index: Array) -> Array:
    return index.reshape(-1, index.shape[2])


def _values(mixes: list[Mix]) -> Operand:
    """V as an operand. The rows in one group of a product all weigh the same vectors."""
    groups = Gather.of((mix.form.right, mix.form.in_right.swapaxes(1, 2)) for mix in mixes)
    count, keys, _ = groups.index.shape
    rows_in_group = [mix.form.in_left.shape[1] for mix in mixes for _ in mix.form.in_left]
    picks = np.repeat(np.arange(count * keys).reshape(count, keys), rows_in_group, axis=0)
    return Operand(Gather(groups.nodes, _as_rows(groups.index)), picks)


def _left_factors(forms: list[Contraction], cells: Array) -> Operand:
    """The vectors on the left of these products, and which of them each cell of the scores is made from."""
    vectors = Gather.of((form.left, _as_rows(form.in_left)) for form in forms)
    of_cell, first = [], 0
    for form in forms:
        groups, rows, _ = form.in_result.shape
        numbers = np.empty(form.in_result.size, int)
        numbers[form.in_result] = first + np.arange(groups * rows).reshape(groups, rows, 1)
        of_cell.append(numbers)
        first += groups * rows
    return Operand(vectors, np.concatenate(of_cell)[cells])


class Site:
    """One attention, with all its heads, from the sequences that it reads to the one that it gives.

    A *row* is one query of one head. The code may keep its rows in any order, and in any number of tensors.
    """

    def __init__(self, graph: Graph, mixes: list[Mix], joining: list[Node], taken: set[Node]) -> None:
        """`joining` is what is made of the heads alone. `taken` are the maps that are an earlier attention's W^O."""
        self.graph = graph
        self.keys_are_stack_input = False  # a cross-attention that lacks the encoder's output; set by `find_sites`
        self.mixes = [mix.node for mix in mixes]
        self.products = list(dict.fromkeys(node for mix in mixes for node in mix.products))
        self.w_o = [node for node in joining if is_dense(node)]
        self.out = find_output(graph, self.mixes, joining)

        weights = Gather.of((mix.form.left, _as_rows(mix.form.in_left)) for mix in mixes)
        heads = Gather.of((mix.node, _as_rows(mix.form.in_result)) for mix in mixes)
        self.path = graph.between(self.products, weights.nodes)  # from the scores to the weights
        self._carried = graph.carry(self._score_labels(), weights.nodes)
        cells = self._scores_behind(weights)
        operands = [*self._queries_and_keys(cells), _values(mixes)]
        self.vectors = [operand.vectors for operand in operands]
        self.operand_nodes = [node for vectors in self.vectors for node in vectors.nodes]

        self._find_sources(taken)
        if len(cells) % (self.B * self.L):
            raise Unreadable(f"the attention at {self.mixes[0].place.cited} has no row for some queries")
        self.h = len(cells) // (self.B * self.L)

        self._find_what_replays_leave_out(weights.nodes)

        labels = self._vector_labels()
        order = self._order(labels[0][operands[0].picks], has_a_row_per_query=mixes[0].form.in_left.shape[1] == self.L)
        self.picks = [operand.picks[order] for operand in operands]  # (B, h, L) for Q; (B, h, L, keys) for K and V
        self.labels = [self.sample_and_position(label[picks]) for label, picks in zip(labels, self.picks, strict=True)]
        firsts = (self.picks[0], self.picks[1][:, :, 0], self.picks[2][:, :, 0])
        self.rows = [vectors[picks] for vectors, picks in zip(self.vectors, firsts, strict=True)]  # (B, h, length, ·)
        self.weights, self.heads, self._cells = weights[order], heads[order], cells[order]

    def _scores_behind(self, weights: Gather) -> Array:
        """For each weight, the number of the score that it comes from."""
        if not all(node in self._carried for node in weights.nodes):
            raise Unreadable(f"the weights at {self.mixes[0].place.cited} cannot be followed back to the scores")
        return weights(torch.tensor(self._carried[node]) for node in weights.nodes).astype(int)

    def _find_sources(self, taken: set[Node]) -> None:
        graph = self.graph
        self.feeds = find_feeds(graph, [vectors.nodes for vectors in self.vectors], taken, self.mixes[0])
        self.sources = list(dict.fromkeys(feed.source for feed in self.feeds))
        self.stems = find_stems(graph, [feed.source for feed in self.feeds], self.out)
        self.B, self.L, self.d_model = graph.sequence(self.feeds[0].source).shape
        self.S = graph.sequence(self.feeds[1].source).shape[1]
        self._longest = max(graph.sequence(source).shape[1] for source in self.sources)

    def _find_what_replays_leave_out(self, weights: list[Node]) -> None:
        """Replays leave out what a design adds to Eq. 1, and what has no effect."""
        graph = self.graph
        self.added_steps = find_added_steps(graph, self.products, self.path, weights, self.h)
        self.added_nodes = [step.node for step in self.added_steps]
        self.left_out = zeros_for_cancelled_shifts(graph, graph.between(self.sources, self.vectors[1].nodes), self.out)
        for step in self.added_steps:
            self.left_out |= step.without
        before_w_o = bypasses_before_w_o(graph, self.mixes, self.products, self.w_o)
        self.bypasses = [*norms_among(graph, graph.between(self.sources, self.operand_nodes)), *before_w_o]
        self._bypassed = {bypass.end: bypass.start for bypass in self.bypasses}

    def _vector_labels(self) -> list[Array]:
        """The position of each vector of Q, K and V. Layers and scenarios that do the same steps share the answer."""
        graph, ends = self.graph, self.operand_nodes
        layout = [vectors.index[:, 0].tobytes() for vectors in self.vectors]
        steps = (graph.tape.form(self.sources, ends), len(self.left_out), *layout, *map(graph.axes, self.sources))
        if steps not in graph.located:
            graph.located[steps] = self._measure_vector_labels()
        return graph.located[steps]

    @cached_property
    def call(self) -> Call:
        """The innermost call that holds it. An encoder may project the keys and values for it, outside that call."""
        side = on_source_side(self.feeds[0].source)
        linear_maps = [
            dense for feed in self.feeds if on_source_side(feed.source) == side for dense in feed.linear_maps
        ]
        return common(*(node.call for node in (*self.mixes, *self.products, *linear_maps)))

    @property
    def crosses(self) -> bool:
        return len(set(map(on_source_side, self.sources))) > 1

    @cached_property
    def weight_addresses(self) -> set[int]:
        """Of the matrices and biases of its projections."""
        return {
            weight.tensor.data_ptr() for feed in self.feeds for dense in feed.linear_maps for weight in dense.constants
        }

    @cached_property
    def inside(self) -> set[Node]:
        return set(self.graph.between(self.stems.nodes, [self.out]))

    @cached_property
    def _zeros_for_row_shifts(self) -> dict[Node, Tensor]:
        """Zeros for each row's maximum or mean, where that is subtracted from the scores. No weight depends on it."""
        pairs = (node.live_parents for node in self.path if is_shift(node))
        return {
            shift: torch.zeros_like(shift.value)
            for scores, shift in pairs
            if shift.shape in ((), (*scores.shape[:-1], 1))
            and {node.op for node in self.graph.between([scores], [shift])} - MOVES in ({"max"}, {"mean"})
        }

    @cached_property
    def _zeros(self) -> dict[Node, Array]:
        return {node: np.zeros(self.graph.sequence(node).shape) for node in self.sources}

    def sample_and_position(self, label: Array) -> Array:
        return np.where(label[..., None] == NOWHERE, NOWHERE, np.stack(np.divmod(label, self._longest), -1))

    def spoiled(self, sequence: Array, chosen: Array) -> Array:
        """A (B, length, ·) array with NaN at the chosen positions, which are numbered sample after sample."""
        return np.where(chosen.reshape(self.B, self._longest)[:, : sequence.shape[1], None], np.nan, sequence)

    def positions_behind(self, spoil: Callable[[Array], list[Array]]) -> list[Array]:
        return _positions_behind(spoil, self.B * self._longest)

    def new_sources(self, make: Callable[[Array], Array]) -> dict[Node, Tensor]:
        """New values for the sources. `make` is given zeros of each source's shape, (B, length, width)."""
        graph = self.graph
        return {node: graph.native(node, make(zeros)) for node, zeros in self._zeros.items()}

    def random_sources(self) -> dict[Node, Tensor]:
        return self.new_sources(lambda zeros: self.graph.random.standard_normal(zeros.shape))

    def steps(self, starts: Iterable[Node], ends: Iterable[Node]) -> list[Node]:
        """The steps between these values, without those that replays go around."""
        bypassed = {node for bypass in self.bypasses for node in bypass.inside}
        return [node for node in self.graph.between(starts, ends) if node not in bypassed]

    def replay(self, given: dict[Node, Tensor], wanted: list[Node], through: Node | None = None) -> list[Tensor]:
        """Replay without what a design adds to Eq. 1. The one bypass that ends in `through` is run all the same."""
        bypassed = {end: start for end, start in self._bypassed.items() if end is not through}
        return self.graph.replay(given | self.left_out, wanted, bypassed)

    def read(self, given: dict[Node, Tensor], *gathers: Gather) -> list[Array]:
        wanted = [node for gather in gathers for node in gather.nodes]
        values = iter(self.replay(given | self._zeros_for_row_shifts, wanted))
        return [gather([next(values) for _ in gather.nodes]) for gather in gathers]

    def cells(self, nodes: list[Node]) -> Gather:
        """Values on the way from the scores to the weights, as (B, h, L, keys)."""
        if not all(node in self._carried for node in nodes):
            raise Unreadable(f"the scores cannot be followed through {nodes[0].place.cited}")
        labels = np.concatenate([self._carried[node].ravel() for node in nodes])
        where = np.zeros(sum(node.value.numel() for node in self.products) + 1, int)
        where[labels] = np.arange(len(labels))
        return Gather(nodes, where[self._cells])

    def _score_labels(self) -> dict[Node, Array]:
        ends = np.cumsum([node.value.numel() for node in self.products])
        return {n: np.arange(end - n.value.numel(), end) for n, end in zip(self.products, ends, strict=True)}

    def _queries_and_keys(self, cells: Array) -> tuple[Operand, Operand]:
        """The query is the factor that stays the same along a row."""
        forms = [contraction(node) for node in self.products]
        left, right = _left_factors(forms, cells), _left_factors([form.swapped() for form in forms], cells)
        for queries, keys in ((left, right), (right, left)):
            if cells.min() >= 0 and (queries.picks == queries.picks[:, :1]).all():
                return Operand(queries.vectors, queries.picks[:, 0]), keys
        raise Unreadable(f"the rows of the weights at {self.mixes[0].place.cited} belong to no one query")

    def _measure_vector_labels(self) -> list[Array]:
        firsts = [vectors[:, 0] for vectors in self.vectors]
        numbers = np.arange(self.B * self._longest).reshape(self.B, -1, 1)
        labels = self.new_sources(lambda zeros: zeros + numbers[:, : zeros.shape[1]])
        ramps = self.new_sources(lambda zeros: zeros + np.arange(zeros.shape[2]))
        sources = {node: (ramps[node], labels[node].long()) for node in self.sources}

        def spoil(chosen: Array) -> list[Array]:
            marks = torch.tensor(np.where(chosen, np.nan, 0))
            given = {node: (ramp + marks[label]).to(ramp.dtype) for node, (ramp, label) in sources.items()}
            return [np.isnan(numbers) for numbers in self.read(given, *firsts)]

        return self.positions_behind(spoil)

    def _order(self, query: Array, has_a_row_per_query: bool) -> Array:
        """The rows' indices as (B, h, L). If a wrong split has scrambled them, the code's own order is kept."""
        natural = np.arange(len(query)).reshape(self.B, self.h, self.L)
        measured = np.argsort(query, kind="stable").reshape(self.B, self.L, self.h).swapaxes(1, 2)
        expected = np.arange(self.B)[:, None, None] * self._longest + np.arange(self.L)
        whole_rows = (np.diff(measured, axis=2) == 1).all() or not has_a_row_per_query
        return measured if (query[measured] == expected).all() and whole_rows else natural
