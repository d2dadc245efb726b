"""Causes in a whole stack: shared parameters, and a final norm."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import partial
from itertools import combinations, combinations_with_replacement, product
from typing import TYPE_CHECKING

from attnspec.causes.cause import Cause, Sign
from attnspec.causes.module_code import build_each_anew, unused_attributes
from attnspec.parts.layers import Layer, Stack, Sublayer
from attnspec.result import Witness

if TYPE_CHECKING:
    from attnspec.mending.code import Code, Edit


def _sharing_parameters(first: Layer, second: Layer) -> list[tuple[Sublayer, Sublayer]]:
    """The pairs of sub-layers that have the same parameters: within one layer, or of one kind across two."""
    return [
        (a, b)
        for a, b in _pairs(first, second)
        if a.parameters and a.parameters == b.parameters and (first is second or a.kind == b.kind)
    ]


def _pairs(first: Layer, second: Layer) -> Iterator[tuple[Sublayer, Sublayer]]:
    return combinations(first.sublayers, 2) if first is second else product(first.sublayers, second.sublayers)


def _same_weights_witness(twin: Sublayer) -> Witness:
    count = f"{twin.parameter_count:,}"
    return Witness(f"Both read the same {count} weights from the same memory, so training cannot make them differ.")


def _give_it_its_own(code: Code) -> Iterator[Edit]:
    """In place of the shared module, call an unused one of the same class, or else a new one."""
    shared = code.callee.definition
    if not (code.is_call() and shared and shared.is_call() and code.callee.is_variable):
        return
    spares = [name for name, place in unused_attributes(code).items() if place.built_as == shared.name]
    first = code.uses_of(str(code.callee))[0]
    for spare in spares:
        yield (first if code.attributes[spare].precedes(shared) else code.callee).becomes(spare)
    if not spares:
        name = f"self.{code.fresh(code.name)}"
        yield code.callee.becomes(name) + _last_built_alike(shared).with_line_after(f"{name} = {shared}")


def _last_built_alike(built: Code) -> Code:
    return [part for statement in built.block for part in statement.parts() if str(part) == str(built)][-1]


attention_shared = Cause(
    "attention-shared",
    "fault",
    summary="One module serves both self-attention and cross-attention.",
    help="build a second attention module for the cross-attention.",
    wrong="x = self.norm_1(x + self.attention(x, x, x))\nx = self.norm_2(x + self.attention(x, memory, memory))\n",
    right="x = self.norm_1(x + self.self_attention(x, x, x))\n"
    "x = self.norm_2(x + self.cross_attention(x, memory, memory))\n",
)
attention_shared.deviation(
    "cross_attention", "uses self-attention's weights twice", cross=lambda x, memory, own, _: (x, memory, memory, own)
)


@attention_shared.recogniser("stack.own-parameters", alongside=True)
def _repeats_within_a_layer(stack: Stack) -> Iterator[Sign]:
    for layer in stack.layers:
        for a, b in _sharing_parameters(layer, layer):
            says = f"uses one module for its {a.kind} and its {b.kind}."
            yield Sign(b.places.shared(b.places.call), says, experiment=partial(_same_weights_witness, b))


attention_shared.mend(_give_it_its_own)


@attention_shared.mend
def _build_a_second_one(code: Code) -> Iterator[Edit]:
    if isinstance(code.node, ast.Assign) and (built := code.at(code.node.value).definition) and built.is_call():
        yield code.at(code.node.value).becomes(built)


layers_shared = Cause(
    "layers-shared",
    "fault",
    summary="One layer object is repeated, so every layer has the same weights.",
    help="build a new layer, or a deep copy, for each place in the stack.",
    wrong="self.layers = nn.ModuleList([EncoderLayer(d_model)] * N)",
    right="self.layers = nn.ModuleList(EncoderLayer(d_model) for _ in range(N))",
    published="ALBERT and the Universal Transformer",
)


@layers_shared.recogniser("stack.own-parameters", alongside=True)
def _repeats_across_layers(stack: Stack) -> Iterator[Sign]:
    for (i, first), (j, second) in combinations(enumerate(stack.layers, 1), 2):
        for original, twin in _sharing_parameters(first, second)[:1]:
            is_whole = all(
                a.parameters == b.parameters for a, b in zip(first.sublayers, second.sublayers, strict=False)
            )
            place = twin.places.shared(second.place if is_whole else twin.places.call)
            yield Sign(
                place,
                f"has the same parameters in layers {i} and {j}.",
                experiment=partial(_same_weights_witness, twin),
                meant=partial(stack.why_shared, original, twin),
            )


layers_shared.mend(build_each_anew)


norm_shared = Cause(
    "norm-shared",
    "fault",
    summary="One norm's gain and bias serve several sub-layers.",
    help="build one LayerNorm for each sub-layer.",
    wrong="x = self.norm(x + self.attention(x))\nx = self.norm(x + self.feed_forward(x))\n",
    right="x = self.norm_1(x + self.attention(x))\nx = self.norm_2(x + self.feed_forward(x))\n",
)
norm_shared.deviation("layer", "uses the first norm for every sub-layer", norms=lambda norms: norms[:1] * len(norms))


@norm_shared.recogniser("stack.own-parameters")
def _repeats_a_norm(stack: Stack) -> Sign | None:
    """A shared norm is not reported if a sub-layer is shared with it, or if one line shares both."""
    reported = {sign.place for sign in _repeats_across_layers(stack)}
    for first, second in combinations_with_replacement(stack.layers, 2):
        if _sharing_parameters(first, second):
            continue
        for a, b in _pairs(first, second):
            are_side_by_side = first is second and a.outputs_beside and b.outputs_beside
            is_shared = a.norm_parameters and a.norm_parameters == b.norm_parameters and not are_side_by_side
            if is_shared and (place := b.places.norm_shared()) not in reported:
                return Sign(place, "uses one norm, with one gain and bias, for several sub-layers.")
    return None


norm_shared.mend(_give_it_its_own)
norm_shared.mend(build_each_anew)


final_norm = Cause(
    "final-norm",
    "variant",
    summary="A norm follows the last layer of a stack.",
    help="to match the paper, return the last layer's output as it is.",
    wrong="return self.norm(self.layers(x))",
    right="return self.layers(x)",
)


@final_norm.recogniser("stack.no-final-norm")
def _ends_in_a_norm(stack: Stack) -> Sign:
    return Sign(stack.final_norm or stack.place, "has a norm after its last layer.")
