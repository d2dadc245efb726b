"""Causes in the scores and their scale."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from itertools import chain
from math import isclose, sqrt
from typing import TYPE_CHECKING

import numpy as np

from attnspec.causes.attention_witnesses import with_papers_step
from attnspec.causes.cause import Cause, Sign
from attnspec.causes.general import unexplained
from attnspec.causes.module_code import unused_attributes
from attnspec.causes.size_code import (
    HEAD_WIDTH,
    head_widths,
    is_matrix_product,
    root_of,
    square_roots_at,
    under_the_root,
)
from attnspec.paper import oracle
from attnspec.paper.oracle import Array
from attnspec.parts.attention import Attention
from attnspec.subject import Place

if TYPE_CHECKING:
    from attnspec.mending.code import Code, Edit

AS_IN_THE_PAPER = "the paper divides the scores by √d_k"

SCALE_CLAUSES = ("attention.scale", "attention.variance")


def _divides_by(attention: Attention, divisor: float) -> bool:
    return attention.other_factor is not None and isclose(attention.other_factor * divisor, 1, rel_tol=1e-4)


def _scale_sign(attention: Attention, place: Place, says: str, unless: tuple[str, ...] = ()) -> Sign:
    return Sign(
        place,
        f"{says}; the paper divides by √d_k = {sqrt(attention.sizes.d_k):.4g}.",
        unless=unless,
        experiment=with_papers_step(attention, "scores"),
        meant=attention.why_scaled_so,
    )


def _leave_the_scale_to_the_kernel(code: Code) -> Iterator[Edit]:
    if code.is_call("scaled_dot_product_attention") and (scale := code.keywords.get("scale")):
        yield code.without(scale)


def _take_the_root_of_d_k(code: Code) -> Iterator[Edit]:
    """Put d_k under the root. If the variable there is named as d_k and has no other use, mend its definition."""
    for radicand in filter(None, map(under_the_root, square_roots_at(code))):
        is_misdefined = HEAD_WIDTH.fullmatch(str(radicand)) and len(radicand.uses_of(str(radicand))) == 1
        wrong = (radicand.definition or radicand) if is_misdefined else radicand
        yield from (wrong.becomes(width) for width in head_widths(wrong) if width != str(radicand))


scale_learned = Cause(
    "scale-learned",
    "variant",
    summary="The scale of the scores is a parameter.",
    help="to match the paper, divide by the constant √d_k.",
    wrong="scores = q @ k.transpose(-2, -1) * self.temperature",
    right="scores = q @ k.transpose(-2, -1) / math.sqrt(d_k)",
)


@scale_learned.recogniser(*SCALE_CLAUSES)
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


@scores_capped.recogniser(*SCALE_CLAUSES, before=("qk-norm", "pe-relative"), alongside=True)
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


@scale_missing.recogniser(*SCALE_CLAUSES)
def _has_no_factor(attention: Attention) -> Iterator[Sign]:
    if _divides_by(attention, 1):
        yield _scale_sign(attention, attention.places.scale, "does not scale its scores")


def _dividing_by(divisor: Callable[[int, int, int], float]) -> Callable[[Array, Array], Array]:
    """The step that gives the scores, with another divisor than √d_k. `divisor` is given h, L_k and d_k."""
    return lambda q, k: q @ k.swapaxes(-1, -2) / divisor(*k.shape[1:])


scale_missing.deviation(
    "attention", f"does not scale its scores; {AS_IN_THE_PAPER}", scores=_dividing_by(lambda h, n, d: 1)
)


scale_missing.mend(_leave_the_scale_to_the_kernel)


@scale_missing.mend
def _divide_by_the_root(code: Code) -> Iterator[Edit]:
    yield from code.results_kept()
    for name, place in unused_attributes(code).items():
        if place.assigned and square_roots_at(place.assigned):
            yield from (code.becomes(f"{code.term} {sign} {name}") for sign in "*/")
    if is_matrix_product(code):
        yield from (code.becomes(f"{code.term} / {root_of(code, width)}") for width in head_widths(code.statement))


scale_d_model = Cause(
    "scale-d-model",
    "fault",
    summary="The scores are divided by √d_model, not √d_k.",
    help="divide by the square root of one head's width.",
    wrong="scores = q @ k.transpose(-2, -1) / math.sqrt(d_model)",
    right="scores = q @ k.transpose(-2, -1) / math.sqrt(d_model // h)",
)


@scale_d_model.recogniser(*SCALE_CLAUSES)
def _divides_by_root_d_model(attention: Attention) -> Iterator[Sign]:
    s = attention.sizes
    for width in {s.d_model, s.h * s.d_k}:
        if _divides_by(attention, sqrt(width)):
            says = f"divides its scores by {sqrt(width):.4g} = √d_model"
            yield _scale_sign(attention, attention.places.scale_set(), says)


scale_d_model.deviation(
    "attention", f"divides its scores by √d_model; {AS_IN_THE_PAPER}", scores=_dividing_by(lambda h, n, d: sqrt(h * d))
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


@scale_wrong.recogniser(*SCALE_CLAUSES)
def _has_another_factor(attention: Attention) -> Iterator[Sign]:
    s, factor = attention.sizes, attention.other_factor
    if factor is None:
        return
    roots = {"√d_v": sqrt(s.d_v), "√h": sqrt(s.h), "√L": sqrt(s.L), "√L_k": sqrt(s.S), "1/√d_k": s.d_k**-0.5}
    others = {"h": s.h, "d_model": s.d_model, "d_k/2": s.d_k / 2, "d_k²": s.d_k**2, "⁴√d_k": s.d_k**0.25}
    divisors = {"d_k": s.d_k} | roots | others
    name = next((f" = {name}" for name, divisor in divisors.items() if _divides_by(attention, divisor)), "")
    says = f"divides its scores by {1 / factor if factor else np.inf:.4g}{name}"
    yield _scale_sign(attention, attention.places.scale_set(), says, unless=("state-mutated",))


WRONG_DIVISORS: dict[str, Callable[[int, int, int], float]] = {
    "divides its scores by d_k": lambda h, n, d: d,
    "divides its scores by d_model": lambda h, n, d: h * d,
    "divides its scores by √h": lambda h, n, d: sqrt(h),
    "divides its scores by √L_k": lambda h, n, d: sqrt(n),
    "multiplies its scores by √d_k": lambda h, n, d: 1 / sqrt(d),
}
for says, divisor in WRONG_DIVISORS.items():
    scale_wrong.deviation("attention", f"{says}; {AS_IN_THE_PAPER}", scores=_dividing_by(divisor))
scale_wrong.deviation(
    "attention",
    "divides its scores by √d_v; the paper divides by √d_k",
    attend=lambda q, k, v, mask, steps: oracle.attend(q * sqrt(q.shape[-1] / v.shape[-1]), k, v, mask, steps),
)
scale_wrong.family(
    "attention",
    lambda c: (
        f"divides its scores by {c:.3g}·√d_k; {AS_IN_THE_PAPER}",
        {"scores": _dividing_by(lambda h, n, d: c * sqrt(d))},
    ),
    low=1 / 64,
    high=64,
)
scale_wrong.family(
    "attention",
    lambda c: (
        f"divides its scores by {c:.3g} at every width; {AS_IN_THE_PAPER}",
        {"scores": _dividing_by(lambda h, n, d: c)},
    ),
    low=1 / 16,
    high=1024,
)


scale_wrong.mend(_leave_the_scale_to_the_kernel)


@scale_wrong.mend
def _correct_the_width_or_its_power(code: Code) -> Iterator[Edit]:
    """If what is under the root looks like d_k, the power is the likelier mistake, so that is tried first."""
    radicands = [under_the_root(root) or root for root in square_roots_at(code)]
    seems_right = all(HEAD_WIDTH.fullmatch(str(each)) or "-1" in str(each) or "//" in str(each) for each in radicands)
    other_width = _take_the_root_of_d_k(code)
    other_power = chain(_put_the_power_right(code), _scale_once(code))
    return chain(other_power, other_width) if seems_right else chain(other_width, other_power)


def _put_the_power_right(code: Code) -> Iterator[Edit]:
    for root in square_roots_at(code):
        if root.is_operation(ast.Pow) and (exponent := root.sides[1]).number not in (None, -0.5):
            if exponent.number == 1 and code.is_operation(ast.Div) and code.sides[1].number == 2:  # d_k ** 1 / 2
                yield exponent.becomes("1 / 2") + code.only_left_side()
            is_divisor = root.parent.is_operation(ast.Div) and root.parent.sides[1] == root
            yield exponent.becomes(0.5 if is_divisor else -0.5)
        elif root.parent.is_operation(ast.Mult) and root.parent.sides[1] == root:
            yield root.parent.with_operator("*", "/")


def _scale_once(code: Code) -> Iterator[Edit]:
    """Take out a second scale, or take the root of a divisor that has none."""
    for scaled in (part for part in code.parts() if part.is_operation(ast.Mult, ast.Div)):
        if set(square_roots_at(scaled)) - set(square_roots_at(scaled.sides[0])):
            yield scaled.only_left_side()
    if code.is_operation(ast.Div) and not square_roots_at(code):
        divisor = code.sides[1]
        widths = [str(divisor)] if divisor.number is None else []
        yield from (divisor.becomes(root_of(code, width)) for width in [*widths, *head_widths(code.statement)])


@unexplained.recogniser(*SCALE_CLAUSES)
def _scores_are_no_multiple(attention: Attention) -> Iterator[Sign]:
    if attention.score_form == "other":
        says = "first differs at the scores: they are no multiple of QKᵀ."
        yield Sign(attention.places.scores, says, experiment=with_papers_step(attention, "scores"))


@unexplained.recogniser("attention.no-bias")
def _adds_something(attention: Attention) -> Iterator[Sign]:
    says = "first differs at the scores: something is added to them."
    yield Sign(attention.places.scores, says, experiment=with_papers_step(attention, "bias"))
