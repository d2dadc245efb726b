"""Causes in how a key is hidden."""

from collections.abc import Callable

import numpy as np

from attnspec.causes.cause import Cause
from attnspec.paper.oracle import Array

mask_after_softmax = Cause(
    "mask-after-softmax",
    "fault",
    summary="The weights are masked after the softmax, and not renormalised.",
    help="mask the scores before the softmax.",
    wrong="weights = scores.softmax(dim=-1).masked_fill(~may_see, 0)",
    right="weights = scores.masked_fill(~may_see, -math.inf).softmax(dim=-1)",
    defect=True,
)
mask_after_softmax.deviation(
    "attention",
    "masks the weights, which then sum to less than 1",
    attend=lambda q, k, v, mask, steps: (steps.softmax(steps.scores(q, k)) * mask) @ v,
)

mask_multiplied = Cause(
    "mask-multiplied",
    "fault",
    summary="The scores are multiplied by the mask, and a score of 0 still gets weight.",
    help="fill hidden scores with -inf instead of multiplying.",
    wrong="scores = scores * may_see",
    right="scores = scores.masked_fill(~may_see, -math.inf)",
    defect=True,
)
mask_multiplied.deviation("attention", "gives hidden keys a score of 0, which still gets weight", hide=np.multiply)

mask_fill_near_zero = Cause(
    "mask-fill-near-zero",
    "fault",
    summary="Hidden scores are filled with a number too near zero to hide them, such as −1e-9.",
    help="fill hidden scores with -inf, or with the type's lowest value.",
    wrong="scores = scores.masked_fill(~may_see, -1e-9)",
    right="scores = scores.masked_fill(~may_see, -math.inf)",
    defect=True,
)


def _filling_with(fill: float) -> Callable[[Array, Array], Array]:
    return lambda scores, mask: np.where(mask, scores, fill)


for fill in (-1e-9, 1e-9, -1e-6):
    says = f"gives hidden keys a score of {fill:g}, which does not hide them"
    mask_fill_near_zero.deviation("attention", says, hide=_filling_with(fill))
mask_fill_near_zero.deviation("attention", "adds the mask's zeros and ones to the scores", hide=np.add)

mask_fill_positive = Cause(
    "mask-fill-positive",
    "fault",
    summary="Hidden scores are filled with a large positive number, so they take all the weight.",
    help="put a minus sign before the number.",
    wrong="scores = scores.masked_fill(~may_see, math.inf)",
    right="scores = scores.masked_fill(~may_see, -math.inf)",
    defect=True,
)

fill_overflows_half = Cause(
    "fill-overflows-half",
    "hazard",
    summary="The mask's fill value does not fit in float16, and will raise there.",
    help="fill with torch.finfo(scores.dtype).min.",
    wrong="scores = scores.masked_fill(~may_see, -1e9)",
    right="scores = scores.masked_fill(~may_see, torch.finfo(scores.dtype).min)",
)

empty_row_nan = Cause(
    "empty-row-nan",
    "hazard",
    summary="A query that may see no key gives NaN, as with left padding under a causal mask.",
    help="fill with the type's lowest finite value, or zero the rows that see nothing.",
    wrong="scores = scores.masked_fill(~may_see, -math.inf)",
    right="scores = scores.masked_fill(~may_see, torch.finfo(scores.dtype).min)",
)
