"""Causes in the softmax, and in the weights that it gives."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import partial
from math import sqrt
from typing import TYPE_CHECKING

import numpy as np

from attnspec.causes.attention_witnesses import with_papers_step
from attnspec.causes.cause import ANY_FAULT, Cause, Sign
from attnspec.causes.deviations import open_softmax
from attnspec.causes.general import unexplained
from attnspec.paper import oracle
from attnspec.paper.tolerance import close
from attnspec.parts.attention import Attention
from attnspec.parts.watched import Labels
from attnspec.subject import Part

if TYPE_CHECKING:
    from attnspec.mending.code import Code, Edit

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


OTHER_AXES = {"queries": 2, "heads": 1, "batch": 0}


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


for name, axis in OTHER_AXES.items():
    says = f"takes the softmax over the {name}, not over the keys"
    softmax_axis.deviation("attention", says, softmax=partial(open_softmax, axis=axis))


@softmax_axis.recogniser("labels.rows")
def _normalises_another_axis(labels: Labels) -> Sign | None:
    if labels.mixes_rows_at and labels.mixes_rows_by == "softmax":
        return Sign(labels.mixes_rows_at, "takes the softmax of the logits over another axis than the vocabulary.")
    return None


def _axis_of(call: Code) -> Code | None:
    """The axis in `x.softmax(-1)` or `nn.Softmax(-1)`. A class is not given the tensor first."""
    return call.argument(0 if call.name[0].isupper() else 1, "dim", "axis")


def reduced_over_the_last_axis(code: Code, *reductions: str) -> Edit:
    """The edit that gives the last axis to every reduction of these kinds in the function."""
    axes = (_axis_of(part) for part in code.in_function() if part.is_call(*reductions))
    return code.together(axis.becomes(-1) for axis in axes if axis and axis.number is not None)


@softmax_axis.mend
def _normalise_over_the_keys(code: Code) -> Iterator[Edit]:
    """The keys are on the last axis, unless the scores are laid out in another way."""
    names = ("softmax", "log_softmax", "Softmax", "LogSoftmax")
    made = code.callee.definition or code.callee
    if call := next((each for each in (made, code) if each.is_call(*names)), None):
        axis = _axis_of(call)
        yield from (axis.becomes(n) if axis else call.with_argument(None, "dim", n) for n in (-1, 2, 1))
    else:
        yield reduced_over_the_last_axis(code, "sum", "max", "amax")


softmax_one_total = Cause(
    "softmax-one-total",
    "fault",
    summary="A hand-written softmax divides by one total for all the queries, as when its sum is given no axis.",
    help="give each query a total of its own: sum over the keys alone, and keep that axis.",
    wrong="weights = e / e.sum()",
    right="weights = e / e.sum(dim=-1, keepdim=True)",
    defect=True,
    explains=("gradient-cut",),  # detaching each row's maximum is harmless only while each row has its own total
)


@softmax_one_total.recogniser("attention.softmax")
def _shares_a_total_among_queries(attention: Attention) -> Iterator[Sign]:
    """Each query's weights are in the right proportions, but it takes all the queries' weights to make up 1."""
    sums = attention.softmax.sum(-1, keepdims=True)  # (B, h, L_q, 1)
    has_right_proportions = close(attention.softmax, sums * oracle.softmax(attention.logits, axis=-1))
    if has_right_proportions and any(close(sums.sum(axes), 1) for axes in ((2,), (0, 2), (1, 2), (0, 1, 2))):
        says = f"divides all its queries' weights by one total: a query's weights sum to {sums.max():.2g} at most."
        yield Sign(attention.places.softmax, says, experiment=with_papers_step(attention, "softmax"))


@softmax_one_total.mend
def _sum_over_the_keys(code: Code) -> Iterator[Edit]:
    for total in (part for part in code.in_function() if part.is_call("sum")):
        yield total.called_as("sum(dim=-1, keepdim=True)")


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


@scale_after_softmax.mend
def _scale_inside_the_softmax(code: Code) -> Iterator[Edit]:
    if code.is_operation(ast.Mult, ast.Div) and (softmax := code.sides[0]).is_call("softmax"):
        scores, factor, sign = softmax.arguments[0], code.sides[1], "/" if code.is_operation(ast.Div) else "*"
        yield (
            scores.becomes(f"{scores.term} {sign} {factor if factor.is_operation(ast.Pow) else factor.operand}")
            + code.only_left_side()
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
