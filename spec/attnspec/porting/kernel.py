"""The `kernel` part: attention in a given type and place, tried on both sides of tile edges."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from attnspec.causes import deviations as known
from attnspec.paper import oracle
from attnspec.paper.oracle import PAPER, Array, Steps, Weights
from attnspec.paper.tolerance import bound, epsilon, error, rounded, row_errors
from attnspec.porting.calling import Answer, Arrays, Failure, Library
from attnspec.porting.explain import Witness, diagnoses, explain
from attnspec.porting.kernel_cases import Support, Trial, trials
from attnspec.result import Options
from attnspec.rules import ANY_FAULT, Diagnosis, NotApplicable, Unchecked
from attnspec.subject import Place

SPIKE = 32  # makes one key in 1025 show in bfloat16, and overflows no score in float16
Inputs = tuple[Array, ...]  # the queries' source, then whatever keys and values come from


@dataclass(eq=False)
class Kernel:
    """Of (q, k, v, mask) or, with weights, of (x, memory, mask). Make one with the functions below."""

    place: Place
    function: Callable[..., Any]
    support: Support
    arrays: Arrays
    weights: Weights | None = None
    defer: bool = False

    @property
    def tolerance(self) -> float:
        return bound(self.arrays.dtype)

    def wrong_rows(self) -> list[str]:
        """For each trial that has a row beyond the tolerance, the worst."""
        self._need_answers()
        return [self._witness(trial).difference(PAPER) for trial in self._wrong]

    def wrong_dependence(self) -> list[str]:
        self._need_answers()
        return [found.message for found in self._dependence]

    def overflows(self) -> list[Diagnosis]:
        if self.arrays.dtype != "float16" or set(self.support.masks) == {"none"}:
            raise NotApplicable
        return [
            self._said(Diagnosis("fill-overflows-half", f"{self.place.component} {failure.text}.", failure.place))
            for failure in self._failures.values()
            if "without overflow" in failure.text
        ][:1]

    def crashes(self) -> list[Diagnosis]:
        """An input is certainly valid if the kernel takes a shorter and a longer one that are otherwise alike."""
        for trial, failure in self._failures.items():
            alike = [
                other.l_k
                for other in self._misfits
                if (other.width, other.masking) == (trial.width, trial.masking) and other.l_q == other.l_k
            ]
            between = trial.l_q == trial.l_k and min(alike, default=np.inf) < trial.l_k < max(alike, default=0)
            if between and not failure.in_doubt:
                message = f"At {trial}, {self.place.component} {failure.text}."
                return [self._said(Diagnosis("crash", message, failure.place))]
        for trial, failure in self._failures.items():
            declare = " If it is not meant for such input, say what it supports: see docs/porting.md."
            raise Unchecked(self.arrays.obstacle() or f"with {self.arrays}, at {trial}, it {failure}.{declare}")
        return []

    def causes(self) -> list[Diagnosis]:
        return [*map(self._said, self._causes)]

    def _said(self, found: Diagnosis) -> Diagnosis:
        message = f"{found.message.removesuffix('.')} (in {self.arrays.dtype})."
        return replace(found, message=message, unless=ANY_FAULT if self.defer else found.unless)

    def _need_answers(self) -> None:
        if not self._misfits:
            raise NotApplicable

    def _inputs(self, trial: Trial) -> Inputs:
        shapes: list[tuple[int, ...]]
        if self.weights is None:
            sizes = [(trial.l_q, trial.width), (trial.l_k, trial.width)]
            sizes.append((trial.l_k, self.support.value_width or trial.width))
            shapes = [(trial.batch, trial.h, *size) for size in sizes]
        else:
            shapes = [(trial.batch, trial.l_q, len(self.weights.w_q)), (trial.batch, trial.l_k, len(self.weights.w_k))]
            shapes = shapes[: 1 + self.support.unequal]
        random = trial.random()
        return tuple(rounded(self._size * random.standard_normal(shape), self.arrays.dtype) for shape in shapes)

    @cached_property
    def _size(self) -> float:
        """Of the inputs, such that the scores have variance 1, as they do where the tolerances were measured."""
        if self.weights is None:
            return 1.0
        return float(np.prod([np.square(w).sum(0).mean() for w in (self.weights.w_q, self.weights.w_k)]) ** -0.25)

    def _run(self, trial: Trial, inputs: Inputs) -> Answer:
        def function(*given: Any) -> Any:
            return self.function(given[0], *given) if len(inputs) == 1 else self.function(*given)

        return self.arrays.call(function, (*inputs, None if trial.masking == "none" else trial.mask()), self.place)

    def _visible(self, trial: Trial, steps: Steps = PAPER) -> Array:
        return trial.mask() & steps.causal(trial.l_q) if self.support.causal else trial.mask()

    def _predict(self, trial: Trial, inputs: Inputs, steps: Steps) -> Array:
        mask = self._visible(trial, steps)
        if self.weights is None:
            return oracle.attention(inputs[0], inputs[1], inputs[2], mask, steps)
        return oracle.multi_head(inputs[0], inputs[-1], inputs[-1], mask, self.weights, trial.h, steps)

    @cached_property
    def _answers(self) -> dict[Trial, Answer]:
        answers = {trial: self._run(trial, self._inputs(trial)) for trial in trials(self.support)}
        for trial, answer in answers.items():
            rows = self._inputs(trial)[0].shape[:-1]
            if not isinstance(answer, Failure) and answer.shape[:-1] != rows:  # another layout, perhaps
                text = f"returns the shape {answer.shape}, which should begin {rows}"
                return {trial: Failure(text, self.place)}  # where two sizes are equal, it would look merely wrong
        return answers

    @cached_property
    def _failures(self) -> dict[Trial, Failure]:
        return {trial: answer for trial, answer in self._answers.items() if isinstance(answer, Failure)}

    def _witness(self, trial: Trial) -> Witness:
        answer = self._answers[trial]
        assert not isinstance(answer, Failure)
        return Witness(str(trial), partial(self._predict, trial, self._inputs(trial)), answer)

    @cached_property
    def _misfits(self) -> dict[Trial, float]:
        return {trial: self._witness(trial).misfit(PAPER) for trial in self._answers if trial not in self._failures}

    @cached_property
    def _wrong(self) -> list[Trial]:
        return [trial for trial, misfit in self._misfits.items() if misfit > self.tolerance]

    @cached_property
    def _dependence(self) -> list[Diagnosis]:
        """The first key that moves a row which cannot see it, or leaves still a row which can."""
        found = (found for trial in self._misfits for key in trial.edges() for found in self._probe(trial, key))
        return [first] if (first := next(found, None)) else []

    @cached_property
    def _repeats(self) -> bool:
        """On every trial, since a random kernel may give a tiny one the same answer twice."""
        again = ((self._run(trial, self._inputs(trial)), self._witness(trial).observed) for trial in self._misfits)
        return all(not isinstance(new, Failure) and not error(new, old) > self.tolerance for new, old in again)

    def _probe(self, trial: Trial, key: int) -> Iterator[Diagnosis]:
        # Scores are linear in the key, so with one of the two signs it gets at least an even share of the weight.
        inputs = self._inputs(trial)
        first = int(len(inputs) > 1)  # of the inputs that keys come from
        spike = np.arange(trial.l_k)[:, None] == key
        pair = [(*inputs[:first], *(x * np.where(spike, by, 1) for x in inputs[first:])) for by in (SPIKE, -SPIKE)]
        answers = [answer for spiked in pair if not isinstance(answer := self._run(trial, spiked), Failure)]
        if len(answers) < 2:
            return
        # A row that overflows is not judged here, and nor is the key's own position, whose query has changed too.
        judged = np.asarray(np.isfinite(answers).all((0, -1)))
        if len(inputs) == 1:
            judged[:, key] = False
        sees = self._visible(trial)[..., key]
        sees = np.broadcast_to(sees if self.weights is None else sees[:, 0], judged.shape)
        hidden, dtype = judged & ~sees, self.arrays.dtype
        moved = np.zeros(judged.shape)
        moved[hidden] = row_errors(answers[0][hidden], answers[1][hidden])
        still = judged & sees & (answers[0] == answers[1]).all(-1)
        if still.any():  # under large biases the move may be too small for the type
            still &= row_errors(*(self._predict(trial, spiked, PAPER) for spiked in pair)) > 2 * epsilon(dtype)

        def found(cause: str, rows: Array, says: str) -> Diagnosis:
            query = np.argwhere(rows)[0][-1]
            return Diagnosis(cause, f"At {trial}, {self.place.component}'s query {query} {says} {key}.", self.place)

        # A kernel that gives other numbers on every call moves a row or leaves it, whatever it sees.
        if (leaks := moved > self.tolerance).any() and self._repeats:
            future = trial.masking == "causal" or (self.support.causal and trial.masking == "none")
            cause = "causal-sees-future" if future else "padding-leaks" if trial.masking == "padding" else None
            yield found(cause or "mask-ignored", leaks, "is moved by the hidden key")
        if still.any() and self._repeats:
            yield found("key-dropped", still, "is not moved at all by the visible key")

    @cached_property
    def _causes(self) -> list[Diagnosis]:
        if not self._wrong:
            return self._dependence
        difference = self._witness(self._wrong[0]).difference(PAPER)
        theories = []
        if any(trial.short for trial in self._wrong):
            deviations = known.deviations("attention") + (
                known.deviations("heads") + known.deviations("inputs") if self.weights else ()
            )
            if set(self.support.masks) == {"none"}:
                deviations = tuple(d for d in deviations if not str(d.cause).startswith("mask-"))
            deviations += known.deviations("causal") if self.support.causal else ()
            witnesses = [self._witness(trial) for trial in self._misfits if trial.short]
            theories = explain(witnesses, deviations, known.families("attention"), self.tolerance)
        if not theories and self._dependence:
            return self._dependence
        worst = max(self._misfits.values())
        if not theories and worst < bound("bfloat16") and epsilon(self.arrays.dtype) < epsilon("float16"):
            says = f"is off by {worst:.1e} of a row, where {self.tolerance:.1e} is allowed"
            return [Diagnosis("precision-lost", f"{self.place.component} {says}: {difference}.", self.place)]
        return diagnoses(theories, self.place, difference)


def attention_kernel(
    place: Place,
    function: Callable[[Any, Any, Any, Any], Any],
    support: Support,
    options: Options,
    *,
    defer: bool = False,
    arrays: Library = "torch",
) -> Kernel:
    """A `kernel` part for `function(q, k, v, mask)`, which takes (B, h, L, d) tensors and returns (B, h, L_q, d_v).

    The tensors have the options' type (float32 if there is none) and device. The mask is None, or boolean,
    (B, 1, L_q, L_k) and True where a query may see a key. A "causal" mask is the same for every sample, and a "padding"
    mask for every query. With `defer`, findings are left out when any other check has found a fault.
    """
    return Kernel(place, function, support, Arrays(arrays, options.dtype or "float32", options.device), defer=defer)


def multi_head_kernel(
    place: Place,
    function: Callable[[Any, Any, Any], Any],
    weights: Weights,
    h: int,
    support: Support,
    options: Options,
    *,
    defer: bool = False,
    arrays: Library = "torch",
) -> Kernel:
    """A `kernel` part for `function(x, memory, mask)`, which takes and returns (B, L, d_model) tensors.

    It must compute §3.2.2 with `weights`: float64 arrays already rounded to the type, with zeros for absent biases.
    They and `h` replace the support's heads and widths. Unless L_q may differ from L_k, `memory` is `x` itself.
    The rest is as for `attention_kernel`.
    """
    support = replace(support, heads=h, widths=(weights.w_q.shape[1] // h,))
    return Kernel(place, function, support, Arrays(arrays, options.dtype or "float32", options.device), weights, defer)
