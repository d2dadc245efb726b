"""Causes in what feeds what, within a layer and between layers.

Each sub-layer may have a mistake of its own, so most of these recognisers work alongside each other.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from attnspec.causes.cause import ANY_FAULT, Cause, Sign
from attnspec.causes.general import unexplained
from attnspec.causes.layer_signs import (
    is_adapter,
    lacks_only_a_callers_sum,
    misfed_sublayers,
    sublayers_with_own_sum,
    wrong_input_sign,
)
from attnspec.causes.mask_code import given_masks
from attnspec.parts.embeddings import Embedding
from attnspec.parts.layers import Layer, Stack

if TYPE_CHECKING:
    from attnspec.mending.code import Code, Edit

parallel_sublayers = Cause(
    "parallel-sublayers",
    "variant",
    summary="Attention and the feed-forward network read the same input, side by side.",
    help="to match the paper, feed the attention sub-layer's output to the feed-forward network.",
    wrong="y = self.norm(x)\nx = x + self.attention(y) + self.feed_forward(y)\n",
    right="x = self.norm_1(x + self.attention(x))\nx = self.norm_2(x + self.feed_forward(x))\n",
)


@parallel_sublayers.recogniser("layer.order", "layer.residual", alongside=True)
def _is_parallel(layer: Layer) -> Sign | None:
    if not all(sublayer.outputs_beside for sublayer in layer.sublayers):
        return None
    says = "runs its attention and feed-forward side by side."
    if lacks_only_a_callers_sum(layer):
        says += " It leaves the residual sum to its caller, where that was not checked."
    return Sign(layer.sublayers[0].places.call, says)


adapter = Cause(
    "adapter",
    "variant",
    summary="A layer has a further small network with a residual of its own (Houlsby et al. 2019).",
    help="to match the paper, keep one feed-forward network in each layer.",
    wrong="h = self.sublayer(x)\nx = self.norm(x + h + self.up(F.relu(self.down(h))))\n",
    right="x = self.norm(x + self.sublayer(x))",
)


@adapter.recogniser("layer.order", "layer.residual", "layer.norm", alongside=True)
def _has_adapters(layer: Layer) -> Iterator[Sign]:
    for sublayer in layer.sublayers:
        if sublayer.places.adapter:
            says = f"passes the output of its {sublayer.kind} through an adapter, whose inside is not checked."
            yield Sign(sublayer.places.adapter, says)
        elif is_adapter(sublayer, layer):
            yield Sign(sublayer.places.in_layer, "has an adapter: a further network with a residual and no norm.")
    if layer.is_parallel and not _is_parallel(layer):
        yield Sign(sublayers_with_own_sum(layer)[-1].places.in_layer, "runs a further network beside its feed-forward.")


layers_not_chained = Cause(
    "layers-not-chained",
    "fault",
    summary="A layer's output does not feed the next layer.",
    help="pass each layer the output of the one before it.",
    wrong="for layer in self.layers:\n    out = layer(x)\n",
    right="for layer in self.layers:\n    x = layer(x)\n",
)


@layers_not_chained.recogniser("layer.order", alongside=True)
def _skips_a_sub_layer(layer: Layer) -> list[Sign]:
    return [wrong_input_sign(sublayer) for sublayer in misfed_sublayers(layer) if sublayer.kind != "cross-attention"]


@layers_not_chained.recogniser("stack.chained", alongside=True)
def _skips_a_layer(stack: Stack) -> Iterator[Sign]:
    is_chained = all(output.fate != "dropped" for output in stack.outputs[:-1])
    for output in stack.outputs_that_are("dropped"):
        if output.stale_read and is_chained:
            says = "goes on from a tensor that was made before the last layer, and drops that layer's output."
            yield Sign(output.stale_read, says, experiment=output.passed_on)
        else:
            says = "drops a layer's output: it does not feed what follows."
            yield Sign(output.place, says, experiment=output.passed_on)
    for output in stack.outputs_that_are("used elsewhere"):  # as in a decoder that is given its inputs swapped
        says = "gives a layer another tensor than the previous layer's output."
        yield Sign(output.place, says, unless=("cross-attention-wiring",), experiment=output.passed_on)


@layers_not_chained.mend
def _pass_on_each_output(code: Code) -> Iterator[Edit]:
    """Edit only the loop, and keep its result under the name that the code after it reads."""
    if not (code.is_call() and (loop := code.inside(ast.For))):
        return
    if not isinstance(code.statement.node, ast.Assign):
        yield from code.results_kept()
        return
    output = next(part for part in code.statement.parts() if isinstance(part.node, ast.Name))
    inputs = [each for each in code.arguments if each not in given_masks(code)]

    def replaced(given: Code) -> Edit:
        """A layer may be given one tensor as its queries, keys and values."""
        return code.together(each.becomes(output) for each in inputs if str(each) == str(given))

    if code.value_of(str(output)):
        yield from map(replaced, inputs)
    for each in (each for each in inputs if each.is_variable):
        if any(map(code.precedes, code.uses_of(str(output)))):
            yield loop.with_line_before(f"{output} = {each}") + replaced(each)
        else:
            yield output.becomes(each)


dropout_placement = Cause(
    "dropout-placement",
    "variant",
    summary="Dropout is not where §5.4 puts it: on each sub-layer's output, and on embeddings plus positions.",
    help="to match the paper, drop out each sub-layer's output before the sum, and embeddings plus positions.",
    wrong="x = self.dropout(self.norm(x + self.sublayer(x)))",
    right="x = self.norm(x + self.dropout(self.sublayer(x)))",
)


@dropout_placement.recogniser("dropout.sub-layers")
def _drops_out_elsewhere(layer: Layer) -> Sign:
    sublayer = next(s for s in layer.sublayers if s.has_dropout_on_sum or not s.has_dropout_on_output)
    what = "the sum" if sublayer.has_dropout_on_sum else "nothing"
    return Sign(sublayer.places.dropout, f"drops out {what} after its {sublayer.kind}; the paper drops the output.")


@dropout_placement.recogniser("dropout.embeddings")
def _keeps_all_embeddings(embedding: Embedding) -> Sign:
    return Sign(embedding.table_place, "has no dropout on the sum of embeddings and positions.")


@unexplained.recogniser("layer.order", "layer.residual", "layer.norm", before=("parallel-sublayers", "adapter"))
def _is_not_finite(layer: Layer) -> Sign | None:
    """NaN equals nothing, so a layer that is full of it would seem to be wired wrongly everywhere."""
    if all(np.isfinite(sublayer.x).all() and np.isfinite(sublayer.output).all() for sublayer in layer.sublayers):
        return None
    return Sign(layer.place, "has values that are not finite in a layer.", unless=ANY_FAULT)


@unexplained.recogniser("stack.chained")
def _changes_an_output(stack: Stack) -> list[Sign]:
    says = "first differs between two layers: one's output is changed on the way."
    return [Sign(output.place, says, experiment=output.passed_on) for output in stack.outputs_that_are("changed")]
