"""Causes in the scale and the softmax."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterator
from functools import partial
from math import isclose, sqrt
from typing import TYPE_CHECKING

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

if TYPE_CHECKING:
    from attnspec.mending.code import Code, Edit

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


_HEAD_WIDTH = re.compile(
    r"(self\.)?_?((d|dim)_?(k|qk|kq|h|head|keys?)|(head|key|qk|k)s?_?(dim|size|width)|\w*per_head)", re.I
)
_HEAD_COUNT = re.compile(r"(self\.)?(h|\w*heads?(_?(count|num))?)", re.I)


def head_counts(code: Code) -> list[str]:
    names = [*code.variables, *code.attributes, *(str(part) for part in code.in_function() if part.is_variable)]
    return [name for name in dict.fromkeys(names) if _HEAD_COUNT.fullmatch(name)]


def _head_widths(code: Code) -> Iterator[str]:
    """The ways to write d_k here. A global counts only if the class uses it, since a notebook has many stale ones."""
    yield from _names_for_d_k(code)
    writes_size = sum(part.is_call("size") - (part.name == "shape") for part in code.in_function()) > 0
    for name in sorted(name for name in code.variables if re.fullmatch("k|keys?|q|query|queries", name, re.I))[:2]:
        yield f"{name}.size(-1)" if writes_size else f"{name}.shape[-1]"
    if code.number is None and not isinstance(code.node, ast.BinOp):
        yield from (f"{code} // {count}" for count in head_counts(code))


def _names_for_d_k(code: Code) -> Iterator[str]:
    """The names that say so, and the attributes that hold a whole quotient."""
    used = [part for part in code.in_class() if isinstance(part.node, ast.Name) and part.name not in part.variables]
    names = [*code.variables, *code.attributes, *(part.name for part in used if part.is_variable)]
    yield from (name for name in dict.fromkeys(names) if _HEAD_WIDTH.fullmatch(name))
    quotients = [part for part in code.in_class() if part.is_operation(ast.FloorDiv)]
    yield from (name for name, place in code.attributes.items() if place.assigned in quotients)


def root_of(code: Code, number: str) -> str:
    if code.imports("math"):
        return f"{code.spelt('math.sqrt')}({number})"
    return f"({number}) ** 0.5" if " " in number else f"{number} ** 0.5"


def _radicand(code: Code) -> Code | None:
    """The x in `sqrt(x)`, `x ** -0.5` or `sqrt(torch.tensor([x]))`."""
    if not code.is_call("sqrt", "rsqrt", "pow") and not code.is_operation(ast.Pow):
        return None
    inner = (code.arguments or code.sides)[0]
    while inner.is_call("tensor", "Tensor", "FloatTensor", "float") or inner.elements:
        inner = (inner.arguments or inner.elements or [inner.callee])[0]
    return inner


def roots_at(code: Code) -> list[Code]:
    """The square roots in this code, and in the definitions of the variables that it multiplies or divides by."""
    factors = (part for part in code.parts() if part.is_variable and part.parent.is_operation(ast.Mult, ast.Div))
    definitions = (factor.definition for factor in factors if factor.definition)
    numbers = [each for each in definitions if not any(map(_is_product, each.upstream()))]
    return [part for each in (code, *numbers) for part in each.parts() if _radicand(part)]


def _is_product(code: Code) -> bool:
    return code.is_operation(ast.MatMult) or code.is_call("matmul", "bmm", "mm", "einsum")


def _leave_the_scale_to_the_kernel(code: Code) -> Iterator[Edit]:
    if code.is_call("scaled_dot_product_attention") and (scale := code.keywords.get("scale")):
        yield code.without(scale)


def _take_the_root_of_d_k(code: Code) -> Iterator[Edit]:
    """A variable that is named for d_k and has no other use is given the right value; any other is replaced."""
    for radicand in filter(None, map(_radicand, roots_at(code))):
        is_misdefined = _HEAD_WIDTH.fullmatch(str(radicand)) and len(radicand.uses_of(str(radicand))) == 1
        wrong = radicand.definition or radicand if is_misdefined else radicand
        yield from (wrong.becomes(width) for width in _head_widths(wrong) if width != str(radicand))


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


scale_missing.mend(_leave_the_scale_to_the_kernel)


@scale_missing.mend
def _divide_by_the_root(code: Code) -> Iterator[Edit]:
    yield from code.results_kept()
    for name, place in code.attributes.items():
        if name in code.unused and place.assigned and roots_at(place.assigned):
            yield from (code.becomes(f"{code.term} {sign} {name}") for sign in "*/")
    if _is_product(code):
        yield from (code.becomes(f"{code.term} / {root_of(code, width)}") for width in _head_widths(code.statement))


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


scale_d_model.mend(_leave_the_scale_to_the_kernel)
scale_d_model.mend(_take_the_root_of_d_k)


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


scale_wrong.mend(_leave_the_scale_to_the_kernel)


@scale_wrong.mend
def _replace_another_width(code: Code) -> Iterator[Edit]:
    """Where the width is right, its power is more likely wrong, so that is tried first."""
    radicands = [_radicand(root) or root for root in roots_at(code)]
    seems_right = all(_HEAD_WIDTH.fullmatch(str(each)) or "-1" in str(each) or "//" in str(each) for each in radicands)
    steps = (_take_the_root_of_d_k, _put_the_power_right, _scale_once)
    for step in (*steps[1:], steps[0]) if seems_right else steps:
        yield from step(code)


def _put_the_power_right(code: Code) -> Iterator[Edit]:
    for root in roots_at(code):
        if root.is_operation(ast.Pow) and (exponent := root.sides[1]).number not in (None, -0.5):
            if exponent.number == 1 and code.is_operation(ast.Div) and code.sides[1].number == 2:
                yield exponent.becomes("1 / 2") + code.only_left_side()
            is_divisor = root.parent.is_operation(ast.Div) and root.parent.sides[1] == root
            yield exponent.becomes(0.5 if is_divisor else -0.5)
        elif root.parent.is_operation(ast.Mult) and root.parent.sides[1] == root:
            yield root.parent.with_operator("*", "/")


def _scale_once(code: Code) -> Iterator[Edit]:
    for scaled in (part for part in code.parts() if part.is_operation(ast.Mult, ast.Div)):
        if set(roots_at(scaled)) - set(roots_at(scaled.sides[0])):
            yield scaled.only_left_side()
    if code.is_operation(ast.Div) and not roots_at(code):
        divisor = code.sides[1]
        widths = [str(divisor)] if divisor.number is None else []
        yield from (divisor.becomes(root_of(code, width)) for width in [*widths, *_head_widths(code.statement)])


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


def _axis_of(call: Code) -> Code | None:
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
    for total in (part for part in code.in_function() if part.is_call("sum") and part.arguments):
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
