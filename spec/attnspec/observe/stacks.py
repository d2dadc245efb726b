"""Measure a stack: what becomes of each layer's output, and what its cross-attentions read."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise

from attnspec.observe.dropped_outputs import lost_at, stale_value
from attnspec.observe.layers import called_at, fate, norm_between, observe_layer
from attnspec.observe.members import made_twice, members
from attnspec.observe.replacing import replaceable, replaceable_input
from attnspec.observe.sublayers import TracedLayer, TracedStack, TracedSublayer
from attnspec.observe.wiring import Wiring, scope_of
from attnspec.paper.cases import SOURCES
from attnspec.parts.layers import LayerOutput, Memory, Stack, Sublayer
from attnspec.result import Witness
from attnspec.subject import Place
from attnspec.trace.errors import Unreadable
from attnspec.trace.frames import Call, common
from attnspec.trace.graph import on_source_side
from attnspec.trace.settings import setting_that_runs
from attnspec.trace.tape import Node, tensors_in
from attnspec.trace.vocabulary import MOVES


def observe_stack(wiring: Wiring, stack: TracedStack) -> Stack:
    measured = [observe_layer(wiring, layer) for layer in stack]
    outputs = [
        _output(wiring, layer[-1].result, following, measured_following.place)
        for (layer, following), measured_following in zip(pairwise(stack), measured[1:], strict=True)
    ]
    last = stack[-1][-1]
    norm = norm_between(wiring, last.result, wiring.run.output)
    has_source = bool(SOURCES & set(wiring.run.tensors))
    owners = [scope_of(layer).owner() for other in wiring.stacks for layer in other]
    ids = (id(sublayer) for layer in measured for sublayer in layer.sublayers)
    traced = dict(zip(ids, (sublayer for layer in stack for sublayer in layer), strict=True))

    def why_shared(first: Sublayer, second: Sublayer) -> str | None:
        return _why_shared(wiring, traced[id(first)], traced[id(second)])

    return Stack(
        place=measured[0].place,
        layers=measured,
        outputs=[*outputs, _last_output(wiring, stack[-1], measured[-1].place)],
        final_norm=called_at(norm.call, common(norm.call, last.block.call), norm.key.place) if norm else None,
        is_decoder=has_source and not on_source_side(last.result) and not wiring.alone,
        is_written_out=owners.count(scope_of(stack[0]).owner()) > 1,
        memories=[memory for layer in stack for memory in _memories(wiring, layer)],
        why_shared=why_shared,
    )


def _memories(wiring: Wiring, layer: TracedLayer) -> Iterator[Memory]:
    for sublayer in layer:
        if memory := sublayer.memory:
            yield Memory(_passed_at(memory, sublayer.block.call, scope_of(layer)), _is_encoded(wiring, memory))


def _output(wiring: Wiring, result: Node, following: TracedLayer, next_call: Place) -> LayerOutput:
    run, entry = wiring.run, following[0].entry
    if run.output.follows(result) and not following[-1].result.follows(result) and len(wiring.stacks) == 1:
        raise Unreadable(f"the layers at {next_call.cited} run side by side, and the output is made of them all")
    changes = (node.place for node in wiring.graph.between([result], [entry]) if node.op not in MOVES)

    def passed_on() -> Witness | None:
        next_input = replaceable_input(run, entry, following[-1].result)
        return next_input.tried_as(run.graph.sequence(result), "each layer given the output of the one before it")

    return LayerOutput(next(changes, next_call), fate(wiring, result, entry), passed_on)


def _last_output(wiring: Wiring, layer: TracedLayer, call: Place) -> LayerOutput:
    run, result = wiring.run, layer[-1].result
    # If the decoder ignores the encoder, that is its cross-attention's fault.
    if run.output.follows(result) or (on_source_side(result) and len(wiring.stacks) > 1):
        return LayerOutput(call, "passed on", lambda: None)
    if not (stale := stale_value(run, result)):
        return LayerOutput(call, "dropped", lambda: None)
    change = "the last layer's output in its place"
    passed_on = partial(replaceable(run, stale).tried_as, run.graph.sequence(result), change)
    return LayerOutput(call, "dropped", passed_on, lost_at(run, result, stale, scope_of(layer)))


def _why_shared(wiring: Wiring, first: TracedSublayer, second: TracedSublayer) -> str | None:
    """Evidence that two sub-layers share weights on purpose: a setting chooses it, or a loop calls one module.

    A list that holds one module several times, with no such setting, is a slip.
    """
    nowhere = Place("")
    if (listed_at := made_twice(second.block.call, nowhere)) != nowhere:
        setting = setting_that_runs(listed_at)
        return f"`{setting}` chooses it" if setting else None
    routes = [[(call.module, call.made_at) for call in each.block.call.chain()] for each in (first, second)]
    if routes[0] != routes[1] or _has_idle_twin(wiring, second.block.call):
        return None
    return "it calls one layer in a loop"


def _has_idle_twin(wiring: Wiring, call: Call) -> bool:
    """Whether another module of this call's class was built and never runs, as with `layers[0]` for `layers[i]`."""
    called = {id(each.module) for each in wiring.run.tape.stack.calls}
    kind = type(call.owner().module)
    return any(type(member) is kind and id(member) not in called for *_, member in members(wiring.root))


def _is_encoded(wiring: Wiring, memory: Node) -> bool:
    """Whether it comes from an encoder's output. A decoder that is checked alone is given its memory as an input."""
    outputs = [stack[-1][-1].result for stack in wiring.stacks if on_source_side(stack[0][0].block.start)]
    return not outputs or any(map(memory.follows, outputs))


def _passed_at(node: Node, call: Call, scope: Call) -> Place:
    """The outermost line that hands a value on toward a call."""
    place = called_at(call, scope, call.made_at)
    for outer in call.chain():
        if outer.made_at.file and any(tensor is node.tensor for tensor in tensors_in(outer.arguments)):
            place = outer.made_at
    return place
