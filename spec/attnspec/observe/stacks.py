"""Measure a stack: what becomes of each layer's output, and what its cross-attentions read."""

from itertools import pairwise

from attnspec.observe.layers import called_at, fate, norm_between, observe_layer
from attnspec.observe.wiring import StackSteps, Wiring, scope_of
from attnspec.parts.layers import LayerOutput, Memory, Stack
from attnspec.subject import Place
from attnspec.trace.frames import Call, common
from attnspec.trace.graph import on_source_side
from attnspec.trace.tape import Node, tensors_in
from attnspec.trace.vocabulary import MOVES


def observe_stack(wiring: Wiring, stack: StackSteps) -> Stack:
    layers = [observe_layer(wiring, steps) for steps in stack]
    outputs = [
        _output(wiring, steps[-1].result, following[0].entry, layer.place)
        for (steps, following), layer in zip(pairwise(stack), layers[1:], strict=True)
    ]
    last = stack[-1][-1]
    # If the decoder ignores the encoder, that is its cross-attention's fault.
    is_used = wiring.run.output.follows(last.result) or (on_source_side(last.result) and len(wiring.stacks) > 1)
    norm = norm_between(wiring, last.result, wiring.run.output)
    has_source = bool({"source", "memory"} & set(wiring.run.tensors))
    owners = [scope_of(steps).owner() for other in wiring.stacks for steps in other]
    return Stack(
        place=layers[0].place,
        layers=layers,
        outputs=[*outputs, LayerOutput(layers[-1].place, "passed on" if is_used else "dropped")],
        final_norm=called_at(norm.call, common(norm.call, last.block.call), norm.key.place) if norm else None,
        is_decoder=has_source and not on_source_side(last.result) and not wiring.alone,
        is_written_out=owners.count(scope_of(stack[0]).owner()) > 1,
        memories=[
            Memory(_passed_at(step.memory, step.block.call, scope_of(steps)), _is_encoded(wiring, step.memory))
            for steps in stack
            for step in steps
            if step.memory
        ],
    )


def _output(wiring: Wiring, result: Node, next_entry: Node, next_call: Place) -> LayerOutput:
    changes = (node.place for node in wiring.graph.between([result], [next_entry]) if node.op not in MOVES)
    return LayerOutput(next(changes, next_call), fate(wiring, result, next_entry))


def _is_encoded(wiring: Wiring, memory: Node) -> bool:
    """Whether it comes from an encoder's output. A decoder that is checked alone is given its memory as an input."""
    outputs = [stack[-1][-1].result for stack in wiring.stacks if on_source_side(stack[0][0].block.start)]
    return not outputs or any(map(memory.follows, outputs))


def _passed_at(node: Node, call: Call, scope: Call) -> Place:
    """The outermost line that hands a value on toward a call."""
    place = called_at(call, scope, call.site)
    for outer in call.chain():
        if outer.site.file and any(tensor is node.tensor for tensor in tensors_in(outer.arguments)):
            place = outer.site
    return place
