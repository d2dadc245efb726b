"""Causes in the residual sums of a layer.

Each sub-layer may have a mistake of its own, so most of these recognisers work alongside each other.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from attnspec.causes.cause import Cause, Sign
from attnspec.causes.general import unexplained
from attnspec.causes.layer_code import calls_a_norm, possible_skips, skip_and_branch
from attnspec.causes.layer_signs import (
    SUBLAYER_NUMBERS,
    is_given_a_wrong_sum,
    kind_of_factor,
    lacks_only_a_callers_sum,
    other_sums,
    sublayers_with_own_sum,
    why_chosen,
    with_papers_sum,
    wrong_input_sign,
    wrong_sums,
)
from attnspec.paper.oracle import Array
from attnspec.parts.layers import Layer, Residual, Stack, Sublayer

if TYPE_CHECKING:
    from attnspec.mending.code import Code, Edit

residual_missing = Cause(
    "residual-missing",
    "fault",
    summary="A sub-layer has no skip connection.",
    help="add the sub-layer's input to its output.",
    wrong="x = self.norm(self.sublayer(x))",
    right="x = self.norm(x + self.sublayer(x))",
)


def _no_skip_at(numbers: tuple[int, ...], inputs: list[Array]) -> Array:
    return 0 * inputs[-1] if len(inputs) in numbers else inputs[-1]


for where, numbers in SUBLAYER_NUMBERS.items():
    residual_missing.deviation("layer", f"has no skip around {where}", skip=partial(_no_skip_at, numbers))


@residual_missing.recogniser("layer.residual", alongside=True)
def _has_no_sum(layer: Layer) -> Iterator[Sign]:
    for sublayer in sublayers_with_own_sum(layer):
        if not sublayer.residual and not lacks_only_a_callers_sum(layer):
            kind = "sub-layers" if sublayer.outputs_beside else sublayer.kind
            says = f"does not add the input of its {kind} to the output."
            yield Sign(sublayer.places.sum, says, experiment=partial(with_papers_sum, sublayer))


@residual_missing.mend
def _add_the_input(code: Code) -> Iterator[Edit]:
    """Add the input only in a function that has a norm, which shows that the function is meant as a layer."""
    if not any(map(calls_a_norm, code.in_function())):
        return
    branch = code.arguments[0] if calls_a_norm(code) else code
    while branch.parent.is_call() and not calls_a_norm(branch.parent):
        branch = branch.parent
    yield from (branch.becomes(f"{skip} + {branch}") for skip in possible_skips(branch)[:2])


residual_wrong_input = Cause(
    "residual-wrong-input",
    "fault",
    summary="A skip connection adds a stale, overwritten or normalised tensor.",
    help="add the tensor that entered this sub-layer, as it was before any pre-norm.",
    wrong="y = self.norm_1(x + self.attention(x))\nz = self.norm_2(x + self.feed_forward(y))\n",
    right="y = self.norm_1(x + self.attention(x))\nz = self.norm_2(y + self.feed_forward(y))\n",
    published="the normalised skip of Megatron and CCT",
)
residual_wrong_input.deviation("layer", "adds the layer's input at every skip", skip=lambda inputs: inputs[0])
residual_wrong_input.deviation("layer", "adds the previous sub-layer's input", skip=lambda inputs: inputs[-2:][0])
residual_wrong_input.deviation(
    "layer",
    "adds the normalised input at each skip",
    add_and_norm=lambda x, skip, sublayer, norm: norm(skip) + sublayer(norm(x)),
)


@residual_wrong_input.recogniser("layer.residual", alongside=True)
def _adds_another_tensor(layer: Layer) -> Iterator[Sign]:
    for sublayer, residual in wrong_sums(layer):
        if residual.adds_skip_twice:
            added = "its input twice"
        elif residual.has_third_term:
            added = "a second tensor"
        elif residual.skips_from(sublayer.x):
            continue
        elif residual.skips_from(sublayer.normed_input):
            yield _normalised_skip_sign(sublayer, residual)
            continue
        else:
            added = "another tensor than its input"
        # A cross-attention that is given its inputs swapped takes its skip from the wrong one too.
        unless = ("cross-attention-wiring",) if sublayer.kind == "cross-attention" else ()
        says = f"adds {added} to the output of its {sublayer.kind}."
        experiment = partial(with_papers_sum, sublayer)
        yield Sign(sublayer.places.sum, says, unless=unless, experiment=experiment, is_never_meant=True)


def _normalised_skip_sign(sublayer: Sublayer, residual: Residual) -> Sign:
    """People who mean pre-norm often write `x = norm(x)` by mistake, so only a setting shows that it is meant."""
    says = f"adds the normalised input to the output of its {sublayer.kind}."
    return Sign(
        sublayer.places.sum,
        says,
        experiment=partial(with_papers_sum, sublayer),
        meant=partial(why_chosen, residual.skip_setting),
    )


@residual_wrong_input.recogniser("layer.order", alongside=True)
def _passes_on_a_wrong_sum(layer: Layer) -> list[Sign]:
    return [wrong_input_sign(s) for s in layer.sublayers if not s.reads_x and is_given_a_wrong_sum(s)]


@residual_wrong_input.recogniser("stack.chained", alongside=True)
def _adds_around_a_layer(stack: Stack) -> list[Sign]:
    says = "adds an earlier tensor to a layer that has its own residual."
    return [
        Sign(o.place, says, experiment=o.passed_on, is_never_meant=True) for o in stack.outputs_that_are("added to")
    ]


@residual_wrong_input.mend
def _add_what_entered(code: Code) -> Iterator[Edit]:
    if not (sides := skip_and_branch(code)):
        return
    skip, branch = sides
    origin = skip.definition
    if origin and calls_a_norm(origin) and str(origin.arguments[0]) == str(skip):  # `x = norm(x)` has overwritten it
        name = "residual" if "residual" in code.variables else code.fresh("residual")
        yield origin.with_line_before(f"{name} = {skip}") + skip.becomes(name)
        return
    if origin and origin.is_variable:  # `residual = x` was done for an earlier sub-layer only
        reads = (part for part in branch.upstream() if str(part) == str(origin) and origin.precedes(part))
        starts = (read for read in reads if read.statement in code.block and read.statement != code.statement)
        yield from (start.with_line_before(str(origin.statement)) for start in starts)
    yield from (skip.becomes(name) for name in possible_skips(branch) if name != str(skip))


residual_scaled = Cause(
    "residual-scaled",
    "variant",
    summary="The skip or the branch is scaled before the sum, as in DeepNorm, ReZero and LayerScale.",
    help="to match the paper, add the input and the sub-layer's output unscaled.",
    wrong="x = self.norm(alpha * x + self.sublayer(x))",
    right="x = self.norm(x + self.sublayer(x))",
)


@residual_scaled.recogniser("layer.residual", "layer.norm", alongside=True)
def _weights_its_sum(layer: Layer) -> Iterator[Sign]:
    for sublayer, residual in other_sums(layer):
        if kind := kind_of_factor(sublayer, residual):
            yield Sign(sublayer.places.sum, f"weights its residual sum with a {kind} factor.")


@residual_scaled.recogniser("stack.chained", alongside=True)
def _blends_layers(stack: Stack) -> list[Sign]:
    says = "mixes an earlier tensor into a layer's input, by learned factors."
    return [Sign(output.place, says) for output in stack.outputs_that_are("blended")]


@unexplained.recogniser("layer.residual")
def _sums_its_terms_wrongly(layer: Layer) -> Iterator[Sign]:
    for sublayer, residual in wrong_sums(layer):
        if residual.skips_from(sublayer.x) and not residual.has_third_term:
            says = f"first differs at the sum after its {sublayer.kind}: it is not x + Sublayer(x)."
            experiment = partial(with_papers_sum, sublayer)
            yield Sign(sublayer.places.sum, says, unless=("dropout-in-eval",), experiment=experiment)
