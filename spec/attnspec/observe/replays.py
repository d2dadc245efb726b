"""Stretches of one attention as functions on arrays."""

from math import ceil

import numpy as np
from torch import Tensor

from attnspec.observe.scores import Scores
from attnspec.observe.sites import Site
from attnspec.paper.oracle import Array, Map, Weights, merge, split
from attnspec.trace.graph import array
from attnspec.trace.tape import Node


class Replays:
    """Functions that replay stretches of one attention. They take Q, K and V without their constant `gains`."""

    def __init__(self, site: Site, scores: Scores, gains: list[float]) -> None:
        self.site, self.graph, self.logits, self.gains = site, site.graph, scores.logits, gains
        self.without_key_terms = scores.without_key_terms

    def whole(self, *inputs: Array) -> Array:
        return self.output(self.as_sources(*inputs))

    def as_sources(self, *inputs: Array) -> dict[Node, Tensor]:
        """The sequences that Q, K and V read, as values for a replay."""
        feeds = zip(self.site.feeds, inputs, strict=True)
        return {feed.source: self.graph.native(feed.source, x) for feed, x in feeds}

    def scores(self, q: Array, k: Array) -> Array:
        queries, keys, _ = self.site.rows
        given = queries.scatter(q * self.gains[0]) | keys.scatter(k * self.gains[1]) | self.without_key_terms
        (logits,), (bias,) = self.site.read(given, self.logits), self.site.read(given | keys.scatter(0), self.logits)
        with np.errstate(invalid="ignore"):
            scores: Array = logits - bias
        return scores

    def joined(self, heads: Array) -> Array:
        return self.output(self.site.heads.scatter(heads * self.gains[2]))

    def weights(self) -> Weights:
        site = self.site
        maps = [_affine(self._projection(i), self.graph.sequence(site.feeds[i].source).shape) for i in range(3)]
        maps.append(_affine(lambda flat: self.joined(split(flat, site.h)), merge(site.heads.index).shape))
        return Weights(*(matrix for matrix, _ in maps), *(bias for _, bias in maps))

    def _projection(self, index: int) -> Map:
        source, operand, gain = self.site.feeds[index].source, self.site.rows[index], self.gains[index]
        return lambda x: merge(self.site.read({source: self.graph.native(source, x)}, operand)[0]) / gain

    def output(self, given: dict[Node, Tensor]) -> Array:
        """The output as (B, L, ·).

        A wrong merge can give it another length, and a bare function leaves its heads apart.
        """
        site, graph = self.site, self.graph
        if not graph.axes(site.out) and not site.w_o:
            return merge(site.read(given, site.heads)[0])
        (value,) = site.replay(given, [site.out])
        output = graph.sequence(site.out, value) if graph.axes(site.out) else array(value)
        return output.reshape(site.B, site.L, -1)


def _affine(function: Map, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """The matrix and bias of a map that is applied at each position, from its values on a basis."""
    rows, width = shape[0] * shape[1], shape[2]
    bias = function(np.zeros(shape))[0, 0]
    basis = np.eye(ceil(width / rows) * rows, width).reshape(-1, *shape)
    return np.concatenate([function(x).reshape(rows, -1) for x in basis])[:width] - bias, bias
