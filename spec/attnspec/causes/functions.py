"""Name the causes in a plain function, of which only the outputs are known."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from attnspec.causes.cause import ANY_FAULT, Diagnosis, Sign, fitter
from attnspec.causes.deviations import applied, deviations, families
from attnspec.causes.fitting import (
    Comparison,
    Theory,
    best_theories,
    diagnoses_of,
    has_fault,
    predicted,
    undecided_words,
)
from attnspec.causes.general import crash, unexplained
from attnspec.causes.once_per_part import once_per_part

if TYPE_CHECKING:
    from attnspec.callables import Failure
    from attnspec.porting.cases import Case
    from attnspec.porting.function import Function
    from attnspec.subject import Place

_LAYER = ("attention", "heads", "feed_forward", "norm", "layer")
# For each function, the formulas whose deviations it may have.
FORMULAS_IN = {
    "attention": ("attention",),
    "multi_head": ("attention", "heads", "inputs", "biases"),
    "causal_mask": ("causal",),
    "feed_forward": ("feed_forward",),
    "layer_norm": ("norm",),
    "embedding": ("embedding",),
    "positions": ("positions",),
    "encoder_layer": _LAYER,
    "decoder_layer": (*_LAYER, "causal", "cross_attention"),
    "rotary": ("rotary",),
    "rotary_attention": ("attention", "rotary", "rotary_attention"),
    "grouped_attention": ("attention", "groups"),
    "rms_norm": ("rms_norm",),
    "gated_feed_forward": ("gate",),
}
_FUNCTION_JUDGED_BY = {
    "function.attention": "attention",
    "function.mask": "attention",
    "function.multi-head": "multi_head",
    "function.causal": "causal_mask",
    "function.feed-forward": "feed_forward",
    "function.norm": "layer_norm",
    "function.embedding": "embedding",
    "function.positions": "positions",
    "function.encoder-layer": "encoder_layer",
    "function.decoder-layer": "decoder_layer",
    "function.rotary": "rotary",
    "function.rotary-attention": "rotary_attention",
    "function.grouped-attention": "grouped_attention",
    "function.rms-norm": "rms_norm",
    "function.gated-feed-forward": "gated_feed_forward",
}


def _comparisons(function: Function) -> dict[Case, Comparison]:
    return {case: Comparison(case.id, case.predict, output) for case, output in function.outputs.items()}


def wrong_cases(function: Function) -> dict[Case, Comparison]:
    return {case: found for case, found in _comparisons(function).items() if found.misfit() > function.tolerance}


@once_per_part
def _theories(function: Function) -> list[Theory]:
    inner = [_theories(other) for other in function.built_from]
    inherited = None
    if all(len(theories) == 1 for theories in inner):
        inherited = tuple(dict.fromkeys(d for (theory,) in inner for d in theory if d.cause))
    comparisons, formulas = list(_comparisons(function).values()), FORMULAS_IN[function.name]
    return best_theories(comparisons, deviations(*formulas), families(*formulas), function.tolerance, inherited)


def _deviations_of(function: Function) -> list[Diagnosis]:
    """A mistake that is also in a function that this one is built from is reported there."""
    inherited = {found.cause: found for other in reversed(function.built_from) for found in _deviations_of(other)}
    own = diagnoses_of(_theories(function), lambda says: Sign(function.place, f"{says}."))
    return [inherited.get(found.cause, found) for found in own]


for clause, name in _FUNCTION_JUDGED_BY.items():
    fitter(clause, formulas=FORMULAS_IN[name])(_deviations_of)


@crash.recogniser("function.answers")
def _raises_on_a_valid_case(function: Function) -> Iterator[Sign]:
    for case, failure in function.failures.items():
        if not failure.in_doubt:
            # A mistake that is already named may give shapes that do not fit in this case.
            is_foreseen = any(predicted(case.predict, applied(theory)) is None for theory in _theories(function))
            says = f"fails on {case.id}: it {failure.text}."
            yield Sign(_owner_of_the_line(function, failure), says, unless=ANY_FAULT if is_foreseen else ())


def _owner_of_the_line(function: Function, failure: Failure) -> Place:
    """If the same line raises in a function that this one is built from, the crash is reported there."""
    line = failure.place.file, failure.place.line
    theirs = (other.place for inner in function.built_from for other in inner.failures.values())
    return next((place for place in theirs if (place.file, place.line) == line), failure.place)


@unexplained.recogniser(*_FUNCTION_JUDGED_BY)
def _differs(function: Function) -> Sign | None:
    wrong = list(wrong_cases(function).values())
    if not wrong:
        return None
    inner = map(_theories, function.built_from)
    may_be_inherited = any(not theories or has_fault(theories[0]) for theories in inner)
    says = f"{undecided_words(wrong[0], _theories(function))}."
    return Sign(function.place, says, unless=ANY_FAULT if may_be_inherited else ())
