"""Measure one attention, stage by stage, for the clauses."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from math import ceil

import numpy as np
from torch import Tensor

from attnspec.observe.inputs import observe_inputs, takes_three
from attnspec.observe.projections import is_scaling, observe_projections
from attnspec.observe.scores import Scores
from attnspec.observe.shapes import stages
from attnspec.observe.sites import Site
from attnspec.paper.cases import Scenario
from attnspec.paper.oracle import Array, Map, Weights, merge, split
from attnspec.parts.attention import Attention, AttentionPlaces, Joining, Role, Scoring
from attnspec.parts.masks import Masking
from attnspec.subject import Place
from attnspec.trace.graph import array, settled
from attnspec.trace.origins import origin
from attnspec.trace.tape import Node
from attnspec.trace.vocabulary import ACTIVATIONS, MOVES, RESHAPES


def observe_attention(
    site: Site, role: Role, masking: Callable[[Scenario], Masking], scenarios: tuple[Scenario, ...]
) -> Attention:
    graph, scores, inputs = site.graph, Scores(site), observe_inputs(site, role)
    projections = observe_projections(site, inputs)
    replays = _Replays(site, scores, gains=[projection.gain or 1 for projection in projections])

    given = site.fed(lambda zeros: graph.random.standard_normal(zeros.shape))
    x_q, x_k, x_v = (graph.sequence(feed.source, given[feed.source]) for feed in site.feeds)
    q, k, v, logits, softmax, weights, heads = site.read(
        given, *site.rows, scores.logits, scores.softmax, site.weights, site.heads
    )
    gain_q, gain_k, gain_v = replays.gains
    return Attention(
        place=_own_place(site),
        places=_places(site, scores, inputs.passed_at),
        shapes=stages(site, scores),
        sizes=replace(
            graph.sizes, L=site.L, S=site.S, d_model=site.d_model, h=site.h, d_k=q.shape[-1], d_v=v.shape[-1]
        ),
        role=role,
        projections=projections,
        scoring=_scoring(site, scores, replays),
        joining=_joining(site, replays),
        run=replays.whole,
        recover=replays.weights,
        inputs=(x_q, x_k, x_v),
        q=q / gain_q,
        k=k / gain_k,
        v=v / gain_v,
        bias=scores.bias,
        visible=scores.sees,
        logits=logits,
        softmax=softmax,
        weights=weights,
        heads=heads / gain_v,
        output=replays.whole(x_q, x_k, x_v),
        masking=cache(masking),
        scenarios=scenarios,
        takes_three=takes_three(site),
    )


class _Replays:
    """Stretches of the attention as functions on arrays. They take Q, K and V without their constant `gains`."""

    def __init__(self, site: Site, scores: Scores, gains: list[float]) -> None:
        self.site, self.graph, self.logits, self.gains = site, site.graph, scores.logits, gains

    def whole(self, *inputs: Array) -> Array:
        feeds = zip(self.site.feeds, inputs, strict=True)
        return self._output({feed.source: self.graph.native(feed.source, x) for feed, x in feeds})

    def scores(self, q: Array, k: Array) -> Array:
        queries, keys, _ = self.site.rows
        given = queries.scatter(q * self.gains[0]) | keys.scatter(k * self.gains[1])
        (logits,), (bias,) = self.site.read(given, self.logits), self.site.read(given | keys.scatter(0), self.logits)
        with np.errstate(invalid="ignore"):
            scores: Array = logits - bias
        return scores

    def joined(self, heads: Array) -> Array:
        return self._output(self.site.heads.scatter(heads * self.gains[2]))

    def weights(self) -> Weights:
        site = self.site
        maps = [_affine(self._projection(i), self.graph.sequence(site.feeds[i].source).shape) for i in range(3)]
        maps.append(_affine(lambda flat: self.joined(split(flat, site.h)), merge(site.heads.index).shape))
        return Weights(*(matrix for matrix, _ in maps), *(bias for _, bias in maps))

    def _projection(self, index: int) -> Map:
        source, operand, gain = self.site.feeds[index].source, self.site.rows[index], self.gains[index]
        return lambda x: merge(self.site.read({source: self.graph.native(source, x)}, operand)[0]) / gain

    def _output(self, given: dict[Node, Tensor]) -> Array:
        """As (B, L, ·). A wrong merge can give it another length, and a bare function leaves its heads unmerged."""
        site, graph = self.site, self.graph
        if not graph.axes(site.out) and not site.w_o:
            return merge(site.read(given, site.heads)[0])
        (value,) = graph.replay(given, [site.out])
        output = graph.sequence(site.out, value) if graph.axes(site.out) else array(value)
        return output.reshape(site.B, site.L, -1)


def _affine(function: Map, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """The matrix and bias of a map that is applied at each position, from its values on a basis."""
    rows, width = shape[0] * shape[1], shape[2]
    bias = function(np.zeros(shape))[0, 0]
    basis = np.eye(ceil(width / rows) * rows, width).reshape(-1, *shape)
    return np.concatenate([function(x).reshape(rows, -1) for x in basis])[:width] - bias, bias


def _steps_to_logits(site: Site, scores: Scores) -> list[Node]:
    """From the linear maps of Q and K to the softmax."""
    ways = [site.graph.between(map(settled, site.feeds[i].denses), site.rows[i].nodes) for i in (0, 1)]
    return [*ways[0], *ways[1], *scores.before]


def _scoring(site: Site, scores: Scores, replays: _Replays) -> Scoring:
    factors = scores.factor[scores.sees] * replays.gains[0] * replays.gains[1]
    scalings = [node for node in _steps_to_logits(site, scores) if node.op in ("mul", "div")]
    adds_live_terms = any(node.op == "add" and len(node.live_parents) > 1 for node in scores.before)
    softmaxes_in_a_row = len(scores.softmaxes) // len(scores.logits.nodes)
    return Scoring(
        run=replays.scores,
        factor=float(np.median(factors)) if factors.size else 0.0,
        factor_is_learned=_takes_weights(scalings),
        bias_is_learned=_takes_weights(scores.maskings) or adds_live_terms,
        has_tanh=any(node.op == "tanh" for node in scores.before),
        softmax_steps=sorted({node.op for node in scores.softmaxes}) * softmaxes_in_a_row,
    )


def _takes_weights(steps: list[Node]) -> bool:
    return any(constant.learned for node in steps for constant in node.constants)


def _joining(site: Site, replays: _Replays) -> Joining:
    any_heads = site.graph.random.standard_normal(site.heads.index.shape)

    def spoiled_outputs(chosen: Array) -> list[Array]:
        heads = split(site.spoiled(merge(any_heads), chosen), site.h)
        return [np.isnan(replays.joined(heads).sum(-1))]

    sources = site.sample_and_position(site.where_from(spoiled_outputs)[0])
    return Joining(replays.joined, any_heads, sources, has_w_o=bool(site.w_o))


def _own_place(site: Site) -> Place:
    return replace(site.products[0].place, component=site.call.owner().name)


def _places(site: Site, scores: Scores, inputs_passed: Place | None) -> AttentionPlaces:
    graph, product, mix, called = site.graph, site.products[0], site.mixes[0], site.call.owner().site
    scalings = list(filter(is_scaling, _steps_to_logits(site, scores)))
    dropped = [child for node in (*site.products, *scores.before) for child in node.children if is_scaling(child)]
    scales = scalings or dropped or site.products
    others = [node for node in scores.before if node.op not in MOVES and node not in scalings + scores.maskings]
    late = (node for node in graph.between(scores.softmax.nodes, site.weights.nodes) if node.op not in MOVES)
    joining = graph.between(site.mixes, [site.out])
    return AttentionPlaces(
        call=called if called.file else _own_place(site),
        inputs_passed=inputs_passed,
        layout=called if called.file and called == product.place else _own_place(site),
        top=graph.tape.stack.outermost(site.call),
        product=product.place,
        scale=scales[-1].place,
        scale_set=lambda: origin(scales[-1]) if scales[0].place == scales[-1].place else scales[-1].place,
        scores=(others or scores.maskings or site.products)[-1].place,
        softmax=(scores.softmaxes or site.weights.nodes)[0].place,
        weights=next(late, mix).place,
        mix=mix.place,
        merge=next((node for node in joining if node.op in RESHAPES | {"cat", "sum", "mean"}), site.out).place,
        output=next((node for node in joining if node.op in ACTIVATIONS), site.out).place,
    )
