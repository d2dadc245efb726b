"""Causes in how a layer joins its sub-layers and norms.

Each sub-layer may have a mistake of its own, so these recognisers work alongside each other.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from attnspec.causes.cause import ANY_FAULT, Cause, Sign
from attnspec.causes.general import unexplained
from attnspec.paper.oracle import Array, Map
from attnspec.paper.tolerance import close
from attnspec.parts.embeddings import Embedding
from attnspec.parts.feed_forwards import FeedForward
from attnspec.parts.layers import Layer, Residual, Stack, Sublayer


def _other_sums(layer: Layer) -> Iterator[tuple[Sublayer, Residual]]:
    """The sub-layers that have a residual sum, but not x + Sublayer(x)."""
    for sublayer in layer.sublayers:
        if sublayer.residual and not layer.is_parallel and not sublayer.adds_to_x(sublayer.output):
            yield sublayer, sublayer.residual


def _weighting(sublayer: Sublayer, residual: Residual) -> str | None:
    """The kind of factor, if the sum is a · x + b · Sublayer(x)."""
    if residual.has_learned_factor:
        return "learned"
    if residual.has_third_term or not sublayer.x.shape == sublayer.output.shape == residual.sum.shape:
        return None
    terms, total = np.stack([sublayer.x.ravel(), sublayer.output.ravel()], 1), residual.sum.ravel()
    factors = np.linalg.lstsq(np.nan_to_num(terms), np.nan_to_num(total))[0]
    return "constant" if (factors > 1e-3).all() and close(terms @ factors, total) else None


def _normed_branches(layer: Layer) -> Iterator[Sublayer]:
    """The sub-layers whose sum is x + LayerNorm(Sublayer(x))."""
    return (s for s, residual in _other_sums(layer) if s.adds_to_x(s.normed_output) and not _weighting(s, residual))


def _wrong_sums(layer: Layer) -> Iterator[tuple[Sublayer, Residual]]:
    """The other sums that no factor, no norm on the branch and no wrong input accounts for."""
    for sublayer, residual in _other_sums(layer):
        follows_wrong_input = not sublayer.reads_x and residual.skips_from(sublayer.input)
        if not (_weighting(sublayer, residual) or sublayer.adds_to_x(sublayer.normed_output) or follows_wrong_input):
            yield sublayer, residual


def is_given_a_wrong_sum(sublayer: Sublayer) -> bool:
    """Whether its input is made from x, and its skip is not x either."""
    skip = sublayer.residual.skip if sublayer.residual else None
    return sublayer.input_depends_on_x and skip is not None and not close(skip, sublayer.x)


def wrong_input(sublayer: Sublayer) -> Sign:
    says = f"gives its {sublayer.kind} another tensor than the previous sub-layer's result."
    return Sign(
        sublayer.places.call, says, unless=("cross-attention-wiring",) if sublayer.kind == "feed-forward" else ()
    )


parallel_sublayers = Cause(
    "parallel-sublayers",
    "variant",
    summary="Attention and the feed-forward network read the same input, side by side.",
    help="to match the paper, feed the attention sub-layer's output to the feed-forward network.",
    wrong="y = self.norm(x)\nx = x + self.attention(y) + self.feed_forward(y)\n",
    right="x = self.norm_1(x + self.attention(x))\nx = self.norm_2(x + self.feed_forward(x))\n",
)


@parallel_sublayers.recogniser("layer.order", "layer.residual")
def _is_parallel(layer: Layer) -> Sign | None:
    if layer.is_parallel:
        return Sign(layer.sublayers[0].places.call, "runs its attention and feed-forward side by side.")
    return None


residual_missing = Cause(
    "residual-missing",
    "fault",
    summary="A sub-layer has no skip connection.",
    help="add the sub-layer's input to its output.",
    wrong="x = self.norm(self.sublayer(x))",
    right="x = self.norm(x + self.sublayer(x))",
)
SUBLAYERS = {"any sub-layer": (1, 2, 3), "sub-layer 1": (1,), "sub-layer 2": (2,), "sub-layer 3": (3,)}


def _no_skip_at(numbers: tuple[int, ...], inputs: list[Array]) -> Array:
    return 0 * inputs[-1] if len(inputs) in numbers else inputs[-1]


for where, numbers in SUBLAYERS.items():
    residual_missing.deviation("layer", f"has no skip around {where}", skip=partial(_no_skip_at, numbers))


@residual_missing.recogniser("layer.residual", alongside=True)
def _has_no_sum(layer: Layer) -> Iterator[Sign]:
    for sublayer in layer.sublayers:
        if not sublayer.residual:
            yield Sign(sublayer.places.sum, f"does not add the input of its {sublayer.kind} to the output.")


residual_wrong_input = Cause(
    "residual-wrong-input",
    "fault",
    summary="A skip connection adds a stale, overwritten or normalised tensor.",
    help="add the tensor that entered this sub-layer, as it was before any pre-norm.",
    wrong="y = self.norm_1(x + self.attention(x))\nz = self.norm_2(x + self.feed_forward(y))\n",
    right="y = self.norm_1(x + self.attention(x))\nz = self.norm_2(y + self.feed_forward(y))\n",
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
    for sublayer, residual in _wrong_sums(layer):
        if residual.adds_skip_twice:
            added = "its input twice"
        elif residual.has_third_term:
            added = "a second tensor"
        elif residual.skips_from(sublayer.x):
            continue
        elif residual.skips_from(sublayer.normed_input):
            added = "the normalised input"
        else:
            added = "another tensor than its input"
        # A cross-attention that is given its inputs swapped takes its skip from the wrong one too.
        unless = ("cross-attention-wiring",) if sublayer.kind == "cross-attention" else ()
        yield Sign(sublayer.places.sum, f"adds {added} to the output of its {sublayer.kind}.", unless=unless)


@residual_wrong_input.recogniser("layer.order", alongside=True)
def _passes_on_a_wrong_sum(layer: Layer) -> list[Sign]:
    return [wrong_input(s) for s in layer.sublayers if not s.reads_x and is_given_a_wrong_sum(s)]


@residual_wrong_input.recogniser("stack.chained", alongside=True)
def _adds_around_a_layer(stack: Stack) -> list[Sign]:
    says = "adds an earlier tensor to a layer that has its own residual."
    return [Sign(place, says) for place in stack.where_output_is("added to")]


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
    for sublayer, residual in _other_sums(layer):
        if kind := _weighting(sublayer, residual):
            yield Sign(sublayer.places.sum, f"weights its residual sum with a {kind} factor.")


@residual_scaled.recogniser("stack.chained", alongside=True)
def _blends_layers(stack: Stack) -> list[Sign]:
    says = "mixes an earlier tensor into a layer's input, by learned factors."
    return [Sign(place, says) for place in stack.where_output_is("blended")]


norm_on_branch = Cause(
    "norm-on-branch",
    "fault",
    summary="The norm is on the branch, x + LayerNorm(Sublayer(x)), and not on the sum.",
    help="normalise the sum: LayerNorm(x + Sublayer(x)).",
    wrong="x = x + self.norm(self.sublayer(x))",
    right="x = self.norm(x + self.sublayer(x))",
)
norm_on_branch.deviation(
    "layer",
    "computes x + LayerNorm(Sublayer(x))",
    add_and_norm=lambda x, skip, sublayer, norm: skip + norm(sublayer(x)),
)


@norm_on_branch.recogniser("layer.residual", "layer.norm", alongside=True)
def _has_its_only_norm_on_the_branch(layer: Layer) -> Iterator[Sign]:
    for sublayer in _normed_branches(layer):
        if not sublayer.has_norm:
            yield Sign(sublayer.places.sum, f"computes x + LayerNorm(Sublayer(x)) around its {sublayer.kind}.")


norm_missing = Cause(
    "norm-missing",
    "fault",
    summary="A sub-layer has no norm.",
    help="wrap the sub-layer as LayerNorm(x + Sublayer(x)).",
    wrong="x = x + self.sublayer(x)",
    right="x = self.norm(x + self.sublayer(x))",
)


def _no_norm_at(numbers: tuple[int, ...], norms: list[Map]) -> list[Map]:
    return [np.asarray if number in numbers else norm for number, norm in enumerate(norms, 1)]


norm_missing.deviation("norm", "applies the gain and the bias, and does not normalise", norm=lambda x, g, b: g * x + b)
for where, numbers in SUBLAYERS.items():
    norm_missing.deviation("layer", f"has no norm for {where}", norms=partial(_no_norm_at, numbers))


@norm_missing.recogniser("layer.norm", alongside=True)
def _has_no_norm(layer: Layer) -> Iterator[Sign]:
    for sublayer in layer.sublayers:
        if sublayer.has_norm or sublayer.normed_output is not None:
            continue
        if sublayer.places.unused_norm:
            yield Sign(sublayer.places.unused_norm, f"computes a norm for its {sublayer.kind} and drops the result.")
        else:
            yield Sign(sublayer.places.sum, f"has no norm for its {sublayer.kind}.")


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
    for sublayer in _normed_branches(layer):
        if sublayer.has_norm:
            yield Sign(sublayer.places.sum, f"has a second norm, on the output of its {sublayer.kind}.")


@extra_norm.recogniser("ffn.relu", before=("ffn-other-activation",))
def _normalises_hidden_units(network: FeedForward) -> Sign | None:
    return Sign(network.place, "has a norm between its two linear maps.") if network.has_norm else None


@extra_norm.recogniser("stack.chained", alongside=True)
def _normalises_between_layers(stack: Stack) -> list[Sign]:
    return [Sign(place, "has a norm between its layers.") for place in stack.where_output_is("normalised")]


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
    misfed = (s for s in layer.sublayers if not s.reads_x and not is_given_a_wrong_sum(s))
    return [wrong_input(sublayer) for sublayer in misfed if sublayer.kind != "cross-attention"]


@layers_not_chained.recogniser("stack.chained", alongside=True)
def _skips_a_layer(stack: Stack) -> Iterator[Sign]:
    for place in stack.where_output_is("dropped"):
        yield Sign(place, "drops a layer's output: it does not feed what follows.")
    for place in stack.where_output_is("used elsewhere"):  # as in a decoder that is given its inputs swapped
        says = "gives a layer another tensor than the previous layer's output."
        yield Sign(place, says, unless=("cross-attention-wiring",))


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


@unexplained.recogniser("layer.order", "layer.residual", "layer.norm", before=("parallel-sublayers", "residual-scaled"))
def _is_not_finite(layer: Layer) -> Sign | None:
    """NaN equals nothing, so a layer that is full of it would seem to be wired wrongly everywhere."""
    if all(np.isfinite(sublayer.x).all() and np.isfinite(sublayer.output).all() for sublayer in layer.sublayers):
        return None
    return Sign(layer.place, "has values that are not finite in a layer.", unless=ANY_FAULT)


@unexplained.recogniser("layer.residual")
def _has_the_right_terms(layer: Layer) -> Iterator[Sign]:
    for sublayer, residual in _wrong_sums(layer):
        if residual.skips_from(sublayer.x) and not residual.has_third_term:
            says = f"first differs at the sum after its {sublayer.kind}: it is not x + Sublayer(x)."
            yield Sign(sublayer.places.sum, says, unless=("dropout-in-eval",))


@unexplained.recogniser("stack.chained")
def _changes_an_output(stack: Stack) -> list[Sign]:
    says = "first differs between two layers: one's output is changed on the way."
    return [Sign(place, says) for place in stack.where_output_is("changed")]
