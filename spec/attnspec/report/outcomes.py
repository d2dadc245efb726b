"""A result as test outcomes, one for each clause and one for the whole: for JUnit, and for users' own suites."""

from dataclasses import dataclass
from typing import Literal

from attnspec.report.text import describe
from attnspec.report.words import cause_names, obstacles, printable_lines
from attnspec.result import Result

COMPLETE = "complete"  # every clause's id has a dot


@dataclass(frozen=True)
class Outcome:
    status: Literal["passed", "failed", "incomplete", "waived", "skipped"]
    headline: str = ""
    details: str = ""


def outcome(result: Result, name: str) -> Outcome:
    """Of the clause with this id, or of COMPLETE."""
    if name == COMPLETE:
        missing = printable_lines("\n".join(f"not checked: {what}: {why}" for what, why in obstacles(result)))
        return Outcome("incomplete", "the check is incomplete", missing) if missing else Outcome("passed")
    findings = [finding for finding in result.findings if finding.clause == name]
    if failing := list(filter(result.fails, findings)):
        details = "\n\n".join(describe(result, finding) for finding in failing)
        return Outcome("failed", ", ".join(cause_names(failing)), details)
    if waived := [f"{f.cause} ({f.component}): {f.waived}" for f in findings if f.waived is not None]:
        return Outcome("waived", printable_lines("waived: " + "; ".join(waived)))
    if findings:
        return Outcome("passed", details="\n\n".join(describe(result, finding) for finding in findings))
    match result.clauses.get(name):
        case "passed":
            return Outcome("passed")
        case "broken":
            return Outcome("skipped", "its cause is reported under another clause")
        case "unchecked":
            return Outcome("skipped", f"it could not be tried: see `{COMPLETE}`")
    return Outcome("skipped", "the target has no such part")
