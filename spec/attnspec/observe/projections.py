"""Measure the way from a sequence to an attention's Q, K or V."""

import re
from functools import cached_property
from math import prod

import numpy as np
from torch import nn

from attnspec.observe.inputs import Inputs
from attnspec.observe.members import made_twice
from attnspec.observe.rotary import RotationSteps, TableOf
from attnspec.observe.site_ends import Feed
from attnspec.observe.sites import Site
from attnspec.paper.oracle import Array, Map
from attnspec.paper.tolerance import close
from attnspec.parts.projections import Projection, ProjectionPlaces
from attnspec.subject import Place
from attnspec.trace.graph import Gather, is_dense, with_bias
from attnspec.trace.tape import Node
from attnspec.trace.vocabulary import ACTIVATIONS, MOVES, RESHAPES


def is_scaling(node: Node) -> bool:
    return node.op in ("mul", "div") and all(constant.value.numel() == 1 for constant in node.constants)


def constant_gain(steps: list[Node]) -> float:
    """The product of the constant factors among these steps. A line that runs for each head counts once."""
    scalings = (node for node in steps if is_scaling(node) and len(node.live_parents) == 1)
    return prod({node.place: _ratio(node, node.live_parents[0]) for node in scalings}.values())


def map_results(feed: Feed) -> list[Node]:
    """What the linear maps give, or the input if there is none."""
    return [with_bias(dense) for dense in feed.linear_maps] or [feed.source]


def observe_projections(site: Site, inputs: Inputs, table_of: TableOf) -> tuple[Projection, Projection, Projection]:
    biases = site.read(site.new_sources(lambda zeros: zeros), *site.vectors)
    uniform = _under_a_uniform_input(site, biases)
    first_feature_spoiled = site.new_sources(lambda zeros: np.where(np.arange(zeros.shape[2]), zeros, np.nan))
    spoiled = site.read(first_feature_spoiled, *site.rows)
    paths = [_ProjectionPath(site, i) for i in range(3)]
    q, k, v = (paths[i].projection(inputs, biases[i], uniform[i], spoiled[i], table_of) for i in range(3))
    return q, k, v


def _under_a_uniform_input(site: Site, biases: list[Array]) -> list[Array]:
    """Every vector of Q, of K and of V, less its bias, when every position holds the same random input."""
    width = max(site.graph.sequence(source).shape[2] for source in site.sources)
    vector = site.graph.random.standard_normal(width)
    vectors = site.read(site.new_sources(lambda zeros: zeros + vector[: zeros.shape[2]]), *site.vectors)
    return [vector - bias for vector, bias in zip(vectors, biases, strict=True)]


class _ProjectionPath:
    """The steps from the linear maps to one operand: Q if `index` is 0, K if it is 1, V if it is 2."""

    def __init__(self, site: Site, index: int) -> None:
        self.site, self.index = site, index
        self.feed, self.operand = site.feeds[index], site.rows[index]
        self.starts = map_results(self.feed)
        self.steps = site.steps(self.starts, self.operand.nodes)
        self.consumer = site.mixes[0] if index == 2 else site.products[0]
        self.map = self.feed.linear_maps[0] if self.feed.linear_maps else self.consumer
        self.width = sum(node.value.numel() for node in self.starts)

    def projection(self, inputs: Inputs, bias: Array, uniform: Array, spoiled: Array, table_of: TableOf) -> Projection:
        site, index, projected = self.site, self.index, bool(self.feed.linear_maps)
        after_map = self._after_map()
        measured_gain = self._gain(after_map)
        gain = self.feed.gain * measured_gain * (_weight_gain(self.map) if projected else 1)
        picks = site.picks[index]
        rows = picks if index == 0 else picks[:, :, 0]
        feeds_another = projected and self.starts[0] in site.sources  # then a replay overwrites its result
        projection = Projection(
            name=("Q", "K", "V")[index],
            places=self._places(),
            reads=inputs.reads[index],
            should_read=inputs.should_read[index],
            projected=projected,
            weights_named_for=self._weights_named_for(),
            after_map=after_map,
            has_activation=any(node.op in ACTIVATIONS - {"hardtanh"} for node in self.steps),
            width=self.width,
            gain=gain,
            length=site.L if index == 0 else site.S,
            positions=site.labels[index],
            uniform=uniform[rows] / (gain or 1),
            uniform_norms=np.linalg.norm(uniform, axis=-1)[picks],
            has_a_bias_by_position=bool(np.ptp(bias[rows], axis=2).max() > 1e-4),
            reads_whole_width=bool(np.isnan(spoiled).any(-1).all()) or feeds_another,
            is_split_before_repeat=self._is_split_before_repeat,
        )
        factor = measured_gain / (constant_gain(self.steps) or 1)
        projection.turn = RotationSteps(site, index, self.starts, self.steps).turn(projection, factor, table_of)
        if projection.turn and 0.8 < factor < 2:  # YaRN's factor; a smaller one is 1/√d_k, folded into the table
            projection.gain /= factor
        return projection

    @cached_property
    def _repeat(self) -> Node | None:
        copies = (node for node in self.steps if node.op in ("expand", "repeat", "repeat_interleave", "cat", "stack"))
        sized = ((node, sum(parent.value.numel() for parent in set(node.live_parents))) for node in copies)
        return next((node for node, size in sized if node.value.numel() > size and len(set(node.parents)) == 1), None)

    def _is_split_before_repeat(self) -> bool:
        if not self._repeat:
            return False
        given = self.site.new_sources(lambda zeros: np.where(np.arange(zeros.shape[1])[:, None] == 1, np.nan, zeros))
        spoiled = self.site.replay(given, self._repeat.live_parents[:1])[0].isnan().numpy()
        by_axis = (np.moveaxis(spoiled, axis, 0) for axis, size in enumerate(spoiled.shape) if size > 1)
        return any(rows[1].all() and rows.sum() == rows[1].sum() for rows in by_axis)

    def _after_map(self) -> Map:
        results = Gather(self.starts, np.arange(self.width))
        return lambda numbers: self.site.read(results.scatter(numbers), self.operand)[0]

    def _gain(self, after_map: Map) -> float:
        """The constant factor on the way.

        It is measured from end to end if the way is linear and takes off no mean, and else read from the steps.
        """
        signs = self.site.graph.random.choice([-1.0, 1.0], self.width)
        plus, zero, minus = (after_map(factor * signs) for factor in (1, 0, -2))
        if close(minus - zero, 2 * (zero - plus), 1e-3) and not close(after_map(np.ones(self.width)), zero):
            return float(np.sqrt(np.mean((plus - zero) ** 2)))
        return constant_gain(self.steps)

    def _places(self) -> ProjectionPlaces:
        earlier = [node for other in self.site.rows[: self.index] for node in other.nodes]
        own = (
            node for node in (*self.feed.linear_maps, *self.steps) if not any(other.follows(node) for other in earlier)
        )
        change = next((node for node in self.steps if node.op not in MOVES and not is_scaling(node)), self.map)
        before = self.site.graph.between([self.feed.source], self.starts)
        reshapes = (node for node in (*self.steps, *before) if node.op in RESHAPES)
        return ProjectionPlaces(
            map=self.map.place,
            first_own_step=next(own, self.consumer).place,
            change=change.place,
            change_asked=change.call.line_in(self.site.call, change.place),
            split=next(reshapes, self.operand.nodes[0]).place,
            repeat=self._repeat.place if self._repeat else None,
            dropped_map=None if self.feed.linear_maps else self._dropped_map(),
            built=lambda: made_twice(self.map.call, self.map.place),
        )

    def _dropped_map(self) -> Place | None:
        site, graph = self.site, self.site.graph
        maps = (node for node in graph.live if is_dense(node) and site.call.owner() in node.call.chain())
        of_its_input = (node for node in maps if graph.equal(node.live_parents[0], self.feed.source))
        return next(
            (node.place for node in of_its_input if not site.out.follows(node) and not with_bias(node).children), None
        )

    def _weights_named_for(self) -> set[str]:
        """Which of Q, K and V the names of its weights mention, as `w_q` and `key_proj` do."""
        module = self.site.call.owner().module
        parameters = module.named_parameters(remove_duplicate=False) if isinstance(module, nn.Module) else ()
        names = " ".join(name for name, tensor in parameters if any(c.tensor is tensor for c in self.map.constants))
        words = re.findall(r"(?<![a-z])w?([qkv]|quer|key|val)(?:\b|_|y|ies|s|ue)", names.lower())
        return {word[0].upper() for word in words}


def _ratio(after: Node, before: Node) -> float:
    return float(after.value.norm() / before.value.norm())


def _weight_gain(dense: Node) -> float:
    """A constant by which the weights are multiplied on their way into the map."""
    scaled = (c for c in dense.constants if c.learned and c.op in ("mul", "div") and len(c.parents) == 1)
    return next((_ratio(c, c.parents[0]) for c in scaled), 1.0)
