"""What the check of edited code must show: the fault is gone, nothing new has come, and as much is covered."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from attnspec.causes import causes
from attnspec.mending.drafts import Drafts
from attnspec.result import Change, Finding, Result

Key = tuple[str, str, int | None, int]  # a finding's cause, and its file, cell and line before any edit
# These apply only to code with no mask of its own, a `view`, something random, or hidden queries. An edit may end that.
_MAY_CEASE_TO_APPLY = {"attention.permutation", "model.view", "dropout.evaluation", "mask.padded-keys"}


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
    return after.reason in (None, before.reason) and _covered(before) - _MAY_CEASE_TO_APPLY <= _covered(after)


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
    """A fault that the edits have made worse counts as new."""
    gone = (causes()[fault.cause] for key, fault in before.faults.items() if key not in after.faults)
    worsened = {name for cause in gone for name in cause.worsens}
    yield from (fault for fault in after.faults.values() if fault.cause in worsened)
    for old, new in zip(before.results, after.results, strict=True):
        faults, others = {before.key(f) for f in old.findings}, {f.cause for f in old.findings if f.level != "fault"}
        for finding in new.findings:
            is_known = after.key(finding) in faults if finding.level == "fault" else finding.cause in others
            if not (is_known or finding.waived or _is_only_uncovered(finding, old, after.drafts.history)):
                yield finding


def _is_only_uncovered(finding: Finding, before: Result, changes: Sequence[Change]) -> bool:
    """Its clause could not be tried, a fault explained it away, or it is a hazard of the user's own words."""
    faults = (causes()[fault.cause] for fault in before.findings if fault.level == "fault")
    if finding.clause not in _covered(before) or any(finding.cause in fault.explains for fault in faults):
        return True
    rewritten = (new for c in changes for new in c.new if not any(old.strip() in new for old in c.old))
    return finding.level == "hazard" and all(finding.source != line.strip() for line in rewritten)
