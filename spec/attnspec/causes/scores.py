"""Causes in the scale and the softmax."""

from collections.abc import Callable
from functools import partial
from math import sqrt

from attnspec.causes.cause import Cause
from attnspec.causes.deviations import open_softmax
from attnspec.paper import oracle
from attnspec.paper.oracle import Array

PAPERS = "the paper divides the scores by √d_k"

scale_learned = Cause(
    "scale-learned",
    "variant",
    summary="The scale of the scores is a parameter.",
    help="to match the paper, divide by the constant √d_k.",
    wrong="scores = q @ k.transpose(-2, -1) * self.temperature",
    right="scores = q @ k.transpose(-2, -1) / math.sqrt(d_k)",
)

scores_capped = Cause(
    "scores-capped",
    "variant",
    summary="The scores are clamped, or squashed with tanh, before the softmax.",
    help="to match the paper, pass the scaled scores to the softmax as they are.",
    wrong="weights = (cap * torch.tanh(scores / cap)).softmax(dim=-1)",
    right="weights = scores.softmax(dim=-1)",
)

scale_missing = Cause(
    "scale-missing",
    "fault",
    summary="The scores are not scaled.",
    help="divide the scores by the square root of one head's width.",
    wrong="scores = q @ k.transpose(-2, -1)",
    right="scores = q @ k.transpose(-2, -1) / math.sqrt(d_k)",
)


def dividing_by(divisor: Callable[[int, int, int], float]) -> Callable[[Array, Array], Array]:
    """The scores, with another divisor. That is a function of h, L_k and d_k."""
    return lambda q, k: q @ k.swapaxes(-1, -2) / divisor(*k.shape[1:])


scale_missing.deviation("attention", f"does not scale its scores; {PAPERS}", scores=dividing_by(lambda h, n, d: 1))

scale_d_model = Cause(
    "scale-d-model",
    "fault",
    summary="The scores are divided by √d_model, not √d_k.",
    help="divide by the square root of one head's width.",
    wrong="scores = q @ k.transpose(-2, -1) / math.sqrt(d_model)",
    right="scores = q @ k.transpose(-2, -1) / math.sqrt(d_model // h)",
)
scale_d_model.deviation(
    "attention", f"divides its scores by √d_model; {PAPERS}", scores=dividing_by(lambda h, n, d: sqrt(h * d))
)

scale_wrong = Cause(
    "scale-wrong",
    "fault",
    summary="The scores are scaled by another factor than 1/√d_k, such as 1/d_k, 1/√h or √d_k.",
    help="divide the scores once, by the square root of one head's key width.",
    wrong="scores = q @ k.transpose(-2, -1) / d_k",
    right="scores = q @ k.transpose(-2, -1) / math.sqrt(d_k)",
)
WRONG_DIVISORS: dict[str, Callable[[int, int, int], float]] = {
    "divides its scores by d_k": lambda h, n, d: d,
    "divides its scores by d_model": lambda h, n, d: h * d,
    "divides its scores by √h": lambda h, n, d: sqrt(h),
    "divides its scores by √L_k": lambda h, n, d: sqrt(n),
    "multiplies its scores by √d_k": lambda h, n, d: 1 / sqrt(d),
}
for says, divisor in WRONG_DIVISORS.items():
    scale_wrong.deviation("attention", f"{says}; {PAPERS}", scores=dividing_by(divisor))
scale_wrong.deviation(
    "attention",
    "divides its scores by √d_v; the paper divides by √d_k",
    attend=lambda q, k, v, mask, steps: oracle.attend(q * sqrt(q.shape[-1] / v.shape[-1]), k, v, mask, steps),
)
scale_wrong.family(
    "attention",
    lambda c: (f"divides its scores by {c:.3g}·√d_k; {PAPERS}", {"scores": dividing_by(lambda h, n, d: c * sqrt(d))}),
    low=1 / 64,
    high=64,
)
scale_wrong.family(
    "attention",
    lambda c: (f"divides its scores by {c:.3g} at every width; {PAPERS}", {"scores": dividing_by(lambda h, n, d: c)}),
    low=1 / 16,
    high=1024,
)

softmax_missing = Cause(
    "softmax-missing",
    "fault",
    summary="The scores multiply V as they are, with no softmax.",
    help="take the softmax of the scores over the keys, and multiply V by that.",
    wrong="heads = scores @ v",
    right="heads = scores.softmax(dim=-1) @ v",
)

softmax_axis = Cause(
    "softmax-axis",
    "fault",
    summary="The softmax runs over the queries, the heads or the batch.",
    help="take the softmax over the keys, which is dim=-1 for scores of shape (B, h, L_q, L_k).",
    wrong="weights = scores.softmax(dim=1)",
    right="weights = scores.softmax(dim=-1)",
    defect=True,
)
OTHER_AXES = {"queries": 2, "heads": 1, "batch": 0}
for name, axis in OTHER_AXES.items():
    says = f"takes the softmax over the {name}, not over the keys"
    softmax_axis.deviation("attention", says, softmax=partial(open_softmax, axis=axis))

scale_after_softmax = Cause(
    "scale-after-softmax",
    "fault",
    summary="The weights are scaled, not the scores.",
    help="move the division inside the softmax.",
    wrong="weights = scores.softmax(dim=-1) / math.sqrt(d_k)",
    right="weights = (scores / math.sqrt(d_k)).softmax(dim=-1)",
    defect=True,
)
scale_after_softmax.deviation(
    "attention",
    "divides by √d_k after the softmax, not before it",
    attend=lambda q, k, v, mask, steps: steps.softmax(steps.hide(q @ k.swapaxes(-1, -2), mask)) @ v / sqrt(q.shape[-1]),
)

softmax_unstable = Cause(
    "softmax-unstable",
    "hazard",
    summary="A hand-written softmax overflows on large scores.",
    help="use torch.softmax, or subtract each row's maximum first.",
    wrong="weights = scores.exp() / scores.exp().sum(-1, keepdim=True)",
    right="weights = scores.softmax(dim=-1)",
)
