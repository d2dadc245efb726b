"""Measure a layer: the values that enter and leave its own sub-layers and norms."""

from dataclasses import replace
from functools import partial
from itertools import takewhile

from attnspec.observe.blocks import Block, has_learned_factor, is_linear_step, norm_that_gives
from attnspec.observe.members import made_twice
from attnspec.observe.replacing import replaceable, replaceable_input
from attnspec.observe.sublayers import TracedLayer, TracedSublayer
from attnspec.observe.wiring import Wiring, scope_of
from attnspec.paper.tolerance import close
from attnspec.parts.layers import Fate, Kind, Layer, Residual, Sublayer, SublayerPlaces
from attnspec.subject import Place
from attnspec.trace.errors import Unreadable
from attnspec.trace.frames import Call, common, is_users
from attnspec.trace.graph import is_dense, is_product, on_source_side
from attnspec.trace.settings import setting_that_picks_a_term
from attnspec.trace.tape import Node
from attnspec.trace.vocabulary import MOVES, NORMS, REDUCTIONS


def observe_layer(wiring: Wiring, layer: TracedLayer) -> Layer:
    scope, x = scope_of(layer), layer[0].entry
    extra_norms = [each.norm_on_branch.key.place for each in layer if each.norm_on_branch and each.norm_before]
    measured = []
    for previous, sublayer in zip([None, *layer], layer, strict=False):
        if previous and previous not in sublayer.beside:
            x = previous.result
            if fate(wiring, x, sublayer.entry) == "normalised":
                extra_norms.append(sublayer.entry.place)
                x = sublayer.entry
        near = common(previous.block.call, sublayer.block.call) if previous else scope
        measured.append(_sublayer(wiring, sublayer, x, scope, near))
    owner = scope.owner()
    return Layer(
        place=owner.made_at if owner.made_at.file else measured[0].places.call,
        sublayers=measured,
        is_whole_component=layer[0].entry.op == "input" and wiring.graph.equal(layer[-1].result, wiring.run.output),
        extra_norms=extra_norms,
        has_dropout=any(dropout.rate for dropout in wiring.run.tape.dropouts),
    )


def fate(wiring: Wiring, result: Node, entry: Node) -> Fate:
    """What becomes of one sub-layer's result on its way to the next one's input."""
    graph, output = wiring.graph, wiring.run.output
    if graph.equal(result, entry):
        return "passed on"
    if (norm := norm_between(wiring, result, entry)) and graph.equal(norm.end, entry):
        return "normalised"
    way = graph.between([result], [entry])
    _refuse_stray_maps(wiring, way)
    if any(len(node.live_parents) > 1 for node in way):
        return "blended" if any(map(has_learned_factor, way)) else "added to"
    if way:
        return "given positions" if _adds_positions(wiring, result, entry, way) else "changed"
    reaches_decoder = on_source_side(result) and not on_source_side(output) and output.follows(result)
    return "used elsewhere" if reaches_decoder else "dropped"


def _adds_positions(wiring: Wiring, result: Node, entry: Node, way: list[Node]) -> bool:
    """Whether all that these steps do is to add a table with a row for each position."""
    graph = wiring.graph
    if not all(node.op in MOVES or node.op == "add" for node in way) or not (graph.axes(result) and graph.axes(entry)):
        return False
    before, after = graph.sequence(result), graph.sequence(entry)
    if before.shape != after.shape:
        return False
    added = after - before
    return close(added[-1], added[0]) and not close(added[0, -1], added[0, 0])


def norm_between(wiring: Wiring, start: Node, end: Node) -> Block | None:
    return next((n for n in wiring.norms if wiring.graph.equal(n.start, start) and end.follows(n.end)), None)


def _refuse_stray_maps(wiring: Wiring, way: list[Node]) -> None:
    for node in way:
        if is_dense(node) and node not in wiring.in_blocks:
            raise Unreadable(f"the linear map at {node.place.cited} is part of no attention or feed-forward")


def _sublayer(wiring: Wiring, sublayer: TracedSublayer, x: Node, scope: Call, near: Call) -> Sublayer:
    """Measure one sub-layer. The call `scope` holds its layer, and `near` holds it and the sub-layer before it."""
    graph, block, norm = wiring.graph, sublayer.block, sublayer.norm
    _refuse_stray_maps(wiring, _steps_around_block(wiring, sublayer, x))
    branch = graph.between([sublayer.output], [sublayer.sum]) if sublayer.sum else []
    return Sublayer(
        kind=_kind(sublayer),
        places=_places(wiring, sublayer, x, scope, near),
        x=graph.sequence(x),
        input=graph.sequence(sublayer.entry),
        normed_input=graph.sequence(block.start) if sublayer.norm_before else None,
        output=graph.sequence(sublayer.output),
        outputs_beside=[graph.sequence(other.branch) for other in sublayer.beside],
        normed_output=graph.sequence(sublayer.norm_on_branch.end) if sublayer.norm_on_branch else None,
        residual=_residual(wiring, sublayer, branch),
        has_norm_after_sum=sublayer.norm_after is not None,
        input_depends_on_x=sublayer.entry.follows(x),
        follows_embedding_norm=_is_normalised_embeddings(wiring, sublayer.entry),
        normalises_q_and_k=partial(_normalises_q_and_k, block),
        is_mixture=block.kind == "mixture",
        has_dropout_on_output=any(node.rate for node in graph.between([block.end], [sublayer.sum or block.end])),
        has_dropout_on_sum=bool(_dropouts_on_sum(wiring, sublayer)),
        parameters=block.identity,
        parameter_count=sum(weight.value.numel() for weight in block.weights),
        norm_parameters=norm.identity if norm else frozenset(),
        as_given=replaceable_input(wiring.run, sublayer.entry, block.end),
        as_summed=replaceable(wiring.run, _finished_sum(sublayer) or sublayer.output),
    )


def _is_normalised_embeddings(wiring: Wiring, entry: Node) -> bool:
    is_first = not any(entry.follows(site.out) for site in wiring.run.sites)
    return is_first and norm_that_gives(entry, wiring.norms) is not None


def _normalises_q_and_k(block: Block) -> bool:
    """Whether both factors of an attention's first product have been through a norm of its own."""
    scores = next(filter(is_product, block.inside), None)
    norms = [node for node in block.inside if node.op in NORMS | REDUCTIONS]
    return scores is not None and all(any(map(factor.follows, norms)) for factor in scores.live_parents)


def _kind(sublayer: TracedSublayer) -> Kind:
    if not sublayer.is_attention:
        return "feed-forward"
    return "cross-attention" if sublayer.memory else "self-attention"


def _steps_around_block(wiring: Wiring, sublayer: TracedSublayer, x: Node) -> list[Node]:
    """The steps on the way to a sum that was not found, to a gate on the branch, or to the skip."""
    graph, block = wiring.graph, sublayer.block
    if not sublayer.sum:
        return graph.between([block.end], [node for node in x.children if node.op == "add"])
    to_sum = graph.between([block.end], [sublayer.sum])
    gates = (node for node in to_sum if node.op == "mul" and node not in wiring.in_blocks)
    factors = [factor for gate in gates for factor in gate.live_parents]
    return graph.between([block.start], [*factors, sublayer.skip] if sublayer.skip else factors)


def _finished_sum(sublayer: TracedSublayer) -> Node | None:
    """The residual sum, with all that is done to it before the norm."""
    return sublayer.norm_after.start if sublayer.sum and sublayer.norm_after else sublayer.second_sum or sublayer.sum


def _residual(wiring: Wiring, sublayer: TracedSublayer, branch: list[Node]) -> Residual | None:
    graph, total = wiring.graph, _finished_sum(sublayer)
    if not (total and sublayer.sum and sublayer.skip):
        return None
    factors = [*branch, sublayer.skip]
    if sublayer.beside:
        factors += graph.between([sublayer.skip], [total])
    return Residual(
        sum=graph.sequence(total),
        skip=graph.sequence(sublayer.skip) if graph.axes(sublayer.skip) else None,
        has_learned_factor=any(has_learned_factor(node) for node in factors if node not in wiring.in_blocks),
        skip_setting=partial(_skip_setting, sublayer.sum),
        has_third_term=any(len(node.live_parents) > 1 for node in graph.between([sublayer.sum], [total])),
        adds_skip_twice=sublayer.second_sum is not None
        or bool(sublayer.beside and _times_added(sublayer.skip, total) > 1),
    )


def _times_added(term: Node, total: Node) -> int:
    if total is term:
        return 1
    return sum(_times_added(term, parent) for parent in total.live_parents) if is_linear_step(total) else 0


def _skip_setting(total: Node) -> str | None:
    """The setting that picks the sum's skip. A helper may make the sum, so the lines that call that count too."""
    owner = total.call.owner()
    places = [total.place, *(call.made_at for call in takewhile(lambda call: call is not owner, total.call.chain()))]
    return next(filter(None, map(setting_that_picks_a_term, places)), None)


def _dropouts_on_sum(wiring: Wiring, sublayer: TracedSublayer) -> list[Node]:
    """The dropouts on the residual sum, on either side of the norm."""
    after_norm = sublayer.result.children if sublayer.norm_after else []
    total = _finished_sum(sublayer)
    before_norm = wiring.graph.between([sublayer.sum], [total]) if sublayer.sum and total else []
    return [node for node in (*after_norm, *before_norm) if node.rate]


def _places(wiring: Wiring, sublayer: TracedSublayer, x: Node, scope: Call, near: Call) -> SublayerPlaces:
    block, norm = sublayer.block, sublayer.norm
    called = called_at(block.call, scope, block.key.place)
    in_layer = replace(called, component=scope.owner().name)
    nearby = (n for value in (sublayer.result, x) for n in wiring.norms if wiring.graph.equal(n.start, value))
    unused_norm = None if norm else next(filter(wiring.is_unused, nearby), None)
    return SublayerPlaces(
        call=called_at(block.call, near, block.key.place),
        in_layer=in_layer,
        sum=_sum_at(wiring, sublayer, scope) or called,
        dropout=next((node.place for node in _dropouts_on_sum(wiring, sublayer)), in_layer),
        unused_norm=called_at(unused_norm.call, scope, unused_norm.key.place) if unused_norm else None,
        adapter=called_at(sublayer.adapter.block.call, scope, sublayer.adapter.block.key.place)
        if sublayer.adapter
        else None,
        shared=partial(made_twice, block.call),
        norm_shared=partial(_norm_shared_at, wiring, norm, scope) if norm else lambda: in_layer,
    )


def _sum_at(wiring: Wiring, sublayer: TracedSublayer, scope: Call) -> Place | None:
    """The line of the residual sum. If the sum is missing, a better line for it than the sub-layer's call, or None."""
    if total := _finished_sum(sublayer):
        return total.place
    if sublayer.norm_after:
        return sublayer.norm_after.key.place
    owner = sublayer.block.call.owner()
    for call in takewhile(lambda call: call is not scope, sublayer.block.call.chain()):
        caller = call.caller
        is_in_wrapper = caller and caller.module not in (owner.module, scope.owner().module, None)
        if caller and is_in_wrapper and is_users(caller.code.co_filename):
            return call.made_at  # a module between the layer and its sub-layer is there to make the sum
    is_a_whole_layer = any([sublayer] in stack for stack in wiring.stacks)
    is_bare_attention = is_a_whole_layer and owner is scope.owner() and not sublayer.norm_before
    return owner.made_at if is_bare_attention and owner.made_at.file else None


def _norm_shared_at(wiring: Wiring, norm: Block, scope: Call) -> Place:
    """A line of the innermost module that uses this norm twice, be it the layer or a part of it."""
    earlier = [n for n in wiring.norms if n.key.number < norm.key.number and n.identity == norm.identity]
    both = common(earlier[-1].call, norm.call) if earlier else scope
    return made_twice(norm.call, called_at(norm.call, both if scope in both.chain() else scope, norm.key.place))


def called_at(call: Call, scope: Call, own_line: Place) -> Place:
    """The innermost line of `scope`'s module that leads to `call`. It is `own_line` if the call is that module's."""
    module = scope.owner().module
    if call.owner().module is module:
        return own_line
    return next((c.made_at for c in call.chain() if c.caller and c.caller.module is module), own_line)
