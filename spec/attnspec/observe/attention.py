"""Measure one attention, stage by stage, for the clauses."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from math import prod

import numpy as np
import torch
from torch import nn

from attnspec.observe.scores import Scores
from attnspec.observe.shapes import stages
from attnspec.observe.sites import Feed, Site
from attnspec.observe.specimen import made_twice
from attnspec.paper.cases import Scenario
from attnspec.paper.oracle import Array, Map, Weights, merge, split
from attnspec.parts.attention import Attention, Masking, Projection, Role
from attnspec.subject import Place
from attnspec.trace.graph import ACTIVATIONS, Gather, array, is_dense, on_source_side, settled
from attnspec.trace.source import behind
from attnspec.trace.tape import MOVES, RESHAPES, Node, tensors_in


def observe_attention(
    site: Site, role: Role, masking: Callable[[Scenario], Masking], scenarios: tuple[Scenario, ...]
) -> Attention:
    graph, scores = site.graph, Scores(site)
    queries, keys, values = site.rows
    operands = (queries, keys, values)
    projections = _projections(site, operands, role)
    gains = [projection.gain or 1 for projection in projections]

    given = site.fed(lambda zeros: graph.random.standard_normal(zeros.shape))
    q, k, v, logits, softmax, weights, heads = site.read(
        given, *operands, scores.logits, scores.softmax, site.weights, site.heads
    )

    def run(*inputs: Array) -> Array:
        fed = {feed.source: graph.native(feed.source, x) for feed, x in zip(site.feeds, inputs, strict=True)}
        return _result(site, fed)

    def score(q: Array, k: Array) -> Array:
        fed = queries.scatter(q * gains[0]) | keys.scatter(k * gains[1])
        bias = site.read(fed | keys.scatter(0), scores.logits)[0]
        with np.errstate(invalid="ignore"):
            scored: Array = site.read(fed, scores.logits)[0] - bias
        return scored

    def combine(heads: Array) -> Array:
        return _result(site, site.heads.scatter(heads * gains[2]))

    any_heads = graph.random.standard_normal(heads.shape)

    def spoiled_heads(chosen: Array) -> list[Array]:
        return [np.isnan(combine(split(site.spoiled(merge(any_heads), chosen), site.h)).sum(-1))]

    def recover() -> Weights:
        maps = [
            _affine(_projector(site, feed, operand, gain), graph.sequence(feed.source).shape)
            for feed, operand, gain in zip(site.feeds, operands, gains, strict=True)
        ]
        maps.append(_affine(lambda joined: combine(split(joined, site.h)), merge(heads).shape))
        return Weights(*(w for w, _ in maps), *(b for _, b in maps))

    x_q, x_k, x_v = (graph.sequence(feed.source, given[feed.source]) for feed in site.feeds)
    ways = [
        graph.between(map(settled, feed.denses), operand.nodes)
        for feed, operand in zip(site.feeds, operands, strict=False)
    ]
    scalings = [node for node in (*ways[0], *ways[1], *scores.before) if _scales(node)]
    factors = [node for node in (*ways[0], *ways[1], *scores.before) if node.op in ("mul", "div")]
    dropped = [child for node in (*site.products, *scores.before) for child in node.children if _scales(child)]
    joining = graph.between(site.mixes, [site.out])
    late = [node for node in graph.between(scores.softmax.nodes, site.weights.nodes) if node.op not in MOVES]
    odd = [node for node in scores.before if node.op not in MOVES and node not in scalings + scores.maskings]
    place = Place(site.call.owner().name, site.products[0].place.file, site.products[0].place.line)
    called = site.call.owner().site if site.call.owner().site.file else place
    return Attention(
        place=place,
        places={
            "call": called,
            "outer": place if called.file is None or site.call.owner().site != site.products[0].place else called,
            "top": graph.tape.stack.outermost(site.call),
            "scale": (scalings or dropped or site.products)[-1].place,
            "product": site.products[0].place,
            "mix": site.mixes[0].place,
            "first scale": (scalings or dropped or site.products)[0].place,
            "scores": (odd or scores.maskings or site.products)[-1].place,
            "softmax": (scores.anchors or site.weights.nodes)[0].place,
            "weights": (late or site.mixes)[0].place,
            "merge": next((n for n in joining if n.op in RESHAPES | {"cat", "sum", "mean"}), site.out).place,
            "output": next((n for n in joining if n.op in ACTIVATIONS), site.out).place,
        },
        shapes=stages(site, scores),
        sizes=replace(
            graph.sizes, L=site.L, S=site.S, d_model=site.d_model, h=site.h, d_k=q.shape[-1], d_v=v.shape[-1]
        ),
        role=role,
        projections=projections,
        inputs=(x_q, x_k, x_v),
        q=q / gains[0],
        k=k / gains[1],
        v=v / gains[2],
        score=score,
        factor=scores.factor * gains[0] * gains[1],
        bias=scores.bias,
        visible=scores.sees,
        score_ops={node.op for node in scores.before},
        scale_is_learned=any(c.learned for node in factors for c in node.constants),
        bias_is_learned=any(c.learned for n in scores.maskings for c in n.constants)
        or any(len(node.live_parents) > 1 for node in scores.before if node.op == "add"),
        logits=logits,
        softmax=softmax,
        softmax_ops=sorted({node.op for node in scores.anchors}) * (len(scores.anchors) // len(scores.logits.nodes)),
        weights=weights,
        heads=heads / gains[2],
        any_heads=any_heads,
        output=run(x_q, x_k, x_v),
        run=run,
        combine=combine,
        merged_from=site.place_of(site.where_from(spoiled_heads)[0]),
        has_w_o=bool(site.w_o),
        takes_three=_takes_three(site),
        recover=recover,
        masking=cache(masking),
        scenarios=scenarios,
        behind=behind,
    )


def _takes_three(site: Site) -> bool:
    owner, tape = site.call.owner(), site.graph.tape
    passed = [nodes[0] for tensor in tensors_in(list(owner.arguments.values())) if (nodes := tape.known(tensor))]
    weights = owner.module.parameters() if isinstance(owner.module, torch.nn.Module) else ()
    return sum(bool(node.roots) for node in passed) > 2 and all(tape.known(w) for w in weights if w.dim() > 1)


def _result(site: Site, given: dict[Node, torch.Tensor]) -> Array:
    """The output as (B, L, ·). A bare attention function leaves its heads unmerged."""
    if site.graph.axes(site.out):  # a wrong merge can give it another length
        return site.graph.sequence(site.out, site.graph.replay(given, [site.out])[0]).reshape(site.B, site.L, -1)
    if site.w_o:
        return array(site.graph.replay(given, [site.out])[0]).reshape(site.B, site.L, -1)
    return merge(site.read(given, site.heads)[0])


def _scales(node: Node) -> bool:
    return node.op in ("mul", "div") and all(c.value.numel() == 1 for c in node.constants)


def _projector(site: Site, feed: Feed, operand: Gather, gain: float) -> Map:
    return lambda x: merge(site.read({feed.source: site.graph.native(feed.source, x)}, operand)[0]) / gain


def _affine(function: Map, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """The matrix and bias of a map that is applied at each position, from its values on a basis."""
    rows, width = shape[0] * shape[1], shape[2]
    bias = function(np.zeros(shape))[0, 0]
    basis = np.eye(-(-width // rows) * rows, width).reshape(-1, *shape)
    return np.concatenate([function(x).reshape(rows, -1) for x in basis])[:width] - bias, bias


def _projections(
    site: Site, operands: tuple[Gather, Gather, Gather], role: Role
) -> tuple[Projection, Projection, Projection]:
    graph = site.graph
    vector = graph.random.standard_normal(max(graph.sequence(source).shape[2] for source in site.sources))
    level = site.read(site.fed(lambda zeros: zeros + vector[: zeros.shape[2]]), *site.vectors)
    uniform = [a - b for a, b in zip(level, site.read(site.fed(lambda zeros: zeros), *site.vectors), strict=True)]
    spoiled = site.read(site.fed(lambda zeros: np.where(np.arange(zeros.shape[2]), zeros, np.nan)), *operands)
    reads, should_read, blamed = _inputs(site, role)

    def projection(i: int) -> Projection:
        feed, operand = site.feeds[i], operands[i]
        starts = [settled(dense) for dense in feed.denses] or [feed.source]
        way = graph.between(starts, operand.nodes)
        made = Gather(starts, np.arange(sum(node.value.numel() for node in starts)))

        def after(numbers: Array) -> Array:
            return site.read(made.scatter(numbers), operand)[0]

        signs = graph.random.choice([-1.0, 1.0], len(made.index))
        plus, zero, minus = (after(factor * signs) for factor in (1, 0, -2))
        gain = float(np.sqrt(np.mean((plus - zero) ** 2)))
        if not np.allclose(2 * (zero - plus), minus - zero, rtol=1e-3, atol=1e-4 * gain):  # then only the steps tell
            gain = prod(
                {
                    node.place: _ratio(node, node.live_parents[0])
                    for node in way
                    if _scales(node) and len(node.live_parents) == 1
                }.values()
            )
        dense = (feed.denses or (site.products if i < 2 else site.mixes))[0]
        gain *= _weight_gain(dense) if feed.denses else 1
        earlier = [node for other in operands[:i] for node in other.nodes]
        own = (node for node in (*feed.denses, *way) if not any(other.follows(node) for other in earlier))
        return Projection(
            name="QKV"[i],
            place=dense.place,
            parts_at=next(own, (site.products if i < 2 else site.mixes)[0]).place,
            named_for=_named_for(site, dense),
            changed_at=next((node for node in way if node.op not in MOVES and not _scales(node)), dense).place,
            split_at=next(
                (n for n in (*way, *graph.between([feed.source], starts)) if n.op in RESHAPES), operand.nodes[0]
            ).place,
            passed_at=blamed,
            made_at=lambda: made_twice(dense.call, dense.place),
            reads=reads[i],
            should_read=should_read[i],
            projected=bool(feed.denses),
            dropped_at=None if feed.denses else _dropped_map(site, feed),
            after=after,
            width=len(made.index),
            gain=gain,
            positions=site.labels[i],
            uniform=uniform[i][site.picks[i][:, :, 0] if i else site.picks[i]] / (gain or 1),
            lengths=np.linalg.norm(uniform[i], axis=-1)[site.picks[i]],
            whole=bool(np.isnan(spoiled[i]).any(-1).all()) or (bool(feed.denses) and starts[0] in site.sources),
        )

    return projection(0), projection(1), projection(2)


def _named_for(site: Site, dense: Node) -> set[str]:
    module = site.call.owner().module
    parameters = module.named_parameters(remove_duplicate=False) if isinstance(module, nn.Module) else ()
    names = " ".join(name for name, tensor in parameters if any(c.tensor is tensor for c in dense.constants))
    return {
        word[0].upper() for word in re.findall(r"(?<![a-z])w?([qkv]|quer|key|val)(?:\b|_|y|ies|s|ue)", names.lower())
    }


def _dropped_map(site: Site, feed: Feed) -> Place | None:
    maps = (node for node in site.graph.live if is_dense(node) and site.call.owner() in node.call.chain())
    maps = (node for node in maps if site.graph.equal(node.live_parents[0], feed.source))
    return next((node.place for node in maps if not site.out.follows(node) and not settled(node).children), None)


def _ratio(after: Node, before: Node) -> float:
    return float(after.value.norm() / before.value.norm())


def _weight_gain(dense: Node) -> float:
    """A constant by which the weights are multiplied on their way into the map."""
    scaled = (c for c in dense.constants if c.learned and c.op in ("mul", "div") and len(c.parents) == 1)
    return next((_ratio(c, c.parents[0]) for c in scaled), 1.0)


def _inputs(site: Site, role: Role) -> tuple[list[str], list[str], Place | None]:
    """What Q, K and V read, what they should, and the call that is to blame if it is not the attention itself."""
    graph, sources = site.graph, [feed.source for feed in site.feeds]
    roots: list[str] = [name for name in ("x", "q", "memory", "k", "values", "v") if name in graph.tape.inputs]
    if len(roots) > 1 and role == "alone":
        return [min(source.roots) for source in sources], (roots + roots[-1:] * 2)[:3], None

    distinct: list[Node] = []
    sides = list(map(on_source_side, sources))
    own = sides.index(False) if sum(sides) == 2 else 0  # the memory may be passed as Q, and as one of K and V

    def is_same(a: Node, b: Node) -> bool:
        """Q, K and V may each have a norm of their own."""
        normed = {a.op, b.op} <= {"layer_norm", "rms_norm"}
        return graph.equal(a, b) or (normed and graph.equal(a.live_parents[0], b.live_parents[0]))

    def name(node: Node) -> str:
        if not any(is_same(node, other) for other in distinct):
            distinct.append(node)
        number = next(i for i, other in enumerate(distinct) if is_same(node, other))
        return f"{'memory' if on_source_side(node) != on_source_side(sources[own]) else 'sequence'} {number + 1}"

    reads = [name(source) for source in sources]
    passed = [graph.tape.known(t) for t in tensors_in(list(site.call.owner().arguments.values()))]
    arguments = [name(nodes[0]) for nodes in passed if nodes and nodes[0].roots and graph.axes(nodes[0])]
    # Only a module that is just this attention, and takes q, k and v, says by its arguments what they should be.
    owned = sum(node.op == "softmax" and site.call.owner() in node.call.chain() for node in graph.live)
    arguments = arguments if len(arguments) > 2 and owned <= len(site.mixes) else []
    others = [read for read in (*reads[1:], *arguments) if read.startswith("memory")]
    others += [reads[1]] * (role == "stack" and site.recalls)
    should_read = [reads[own], *[others[0] if others else reads[0]] * 2]
    callers_fault = sorted(arguments) == sorted(reads)
    return reads, should_read, site.call.owner().site if callers_fault else None
