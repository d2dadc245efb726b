"""Causes in how a key is hidden."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from attnspec.causes.attention_witnesses import changing_keys
from attnspec.causes.cause import ANY_FAULT, Cause, Sign
from attnspec.causes.general import unexplained
from attnspec.causes.kernels import kernel_sign
from attnspec.causes.mask_code import is_named_as_a_mask
from attnspec.causes.mask_signs import FAULTS_THAT_HIDE_WRONG_KEYS, pictured
from attnspec.causes.stepping_signs import LEFT_PADDING_CLAUSES, symptom_sign
from attnspec.paper.oracle import Array
from attnspec.parts.attention import Attention
from attnspec.parts.masks import NO_WEIGHT, Masking
from attnspec.parts.steppings import Stepping
from attnspec.subject import Place

if TYPE_CHECKING:
    from attnspec.mending.code import Code, Edit
    from attnspec.porting.kernel import Kernel


def _first_leak(attention: Attention) -> Masking:
    return next(masking for masking in map(attention.masking, attention.scenarios) if masking.leaks)


def _hidden_score(masking: Masking) -> float:
    return float(masking.bias[masking.hidden].max())


def _leak_sign(masking: Masking, place: Place, says: str, unless: tuple[str, ...] = ()) -> Sign:
    weighted = masking.sees | (np.abs(masking.weights) > NO_WEIGHT)
    return Sign(place, says, pictured(masking.sees, weighted), unless, changing_keys(masking, masking.sees))


def _lowest_number(scores: Code) -> str:
    """The text of the lowest number of the scores' type. It fits any type, and gives no NaN in a wholly hidden row."""
    name = next((str(part) for part in scores.parts() if str(part) in scores.variables), None)
    return f"{scores.spelt('torch.finfo')}({name}.dtype).min" if name else 'float("-inf")'


def _filled(scores: Code, hidden: Code | str) -> str:
    return f"{scores.operand}.masked_fill({hidden}, {_lowest_number(scores)})"


def _hidden_where_zero(scores: Code, mask: Code) -> str:
    is_test = isinstance(mask.node, ast.Compare) and isinstance(mask.node.ops[0], ast.NotEq)
    hidden = " == ".join(map(str, mask.sides)) if is_test else f"{mask.term} == 0"
    return _filled(scores, hidden)


def _fill_far_below_zero(code: Code) -> Iterator[Edit]:
    """Change a fill that is written as a number. If there is none, the mask may only have come in another form."""
    statement = code.statement.node
    if code.is_call("masked_fill", "masked_fill_"):
        scores, fills = code.arguments[0], [code.argument(2, "value")]
    elif isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Subscript):
        scores, fills = code.at(statement.targets[0].value), [code.at(statement.value)]
    else:
        scores, fills = None, [code, *code.sides, *code.arguments]
    for fill in (fill for fill in fills if fill and fill.number is not None):
        size = abs(fill.number or 0)
        if size >= 1e4:  # 1e9 for −1e9
            yield fill.becomes(f"-{fill}")
        elif size == 1e-4 or (0 < size < 1e-4 and not scores):  # −1e-9 for −1e9
            yield fill.becomes(f"-1e{round(-np.log10(size))}")
        elif scores:
            yield fill.becomes(_lowest_number(scores))


mask_after_softmax = Cause(
    "mask-after-softmax",
    "fault",
    summary="The weights are masked after the softmax, and not renormalised.",
    help="mask the scores before the softmax.",
    wrong="weights = scores.softmax(dim=-1).masked_fill(~may_see, 0)",
    right="weights = scores.masked_fill(~may_see, -math.inf).softmax(dim=-1)",
    defect=True,
    worsens=FAULTS_THAT_HIDE_WRONG_KEYS,
)


@mask_after_softmax.recogniser("mask.zero-weight")
def _masks_its_weights(attention: Attention) -> Iterator[Sign]:
    masking = _first_leak(attention)
    if masking.how == "after the softmax":
        least = masking.weights.sum(-1)[masking.hidden.any(-1)].min()
        yield _leak_sign(
            masking, masking.places.applied, f"masks after the softmax: a row's weights sum to {least:.2g}."
        )


mask_after_softmax.deviation(
    "attention",
    "masks the weights, which then sum to less than 1",
    attend=lambda q, k, v, mask, steps: (steps.softmax(steps.scores(q, k)) * mask) @ v,
)


@mask_after_softmax.mend
def _mask_before_the_softmax(code: Code) -> Iterator[Edit]:
    is_product = code.is_operation(ast.Mult)
    if not (is_product or (code.is_call("masked_fill") and code.arguments[1:])):
        return
    weights, mask = (code.sides or code.arguments)[:2]
    softmax = weights.definition or weights
    if not softmax.is_call("softmax"):
        return
    scores = softmax.arguments[0]
    masked = _hidden_where_zero(scores, mask) if is_product else _filled(scores, mask)
    if softmax == weights:
        yield code.becomes(str(softmax).replace(str(scores), masked, 1))
    elif scores.is_variable and softmax.parent == softmax.statement:
        beside = next((each for each in (code.statement, *code.ancestors()) if each in softmax.block), None)
        if beside:
            yield code.statement.becomes(f"{scores} = {masked}") + softmax.moved_after(beside)


mask_multiplied = Cause(
    "mask-multiplied",
    "fault",
    summary="The scores are multiplied by the mask, and a score of 0 still gets weight.",
    help="fill hidden scores with -inf instead of multiplying.",
    wrong="scores = scores * may_see",
    right="scores = scores.masked_fill(~may_see, -math.inf)",
    defect=True,
    worsens=FAULTS_THAT_HIDE_WRONG_KEYS,
)


@mask_multiplied.recogniser("mask.zero-weight")
def _multiplies_by_the_mask(attention: Attention) -> Iterator[Sign]:
    masking = _first_leak(attention)
    if masking.how == "product":
        measured = f"a score of 0 is not hidden, and gets weight {masking.hidden_weight:.2f}."
        yield _leak_sign(masking, masking.places.applied, f"multiplies its scores by the mask; {measured}")


mask_multiplied.deviation("attention", "gives hidden keys a score of 0, which still gets weight", hide=np.multiply)


@mask_multiplied.mend
def _fill_instead(code: Code) -> Iterator[Edit]:
    if code.is_operation(ast.Mult):
        yield code.becomes(_hidden_where_zero(*sorted(code.sides, key=is_named_as_a_mask)))
    elif isinstance(code.node, ast.AugAssign):
        scores, mask = code.at(code.node.target), code.at(code.node.value)
        yield code.becomes(f"{scores} = {_hidden_where_zero(scores, mask)}")


mask_fill_near_zero = Cause(
    "mask-fill-near-zero",
    "fault",
    summary="Hidden scores are filled with a number too near zero to hide them, such as −1e-9.",
    help="fill hidden scores with -inf, or with the type's lowest value.",
    wrong="scores = scores.masked_fill(~may_see, -1e-9)",
    right="scores = scores.masked_fill(~may_see, -math.inf)",
    defect=True,
    worsens=FAULTS_THAT_HIDE_WRONG_KEYS,
)


@mask_fill_near_zero.recogniser("mask.zero-weight")
def _fills_with_a_small_number(attention: Attention) -> Iterator[Sign]:
    masking = _first_leak(attention)
    if abs(score := _hidden_score(masking)) < 50:
        measured = f"a hidden key still gets weight {masking.hidden_weight:.2g}."
        yield _leak_sign(
            masking, masking.places.fill_set(), f"sets hidden scores to {score:.3g}, not −∞, so {measured}"
        )


def _filling_with(fill: float) -> Callable[[Array, Array], Array]:
    return lambda scores, mask: np.where(mask, scores, fill)


for fill in (-1e-9, 1e-9, -1e-6):
    says = f"gives hidden keys a score of {fill:g}, which does not hide them"
    mask_fill_near_zero.deviation("attention", says, hide=_filling_with(fill))
mask_fill_near_zero.deviation("attention", "adds the mask's zeros and ones to the scores", hide=np.add)


mask_fill_near_zero.mend(_fill_far_below_zero)


mask_fill_positive = Cause(
    "mask-fill-positive",
    "fault",
    summary="Hidden scores are filled with a large positive number, so they take all the weight.",
    help="put a minus sign before the number.",
    wrong="scores = scores.masked_fill(~may_see, math.inf)",
    right="scores = scores.masked_fill(~may_see, -math.inf)",
    defect=True,
)


@mask_fill_positive.recogniser("mask.zero-weight")
def _fills_with_a_large_number(attention: Attention) -> Iterator[Sign]:
    masking = _first_leak(attention)
    if (score := _hidden_score(masking)) > 0:
        says = f"sets hidden scores to {score:+.3g}, not −∞, so the hidden keys take all the weight."
        yield _leak_sign(masking, masking.places.fill_set(), says)


mask_fill_positive.mend(_fill_far_below_zero)


mask_fill_nan = Cause(
    "mask-fill-nan",
    "fault",
    summary="The mask is multiplied by −∞, and 0 · ∞ puts NaN in the scores that should stay.",
    help="write -inf into the hidden cells alone, with masked_fill or where.",
    wrong="scores = scores + ~may_see * -math.inf",
    right="scores = scores.masked_fill(~may_see, -math.inf)",
    defect=True,
)


@mask_fill_nan.recogniser(
    "attention.scale",
    "attention.variance",
    "attention.no-bias",
    "attention.softmax",
    "attention.weights",
    before=("qk-norm", "pe-relative", "softmax-missing", "attention-top-k"),
)
def _adds_nan(attention: Attention) -> Iterator[Sign]:
    if place := attention.places.nan_made():
        share = np.isnan(attention.bias).mean()
        yield Sign(place, f"multiplies 0 by ∞ in its mask, which makes {share:.0%} of its scores NaN.")


fill_overflows_half = Cause(
    "fill-overflows-half",
    "hazard",
    summary="The mask's fill value does not fit in float16, and will raise there.",
    help="fill with torch.finfo(scores.dtype).min.",
    wrong="scores = scores.masked_fill(~may_see, -1e9)",
    right="scores = scores.masked_fill(~may_see, torch.finfo(scores.dtype).min)",
)


@fill_overflows_half.recogniser("mask.half")
def _fills_beyond_float16(attention: Attention) -> Iterator[Sign]:
    masking = attention.masking("masked")
    says = f"fills with {masking.fill:g}, which raises in float16, whose lowest number is −65504."
    yield Sign(masking.places.fill_set(), says)


@fill_overflows_half.recogniser("kernel.half-fill")
def _kernel_overflows(kernel: Kernel) -> Sign | None:
    failure = kernel.overflow
    return kernel_sign(kernel, failure.text, failure.place) if failure else None


empty_row_nan = Cause(
    "empty-row-nan",
    "hazard",
    summary="A query that may see no key gives NaN, as with left padding under a causal mask.",
    help="fill with the type's lowest finite value, or zero the rows that see nothing.",
    wrong="scores = scores.masked_fill(~may_see, -math.inf)",
    right="scores = scores.masked_fill(~may_see, torch.finfo(scores.dtype).min)",
)


@empty_row_nan.recogniser(*LEFT_PADDING_CLAUSES)
def _steps_give_nan_after_padding(stepping: Stepping) -> Sign | None:
    says = "gives NaN after padding on the left, whose queries see no key."
    return symptom_sign(stepping, "nan", says)


@empty_row_nan.recogniser("mask.empty-row")
def _gives_nan_for_an_empty_row(attention: Attention) -> Iterator[Sign]:
    says = "gives NaN for a query that may see no key, as left padding makes one."
    yield Sign(attention.masking("masked").places.applied, says)


@unexplained.recogniser("mask.zero-weight")
def _leaks_in_another_way(attention: Attention) -> Iterator[Sign]:
    masking = _first_leak(attention)
    says = f"first differs at the mask: hidden scores become {_hidden_score(masking):.3g}."
    yield _leak_sign(masking, masking.places.applied, says, ANY_FAULT)
