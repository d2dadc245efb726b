"""Causes in the scale and the softmax."""

from collections.abc import Callable, Iterator
from functools import partial
from math import isclose, sqrt

import numpy as np

from attnspec.causes.attention_witnesses import with_papers_step
from attnspec.causes.cause import ANY_FAULT, Cause, Sign
from attnspec.causes.deviations import open_softmax
from attnspec.causes.general import unexplained
from attnspec.paper import oracle
from attnspec.paper.oracle import Array
from attnspec.paper.tolerance import close
from attnspec.parts.attention import Attention
from attnspec.parts.watched import Labels
from attnspec.subject import Part, Place

PAPERS = "the paper divides the scores by √d_k"

SCALE = ("attention.scale", "attention.variance")


def _divides_by(attention: Attention, divisor: float) -> bool:
    return attention.other_factor is not None and isclose(attention.other_factor * divisor, 1, rel_tol=1e-4)


def _misscaled(attention: Attention, place: Place, says: str, unless: tuple[str, ...] = ()) -> Sign:
    return Sign(
        place,
        f"{says}; the paper divides by √d_k = {sqrt(attention.sizes.d_k):.4g}.",
        unless=unless,
        experiment=with_papers_step(attention, "scores"),
        meant=attention.why_scaled_so,
    )


scale_learned = Cause(
    "scale-learned",
    "variant",
    summary="The scale of the scores is a parameter.",
    help="to match the paper, divide by the constant √d_k.",
    wrong="scores = q @ k.transpose(-2, -1) * self.temperature",
    right="scores = q @ k.transpose(-2, -1) / math.sqrt(d_k)",
)


@scale_learned.recogniser(*SCALE)
def _has_a_learned_factor(attention: Attention) -> Iterator[Sign]:
    if attention.score_form == "learned multiple":
        yield Sign(attention.places.scale_set(), "multiplies its scores by a learned factor.")


scores_capped = Cause(
    "scores-capped",
    "variant",
    summary="The scores are clamped, or squashed with tanh, before the softmax.",
    help="to match the paper, pass the scaled scores to the softmax as they are.",
    wrong="weights = (cap * torch.tanh(scores / cap)).softmax(dim=-1)",
    right="weights = scores.softmax(dim=-1)",
)


@scores_capped.recogniser(*SCALE, before=("qk-norm", "pe-relative"), alongside=True)
def _caps_its_scores(attention: Attention) -> Iterator[Sign]:
    if attention.score_form == "capped":
        yield Sign(attention.places.scores, "caps its scores with tanh.")


scale_missing = Cause(
    "scale-missing",
    "fault",
    summary="The scores are not scaled.",
    help="divide the scores by the square root of one head's width.",
    wrong="scores = q @ k.transpose(-2, -1)",
    right="scores = q @ k.transpose(-2, -1) / math.sqrt(d_k)",
    published="T5 and GPT-Neo",
)


@scale_missing.recogniser(*SCALE)
def _has_no_factor(attention: Attention) -> Iterator[Sign]:
    if _divides_by(attention, 1):
        yield _misscaled(attention, attention.places.scale, "does not scale its scores")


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


@scale_d_model.recogniser(*SCALE)
def _divides_by_root_d_model(attention: Attention) -> Iterator[Sign]:
    s = attention.sizes
    for width in {s.d_model, s.h * s.d_k}:
        if _divides_by(attention, sqrt(width)):
            says = f"divides its scores by {sqrt(width):.4g} = √d_model"
            yield _misscaled(attention, attention.places.scale_set(), says)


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
    published="μP, Granite and YaRN",
)


@scale_wrong.recogniser(*SCALE)
def _has_another_factor(attention: Attention) -> Iterator[Sign]:
    s, factor = attention.sizes, attention.other_factor
    if factor is None:
        return
    roots = {"√d_v": sqrt(s.d_v), "√h": sqrt(s.h), "√L": sqrt(s.L), "√L_k": sqrt(s.S), "1/√d_k": s.d_k**-0.5}
    others = {"h": s.h, "d_model": s.d_model, "d_k/2": s.d_k / 2, "d_k²": s.d_k**2, "⁴√d_k": s.d_k**0.25}
    divisors = {"d_k": s.d_k} | roots | others
    name = next((f" = {name}" for name, divisor in divisors.items() if _divides_by(attention, divisor)), "")
    says = f"divides its scores by {1 / factor if factor else np.inf:.4g}{name}"
    yield _misscaled(attention, attention.places.scale_set(), says, unless=("state-mutated",))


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


@softmax_missing.recogniser("attention.softmax")
def _mixes_by_its_scores(attention: Attention) -> Iterator[Sign]:
    q, k, seen, scoring = attention.q, attention.k, attention.visible, attention.scoring
    if not scoring.softmax_steps and close(scoring.run(-2 * q, k)[seen], -2 * scoring.run(q, k)[seen]):
        says = "multiplies V by its scores, with no softmax."
        yield Sign(attention.places.mix, says, experiment=with_papers_step(attention, "softmax"))


softmax_axis = Cause(
    "softmax-axis",
    "fault",
    summary="The softmax runs over the queries, the heads or the batch.",
    help="take the softmax over the keys, which is dim=-1 for scores of shape (B, h, L_q, L_k).",
    wrong="weights = scores.softmax(dim=1)",
    right="weights = scores.softmax(dim=-1)",
    defect=True,
)


@softmax_axis.recogniser("attention.softmax")
def _normalises_over_another_axis(attention: Attention) -> Iterator[Sign]:
    weights, sums = attention.softmax, attention.softmax.sum(-1)
    axes = [
        f"the {name}" for name, axis in OTHER_AXES.items() if close(weights, oracle.softmax(attention.logits, axis))
    ]
    if attention.scoring.softmax_steps == ["softmax"] and not close(sums, 1):
        axes.append("another axis than the keys")
    if axes:
        measured = f"a query's weights sum to between {np.nanmin(sums):.2f} and {np.nanmax(sums):.2f}, not to 1."
        says = f"takes the softmax over {axes[0]}: {measured}"
        yield Sign(attention.places.softmax, says, experiment=with_papers_step(attention, "softmax"))


OTHER_AXES = {"queries": 2, "heads": 1, "batch": 0}
for name, axis in OTHER_AXES.items():
    says = f"takes the softmax over the {name}, not over the keys"
    softmax_axis.deviation("attention", says, softmax=partial(open_softmax, axis=axis))


@softmax_axis.recogniser("labels.rows")
def _normalises_another_axis(labels: Labels) -> Sign | None:
    if labels.mixes_rows_at and labels.mixes_rows_by == "softmax":
        return Sign(labels.mixes_rows_at, "takes the softmax of the logits over another axis than the vocabulary.")
    return None


scale_after_softmax = Cause(
    "scale-after-softmax",
    "fault",
    summary="The weights are scaled, not the scores.",
    help="move the division inside the softmax.",
    wrong="weights = scores.softmax(dim=-1) / math.sqrt(d_k)",
    right="weights = (scores / math.sqrt(d_k)).softmax(dim=-1)",
    defect=True,
    published="the first form of dropout, which scales in evaluation",
    explains=("scale-missing",),
)


@scale_after_softmax.recogniser("attention.weights")
def _scales_its_weights(attention: Attention) -> Iterator[Sign]:
    if (factor := attention.weights_factor) is not None:
        could_be_dropout = 0.5 <= factor < 1 and attention.other_factor is None
        yield Sign(
            attention.places.weights,
            f"multiplies its weights by {factor:.4g} after the softmax, so they no longer sum to 1.",
            experiment=with_papers_step(attention, "weights"),
            meant=attention.why_weights_are_scaled,
            is_never_meant=not could_be_dropout,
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


@softmax_unstable.recogniser("attention.stable")
def _overflows(attention: Attention) -> Iterator[Sign]:
    says = "gives NaN once a score passes about 88, since it takes exp without subtracting the maximum."
    yield Sign(attention.places.softmax, says)


@softmax_unstable.recogniser("function.large-scores")
def _function_overflows(function: Part) -> Sign:
    return Sign(function.place, "overflows on scores above 1000.", unless=ANY_FAULT)


@unexplained.recogniser(*SCALE)
def _scores_are_no_multiple(attention: Attention) -> Iterator[Sign]:
    if attention.score_form == "other":
        says = "first differs at the scores: they are no multiple of QKᵀ."
        yield Sign(attention.places.scores, says, experiment=with_papers_step(attention, "scores"))


@unexplained.recogniser("attention.no-bias")
def _adds_something(attention: Attention) -> Iterator[Sign]:
    says = "first differs at the scores: something is added to them."
    yield Sign(attention.places.scores, says, experiment=with_papers_step(attention, "bias"))


@unexplained.recogniser("attention.softmax", "attention.weights", before=("softmax-axis", "scale-after-softmax"))
def _has_an_infinite_score(attention: Attention) -> Iterator[Sign]:
    if np.isposinf(attention.logits).any():
        says = "first differs at the weights: a score is infinite."
        yield Sign(attention.places.softmax, says, unless=("mask-fill-positive",))


@unexplained.recogniser("attention.softmax")
def _has_other_weights(attention: Attention) -> Iterator[Sign]:
    says = "first differs at the weights: they are not the softmax of the scores."
    yield Sign(attention.places.softmax, says, experiment=with_papers_step(attention, "softmax"))


@unexplained.recogniser("attention.weights")
def _changes_its_weights(attention: Attention) -> Iterator[Sign]:
    if not close(attention.weights[attention.visible], attention.softmax[attention.visible]):
        says = "first differs at the weights: they are changed after the softmax."
        yield Sign(attention.places.weights, says, experiment=with_papers_step(attention, "weights"))
