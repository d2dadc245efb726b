"""Causes within a norm."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import partial
from math import isclose, sqrt
from typing import TYPE_CHECKING

import numpy as np

from attnspec.causes.cause import ANY_FAULT, Cause, Sign
from attnspec.causes.general import FAULTS_THAT_MIX_POSITIONS, unexplained
from attnspec.causes.layer_signs import why_chosen
from attnspec.causes.softmax import reduced_over_the_last_axis
from attnspec.paper import oracle
from attnspec.paper.oracle import Array, Map
from attnspec.paper.tolerance import close
from attnspec.parts.attention import Attention
from attnspec.parts.norms import Norm, root_mean_square, standardised
from attnspec.result import Witness
from attnspec.subject import Part

if TYPE_CHECKING:
    from attnspec.mending.code import Code, Edit


def _with_layer_norm(norm: Norm) -> Witness | None:
    return _with_in_its_place(norm, "LayerNorm", standardised(norm.recorded_input))


def _with_in_its_place(norm: Norm, name: str, normalised: Array) -> Witness | None:
    """The experiment that puts these normalised values in the norm's place.

    They are given the gain and the bias that come closest to the norm's own output. The gain is one that its
    parameters allow.
    """
    output = norm.recorded_output.value
    if norm.recorded_input.shape != output.shape:
        return None
    scaled = [gain * normalised for gain in norm.possible_gains]
    candidates = [each + (output - each).mean((0, 1)) for each in scaled]
    closest = min(candidates, key=lambda candidate: float(np.linalg.norm(candidate - output)))
    return norm.recorded_output.tried_as(closest, f"{name} in its place")


def _unbiased_factor(norm: Norm) -> float:
    """The biased standard deviation over the unbiased one."""
    return sqrt(1 - 1 / norm.input.shape[-1])


def _mean_square(x: Array, axis: int = -1) -> Array:
    mean: Array = np.square(x).mean(axis, keepdims=True) + 1e-6
    return mean


norm_tanh = Cause(
    "norm-tanh",
    "variant",
    summary="A tanh with a learned slope, gain and bias stands in place of the norm (Dynamic Tanh).",
    help="to match the paper, use nn.LayerNorm.",
    wrong="y = gain * torch.tanh(alpha * x) + bias",
    right="y = F.layer_norm(x, (d_model,), gain, bias)",
)


@norm_tanh.recogniser("norm.value")
def _is_tanh(norm: Norm) -> Sign | None:
    return Sign(norm.place, "has gain · tanh(αx) + bias in place of a norm.") if norm.op == "tanh" else None


norm_axis = Cause(
    "norm-axis",
    "fault",
    summary="A norm takes its statistics across positions or samples.",
    help="take the mean and the variance over the features of one position.",
    wrong="mean = x.mean(dim=1, keepdim=True)",
    right="mean = x.mean(dim=-1, keepdim=True)",
    published="the BatchNorm of PatchTST",
)


def _norm_over(axis: int | tuple[int, ...], x: Array, gain: Array, bias: Array) -> Array:
    centred = x - x.mean(axis, keepdims=True)
    normalised: Array = gain * centred / np.sqrt(x.var(axis, keepdims=True) + 1e-6) + bias
    return normalised


OTHER_AXES: dict[str, int | tuple[int, ...]] = {
    "positions": 1,
    "samples": 0,
    "samples and positions": (0, 1),
    "positions and features": (1, 2),
    "the whole batch": (0, 1, 2),
}
for name, axis in OTHER_AXES.items():
    says = f"normalises across {name}, not over one position's features"
    norm_axis.deviation("norm", says, norm=partial(_norm_over, axis))


norm_axis.deviation(
    "rms_norm", "takes its mean square across positions", over_rms=lambda x: x / _mean_square(x, axis=1) ** 0.5
)


@norm_axis.recogniser("norm.value", "norm.rms")
def _mixes_positions(norm: Norm) -> Sign | None:
    """Copy one position's input to another. If positions are apart, its output is copied and no other moves."""
    x, expected = norm.input.copy(), norm.run(norm.input).copy()
    x[0, 1], expected[0, 1] = x[-1, 0], expected[-1, 0]
    # In evaluation mode these two use stored statistics, so no run shows that they mix positions.
    if norm.op in ("batch_norm", "instance_norm") or not close(norm.run(x), expected):
        says = "normalises across positions or samples, not over each position's features."
        experiment = partial(_with_layer_norm, norm)
        if why := norm.why_across():
            return Sign(norm.statistics_at, says, experiment=experiment, meant=lambda: why)
        meant = partial(why_chosen, norm.setting)
        return Sign(
            norm.statistics_at, says, experiment=experiment, meant=meant, is_never_meant=norm.op != "batch_norm"
        )
    return None


@norm_axis.recogniser("heads.position-wise")
def _normalises_across_positions(attention: Attention) -> Iterator[Sign]:
    says = "takes the statistics of a norm inside its attention across positions or samples."
    for norm in (a for a in attention.additions if a.mixes_positions and a.kind != "gate"):
        yield Sign(norm.place, says, unless=FAULTS_THAT_MIX_POSITIONS, is_never_meant=True)


@norm_axis.mend
def _take_statistics_over_the_features(code: Code) -> Iterator[Edit]:
    if code.is_call("mean", "var", "std"):
        yield reduced_over_the_last_axis(code, "mean", "var", "std")


norm_unbiased_std = Cause(
    "norm-unbiased-std",
    "variant",
    summary="The norm uses the unbiased deviation, or adds epsilon outside the root.",
    help="to match nn.LayerNorm, divide by √(biased variance + ε).",
    wrong="y = (x - mean) / (x.std(-1, keepdim=True) + eps)",
    right="y = (x - mean) / torch.sqrt(x.var(-1, keepdim=True, correction=0) + eps)",
)
norm_unbiased_std.deviation(
    "norm",
    "divides by the unbiased deviation",
    norm=lambda x, gain, bias: oracle.layer_norm(x, gain * sqrt(1 - 1 / x.shape[-1]), bias, 1e-6),
)


@norm_unbiased_std.recogniser("norm.value")
def _has_other_deviation(norm: Norm) -> Sign | None:
    factors = norm.factors(standardised(norm.large_input), norm.large_output)
    if any(close(factor, _unbiased_factor(norm)) for factor in factors):
        return Sign(norm.statistics_at, "divides by the unbiased standard deviation.")
    if any(close(factor, 1) for factor in factors):
        return Sign(norm.place, "adds its epsilon outside the square root.")
    return None


rms_wrong = Cause(
    "rms-wrong",
    "fault",
    summary="An RMSNorm divides by something else than the root mean square, or multiplies by it.",
    help="multiply by rsqrt(mean(x²) + ε).",
    wrong="y = x * torch.sqrt(x.pow(2).mean(-1, keepdim=True) + eps) * gain",
    right="y = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps) * gain",
    explains=("rms-norm",),
)


# For each mistake: what it multiplies x by, and whether it is made in the statistic (True) or in taking its root.
WRONG_FACTORS: dict[str, tuple[Map, bool]] = {
    "multiplies by the root mean square, where it should divide": (root_mean_square, False),
    "divides by the mean square, and not by its root": (lambda x: root_mean_square(x) ** -2, False),
    "takes the mean before the square": (lambda x: 1 / np.abs(x.mean(-1, keepdims=True)), True),
    "divides by the mean size, and not by the root mean square": (
        lambda x: 1 / np.abs(x).mean(-1, keepdims=True),
        True,
    ),
    "divides by the standard deviation, and takes no mean off": (lambda x: 1 / x.std(-1, keepdims=True), True),
}


rms_wrong.deviation("rms_norm", "multiplies by the root mean square", over_rms=lambda x: x * _mean_square(x) ** 0.5)
rms_wrong.deviation("rms_norm", "divides by the mean square, with no root", over_rms=lambda x: x / _mean_square(x))
rms_wrong.deviation(
    "rms_norm", "sums the squares in place of their mean", over_rms=lambda x: oracle.over_rms(x) / x.shape[-1] ** 0.5
)
rms_wrong.deviation(
    "rms_norm", "subtracts the mean first", over_rms=lambda x: oracle.over_rms(x - x.mean(-1, keepdims=True))
)


@rms_wrong.recogniser("norm.value", "norm.rms")
def _has_another_factor(norm: Norm) -> Sign | None:
    if norm.centres:
        return None
    experiment = partial(_with_in_its_place, norm, "RMSNorm", oracle.over_rms(norm.recorded_input))
    if norm.divides_by_length:
        return Sign(norm.statistics_at, "takes the sum of the squares, and not their mean.", experiment=experiment)
    x = norm.large_input + 30  # no position's mean is near 0
    for says, (factor, is_the_statistic) in WRONG_FACTORS.items():
        if norm.factors(x * factor(x), norm.run(x)):
            return Sign(norm.statistics_at if is_the_statistic else norm.root_at, f"{says}.", experiment=experiment)
    return None


@rms_wrong.mend
def _divide_by_the_root_mean_square(code: Code) -> Iterator[Edit]:
    if code.is_call("sum"):
        yield code.renamed("mean")
    elif code.is_call("mean") and (square := code.parent.parent).is_call("square", "pow"):
        squared, averaged = str(square).removeprefix(str(code)), str(code).removeprefix(code.arguments[0].operand)
        yield square.becomes(f"{code.arguments[0].operand}{squared}{averaged}")
    elif code.is_operation(ast.Div):
        yield code.sides[1].becomes(f"{code.spelt('torch.sqrt')}({code.sides[1]})")
    elif code.is_call("sqrt", "rsqrt"):
        uses = code.uses_of(code.target)
        yield from (use.parent.with_operator("*", "/") for use in uses if use.parent.is_operation(ast.Mult))
        yield code.renamed("rsqrt" if code.is_call("sqrt") else "sqrt")


rms_norm = Cause(
    "rms-norm",
    "variant",
    summary="The norm divides by the root mean square and does not subtract the mean.",
    help="to match the paper, use nn.LayerNorm.",
    wrong="self.norm = nn.RMSNorm(d_model)",
    right="self.norm = nn.LayerNorm(d_model)",
)


rms_norm.deviation("norm", "divides by the root mean square", norm=lambda x, gain, bias: gain * oracle.over_rms(x))
rms_norm.deviation("norm", "does not subtract the mean", norm=lambda x, gain, bias: gain * oracle.over_rms(x) + bias)


@rms_norm.recogniser("norm.value")
def _divides_by_rms(norm: Norm) -> Sign | None:
    if norm.factors(oracle.over_rms(norm.large_input), norm.large_output):
        return Sign(norm.place, "divides by the root mean square and does not subtract the mean.")
    return None


norm_epsilon_large = Cause(
    "norm-epsilon-large",
    "fault",
    summary="A norm's epsilon is so large that it outweighs the variance, as when the width is passed in its place.",
    help="use an epsilon of about 1e-6, and check the order of the constructor's arguments.",
    wrong="self.norm = Norm(d_model)  # its first parameter is eps",
    right="self.norm = Norm(eps=1e-6)",
)


@norm_epsilon_large.recogniser("norm.value")
def _normalises_only_vast_inputs(norm: Norm) -> Sign | None:
    """It is a right norm for inputs so vast that no ε matters. What it does to ordinary ones then gives its ε."""
    unit, vast = standardised(norm.input), 1e8
    measured = norm.factors(unit, norm.run(vast * unit))
    factor = next((f for f in (1, _unbiased_factor(norm)) if any(close(each, f) for each in measured)), None)
    if factor is None:
        return None
    shares = {sigma / factor: norm.output_size(sigma) / norm.output_size(vast) for sigma in (1, 10)}
    if not all(shares.values()):
        return None
    # The share of the output that is left is σ / √(σ² + ε), or σ / (σ + ε). The right form gives one ε for both σ.
    for power in (2, 1):
        epsilon, again = (sigma**power * (share**-power - 1) for sigma, share in shares.items())
        if epsilon > 0 and isclose(epsilon, again, rel_tol=0.02):
            says = f"has a norm with ε = {epsilon:.3g}, which hardly normalises."
            return Sign(norm.built_at(), says, experiment=partial(_with_layer_norm, norm))
    return None


norm_no_epsilon = Cause(
    "norm-no-epsilon",
    "hazard",
    summary="The norm has no epsilon, so a constant vector gives NaN.",
    help="add a small epsilon to the variance.",
    wrong="y = (x - mean) / torch.sqrt(x.var(-1, keepdim=True, correction=0))",
    right="y = (x - mean) / torch.sqrt(x.var(-1, keepdim=True, correction=0) + eps)",
)


@norm_no_epsilon.recogniser("norm.epsilon")
def _gives_nan(norm: Norm) -> Sign:
    return Sign(norm.place, "gives NaN for a position whose features are all equal.")


@norm_no_epsilon.recogniser("function.no-variance")
def _function_divides_by_zero(function: Part) -> Sign:
    return Sign(function.place, "is not finite on a vector of zeros.", unless=ANY_FAULT)


@unexplained.recogniser("norm.value")
def _is_no_known_norm(norm: Norm) -> Sign:
    says = "first differs at the norm: it is not gain · (x − mean) / σ + bias."
    return Sign(norm.place, says, experiment=partial(_with_layer_norm, norm))
