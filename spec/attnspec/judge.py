"""Run one clause on a subject's parts, and turn diagnoses into findings."""

import linecache
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from attnspec.causes import causes
from attnspec.causes.engine import diagnose
from attnspec.loader import cite
from attnspec.result import Finding, Status
from attnspec.rules import ANY_FAULT, Clause, Diagnosis, NotApplicable, Unchecked
from attnspec.subject import Part, Subject


@dataclass
class Judgement:
    clause: Clause
    applied: int = 0  # to how many parts
    diagnoses: list[Diagnosis] = field(default_factory=list)
    unchecked: list[tuple[Part, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(self, other: "Judgement") -> None:
        self.applied += other.applied
        self.diagnoses += other.diagnoses
        self.unchecked += other.unchecked
        self.notes += other.notes

    @property
    def status(self) -> Status:
        return "broken" if self.diagnoses else "unchecked" if self.unchecked else "passed"


def judge(clause: Clause, test: Callable[..., Any], parts: Iterable[Part], **fixtures: Any) -> Judgement:
    if not __debug__:
        raise RuntimeError("the clauses are assert statements, which -O and PYTHONOPTIMIZE remove: run without them")
    judgement = Judgement(clause)
    for part in parts:
        try:
            try:
                test(**{**fixtures, str(clause.kind): part})
            except AssertionError as error:
                why = test.__dict__["why"]
                judgement.diagnoses += list(why(part) if why else ()) or _diagnosed(clause, part, error)
        except NotApplicable:
            continue
        except Unchecked as error:
            judgement.unchecked.append((part, str(error)))
        except Exception as error:
            if fixtures or clause.needs_pytest:
                raise
            judgement.unchecked.append((part, f"The clause {clause.id} stopped with {error!r}. Please report it."))
        judgement.applied += 1
    return judgement


def judge_subject(clause: Clause, test: Callable[..., Any], subject: Subject, **fixtures: Any) -> Judgement:
    """Under a flag only a defect counts, since the flag may be there to leave a part out or to swap it for another."""
    parts = subject.of(str(clause.kind))
    judgement = judge(clause, test, [part for part in parts if not subject.flag_of(part)], **fixtures)
    for part in parts:
        if flag := subject.flag_of(part):
            under = judge(clause, test, [part], **fixtures)
            defects = [d for d in under.diagnoses if causes()[d.cause].defect]
            judgement.diagnoses += [replace(d, message=f"With {flag}, {d.message}") for d in defects]
            judgement.applied += bool(defects)
            judgement.notes += [f"With {flag}, {part.place.component} was not checked. {r}" for _, r in under.unchecked]
    return judgement


def _diagnosed(clause: Clause, part: Part, error: AssertionError) -> list[Diagnosis]:
    return [
        Diagnosis(
            d.cause.name,
            f"{d.sign.place.component} {d.sign.says}",
            d.sign.place,
            d.sign.picture,
            frozenset(d.sign.unless),
        )
        for d in diagnose(clause, part, str(error))
    ]


def findings(judgements: Iterable[Judgement]) -> list[Finding]:
    """One finding for one mistake: repeats go, and so does whatever another fault explains."""
    pairs = [(judgement.clause, diagnosis) for judgement in judgements for diagnosis in judgement.diagnoses]
    faults = {(d.cause, d.unless) for _, d in pairs if causes()[d.cause].level == "fault" and d.unless != ANY_FAULT}

    def is_explained(diagnosis: Diagnosis) -> bool:
        others = {cause for cause, unless in faults if diagnosis.cause not in unless}  # or each would hide the other
        if any(diagnosis.cause in causes()[other].explains for other in others):
            return True
        return bool(faults) if diagnosis.unless == ANY_FAULT else not others.isdisjoint(diagnosis.unless)

    unique: dict[object, Finding] = {}
    for clause, diagnosis in pairs:
        if not is_explained(diagnosis):
            found = _finding(clause, diagnosis)
            where = (found.file, found.cell, found.line) if found.level == "fault" and found.line else found.component
            # A client's rules do not follow from each other, so two broken ones are two findings.
            apart = clause.id.startswith(("gateway.", "config.")) and clause.statement in found.message
            unique.setdefault((found.cause, where, apart and clause.id), found)
    named = {(f.file, f.cell, f.line) for f in unique.values() if f.level == "fault" and f.cause != "unexplained"}
    kept = [
        f for f in unique.values() if f.cause != "unexplained" or not f.line or (f.file, f.cell, f.line) not in named
    ]
    order = ("fault", "hazard", "variant")
    return sorted(kept, key=lambda f: (order.index(f.level), f.file or "", f.cell or 0, f.line or 0))


def _finding(clause: Clause, diagnosis: Diagnosis) -> Finding:
    cause, place = causes()[diagnosis.cause], diagnosis.place
    found = Finding(cause.level, cause.name, clause.id, place.component, None, None, diagnosis.message, cause.help)
    found.picture = diagnosis.picture
    if place.file and place.line:
        found.file, found.cell, found.line = cite(place.file, place.line)
        found.source = linecache.getline(place.file, place.line).strip() or None
    return found
