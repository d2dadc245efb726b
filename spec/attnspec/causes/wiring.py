"""A cross-attention that reads the wrong sequences."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from attnspec.causes.cause import Cause, Sign
from attnspec.causes.layer_code import residual_sums_before
from attnspec.causes.layer_signs import misfed_sublayers, wrong_input_sign
from attnspec.causes.mask_code import all_arguments, given_masks, unused_masks
from attnspec.causes.projections import wrong_sequence_signs
from attnspec.paper import oracle
from attnspec.paper.oracle import Array, Weights
from attnspec.parts.attention import Attention
from attnspec.parts.layers import Layer, Stack

if TYPE_CHECKING:
    from attnspec.mending.code import Code, Edit

cross_attention_wiring = Cause(
    "cross-attention-wiring",
    "fault",
    summary="Cross-attention gets the wrong tensors, or is never called.",
    help="take the queries from the decoder, and the keys and values from the encoder's output.",
    wrong="out = self.cross_attention(query=memory, key=memory, value=x)",
    right="out = self.cross_attention(query=x, key=memory, value=memory)",
)


@cross_attention_wiring.recogniser("heads.inputs", before=("qkv-mixed-up",))
def _is_handed_the_wrong_sequences(attention: Attention) -> Iterator[Sign]:
    _, k, v = attention.projections
    takes_a_memory = attention.role == "cross" or (attention.role == "decoder" and k.reads == v.reads)
    if takes_a_memory and attention.places.inputs_passed:
        yield from wrong_sequence_signs(attention)


WRONG_WIRINGS: dict[str, Callable[[Array, Array, Weights, Weights], oracle.Wiring]] = {
    "attends to the target, not the memory": lambda x, memory, _, w: (x, x, x, w),
    "takes its values from the target": lambda x, memory, _, w: (x, memory, x, w),
    "takes Q and K from the memory": lambda x, memory, _, w: (memory, memory, x, w),
    "swaps the target and the memory": lambda x, memory, _, w: (memory, x, x, w),
}
for says, wiring in WRONG_WIRINGS.items():
    cross_attention_wiring.deviation("cross_attention", says, cross=wiring)


@cross_attention_wiring.recogniser("layer.order", alongside=True)
def _takes_other_queries(layer: Layer) -> list[Sign]:
    return [wrong_input_sign(sublayer) for sublayer in misfed_sublayers(layer) if sublayer.kind == "cross-attention"]


@cross_attention_wiring.recogniser("stack.cross-attention")
def _reads_another_memory(stack: Stack) -> list[Sign]:
    says = "gives its cross-attention something else than the encoder's output."
    return [Sign(memory.place, says) for memory in stack.memories if not memory.is_encoders_output][:1]


@cross_attention_wiring.recogniser("stack.cross-attention")
def _has_no_cross_attention(stack: Stack) -> Sign:
    layer = next(layer for layer in stack.layers if all(s.kind != "cross-attention" for s in layer.sublayers))
    attentions = [sublayer for sublayer in layer.sublayers if sublayer.kind == "self-attention"]
    # A second self-attention is the one that was meant to read the encoder's output.
    suspect = attentions[-1] if len(attentions) > 1 else layer.sublayers[-1]
    says = "never attends to the encoder's output."
    return Sign(suspect.places.call, says, unless=("qkv-mixed-up", "cross-attention-wiring"))


@cross_attention_wiring.mend
def _pass_the_right_sequences(code: Code) -> Iterator[Edit]:
    """The memory may be a parameter that nothing uses, the arguments may be swapped, or the queries may be stale."""
    given = [each for each in all_arguments(code) if each not in given_masks(code)][:3]
    if len(given) < 3 or not all(each.is_variable for each in given[1:]):
        return
    forgotten = [name for name in code.unused if name in code.parameters and name not in unused_masks(code)]
    for memory in forgotten:
        yield given[1].becomes(memory) + given[2].becomes(memory)
    unlike_the_queries = [each for each in given[1:] if str(each) != str(given[0])]
    if len(unlike_the_queries) == 1:
        yield given[0].swapped_with(unlike_the_queries[0])
    if given[0].is_variable and str(given[1]) == str(given[2]):
        yield from (given[0].becomes(name) for name in residual_sums_before(code)[-1:])
