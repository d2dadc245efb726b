"""Run the clauses on a subject's parts."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any

from attnspec.causes.cause import Diagnosis
from attnspec.causes.engine import diagnose
from attnspec.parts.graphs import NOT_SHOWN, NodePlace
from attnspec.result import Status
from attnspec.rules import Clause, NotApplicable, Unchecked, catalogue
from attnspec.subject import Part, Subject
from attnspec.verify.evidence import weighed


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
        if clause.id in NOT_SHOWN and isinstance(part.place, NodePlace):
            continue
        try:
            try:
                test(**{**fixtures, str(clause.kind): part})
            except AssertionError as error:
                judgement.diagnoses += weighed(diagnose(clause, part, str(error)), clause, str(error))
        except NotApplicable:
            continue
        except Unchecked as error:
            judgement.unchecked.append((part, str(error)))
        except Exception as error:
            if fixtures or clause.needs_pytest:
                raise
            judgement.unchecked.append(
                (part, f"An internal error in attnspec stopped {clause.id}: {error!r}. Please report it.")
            )
        judgement.applied += 1
    return judgement


def judge_subject(clause: Clause, test: Callable[..., Any], subject: Subject, **fixtures: Any) -> Judgement:
    """Under a flag only a defect counts, since the flag may be there to leave a part out or to swap it for another."""
    parts = subject.of(str(clause.kind))
    judgement = judge(clause, test, [part for part in parts if not subject.flag_of(part)], **fixtures)
    for part in parts:
        if flag := subject.flag_of(part):
            under = judge(clause, test, [part], **fixtures)
            defects = [d for d in under.diagnoses if d.cause.defect]
            judgement.diagnoses += [replace(d, flag=flag) for d in defects]
            judgement.applied += bool(defects)
            judgement.notes += [f"With {flag}, {part.place.component} was not checked. {r}" for _, r in under.unchecked]
    return judgement


def judge_all(subject: Subject, select: Iterable[str]) -> list[Judgement]:
    """By every selected clause that needs no pytest, and that has a part to judge."""
    clauses = (c for c in catalogue().values() if c.selected(select) and not c.needs_pytest and subject.of(str(c.kind)))
    return [judge_subject(clause, getattr(import_module(clause.module), clause.test), subject) for clause in clauses]
