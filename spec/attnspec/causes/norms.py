"""Causes within a norm."""

from functools import partial
from math import sqrt

import numpy as np

from attnspec.causes.cause import Cause
from attnspec.paper import oracle
from attnspec.paper.oracle import Array

norm_tanh = Cause(
    "norm-tanh",
    "variant",
    summary="A tanh with a learned slope, gain and bias stands in place of the norm (Dynamic Tanh).",
    help="to match the paper, use nn.LayerNorm.",
    wrong="y = gain * torch.tanh(alpha * x) + bias",
    right="y = F.layer_norm(x, (d_model,), gain, bias)",
)

norm_axis = Cause(
    "norm-axis",
    "fault",
    summary="A norm takes its statistics across positions or samples.",
    help="take the mean and the variance over the features of one position.",
    wrong="mean = x.mean(dim=1, keepdim=True)",
    right="mean = x.mean(dim=-1, keepdim=True)",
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

rms_norm = Cause(
    "rms-norm",
    "variant",
    summary="The norm divides by the root mean square and does not subtract the mean.",
    help="to match the paper, use nn.LayerNorm.",
    wrong="self.norm = nn.RMSNorm(d_model)",
    right="self.norm = nn.LayerNorm(d_model)",
)


def _over_rms(x: Array) -> Array:
    scaled: Array = x / np.sqrt(np.square(x).mean(-1, keepdims=True) + 1e-6)
    return scaled


rms_norm.deviation("norm", "divides by the root mean square", norm=lambda x, gain, bias: gain * _over_rms(x))
rms_norm.deviation("norm", "does not subtract the mean", norm=lambda x, gain, bias: gain * _over_rms(x) + bias)

norm_epsilon_large = Cause(
    "norm-epsilon-large",
    "fault",
    summary="A norm's epsilon is so large that it outweighs the variance, as when the width is passed in its place.",
    help="use an epsilon of about 1e-6, and check the order of the constructor's arguments.",
    wrong="self.norm = Norm(d_model)  # its first parameter is eps",
    right="self.norm = Norm(eps=1e-6)",
)

norm_no_epsilon = Cause(
    "norm-no-epsilon",
    "hazard",
    summary="The norm has no epsilon, so a constant vector gives NaN.",
    help="add a small epsilon to the variance.",
    wrong="y = (x - mean) / torch.sqrt(x.var(-1, keepdim=True, correction=0))",
    right="y = (x - mean) / torch.sqrt(x.var(-1, keepdim=True, correction=0) + eps)",
)
