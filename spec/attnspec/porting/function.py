"""The `function` part: one of the paper's formulas, known only by its answers to the fixed cases."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from attnspec.causes import causes
from attnspec.causes.deviations import applied
from attnspec.paper.oracle import Steps
from attnspec.paper.tolerance import PORTABLE
from attnspec.porting.calling import Answer, Failure
from attnspec.porting.cases import FORMULAS, Case
from attnspec.porting.explain import Theory, Witness, diagnoses, explain, predicted
from attnspec.rules import ANY_FAULT, Diagnosis, NotApplicable, Unchecked
from attnspec.subject import Place


@dataclass(eq=False)
class Function:
    place: Place
    name: str  # of its formula
    ask: Callable[[], dict[Case, Answer]]  # called once, when a clause first needs the answers
    tolerance: float = PORTABLE
    beside: Sequence["Function"] = ()  # the rest of the port, which this one may be built from

    def wrong(self, clause: str) -> list[str]:
        """How it differs from the paper on this clause's cases."""
        witnesses = [witness for case, witness in self._witnesses.items() if case.clause == clause]
        if not witnesses:
            raise NotApplicable
        paper = self._paper
        return [witness.difference(paper) for witness in witnesses if witness.misfit(paper) > self.tolerance]

    def survives(self, hazard: str) -> bool:
        """Whether the answer is finite on the case that tries this hazard."""
        cases = [case for case in self._answers if case.hazard == hazard]
        if not cases or not any(not case.hazard for case in self._witnesses):
            raise NotApplicable
        return not any(map(self._succumbs, cases))

    def crashes(self) -> list[Diagnosis]:
        """Raises Unchecked if an answer is lacking and the function may not be to blame."""
        failures = {
            case: answer
            for case, answer in self._answers.items()
            if isinstance(answer, Failure) and not (case.optional or case.clause is None or self._foreseen(case))
            if answer.in_doubt or not case.hazard
        }
        certain = [
            Diagnosis("crash", f"On {case.id}, {self.place.component} {failure.text}.", self._blamed(failure.place))
            for case, failure in failures.items()
            if self._witnesses and not failure.in_doubt
        ]
        if failures and not certain:
            case, failure = next(iter(failures.items()))
            call = f"{self.name}({', '.join(case.inputs)})"
            raise Unchecked(f"on {case.id} it {failure}. It is called as {call}: see docs/porting.md.")
        return certain

    def causes(self) -> list[Diagnosis]:
        """A mistake that it inherits from a function that it is built from is that function's."""
        inherited = {found.cause: found for part in reversed(self._parts) for found in part.causes()}
        faults = [found for found in inherited.values() if causes()[found.cause].level == "fault"]
        own = list(self._own_causes())
        if faults and [found.cause for found in own] == ["unexplained"]:
            return faults
        return [inherited.get(found.cause, found) for found in own]

    def _own_causes(self) -> Iterator[Diagnosis]:
        wrong = {case: w for case, w in self._witnesses.items() if w.misfit(self._paper) > self.tolerance}
        if wrong:
            difference = next(iter(wrong.values())).difference(self._paper)
            for found in diagnoses(self._theories, self.place, difference):
                if found.cause == "unexplained" and all(case.optional for case in wrong):
                    message = f"{self.place.component} is right only while d_v is d_k: {difference}."
                    found = replace(found, cause="dk-dv-confused", message=message)
                yield found

    @cached_property
    def _answers(self) -> dict[Case, Answer]:
        answers = self.ask()
        arrays = {case: answer for case, answer in answers.items() if not isinstance(answer, Failure)}
        if all(answer.shape != case.predict().shape for case, answer in arrays.items()):  # another layout, perhaps
            for case, answer in arrays.items():
                text = f"returns the shape {answer.shape}, but should return {case.predict().shape}"
                answers[case] = Failure(text, self.place)
        return answers

    def _succumbs(self, case: Case) -> bool:
        answer = self._answers[case]
        return isinstance(answer, Failure) or not np.isfinite(answer).all()

    @cached_property
    def _witnesses(self) -> dict[Case, Witness]:
        return {
            case: Witness(case.id, case.predict, answer)
            for case, answer in self._answers.items()
            if case.clause and not isinstance(answer, Failure) and not (case.hazard and self._succumbs(case))
        }

    @cached_property
    def _theories(self) -> list[Theory]:
        formula = FORMULAS[self.name]
        inherited = None
        if all(len(part._theories) == 1 for part in self._parts):
            inherited = tuple(dict.fromkeys(d for part in self._parts for d in part._theories[0] if d.cause))
        return explain(list(self._witnesses.values()), formula.deviations, formula.families, self.tolerance, inherited)

    @property
    def _parts(self) -> list["Function"]:
        return [other for other in self.beside if other.name in FORMULAS[self.name].built_from]

    def _blamed(self, place: Place) -> Place:
        """A line that raises in a function that this one is built from is that function's."""
        theirs = (a.place for part in self._parts for a in part._answers.values() if isinstance(a, Failure))
        return next((other for other in theirs if (other.file, other.line) == (place.file, place.line)), place)

    @cached_property
    def _paper(self) -> Steps:
        """The paper's steps, with the choices that this function makes where the paper is silent."""
        return applied(deviation for theory in self._theories[:1] for deviation in theory if not deviation.cause)

    def _foreseen(self, case: Case) -> bool:
        """Whether the mistake already named makes this case raise."""
        return any(predicted(case.predict, applied(theory)) is None for theory in self._theories)


def hazard(cause: str, says: str) -> Callable[[Function], list[Diagnosis]]:
    """A clause's `why`. A function with a fault may give NaN for that reason, so the hazard then goes unsaid."""
    return lambda function: [Diagnosis(cause, f"{function.place.component} {says}.", function.place, unless=ANY_FAULT)]
