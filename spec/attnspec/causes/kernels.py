"""Causes in an attention kernel."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from attnspec.causes.cause import ANY_FAULT, Cause, Diagnosis, Sign, fitter
from attnspec.causes.deviations import deviations, families
from attnspec.causes.fitting import Comparison, Theory, best_theories, diagnoses_of, undecided_words
from attnspec.causes.general import crash, unexplained
from attnspec.causes.once_per_part import once_per_part
from attnspec.paper import oracle
from attnspec.paper.tolerance import bound, epsilon

if TYPE_CHECKING:
    from attnspec.porting.kernel import Kernel, Probe
    from attnspec.porting.kernel_cases import Trial
    from attnspec.subject import Place

KERNEL_CLAUSES = ("kernel.rows", "kernel.dependence")


def kernel_sign(kernel: Kernel, says: str, place: Place | None = None) -> Sign:
    return Sign(place or kernel.place, f"{says} (in {kernel.dtype}).", unless=ANY_FAULT if kernel.defer else ())


def _comparison(kernel: Kernel, trial: Trial) -> Comparison:
    return Comparison(str(trial), partial(kernel.predict, trial), kernel.outputs[trial])


@once_per_part
def _wrong_trials(kernel: Kernel) -> dict[Trial, float]:
    """The trials whose outputs are wrong, each with its worst row's error."""
    errors = {trial: _comparison(kernel, trial).misfit() for trial in kernel.outputs}
    return {trial: error for trial, error in errors.items() if error > bound(kernel.dtype)}


def _first_wrong(kernel: Kernel) -> Comparison:
    return _comparison(kernel, next(iter(_wrong_trials(kernel))))


@once_per_part
def _theories(kernel: Kernel) -> list[Theory]:
    """The theories that fit the short trials. The oracle is too slow on long ones."""
    if not any(trial.short for trial in _wrong_trials(kernel)):
        return []
    possible = deviations("attention", "heads", "inputs") if kernel.weights else deviations("attention")
    if not kernel.support.takes_masks:
        possible = tuple(deviation for deviation in possible if not str(deviation.cause).startswith("mask-"))
    if kernel.support.causal:
        possible += deviations("causal")
    comparisons = [_comparison(kernel, trial) for trial in kernel.outputs if trial.short]
    return best_theories(comparisons, possible, families("attention"), bound(kernel.dtype))


@fitter(*KERNEL_CLAUSES, formulas=("attention", "heads", "inputs", "causal"))
def _deviations_of(kernel: Kernel) -> list[Diagnosis]:
    return diagnoses_of(_theories(kernel), partial(kernel_sign, kernel))


def _wrong_probe(kernel: Kernel) -> Probe | None:
    """The first probe whose key moves the wrong queries. None if some theory fits, since that says more."""
    if _theories(kernel):
        return None
    wrong = (probe for probe in kernel.probes() if probe.moved_though_hidden.any() or probe.still_though_visible.any())
    first = next(wrong, None)
    return None if first is None or kernel.is_random else first


key_dropped = Cause(
    "key-dropped",
    "fault",
    summary="A key that a query may see has no effect on it, as when a loop over tiles stops short.",
    help="cover every key: round the number of tiles up, and mask only the part past L_k.",
    wrong="for start in range(0, L_k - TILE + 1, TILE):",
    right="for start in range(0, L_k, TILE):",
)
key_dropped.deviation(
    "attention",
    "never attends to the last key",
    hide=lambda scores, mask: oracle.hide(scores, mask & (np.arange(scores.shape[-1]) < scores.shape[-1] - 1)),
)


@key_dropped.recogniser(*KERNEL_CLAUSES)
def _ignores_a_visible_key(kernel: Kernel) -> Sign | None:
    probe = _wrong_probe(kernel)
    if probe is None or probe.moved_though_hidden.any():
        return None
    query = np.argwhere(probe.still_though_visible)[0][-1]
    return kernel_sign(kernel, f"does not let the visible key {probe.key} move query {query} at all, at {probe.trial}")


precision_lost = Cause(
    "precision-lost",
    "fault",
    summary="The result is much less precise than its type, as when float32 is multiplied in TF32 or in half "
    "precision.",
    help="multiply and accumulate in at least the inputs' type, or check with the --dtype that the code really uses.",
    wrong='scores = tl.dot(q, tl.trans(k), input_precision="tf32")',
    right='scores = tl.dot(q, tl.trans(k), input_precision="ieee")',
)


@precision_lost.recogniser("kernel.rows")
def _is_only_as_precise_as_half(kernel: Kernel) -> Sign | None:
    worst = max(_wrong_trials(kernel).values(), default=np.inf)
    is_finer_than_half = epsilon(kernel.dtype) < epsilon("float16")
    if not is_finer_than_half or worst >= bound("bfloat16") or _theories(kernel) or _wrong_probe(kernel):
        return None
    allowed = bound(kernel.dtype)
    says = f"is off by {worst:.1e} of a row, where {allowed:.1e} is allowed: {_first_wrong(kernel).difference}"
    return kernel_sign(kernel, says)


def kernel_leak_sign(kernel: Kernel, masking: str) -> Sign | None:
    """A sign, if the first wrong probe shows a key that gets through a mask of this kind."""
    probe = _wrong_probe(kernel)
    if probe is None or not probe.moved_though_hidden.any():
        return None
    # A kernel that is given no mask hides keys only by its own causal one.
    hidden_by = "causal" if probe.trial.masking == "none" else probe.trial.masking
    query = np.argwhere(probe.moved_though_hidden)[0][-1]
    says = f"lets the hidden key {probe.key} move query {query}, at {probe.trial}"
    return kernel_sign(kernel, says) if hidden_by == masking else None


@crash.recogniser("kernel.answers")
def _raises_between_lengths_that_work(kernel: Kernel) -> Sign | None:
    for trial, failure in kernel.failures.items():
        if not failure.in_doubt and kernel.answers_on_both_sides_of(trial):
            return kernel_sign(kernel, f"fails at {trial}: it {failure.text}", failure.place)
    return None


@unexplained.recogniser(*KERNEL_CLAUSES)
def _differs(kernel: Kernel) -> Sign | None:
    return (
        kernel_sign(kernel, undecided_words(_first_wrong(kernel), _theories(kernel))) if _wrong_trials(kernel) else None
    )
