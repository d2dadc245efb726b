"""Measure one attention, stage by stage, for the clauses."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

from attnspec.observe.bypasses import Bypass
from attnspec.observe.construction import Construction
from attnspec.observe.constructor_lines import factor_set_at, module_built_at
from attnspec.observe.experiments import Experiments
from attnspec.observe.inputs import observe_inputs, takes_three
from attnspec.observe.intent import Intent
from attnspec.observe.projections import is_scaling, observe_projections
from attnspec.observe.replays import Replays
from attnspec.observe.rotary import TableOf
from attnspec.observe.scores import Scores
from attnspec.observe.sites import Site
from attnspec.observe.stages import stages
from attnspec.paper.cases import Scenario
from attnspec.paper.oracle import Array, merge, split
from attnspec.paper.tolerance import close
from attnspec.parts.attention import Addition, AdditionKind, Attention, AttentionPlaces, Joining, Role, Scoring
from attnspec.parts.masks import Masking
from attnspec.subject import Place
from attnspec.trace.frames import Call
from attnspec.trace.graph import array, is_dense, with_bias
from attnspec.trace.tape import Node
from attnspec.trace.vocabulary import ACTIVATIONS, MOVES, REDUCTIONS, RESHAPES


def observe_attention(
    site: Site,
    role: Role,
    masking: Callable[[Scenario], Masking],
    scenarios: tuple[Scenario, ...],
    construction: Callable[[], Construction],
    table_of: TableOf,
) -> Attention:
    graph, scores, inputs = site.graph, Scores(site), observe_inputs(site, role)
    projections = observe_projections(site, inputs, table_of)
    replays = Replays(site, scores, gains=[projection.gain or 1 for projection in projections])

    given = site.random_sources()
    x_q, x_k, x_v = (graph.sequence(feed.source, given[feed.source]) for feed in site.feeds)
    q, k, v, logits, softmax, weights, heads = site.read(
        given, *site.rows, scores.logits, scores.softmax, site.weights, site.heads
    )
    gain_q, gain_k, gain_v = replays.gains
    attention = Attention(
        place=_own_place(site),
        places=_places(site, scores, inputs.passed_at),
        shapes=stages(site, scores),
        sizes=replace(
            graph.sizes, L=site.L, S=site.S, d_model=site.d_model, h=site.h, d_k=q.shape[-1], d_v=v.shape[-1]
        ),
        role=role,
        projections=projections,
        scoring=_scoring(site, scores, replays, is_rotary=bool(projections[0].turn)),
        joining=_joining(site, replays),
        run=replays.whole,
        recover=replays.weights,
        additions=_additions(site),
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
        norms_only_queries=inputs.norms_only_queries,
        predicts_tokens=_predicts_tokens(site),
    )
    intent = Intent(attention, site, construction)
    attention.moved_by = cache(Experiments(attention, scores, replays, inputs.right).moved_by)
    attention.why_scaled_so = cache(lambda: intent.of_scale(_scalings_before_the_softmax(site, scores)))
    attention.why_twins = intent.of_shared_map
    attention.why_weights_are_scaled = lambda: intent.of_factor(_scalings_after_the_softmax(site, scores))
    return attention


def _additions(site: Site) -> list[Addition]:
    additions = [Addition(step.kind, step.node.place) for step in site.added_steps]
    additions += [_addition_of(site, bypass) for bypass in site.bypasses]
    if site.stems.kind:
        graph, stem, keys = site.graph, site.stems.nodes[1], site.feeds[1].source
        of_equal_inputs = graph.function(stem, keys)(np.ones(graph.sequence(stem).shape))
        tells_positions_apart = not close(of_equal_inputs[:, 1:], of_equal_inputs[:, :-1])
        additions.append(Addition(site.stems.kind, keys.place, tells_positions_apart))
    return additions


def _addition_of(site: Site, bypass: Bypass) -> Addition:
    statistic = next((node for node in reversed(bypass.inside) if node.op in REDUCTIONS), bypass.key)
    size = float(np.sqrt(np.mean(array(bypass.key.value) ** 2)))
    return Addition(
        _kind_of(site, bypass),
        statistic.place,
        mixes_positions=_mixes_positions(site, bypass),
        keeps_variance=0.7 < size < 1.4,
    )


def _kind_of(site: Site, bypass: Bypass) -> AdditionKind:
    if bypass.kind == "gate":
        return "gate"
    if any(map(bypass.end.follows, site.mixes)):
        return "output norm"
    if any(dense.follows(bypass.end) for feed in site.feeds for dense in feed.linear_maps):
        return "latent"
    return "qk-norm" if any(product.follows(bypass.end) for product in site.products) else "v-norm"


def _mixes_positions(site: Site, bypass: Bypass) -> bool:
    """Whether NaN at one position reaches more numbers with this norm or gate than without it."""
    chosen = np.arange(site.B * max(site.L, site.S)) == 1
    heads = split(site.spoiled(merge(np.ones(site.heads.index.shape)), chosen), site.h)
    given = site.new_sources(lambda zeros: site.spoiled(site.graph.random.standard_normal(zeros.shape), chosen))
    given |= site.heads.scatter(heads)
    if not any(map(bypass.end.follows, site.mixes)):
        ends = [node for rows in site.rows for node in rows.nodes]
    elif any(node.op == "logsumexp" for node in site.graph.between(site.products, [bypass.key])):
        return False  # a gate that is made of the scores reads every key, as the heads do
    else:
        ends = [site.out]
    counts = [sum(int(v.isnan().sum()) for v in site.replay(given, ends, through)) for through in (None, bypass.end)]
    return counts[1] > counts[0]


def _predicts_tokens(site: Site) -> bool:
    tables = (table for lookup in site.graph.tape.lookups for table in lookup.constants if table.real)
    vocabularies = {table.shape[:1] for table in tables} | {(site.graph.sizes.vocab,)}
    last_map = next((node for node in reversed(site.graph.live) if is_dense(node)), site.out)
    return last_map.shape[-1:] in vocabularies


def _steps_after_the_softmax(site: Site, scores: Scores) -> list[Node]:
    """The steps that change the weights after the softmax."""
    steps = site.graph.between(scores.softmax.nodes, site.weights.nodes)
    return [node for node in steps if node.op not in MOVES and node not in site.added_nodes]


def _steps_to_logits(site: Site, scores: Scores) -> list[Node]:
    """The steps from the linear maps of Q and K to the softmax."""
    ways = [site.steps(map(with_bias, site.feeds[i].linear_maps), site.rows[i].nodes) for i in (0, 1)]
    return [*ways[0], *ways[1], *scores.before]


def _scalings_before_the_softmax(site: Site, scores: Scores) -> list[Node]:
    return list(filter(is_scaling, _steps_to_logits(site, scores)))


def _scalings_after_the_softmax(site: Site, scores: Scores) -> list[Node]:
    return list(filter(is_scaling, _steps_after_the_softmax(site, scores)))


def _scoring(site: Site, scores: Scores, replays: Replays, is_rotary: bool) -> Scoring:
    factors = scores.factor[scores.sees] * replays.gains[0] * replays.gains[1]
    scalings = [node for node in _steps_to_logits(site, scores) if node.op in ("mul", "div")]
    if is_rotary:  # a rotary table may be a parameter, and must not be taken for a learned scale
        scalings = [node for node in scalings if is_scaling(node) or node in scores.before]
    adds_live_terms = any(node.op == "add" and len(node.live_parents) > 1 for node in scores.before)
    softmaxes_in_a_row = len(scores.softmaxes) // len(scores.logits.nodes)
    return Scoring(
        run=replays.scores,
        factor=float(np.median(factors)) if factors.size else 0.0,
        factor_is_learned=_has_learned_operand(scalings),
        bias_is_learned=_has_learned_operand(scores.maskings) or adds_live_terms,
        has_tanh=any(node.op == "tanh" for node in scores.before),
        softmax_steps=sorted({node.op for node in scores.softmaxes}) * softmaxes_in_a_row,
    )


def _has_learned_operand(steps: list[Node]) -> bool:
    return any(constant.learned for node in steps for constant in node.constants)


def _joining(site: Site, replays: Replays) -> Joining:
    any_heads = site.graph.random.standard_normal(site.heads.index.shape)

    def spoiled_outputs(chosen: Array) -> list[Array]:
        heads = split(site.spoiled(merge(any_heads), chosen), site.h)
        return [np.isnan(replays.joined(heads).sum(-1))]

    sources = site.sample_and_position(site.positions_behind(spoiled_outputs)[0])
    return Joining(replays.joined, any_heads, sources, has_w_o=bool(site.w_o))


def _nan_made_at(site: Site, scores: Scores) -> Place | None:
    masks = [constant for step in scores.maskings for constant in step.constants if constant.value.isnan().any()]
    products = (node for node in site.graph.tape.nodes if node.op == "mul" and any(m.follows(node) for m in masks))
    return next((node.place for node in products if not node.roots and node.value.isnan().any()), None)


def _called_by_the_user(site: Site) -> Call:
    """The attention's module, or the torch layer that holds it."""
    return [call for call in site.call.chain() if call.made_at == site.call.made_at][-1]


def _own_place(site: Site) -> Place:
    return replace(site.products[0].place, component=site.call.owner().name)


def _scalings_of_the_scores(site: Site, scores: Scores) -> list[Node]:
    """The steps that scale the scores. If none is on the way to the softmax, their results are dropped."""
    return [child for node in (*site.products, *scores.before) for child in node.children if is_scaling(child)]


def _places(site: Site, scores: Scores, inputs_passed: Place | None) -> AttentionPlaces:
    graph, product, mix, called = site.graph, site.products[0], site.mixes[0], site.call.owner().made_at
    scalings = _scalings_before_the_softmax(site, scores)
    scales = scalings or _scalings_of_the_scores(site, scores) or site.products
    others = [node for node in scores.before if node.op not in MOVES and node not in scalings + scores.maskings]
    joining = site.steps(site.mixes, [site.out])
    return AttentionPlaces(
        call=called if called.file else _own_place(site),
        inputs_passed=inputs_passed,
        layout=called if called.file and called == product.place else _own_place(site),
        data=site.feeds[0].source.place,
        built=lambda: module_built_at(_called_by_the_user(site), product.place),
        top=graph.tape.stack.outermost(site.call),
        product=product.place,
        scale=scales[-1].place,
        scale_set=lambda: factor_set_at(scales[-1]) if scales[0].place == scales[-1].place else scales[-1].place,
        scores=(others or scores.maskings or site.products)[-1].place,
        nan_made=lambda: _nan_made_at(site, scores),
        softmax=(scores.softmaxes or site.weights.nodes)[0].place,
        weights=next(iter(_steps_after_the_softmax(site, scores)), mix).place,
        mix=mix.place,
        merge=next((node for node in joining if node.op in RESHAPES | {"cat", "sum", "mean"}), site.out).place,
        output=next((node for node in joining if node.op in ACTIVATIONS), site.out).place,
    )
