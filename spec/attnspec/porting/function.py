"""The `function` part: one of the paper's formulas, known only by its answers to the fixed cases."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from attnspec.callables import Failure
from attnspec.paper.oracle import Array
from attnspec.paper.tolerance import PORTABLE
from attnspec.porting.arrays import Answer
from attnspec.porting.cases import BUILT_FROM, Case
from attnspec.rules import NotApplicable, Unchecked
from attnspec.subject import Place


@dataclass(eq=False)
class Function:
    place: Place
    name: str  # of its formula
    ask: Callable[[], dict[Case, Answer]]  # called once, when a clause first needs the answers
    tolerance: float = PORTABLE
    beside: Sequence["Function"] = ()  # the whole port

    @property
    def built_from(self) -> list["Function"]:
        """The port's other functions that this one may call."""
        return [other for other in self.beside if other.name in BUILT_FROM.get(self.name, ())]

    @cached_property
    def outputs(self) -> dict[Case, Array]:
        """The answers that can be held against the paper's. Where a case tries a hazard, only a finite one can."""
        return {
            case: answer
            for case, answer in self._answers.items()
            if case.clause and not isinstance(answer, Failure) and (not case.hazard or _is_finite(answer))
        }

    @cached_property
    def failures(self) -> dict[Case, Failure]:
        """On the cases that must be answered. If no case is answered, the adapter may be to blame for them all."""
        failures = {
            case: answer
            for case, answer in self._answers.items()
            if isinstance(answer, Failure) and case.clause and not case.optional
            if answer.in_doubt or not case.hazard  # a hazard has a clause of its own
        }
        return failures if self.outputs else {case: replace(f, in_doubt=True) for case, f in failures.items()}

    def require_answers(self) -> None:
        for case, failure in self.failures.items():
            call = f"{self.name}({', '.join(case.inputs)})"
            raise Unchecked(f"on {case.id} it {failure}. It is called as {call}: see docs/functions.md.")

    def is_finite_on(self, case_id: str) -> bool:
        """This says nothing of a function that answers no ordinary case."""
        answers = {case.id: answer for case, answer in self._answers.items()}
        if case_id not in answers or all(case.hazard for case in self.outputs):
            raise NotApplicable
        return _is_finite(answers[case_id])

    @cached_property
    def _answers(self) -> dict[Case, Answer]:
        """If every array has another shape than the paper's, the function may just use another layout."""
        answers = self.ask()
        arrays = {case: answer for case, answer in answers.items() if not isinstance(answer, Failure)}
        if all(answer.shape != case.predict().shape for case, answer in arrays.items()):
            for case, answer in arrays.items():
                text = f"returns the shape {answer.shape}, but should return {case.predict().shape}"
                answers[case] = Failure(text, self.place)
        return answers


def _is_finite(answer: Answer) -> bool:
    return not isinstance(answer, Failure) and bool(np.isfinite(answer).all())
