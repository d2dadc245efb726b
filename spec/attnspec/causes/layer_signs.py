"""What the causes about layers share: how a sub-layer's sum is made, and the paper's sum as an experiment."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from attnspec.causes.cause import Sign
from attnspec.paper.tolerance import close
from attnspec.parts.layers import Layer, Residual, Sublayer
from attnspec.parts.norms import standardised
from attnspec.result import Witness

SUBLAYER_NUMBERS = {"any sub-layer": (1, 2, 3), "sub-layer 1": (1,), "sub-layer 2": (2,), "sub-layer 3": (3,)}


def why_chosen(find_setting: Callable[[], str | None]) -> str | None:
    """The evidence that a departure is meant, if one of the user's settings chooses it."""
    setting = find_setting()
    return f"`{setting}` chooses it" if setting else None


def sublayers_with_own_sum(layer: Layer) -> list[Sublayer]:
    """A layer's sub-layers. Of those that stand side by side and share one sum, only the last is given."""
    side_by_side = [sublayer for sublayer in layer.sublayers if sublayer.outputs_beside]
    return [sublayer for sublayer in layer.sublayers if not sublayer.outputs_beside or sublayer is side_by_side[-1]]


def other_sums(layer: Layer) -> Iterator[tuple[Sublayer, Residual]]:
    """The sub-layers that have a residual sum, but not x + Sublayer(x)."""
    for sublayer in sublayers_with_own_sum(layer):
        if sublayer.residual and not sublayer.adds_to_x(sublayer.output):
            yield sublayer, sublayer.residual


def kind_of_factor(sublayer: Sublayer, residual: Residual) -> str | None:
    """Whether the factors are "learned" or "constant", if the sum is a · x + b · Sublayer(x)."""
    if residual.has_learned_factor:
        return "learned"
    terms, total = [sublayer.x, sublayer.output, *sublayer.outputs_beside], residual.sum
    if residual.has_third_term or residual.adds_skip_twice or any(term.shape != total.shape for term in terms):
        return None
    columns = np.stack([term.ravel() for term in terms], 1)
    factors = np.linalg.lstsq(np.nan_to_num(columns), np.nan_to_num(total.ravel()))[0]
    return "constant" if (factors > 1e-3).all() and close(columns @ factors, total.ravel()) else None


def with_papers_sum(sublayer: Sublayer, normalised: bool = False) -> Witness | None:
    """The experiment that puts x + Sublayer(x) in the sum's place, or with `normalised` the norm of that."""
    if sublayer.output.shape != sublayer.x.shape:
        return None
    total = sublayer.x + sublayer.output + sum(sublayer.outputs_beside)
    if normalised:
        return sublayer.as_summed.tried_as(standardised(total), "LayerNorm(x + Sublayer(x)) there")
    return sublayer.as_summed.tried_as(total, "x + Sublayer(x) there")


def normed_branches(layer: Layer) -> Iterator[Sublayer]:
    """The sub-layers whose sum is x + LayerNorm(Sublayer(x))."""
    return (s for s, residual in other_sums(layer) if s.adds_to_x(s.normed_output) and not kind_of_factor(s, residual))


def wrong_sums(layer: Layer) -> Iterator[tuple[Sublayer, Residual]]:
    """The sums that are not x + Sublayer(x), and that no factor, norm on the branch or wrong input accounts for."""
    for sublayer, residual in other_sums(layer):
        follows_wrong_input = not sublayer.reads_x and residual.skips_from(sublayer.input)
        if not (
            kind_of_factor(sublayer, residual) or sublayer.adds_to_x(sublayer.normed_output) or follows_wrong_input
        ):
            yield sublayer, residual


def is_given_a_wrong_sum(sublayer: Sublayer) -> bool:
    """Whether a sub-layer's input is made from x, and its skip is not x either."""
    skip = sublayer.residual.skip if sublayer.residual else None
    return sublayer.input_depends_on_x and skip is not None and not close(skip, sublayer.x)


def misfed_sublayers(layer: Layer) -> list[Sublayer]:
    """The sub-layers that read another tensor than x, where a wrong sum before them is not the reason."""
    return [sublayer for sublayer in layer.sublayers if not sublayer.reads_x and not is_given_a_wrong_sum(sublayer)]


def wrong_input_sign(sublayer: Sublayer) -> Sign:
    says = f"gives its {sublayer.kind} another tensor than the previous sub-layer's result."
    return Sign(
        sublayer.places.call,
        says,
        unless=("cross-attention-wiring",) if sublayer.kind == "feed-forward" else (),
        experiment=partial(sublayer.as_given.tried_as, sublayer.x, "that result as its input"),
        is_never_meant=True,
    )


def lacks_only_a_callers_sum(layer: Layer) -> bool:
    """Whether the whole component is a parallel block with no sum. It needs only one, which its caller may make."""
    return layer.is_whole_component and all(s.outputs_beside and not s.residual for s in layer.sublayers)


def is_adapter(sublayer: Sublayer, layer: Layer) -> bool:
    """Whether it is a network with a sum and no norm, in a layer that has a network of another size with a norm."""
    if sublayer.kind != "feed-forward" or sublayer.has_norm or not sublayer.residual:
        return False
    networks = (other for other in layer.sublayers if other.kind == "feed-forward" and other.has_norm)
    return any(network.parameter_count != sublayer.parameter_count for network in networks)
