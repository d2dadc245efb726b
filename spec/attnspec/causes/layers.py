"""Causes in how a layer joins its sub-layers and norms.

Each sub-layer may have a mistake of its own, so these recognisers work alongside each other.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from attnspec.causes.cause import ANY_FAULT, Cause, Sign
from attnspec.causes.general import unexplained
from attnspec.paper.oracle import Array, Map
from attnspec.paper.tolerance import close
from attnspec.parts.embeddings import Embedding
from attnspec.parts.feed_forwards import FeedForward
from attnspec.parts.layers import Layer, Residual, Stack, Sublayer
from attnspec.parts.norms import standardised
from attnspec.result import Witness


def chosen_by(find_setting: Callable[[], str | None]) -> str | None:
    setting = find_setting()
    return f"`{setting}` chooses it" if setting else None


def _with_own_sum(layer: Layer) -> list[Sublayer]:
    """Its sub-layers; but of those that stand side by side and share one sum, only the last."""
    side_by_side = [sublayer for sublayer in layer.sublayers if sublayer.outputs_beside]
    return [sublayer for sublayer in layer.sublayers if not sublayer.outputs_beside or sublayer is side_by_side[-1]]


def _other_sums(layer: Layer) -> Iterator[tuple[Sublayer, Residual]]:
    """The sub-layers that have a residual sum, but not x + Sublayer(x)."""
    for sublayer in _with_own_sum(layer):
        if sublayer.residual and not sublayer.adds_to_x(sublayer.output):
            yield sublayer, sublayer.residual


def _weighting(sublayer: Sublayer, residual: Residual) -> str | None:
    """The kind of factor, if the sum is a · x + b · Sublayer(x)."""
    if residual.has_learned_factor:
        return "learned"
    terms, total = [sublayer.x, sublayer.output, *sublayer.outputs_beside], residual.sum
    if residual.has_third_term or residual.adds_skip_twice or any(term.shape != total.shape for term in terms):
        return None
    columns = np.stack([term.ravel() for term in terms], 1)
    factors = np.linalg.lstsq(np.nan_to_num(columns), np.nan_to_num(total.ravel()))[0]
    return "constant" if (factors > 1e-3).all() and close(columns @ factors, total.ravel()) else None


def _with_papers_sum(sublayer: Sublayer) -> Witness | None:
    if sublayer.output.shape != sublayer.x.shape:
        return None
    total = sublayer.x + sublayer.output + sum(sublayer.outputs_beside)
    return sublayer.as_summed.tried_as(total, "x + Sublayer(x) there")


def _with_papers_norm(sublayer: Sublayer) -> Witness | None:
    if sublayer.output.shape != sublayer.x.shape:
        return None
    total = sublayer.x + sublayer.output + sum(sublayer.outputs_beside)
    return sublayer.as_summed.tried_as(standardised(total), "LayerNorm(x + Sublayer(x)) there")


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
        sublayer.places.call,
        says,
        unless=("cross-attention-wiring",) if sublayer.kind == "feed-forward" else (),
        experiment=partial(sublayer.as_given.tried_as, sublayer.x, "that result as its input"),
        is_never_meant=True,
    )


def _lacks_only_a_callers_sum(layer: Layer) -> bool:
    """A parallel block has one sum for all its sub-layers, so a wrapper that is not in view can add the input."""
    return layer.is_whole_component and all(s.outputs_beside and not s.residual for s in layer.sublayers)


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
    if _lacks_only_a_callers_sum(layer):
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


def _is_adapter(sublayer: Sublayer, layer: Layer) -> bool:
    """A network with a sum and no norm, in a layer that has a network of another size with a norm."""
    if sublayer.kind != "feed-forward" or sublayer.has_norm or not sublayer.residual:
        return False
    networks = (other for other in layer.sublayers if other.kind == "feed-forward" and other.has_norm)
    return any(network.parameter_count != sublayer.parameter_count for network in networks)


@adapter.recogniser("layer.order", "layer.residual", "layer.norm", alongside=True)
def _has_adapters(layer: Layer) -> Iterator[Sign]:
    for sublayer in layer.sublayers:
        if sublayer.places.adapter:
            says = f"passes the output of its {sublayer.kind} through an adapter, whose inside is not checked."
            yield Sign(sublayer.places.adapter, says)
        elif _is_adapter(sublayer, layer):
            yield Sign(sublayer.places.in_layer, "has an adapter: a further network with a residual and no norm.")
    if layer.is_parallel and not _is_parallel(layer):
        yield Sign(_with_own_sum(layer)[-1].places.in_layer, "runs a further network beside its feed-forward.")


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
    for sublayer in _with_own_sum(layer):
        if not sublayer.residual and not _lacks_only_a_callers_sum(layer):
            kind = "sub-layers" if sublayer.outputs_beside else sublayer.kind
            says = f"does not add the input of its {kind} to the output."
            yield Sign(sublayer.places.sum, says, experiment=partial(_with_papers_sum, sublayer))


residual_wrong_input = Cause(
    "residual-wrong-input",
    "fault",
    summary="A skip connection adds a stale, overwritten or normalised tensor.",
    help="add the tensor that entered this sub-layer, as it was before any pre-norm.",
    wrong="y = self.norm_1(x + self.attention(x))\nz = self.norm_2(x + self.feed_forward(y))\n",
    right="y = self.norm_1(x + self.attention(x))\nz = self.norm_2(y + self.feed_forward(y))\n",
    published="Megatron's normalised skip",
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
            yield _normalised_skip(sublayer, residual)
            continue
        else:
            added = "another tensor than its input"
        # A cross-attention that is given its inputs swapped takes its skip from the wrong one too.
        unless = ("cross-attention-wiring",) if sublayer.kind == "cross-attention" else ()
        says = f"adds {added} to the output of its {sublayer.kind}."
        experiment = partial(_with_papers_sum, sublayer)
        yield Sign(sublayer.places.sum, says, unless=unless, experiment=experiment, is_never_meant=True)


def _normalised_skip(sublayer: Sublayer, residual: Residual) -> Sign:
    """`x = norm(x)` before the sum is the usual slip of those who mean pre-norm, so the form alone proves nothing."""
    says = f"adds the normalised input to the output of its {sublayer.kind}."
    return Sign(
        sublayer.places.sum,
        says,
        experiment=partial(_with_papers_sum, sublayer),
        meant=partial(chosen_by, residual.skip_setting),
    )


@residual_wrong_input.recogniser("layer.order", alongside=True)
def _passes_on_a_wrong_sum(layer: Layer) -> list[Sign]:
    return [wrong_input(s) for s in layer.sublayers if not s.reads_x and is_given_a_wrong_sum(s)]


@residual_wrong_input.recogniser("stack.chained", alongside=True)
def _adds_around_a_layer(stack: Stack) -> list[Sign]:
    says = "adds an earlier tensor to a layer that has its own residual."
    return [
        Sign(o.place, says, experiment=o.passed_on, is_never_meant=True) for o in stack.outputs_that_are("added to")
    ]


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
    return [Sign(output.place, says) for output in stack.outputs_that_are("blended")]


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
    for sublayer in _normed_branches(layer):
        if not sublayer.has_norm:
            yield Sign(
                sublayer.places.sum,
                f"computes x + LayerNorm(Sublayer(x)) around its {sublayer.kind}.",
                experiment=partial(_with_papers_norm, sublayer),
                meant=partial(_why_on_the_branch, layer),
            )


def _why_on_the_branch(layer: Layer) -> str | None:
    """The attention then reads a stream that grows, and the models that do this bound its scores in another way."""
    is_throughout = all(sublayer.normed_output is not None for sublayer in layer.sublayers)
    if is_throughout and any(sublayer.normalises_q_and_k() for sublayer in layer.sublayers):
        return "every sub-layer does so, and a norm on Q and K makes up for it"
    return None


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
for where, numbers in SUBLAYERS.items():
    norm_missing.deviation("layer", f"has no norm for {where}", norms=partial(_no_norm_at, numbers))


@norm_missing.recogniser("layer.norm", alongside=True)
def _has_no_norm(layer: Layer) -> Iterator[Sign]:
    for sublayer in layer.sublayers:
        if sublayer.has_norm or sublayer.normed_output is not None or _is_adapter(sublayer, layer):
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
    return [Sign(output.place, "has a norm between its layers.") for output in stack.outputs_that_are("normalised")]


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


@unexplained.recogniser("layer.residual")
def _sums_its_terms_wrongly(layer: Layer) -> Iterator[Sign]:
    for sublayer, residual in _wrong_sums(layer):
        if residual.skips_from(sublayer.x) and not residual.has_third_term:
            says = f"first differs at the sum after its {sublayer.kind}: it is not x + Sublayer(x)."
            experiment = partial(_with_papers_sum, sublayer)
            yield Sign(sublayer.places.sum, says, unless=("dropout-in-eval",), experiment=experiment)


@unexplained.recogniser("stack.chained")
def _changes_an_output(stack: Stack) -> list[Sign]:
    says = "first differs between two layers: one's output is changed on the way."
    return [Sign(output.place, says, experiment=output.passed_on) for output in stack.outputs_that_are("changed")]
