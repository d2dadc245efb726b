"""Causes in where a layer has its norms.

Each sub-layer may have a mistake of its own, so most of these recognisers work alongside each other.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from attnspec.causes.cause import Cause, Sign
from attnspec.causes.layer_code import calls_a_norm, is_sum
from attnspec.causes.layer_signs import SUBLAYER_NUMBERS, is_adapter, normed_branches, with_papers_sum
from attnspec.causes.module_code import unused_attributes
from attnspec.paper.oracle import Map
from attnspec.parts.feed_forwards import FeedForward
from attnspec.parts.layers import Layer, Stack, Sublayer
from attnspec.parts.norms import standardised
from attnspec.result import Witness

if TYPE_CHECKING:
    from attnspec.mending.code import Code, Edit

norm_on_branch = Cause(
    "norm-on-branch",
    "fault",
    summary="The norm is on the branch, x + LayerNorm(Sublayer(x)), and not on the sum.",
    help="normalise the sum: LayerNorm(x + Sublayer(x)).",
    wrong="x = x + self.norm(self.sublayer(x))",
    right="x = self.norm(x + self.sublayer(x))",
    published="OLMo 2 and Swin V2",
)
norm_on_branch.deviation(
    "layer",
    "computes x + LayerNorm(Sublayer(x))",
    add_and_norm=lambda x, skip, sublayer, norm: skip + norm(sublayer(x)),
)


@norm_on_branch.recogniser("layer.residual", "layer.norm", alongside=True)
def _has_its_only_norm_on_the_branch(layer: Layer) -> Iterator[Sign]:
    for sublayer in normed_branches(layer):
        if not sublayer.has_norm:
            yield Sign(
                sublayer.places.sum,
                f"computes x + LayerNorm(Sublayer(x)) around its {sublayer.kind}.",
                experiment=partial(with_papers_sum, sublayer, normalised=True),
                meant=partial(_why_on_the_branch, layer),
            )


def _why_on_the_branch(layer: Layer) -> str | None:
    """Evidence that the norms are on the branches on purpose.

    The attention then reads a stream that grows, so the models that do this bound its scores in another way.
    """
    is_throughout = all(sublayer.normed_output is not None for sublayer in layer.sublayers)
    if is_throughout and any(sublayer.normalises_q_and_k() for sublayer in layer.sublayers):
        return "every sub-layer does so, and a norm on Q and K makes up for it"
    return None


@norm_on_branch.mend
def _normalise_the_sum(code: Code) -> Iterator[Edit]:
    for norm in (part for part in code.parts() if is_sum(code) and calls_a_norm(part)):
        unnormed = str(code).replace(str(norm), str(norm.arguments[0]), 1)
        yield code.becomes(f"{norm.callee}({unnormed})")


norm_missing = Cause(
    "norm-missing",
    "fault",
    summary="A sub-layer has no norm.",
    help="wrap the sub-layer as LayerNorm(x + Sublayer(x)).",
    wrong="x = x + self.sublayer(x)",
    right="x = self.norm(x + self.sublayer(x))",
    published="ReZero and T-Fixup",
)


def _no_norm_at(numbers: tuple[int, ...], norms: list[Map]) -> list[Map]:
    return [np.asarray if number in numbers else norm for number, norm in enumerate(norms, 1)]


norm_missing.deviation("norm", "applies the gain and the bias, and does not normalise", norm=lambda x, g, b: g * x + b)
for where, numbers in SUBLAYER_NUMBERS.items():
    norm_missing.deviation("layer", f"has no norm for {where}", norms=partial(_no_norm_at, numbers))


@norm_missing.recogniser("layer.norm", alongside=True)
def _has_no_norm(layer: Layer) -> Iterator[Sign]:
    for sublayer in layer.sublayers:
        if sublayer.has_norm or sublayer.normed_output is not None or is_adapter(sublayer, layer):
            continue
        experiment = partial(_with_a_norm, sublayer)
        if sublayer.places.unused_norm:
            says = f"computes a norm for its {sublayer.kind} and drops the result."
            yield Sign(sublayer.places.unused_norm, says, experiment=experiment, is_never_meant=True)
        else:
            meant = partial(_why_no_norm, sublayer, layer)
            yield Sign(sublayer.places.sum, f"has no norm for its {sublayer.kind}.", experiment=experiment, meant=meant)


def _with_a_norm(sublayer: Sublayer) -> Witness | None:
    return sublayer.as_summed.tried_as(standardised(sublayer.as_summed.value), "a norm on the sum")


def _why_no_norm(sublayer: Sublayer, layer: Layer) -> str | None:
    others = [other for other in layer.sublayers if other is not sublayer]
    if sublayer.follows_embedding_norm and all(other.normed_input is not None for other in others):
        return "the norm on the embeddings stands just before it"
    if all(not s.has_norm and s.residual and s.residual.has_learned_factor for s in layer.sublayers):
        return "a learned gate on each branch makes up for it"
    return None


@norm_missing.mend
def _use_the_norm(code: Code) -> Iterator[Edit]:
    """Keep a norm's dropped result. Or, if other sums here are normalised, put an unused norm around this one."""
    yield from code.results_kept()
    if is_sum(code) and any(calls_a_norm(part) and is_sum(part.arguments[0]) for part in code.in_function()):
        spares = (name for name, place in unused_attributes(code).items() if "Norm" in place.built_as)
        yield from (code.becomes(f"{spare}({code})") for spare in spares)


pre_norm = Cause(
    "pre-norm",
    "variant",
    summary="The norm comes before each sub-layer, not after the sum.",
    help="to match the paper, normalise the sum: LayerNorm(x + Sublayer(x)).",
    wrong="x = x + self.sublayer(self.norm(x))",
    right="x = self.norm(x + self.sublayer(x))",
)
pre_norm.deviation(
    "layer",
    "computes x + Sublayer(LayerNorm(x))",
    add_and_norm=lambda x, skip, sublayer, norm: skip + sublayer(norm(x)),
)


@pre_norm.recogniser("layer.norm", alongside=True)
def _normalises_first(layer: Layer) -> list[Sign]:
    says = "normalises before each sub-layer, not after the sum."
    return [Sign(sublayer.places.in_layer, says) for sublayer in layer.sublayers if sublayer.normed_input is not None]


extra_norm = Cause(
    "extra-norm",
    "variant",
    summary="A layer has more norms than sub-layers, as in sandwich and sub-layer norms.",
    help="to match the paper, keep one norm for each sub-layer.",
    wrong="x = x + self.norm_out(self.sublayer(self.norm_in(x)))",
    right="x = self.norm(x + self.sublayer(x))",
)


@extra_norm.recogniser("layer.one-norm")
def _has_more_norms(layer: Layer) -> Sign:
    return Sign(layer.extra_norms[0], "has a norm that the paper has not.")


@extra_norm.recogniser("layer.residual", alongside=True)
def _has_a_second_norm_on_the_branch(layer: Layer) -> Iterator[Sign]:
    for sublayer in normed_branches(layer):
        if sublayer.has_norm:
            yield Sign(sublayer.places.sum, f"has a second norm, on the output of its {sublayer.kind}.")


@extra_norm.recogniser("ffn.relu", before=("ffn-other-activation",))
def _normalises_hidden_units(network: FeedForward) -> Sign | None:
    return Sign(network.place, "has a norm between its two linear maps.") if network.has_norm else None


@extra_norm.recogniser("stack.chained", alongside=True)
def _normalises_between_layers(stack: Stack) -> list[Sign]:
    return [Sign(output.place, "has a norm between its layers.") for output in stack.outputs_that_are("normalised")]
