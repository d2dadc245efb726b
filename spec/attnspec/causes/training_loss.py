"""Causes in the loss."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from functools import partial
from itertools import combinations, product
from math import inf, isfinite
from typing import TYPE_CHECKING

import numpy as np

from attnspec.causes.cause import Cause, Deviation, Diagnosis, Sign, fitter
from attnspec.causes.deviations import deviations
from attnspec.causes.fitting import Theory, diagnoses_of, one_for_each_set_of_causes, replaces_no_step_twice
from attnspec.causes.mask_code import padding_ids
from attnspec.causes.once_per_part import once_per_part
from attnspec.paper.oracle import softmax
from attnspec.paper.training import (
    SPREADS,
    Masses,
    Recipe,
    Spread,
    V,
    cross_entropy,
    log_softmax,
    recipes,
    same_loss,
)
from attnspec.parts.watched import Labels

if TYPE_CHECKING:
    from attnspec.loops.losses import Loss
    from attnspec.mending.code import Code, Edit

LOSS_CLAUSES = ("loss.shift", "loss.padding", "loss.smoothed-cross-entropy")
# A loss is right to do this if the model ends in log_softmax. It is fitted so that real mistakes beside it are found.
TAKES_LOG_PROBABILITIES = Deviation(None, "takes log-probabilities", {"log_p": np.asarray})


@once_per_part
def _theories(loss: Loss) -> list[Theory]:
    """The fewest deviations, two at most, that give the subject's values."""

    def gives_its_values(recipe: Recipe) -> bool:
        return all(same_loss(run.value, cross_entropy(run.batch, recipe)) for run in loss.runs)

    def fits(theory: Theory) -> bool:
        steps = {step: how for deviation in theory for step, how in deviation.steps.items()}
        return any(map(gives_its_values, recipes(**{"epsilon": loss.smoothing, **steps})))

    possible = [d for d in deviations("loss") if d.steps != {"epsilon": loss.smoothing}] + [TAKES_LOG_PROBABILITIES]
    for count in range(3):
        if fitting := [
            theory for theory in combinations(possible, count) if replaces_no_step_twice(theory) and fits(theory)
        ]:
            return one_for_each_set_of_causes(fitting)
    return []


@fitter(*LOSS_CLAUSES, formulas=("loss",))
def _deviations_of(loss: Loss) -> list[Diagnosis]:
    if len(_theories(loss)) > 1:
        return []
    return diagnoses_of(_theories(loss), lambda says: Sign(loss.place, f"{says.format(stated=loss.smoothing)}."))


softmax_before_loss = Cause(
    "softmax-before-loss",
    "fault",
    summary="Probabilities go to a loss that takes logits. The model still trains, slowly, and the loss never "
    "gets near 0.",
    help="give cross_entropy the raw logits; it takes the softmax itself.",
    wrong="loss = F.cross_entropy(logits.softmax(-1), labels)",
    right="loss = F.cross_entropy(logits, labels)",
)
softmax_before_loss.deviation("loss", "takes the softmax of the logits twice", log_p=lambda z: log_softmax(softmax(z)))
softmax_before_loss.deviation("loss", "uses probabilities where their logarithms belong", log_p=softmax)


@softmax_before_loss.recogniser("labels.logarithm")
def _scores_probabilities(labels: Labels) -> Sign | None:
    if labels.is_linear or not labels.softmax_at:
        return None
    says = (
        f"takes a softmax, and the loss at {labels.place.cited} takes no logarithm of it. Where the model is sure "
        f"and wrong, the label gets {labels.pull:.1g} of the gradient that it should."
    )
    return Sign(labels.softmax_at, says)


@softmax_before_loss.mend
def _give_the_loss_its_logits(code: Code) -> Iterator[Edit]:
    """Drop the softmax or make it a log_softmax, unless other code may sample from its probabilities."""
    if any(part.is_call("multinomial", "Categorical") and not _has_a_softmax(part) for part in code.in_file()):
        return
    if code.is_call("softmax") or code.built_as == "Softmax":
        yield code.becomes(code.arguments[0])
    if code.is_call("softmax"):
        yield code.renamed("log_softmax")


def _has_a_softmax(code: Code) -> bool:
    return any(part.is_call("softmax") for part in code.upstream() if part in code.in_function())


target_shift = Cause(
    "target-shift",
    "fault",
    summary="The target is shifted twice, or not at all. The model learns to skip a token, or to copy its input.",
    help="shift once: the decoder reads target[:, :-1] and is scored on target[:, 1:].",
    wrong="logits, labels = model(source, target), target",
    right="logits, labels = model(source, target[:, :-1]), target[:, 1:]",
)
WRONG_SHIFTS = {
    0: "scores each position on its own input token, so the model learns to copy",
    2: "scores each position on the token two places on: the target is shifted twice",
}
for shift, says in WRONG_SHIFTS.items():
    target_shift.deviation("loss", says, shift=shift)


@target_shift.recogniser(*LOSS_CLAUSES, alongside=True)
def _rewards_another_token(loss: Loss) -> Sign | None:
    """Try models that are sure of the token 0, 1 and 2 places on. A wrong shift gives one far the lowest loss."""
    values = {ahead: loss.run(ahead=ahead).value for ahead in (0, 1, 2)}
    for shift, says in WRONG_SHIFTS.items():
        if all(0 < 2 * values[shift] < value for ahead, value in values.items() if ahead != shift):
            return Sign(loss.place, f"{says}.")
    return None


@target_shift.recogniser("labels.shift")
def _scores_another_token(labels: Labels) -> Sign:
    says = WRONG_SHIFTS.get(labels.shift or 0, "scores each position on the token before it: the shift is reversed")
    return Sign(labels.place, f"{says}. That holds for all {labels.scored} labels of the first batch.")


@target_shift.mend
def _shift_once(code: Code) -> Iterator[Edit]:
    """The model should read all tokens but the last, and the labels should be all but the first."""
    if len(code.arguments) < 2:
        return
    shifts = [next((part for part in each.parts() if _slice_of(part)), None) for each in code.arguments[:2]]
    if all(shifts):  # the data may be shifted already
        yield code.together(shift.becomes(shift.inner) for shift in shifts if shift)
    yield from _shift_what_both_are_made_of(code)


def _shift_what_both_are_made_of(code: Code) -> Iterator[Edit]:
    """Slice each variable that goes both into the logits and into the labels of this call of a loss."""
    logits = list(code.arguments[0].upstream())
    labels = [part for argument in code.arguments[1:] for part in argument.upstream()]
    for name in dict.fromkeys(str(part) for part in labels if part.is_variable):
        inputs = [use for use in code.uses_of(name) if use in logits and use not in labels]
        wanted = [use for use in code.uses_of(name) if use in labels and use not in logits]
        for batch in (":, ", "") if inputs and wanted else ():
            early = (_with_slice(part, batch, ":-1") for part in inputs)
            yield code.together([*early, *(_with_slice(part, batch, "1:") for part in wanted)])


@target_shift.mend
def _shift_the_second_window(code: Code) -> Iterator[Edit]:
    """Where inputs and labels are cut from a text with the same slice, move the second slice on by one."""
    windows = [part for part in code.in_file() if _slice_of(part)]
    for first, second in combinations(windows, 2):
        cut = _slice_of(second) if str(first) == str(second) and second in first.in_function() else None
        if cut and cut.upper and not second.at(cut.upper).is_negation:
            start = second.at(cut.lower).plus(1) if cut.lower else "1"
            yield second.at(cut).becomes(f"{start} : {second.at(cut.upper).plus(1)}")


def _slice_of(code: Code) -> ast.Slice | None:
    """The `a:b` of `x[a:b]`, `x[:, a:b]` or `x[..., a:b, :]`."""
    index = code.node.slice if isinstance(code.node, ast.Subscript) else None
    items = index.elts if isinstance(index, ast.Tuple) else [index]
    return next((item for item in items if isinstance(item, ast.Slice) and (item.lower or item.upper)), None)


def _with_slice(tokens: Code, batch: str, cut: str) -> Edit:
    if old := _slice_of(tokens.parent):
        return tokens.at(old).becomes(cut)
    return tokens.followed_by(f"[{batch}{cut}]")


padding_in_loss = Cause(
    "padding-in-loss",
    "fault",
    summary="Padding is in the loss's sum or its divisor, so a sentence's weight depends on the others in its batch.",
    help="leave out every position whose label is padding, from the sum and from the count.",
    wrong="loss = (losses * (labels != pad_id)).mean()",
    right="loss = losses[labels != pad_id].mean()",
)
padding_in_loss.deviation("loss", "scores the padding too", counts=lambda labels, inputs: np.ones_like(labels))
padding_in_loss.deviation(
    "loss", "masks by the input, so it scores each row's first pad", counts=lambda labels, inputs: inputs
)
padding_in_loss.deviation(
    "loss", "divides by a count that includes the padding", reduce=lambda losses, counts: losses.mean()
)


@padding_in_loss.recogniser(*LOSS_CLAUSES)
def _moves_with_padding(loss: Loss) -> Sign | None:
    less, more = loss.with_more_padding
    if isfinite(less + more) and not same_loss(more, less):
        return Sign(loss.place, f"goes from {less:.5g} to {more:.5g} when three more columns of padding are added.")
    return None


@padding_in_loss.recogniser("labels.padding")
def _scores_padding(labels: Labels) -> Sign:
    says = f"scores the padding: {labels.scored_padding} of {labels.scored} labels pad, with id {labels.padding_id}."
    return Sign(labels.place, says)


@padding_in_loss.mend
def _ignore_the_padding(code: Code) -> Iterator[Edit]:
    loss = code.callee.definition or code
    if loss.is_call("cross_entropy", "nll_loss", "CrossEntropyLoss", "NLLLoss"):
        yield from (loss.with_argument(None, "ignore_index", name) for name in padding_ids(loss))


smoothing_mass = Cause(
    "smoothing-mass",
    "fault",
    summary="The smoothed target does not sum to 1, or ε is misapplied.",
    help="take ε from the right class and share exactly that much out, or pass label_smoothing=ε to cross_entropy.",
    wrong="q = torch.full_like(logits, eps / V).scatter(-1, labels[..., None], 1 - eps)",
    right="q = torch.full_like(logits, eps / (V - 1)).scatter(-1, labels[..., None], 1 - eps)",
)


def _declare_wrong_total(to_label: str, to_others: str, spread: Callable[[float], Masses]) -> None:
    label, other, pad = spread(0.1)
    total = label + pad + (V - 2) * other
    padding = ", but padding nothing" if pad != other else ""
    says = f"gives the label {to_label} and each other class {to_others}{padding}"
    smoothing_mass.deviation("loss", f"{says}. With ε=0.1 and V={V} that sums to {total:.4g}", spread=spread)


def _with_epsilon_swapped(spread: Spread, epsilon: float) -> Masses:
    return spread(1 - epsilon)


DIVISORS = {"ε/V": V, "ε/(V−1)": V - 1, "ε/(V−2)": V - 2, "ε": 1}
for share, to_label, to_pad in product(DIVISORS, (True, False), (True, False)):
    spread = Spread(DIVISORS[share], to_label, to_pad)
    if spread not in SPREADS:
        _declare_wrong_total(f"1−ε + {share}" if to_label else "1−ε", share, spread)
_declare_wrong_total("1−ε", "nothing", Spread(inf, False, False))
_declare_wrong_total("1 + ε/V", "ε/V", lambda e: Masses(1 + e / V, e / V, e / V))
_declare_wrong_total("1 + ε", "ε", lambda e: Masses(1 + e, e, e))
for spread in SPREADS:
    smoothing_mass.deviation("loss", "has ε and 1−ε swapped", spread=partial(_with_epsilon_swapped, spread))

smoothing_amount = Cause(
    "smoothing-amount",
    "variant",
    summary="The labels are smoothed by another ε than the paper's 0.1, or not at all.",
    help="if that is meant, say so with attnspec.training(smoothing=...).",
    wrong="loss = F.cross_entropy(logits, labels, ignore_index=pad_id)",
    right="loss = F.cross_entropy(logits, labels, ignore_index=pad_id, label_smoothing=0.1)",
)
for epsilon in (0, 0.01, 0.05, 0.1, 0.15, 0.2, 0.3):
    smoothing_amount.deviation("loss", f"smooths the labels by ε={epsilon}, not by {{stated}}", epsilon=epsilon)
