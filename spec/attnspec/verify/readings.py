"""Hold no guess against the code: try each fault under the other ways in which the code can be built and called."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

from attnspec.causes.cause import Diagnosis
from attnspec.result import Options
from attnspec.rules import Clause
from attnspec.subject import ChoiceKind, Offer, Rival, Subject
from attnspec.verify.findings import standing
from attnspec.verify.judge import Judgement, judge_all

MOST_RIVALS = 8  # for one round of faults
# The clauses, or their topics, whose outcome a guess at the call can decide.
_WHO_SEES_WHOM = {"mask", "model.causal", "model.source", "model.padding", "model.finite"}
_DECIDED_BY: dict[ChoiceKind, set[str]] = {
    "inputs": {*_WHO_SEES_WHOM, "heads.inputs", "layer.order", "stack.cross-attention", "stack.chained"},
    "layout": {
        *_WHO_SEES_WHOM,
        "heads.split",
        "attention.samples",
        "positions",
        "norm",
        "model.samples",
        "model.order",
    },
    "mask": _WHO_SEES_WHOM,
}
_SETTINGS: set[ChoiceKind] = {"constructor", "argument"}


@dataclass
class Reading:
    """One way to build and call the code, and what the clauses make of it."""

    offer: Offer
    subject: Subject
    judgements: list[Judgement]

    @classmethod
    def of(cls, offer: Offer, options: Options) -> "Reading":
        subject = offer.subject(options)
        return cls(offer, subject, judge_all(subject, options.select))

    @cached_property
    def faults(self) -> list[tuple[Clause, Diagnosis]]:
        return [(clause, found) for clause, found in standing(self.judgements) if found.level == "fault"]

    @property
    def mistakes(self) -> set[tuple[str, str]]:
        return {(found.cause.name, found.sign.place.component) for _, found in self.faults}

    @property
    def gaps(self) -> int:
        unchecked_components = sum(not component.checked for component in self.subject.components)
        return unchecked_components + sum(len(judgement.unchecked) for judgement in self.judgements)


def best_readings(offers: Iterator[Offer], options: Options) -> Iterator[Reading]:
    """For each offer, the reading under which the fewest faults stand. Without a fault, nothing else is tried."""
    refuted: set[tuple[str, str]] = set()
    for offer in offers:
        reading = Reading.of(offer, options)
        for judgement in reading.judgements:  # a run with a flag turned has the guesses of the run without it
            judgement.diagnoses = [
                d for d in judgement.diagnoses if not (d.flag and (d.cause.name, d.sign.place.component) in refuted)
            ]
        while better := _better(reading, options):
            refuted |= reading.mistakes - better.mistakes
            reading = better
        yield reading


def _better(reading: Reading, options: Options) -> Reading | None:
    """A reading that has some of these faults no more, has no new one, and checks as much."""
    kinds = {kind for clause, found in reading.faults for kind in _kinds_that_decide(clause, found)}
    for rival in islice(reading.offer.rivals(kinds), MOST_RIVALS) if kinds else ():
        other = Reading.of(rival.offer, options)
        if other.mistakes < reading.mistakes and other.gaps <= reading.gaps and _refutes(rival, reading, other):
            rival.adopt()
            cleared = " and ".join(sorted({cause for cause, _ in reading.mistakes - other.mistakes}))
            note = f"{rival.component} was checked with {rival.taken}. With {rival.left} it would have {cleared}."
            return replace(other, subject=replace(other.subject, notes=[*other.subject.notes, note]))
    return None


def _kinds_that_decide(clause: Clause, fault: Diagnosis) -> set[ChoiceKind]:
    """A setting may be there to leave a part out or to swap it for another, but not to ask for a defect."""
    kinds = {kind for kind, decided in _DECIDED_BY.items() if {clause.id, clause.topic} & decided}
    return kinds if fault.cause.defect else kinds | _SETTINGS


def _refutes(rival: Rival, reading: Reading, other: Reading) -> bool:
    """A fault that has gone is refuted only if its clause was still tried, and this choice can decide that clause."""
    tried = {judgement.clause.id for judgement in other.judgements if judgement.applied}
    gone = [(c, d) for c, d in reading.faults if (d.cause.name, d.sign.place.component) not in other.mistakes]
    return all(clause.id in tried and rival.kind in _kinds_that_decide(clause, found) for clause, found in gone)
