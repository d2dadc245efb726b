"""What the check of edited code must show: the fault is gone, nothing new has come, and as much is covered."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from attnspec.causes import causes
from attnspec.mending.drafts import Drafts
from attnspec.result import Finding, Result

Key = tuple[str, str, int | None, int]  # a finding's cause, and its file, cell and line before any edit
_WITHOUT_A_MASK = {"attention.permutation"}  # it no longer applies once an attention's own mask works


@dataclass
class State:
    """Drafts, and what the check of each target made of them."""

    drafts: Drafts
    results: list[Result]

    def key(self, finding: Finding) -> Key:
        if not (finding.file and finding.line):
            return finding.cause, finding.component, None, 0
        line = self.drafts.original_line(finding.file, finding.cell, finding.line)
        return finding.cause, os.path.realpath(finding.file), finding.cell, line

    @cached_property
    def faults(self) -> dict[Key, Finding]:
        found = (finding for result in self.results for finding in result.findings)
        return {self.key(finding): finding for finding in found if finding.level == "fault" and finding.waived is None}

    @property
    def waived(self) -> set[Key]:
        return {self.key(f) for result in self.results for f in result.findings if f.waived is not None}


def covers_as_much(before: State, after: State) -> bool:
    """And what was waived is still there, since it is meant."""
    pairs = zip(before.results, after.results, strict=True)
    return all(_covers(old, new) for old, new in pairs) and before.waived <= after.waived


def _covers(before: Result, after: Result) -> bool:
    return after.reason in (None, before.reason) and _covered(before) - _WITHOUT_A_MASK <= _covered(after)


def _covered(result: Result) -> set[str]:
    clauses = {clause for clause, status in result.clauses.items() if status != "unchecked"}
    return clauses | {component.name for component in result.components if component.checked}


def has_run_its_edits(before: State, after: State) -> bool:
    """An edit in a branch that no check takes is not proven by one."""
    edited = [before.drafts.as_first_numbered(change) for change in after.drafts.history[len(before.drafts.history) :]]
    for lines in (lines for lines in after.results[0].not_run if all(lines in each.not_run for each in after.results)):
        first, last = (after.drafts.original_line(lines.file, lines.cell, line) for line in (lines.line, lines.last))
        place = os.path.realpath(lines.file), lines.cell
        if any((os.path.realpath(c.file), c.cell) == place and c.old and first <= c.line <= last for c in edited):
            return False
    return True


def new_findings(before: State, after: State) -> Iterator[Finding]:
    """Not those that are only uncovered: their clause could not be tried before, or a fault explained them away."""
    hidden = {name for fault in before.faults.values() for name in causes()[fault.cause].explains}
    for old, new in zip(before.results, after.results, strict=True):
        faults, others = {before.key(f) for f in old.findings}, {f.cause for f in old.findings if f.level != "fault"}
        for finding in new.findings:
            is_known = after.key(finding) in faults if finding.level == "fault" else finding.cause in others
            if (
                not is_known
                and finding.waived is None
                and finding.cause not in hidden
                and finding.clause in _covered(old)
            ):
                yield finding
