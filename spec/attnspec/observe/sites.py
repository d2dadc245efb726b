"""One attention's values in the paper's order, (B, h, L, ·), whatever the code's layout.

Which sample and position a row belongs to is measured, by putting NaN at positions of the input and seeing where it
arrives.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from attnspec.paper.oracle import Array
from attnspec.trace.errors import Unreadable
from attnspec.trace.frames import Call, common
from attnspec.trace.graph import (
    Gather,
    Graph,
    dominator,
    is_dense,
    is_product,
    is_shift,
    on_source_side,
    settled,
    upstream,
)
from attnspec.trace.products import Contraction, contraction
from attnspec.trace.tape import Node
from attnspec.trace.vocabulary import ACTIVATIONS, MOVES

NOWHERE = -1  # the label of a row that belongs to no one position


@dataclass
class Feed:
    """How Q, K or V comes from a sequence."""

    source: Node
    denses: list[Node]  # none if it is not projected


@dataclass
class Mix:
    """weights · V, with the products that its weights come from."""

    node: Node
    form: Contraction  # the weights are on the left
    products: list[Node]


def positions(coded: Callable[[Array], list[Array]], count: int) -> list[Array]:
    """Which of `count` positions each result depends on, or NOWHERE. `coded` gets a choice of them to spoil."""
    labels: list[Array] = []
    for bit in range(max(count - 1, 1).bit_length()):
        chosen = np.arange(count) >> bit & 1 == 1
        ones, zeros = coded(chosen), coded(~chosen)
        labels = labels or [np.zeros(one.shape, int) for one in ones]
        for label, one, zero in zip(labels, ones, zeros, strict=True):
            label[...] = np.where((one == zero) | (label == NOWHERE), NOWHERE, label | one.astype(int) << bit)
    return labels


def _without_low_rank_terms(graph: Graph, source: Node, denses: list[Node], operands: list[Node]) -> list[Node]:
    """Wx + BAx is one linear map. A factor on BAx is part of that map, so factors are measured from Wx alone."""

    def sums(maps: list[Node]) -> list[Node]:
        adds = (node for node in graph.between(maps, operands) if node.op in ("add", "sub"))
        made_of = {node: {frozenset(filter(p.follows, maps)) for p in node.live_parents} for node in adds}
        return [node for node, terms in made_of.items() if sum(map(bool, terms)) > 1]

    if not (found := sums(denses)):
        return denses
    direct = [dense for dense in denses if not any(map(is_dense, graph.between([source], dense.live_parents)))]
    terms = [p for node in found for p in node.live_parents if not any(map(p.follows, direct))]
    linear = all(
        is_dense(node) or node.op in MOVES or (node.op in ("mul", "div", "add") and len(node.live_parents) == 1)
        for node in graph.between([source], terms)
    )
    if not direct or sums(direct) or not linear:
        raise Unreadable(f"the projection at {found[0].place.cited} is a sum of maps that it cannot read as one")
    return direct


class Site:
    """One attention, with all its heads, from the sequences that it reads to the one that it gives."""

    def __init__(self, graph: Graph, mixes: list[Mix], cone: list[Node], taken: set[Node]) -> None:
        self.graph = graph
        self.recalls = False  # set by `find_sites`, which knows the attentions before it
        self.mixes = [mix.node for mix in mixes]
        self.products = list(dict.fromkeys(node for mix in mixes for node in mix.products))
        self.w_o = [node for node in cone if is_dense(node)]
        self.out = self._result(cone)

        # One row for each query of each head, in the order of the code.
        weights = Gather.of((m.form.left, m.form.in_left.reshape(-1, m.form.in_left.shape[2])) for m in mixes)
        heads = Gather.of((m.node, m.form.in_result.reshape(-1, m.form.in_result.shape[2])) for m in mixes)
        groups = Gather.of((m.form.right, m.form.in_right.swapaxes(1, 2)) for m in mixes)
        count, keys, width = groups.index.shape
        rows_in_group = [m.form.in_left.shape[1] for m in mixes for _ in m.form.in_left]
        values = np.repeat(np.arange(count * keys).reshape(count, keys), rows_in_group, axis=0)
        self.path = graph.between(self.products, weights.nodes)
        self._carried = graph.carry(self._score_labels(), weights.nodes)
        if not all(node in self._carried for node in weights.nodes):
            raise Unreadable(f"the weights at {self.mixes[0].place.cited} cannot be followed back to the scores")
        cells = weights(torch.tensor(self._carried[node]) for node in weights.nodes).astype(int)
        # Every vector of Q, of K and of V; and which of them each row has.
        tables = [*self._operands(cells), (Gather(groups.nodes, groups.index.reshape(-1, width)), values)]
        self.vectors = [vectors for vectors, _ in tables]

        self.feeds = [self._feed(vectors.nodes, taken) for vectors in self.vectors]
        self._take_earlier_maps([node for vectors in self.vectors for node in vectors.nodes], taken)
        self.sources = list(dict.fromkeys(feed.source for feed in self.feeds))
        self.B, self.L, self.d_model = graph.sequence(self.feeds[0].source).shape
        self.S = graph.sequence(self.feeds[1].source).shape[1]
        self._stride = max(graph.sequence(source).shape[1] for source in self.sources)
        if len(cells) % (self.B * self.L):
            raise Unreadable(f"the attention at {self.mixes[0].place.cited} has no row for some queries")
        self.h = len(cells) // (self.B * self.L)

        ends = [node for vectors in self.vectors for node in vectors.nodes]
        form = (
            graph.tape.form(self.sources, ends),
            *(v.index[:, 0].tobytes() for v in self.vectors),
            *map(graph.axes, self.sources),
        )
        if form not in graph.located:  # every layer and every scenario would give the same answer
            graph.located[form] = self._locate()
        labels = graph.located[form]
        order = self._order(labels[0][tables[0][1]], square=mixes[0].form.in_left.shape[1] == self.L)
        self.picks = [picks[order] for _, picks in tables]  # (B, h, L) for Q; (B, h, L, keys) for K and V
        self.labels = [self.sample_and_position(label[picks]) for label, picks in zip(labels, self.picks, strict=True)]
        firsts = (self.picks[0], self.picks[1][:, :, 0], self.picks[2][:, :, 0])
        self.rows = [vectors[picks] for vectors, picks in zip(self.vectors, firsts, strict=True)]  # (B, h, length, ·)
        self.weights, self.heads, self._cells = weights[order], heads[order], cells[order]

    @cached_property
    def call(self) -> Call:
        """The innermost call that holds it. An encoder may project the keys and values for it, outside that call."""
        side = on_source_side(self.feeds[0].source)
        denses = [dense for feed in self.feeds if on_source_side(feed.source) == side for dense in feed.denses]
        return common(*(node.call for node in (*self.mixes, *self.products, *denses)))

    @property
    def crosses(self) -> bool:
        return len(set(map(on_source_side, self.sources))) > 1

    @cached_property
    def inside(self) -> set[Node]:
        return set(self.graph.between(self.sources, [self.out]))

    @cached_property
    def _unshifted(self) -> dict[Node, Tensor]:
        """Zeros for each row's maximum or mean, where that is subtracted from the scores. No weight depends on it."""
        pairs = (node.live_parents for node in self.path if is_shift(node))
        return {
            top: torch.zeros_like(top.value)
            for scores, top in pairs
            if top.shape in ((), (*scores.shape[:-1], 1))
            and {node.op for node in self.graph.between([scores], [top])} - MOVES in ({"max"}, {"amax"}, {"mean"})
        }

    @cached_property
    def _zeros(self) -> dict[Node, Array]:
        return {node: np.zeros(self.graph.sequence(node).shape) for node in self.sources}

    def sample_and_position(self, label: Array) -> Array:
        return np.where(label[..., None] == NOWHERE, NOWHERE, np.stack(np.divmod(label, self._stride), -1))

    def spoiled(self, sequence: Array, chosen: Array) -> Array:
        """A (B, length, ·) array with NaN at the chosen positions, which are counted as `positions` counts them."""
        return np.where(chosen.reshape(self.B, self._stride)[:, : sequence.shape[1], None], np.nan, sequence)

    def where_from(self, coded: Callable[[Array], list[Array]]) -> list[Array]:
        return positions(coded, self.B * self._stride)

    def fed(self, make: Callable[[Array], Array]) -> dict[Node, Tensor]:
        """New values for the sources; `make` gets zeros of each one's shape, (B, length, width)."""
        graph = self.graph
        return {node: graph.native(node, make(zeros)) for node, zeros in self._zeros.items()}

    def read(self, given: dict[Node, Tensor], *gathers: Gather) -> list[Array]:
        values = iter(self.graph.replay(given | self._unshifted, [node for gather in gathers for node in gather.nodes]))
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

    def _operands(self, cells: Array) -> list[tuple[Gather, Array]]:
        """Each row's query and keys. The query is the factor that stays the same along the row."""
        forms = [contraction(node) for node in self.products]
        sides = []
        for oriented in (forms, [form.swapped() for form in forms]):
            vectors = Gather.of((form.left, form.in_left.reshape(-1, form.in_left.shape[2])) for form in oriented)
            of_cell, first = [], 0
            for form in oriented:
                groups, rows, _ = form.in_result.shape
                numbers = np.empty(form.in_result.size, int)
                numbers[form.in_result] = first + np.arange(groups * rows).reshape(groups, rows, 1)
                of_cell.append(numbers)
                first += groups * rows
            sides.append((vectors, np.concatenate(of_cell)[cells]))
        for (queries, query), (keys, key) in (sides, sides[::-1]):
            if cells.min() >= 0 and (query == query[:, :1]).all():
                return [(queries, query[:, 0]), (keys, key)]
        raise Unreadable(f"the rows of the weights at {self.mixes[0].place.cited} belong to no one query")

    def _feed(self, operands: list[Node], taken: set[Node]) -> Feed:
        reached = upstream(operands, lambda node: is_dense(node) or is_product(node))
        denses = reached if all(is_dense(node) and node not in taken for node in reached) else []
        node = dominator(dense.live_parents[0] for dense in denses) if denses else dominator(operands)
        if not denses and len(reached) == 1 and reached[0].op == "input":
            node = reached[0]
        while node and not self.graph.origin(node):
            node = dominator(node.live_parents) if node.live_parents else None
        source = node and self.graph.origin(node)
        if not source:
            raise Unreadable(f"the input of the attention at {self.mixes[0].place.cited} is no batch of sequences")
        return Feed(source, _without_low_rank_terms(self.graph, source, denses, operands))

    def _take_earlier_maps(self, operands: list[Node], taken: set[Node]) -> None:
        """Two linear maps in a row are one, if the first has its own weights and serves some of Q, K and V."""
        graph, sources = self.graph, {feed.source for feed in self.feeds}
        if len(sources) == 1:
            return
        inside = set(graph.between(sources, operands))
        factors = [c for feed in self.feeds for dense in feed.denses for c in dense.constants]
        own = [leaf for leaf in graph.tape.nodes if leaf.op == "leaf" and any(c.follows(leaf) for c in factors)]
        for feed in self.feeds:
            maps = (node for node in (feed.source, *feed.source.live_parents) if is_dense(node) and node not in taken)
            maps = (node for node in maps if not any(c.follows(weight) for c in node.constants for weight in own))
            first = next((node for node in maps if settled(node) is feed.source), None)
            start = first and graph.origin(first.live_parents[0])
            if first and start and feed.denses and inside.issuperset(feed.source.children):
                forks = len({*start.children, *first.live_parents[0].children} - {*first.live_parents}) > 1
                feed.source = start if forks or start.shape == first.shape else feed.source  # else it ends a network

    def _result(self, cone: list[Node]) -> Node:
        ends = [*self.mixes, *map(settled, self.w_o)]
        whole = [node for node in cone if all(map(node.follows, ends))]
        if not self.w_o:  # and not yet just a part of the heads
            count = sum(mix.value.numel() for mix in self.mixes)
            whole = [node for node in whole if node.value.numel() == count or node.op not in MOVES] or whole
        if not whole:
            raise Unreadable(f"the heads at {self.mixes[0].place.cited} are never joined")
        out = settled(next((node for node in whole if self.graph.axes(node)), whole[-1]))
        # What squashes the result still belongs to the attention.
        node = out
        while len(node.children) == 1 and (node := node.children[0]).op in MOVES | ACTIVATIONS:
            out = node if node.op in ACTIVATIONS and self.graph.axes(node) else out
        out = self.graph.origin(out) or out
        others = (p for n in out.children if n.op in ("mul", "div") for p in n.live_parents if not p.follows(out))
        later = () if self.graph.axes(out) else self.graph.between([out], self.graph.live[-1:])
        # A gate, a softmax that is finished late, or a norm and then W^O.
        if not self.w_o and (any(others) or any(map(is_dense, later)) or self._is_mapped_late(out)):
            raise Unreadable(f"the heads at {out.place.cited} go through more than a concatenation and W^O")
        return out

    def _is_mapped_late(self, out: Node) -> bool:
        """Whether its module goes on to one square map, with no residual sum on the way."""
        owner = self.mixes[0].call.owner()
        maps = [node for node in self.graph.live if is_dense(node) and node.follows(out) and owner in node.call.chain()]
        alone = all(parent.follows(out) for node in self.graph.between([out], maps) for parent in node.live_parents)
        return [node.shape for node in maps] == [out.shape] and alone

    def _locate(self) -> list[Array]:
        firsts = [vectors[:, 0] for vectors in self.vectors]
        numbers = np.arange(self.B * self._stride).reshape(self.B, -1, 1)
        labels = self.fed(lambda zeros: zeros + numbers[:, : zeros.shape[1]])
        ramps = self.fed(lambda zeros: zeros + np.arange(zeros.shape[2]))
        sources = {node: (ramps[node], labels[node].long()) for node in self.sources}

        def coded(chosen: Array) -> list[Array]:
            marks = torch.tensor(np.where(chosen, np.nan, 0))
            given = {node: (ramp + marks[label]).to(ramp.dtype) for node, (ramp, label) in sources.items()}
            return [np.isnan(numbers) for numbers in self.read(given, *firsts)]

        return self.where_from(coded)

    def _order(self, query: Array, square: bool) -> Array:
        """The rows as (B, h, L). Where the split has scrambled them, the code's own order is all there is."""
        natural = np.arange(len(query)).reshape(self.B, self.h, self.L)
        measured = np.argsort(query, kind="stable").reshape(self.B, self.L, self.h).swapaxes(1, 2)
        expected = np.arange(self.B)[:, None, None] * self._stride + np.arange(self.L)
        whole_rows = (np.diff(measured, axis=2) == 1).all() or not square
        return measured if (query[measured] == expected).all() and whole_rows else natural
