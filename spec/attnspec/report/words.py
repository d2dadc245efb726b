"""What every format says in the same way: places, counts, obstacles, and users' text made printable."""

import os
import shlex
import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import get_args

from attnspec.causes.cause import Cause
from attnspec.result import Change, Counterpart, Finding, Level, Result, Stretch
from attnspec.rules import catalogue

LEVELS: tuple[Level, ...] = get_args(Level)
_AS_SPACES = str.maketrans("\t\xa0\u3000", "   ")


def printable(text: str) -> str:
    """One line, in which control characters, escapes and direction overrides are spelt out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text.translate(_AS_SPACES))


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def short_path(file: str) -> str:
    path = Path(file)
    return str(path.relative_to(os.getcwd())) if path.is_relative_to(os.getcwd()) else file


def place(file: str | None, cell: int | None, line: int | None) -> str:
    """`model.py:23`, or `model.ipynb:cell 4:7`."""
    parts = (file and short_path(file), cell and f"cell {cell}", line)
    return ":".join(str(part) for part in parts if part)


def where(result: Result, finding: Finding) -> str:
    found = place(finding.file, finding.cell, finding.line) or result.target
    return (
        f"{found}, node {finding.node}" if finding.node and finding.counterpart else found
    )  # a check's message has it


def changed_lines(change: Change) -> list[str]:
    """The old lines after `-` and the new ones after `+`, without the indentation that they share."""
    lines = textwrap.dedent("\n".join(change.old + change.new)).split("\n")
    return [f"{'-' if number < len(change.old) else '+'} {line}" for number, line in enumerate(lines)]


def citation(clause_id: str) -> str:
    clause = catalogue().get(clause_id)
    return f"{clause_id}, {clause.source}" if clause else clause_id


def examples(cause: Cause) -> list[tuple[str, str]]:
    """A cause's two pieces of code, labelled. A variant is not wrong."""
    labels = {"fault": ("wrong", "right"), "variant": ("variant", "paper"), "hazard": ("risky", "safe")}[cause.level]
    return [(label, code.strip()) for label, code in zip(labels, (cause.wrong, cause.right), strict=True) if code]


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def obstacles(result: Result) -> list[tuple[str, str]]:
    """What was not checked, each with the reason. There is at least one whenever the run is not whole."""
    found = [(result.target, result.reason)] if result.reason else []
    found += [(c.name, c.reason or "no reason was given") for c in result.components if not c.checked]
    if not found:
        found = [(id, "it could not be tried") for id, status in result.clauses.items() if status == "unchecked"]
    if not found and not result.clauses:
        reason = (
            "no clause applies to its components: widen --select if you gave it"
            if result.components
            else "no part of a Transformer was found: try `attnspec check FILE:Class`, or write an adapter"
        )
        found = [(result.target, reason)]
    return list(dict.fromkeys(found))


def standing(result: Result, level: Level | None = None) -> list[Finding]:
    """The findings that are not waived."""
    return [f for f in result.findings if f.waived is None and level in (None, f.level)]


def cause_names(findings: Iterable[Finding]) -> list[str]:
    return list(dict.fromkeys(finding.cause for finding in findings))


def tally(result: Result) -> dict[str, int]:
    """Faults count one by one. A variant or a hazard counts once, however many components have it."""
    return {
        "fault": len(standing(result, "fault")),
        "variant": len(cause_names(standing(result, "variant"))),
        "hazard": len(cause_names(standing(result, "hazard"))),
        "not checked": len(dict(obstacles(result))),
        "waived": len(result.findings) - len(standing(result)),
    }


def counterpart_at(other: Counterpart) -> str:
    """Where A does what a finding in B is about."""
    parts = (place(other.file, other.cell, other.line), other.node and f"node {other.node}")
    return ", ".join(filter(None, parts)) or other.component


def summary(result: Result) -> str:
    numbers = tally(result)
    if result.against is not None:
        outcome = {"pass": "is the same as", "fail": "differs from", "incomplete": "was not wholly compared with"}
        counts = [count(numbers["fault"], "difference"), f"{numbers['not checked']} not checked"]
        return f"{result.target} {outcome[result.verdict]} {result.against}: {', '.join(counts)}"
    counts = [*(count(numbers[level], level) for level in LEVELS), f"{numbers['not checked']} not checked"]
    if result.mended:
        counts.append(f"{len(result.mended)} mended")
    if numbers["waived"]:
        counts.append(f"{numbers['waived']} waived")
    components = len({component.name for component in result.components})
    return f"{count(components, 'component')}, {count(len(result.clauses), 'clause')}: {', '.join(counts)}"


def stretch(lines: Stretch) -> str:
    """`model.py:23-25`."""
    return place(lines.file, lines.cell, lines.line) + (f"-{lines.last}" if lines.last > lines.line else "")


def uncovered(result: Result) -> str:
    """The losses and loops that were not run, and the command that runs them."""
    listed = "; ".join(f"a {u.kind} in {u.name} ({place(u.file, u.cell, u.line)})" for u in result.not_covered)
    script = next((short_path(u.file) for u in result.not_covered if u.kind == "training loop"), "SCRIPT")
    return f"{listed}. To check them: attnspec run {shlex.quote(script)}"


def class_summary(results: Sequence[Result]) -> str:
    verdicts = Counter(result.verdict for result in results)
    counts = (f"{verdicts[verdict]} {verdict}" for verdict in ("pass", "fail", "incomplete"))
    return f"{count(len(results), 'target')}: {', '.join(counts)}"


def census(results: Iterable[Result]) -> list[tuple[str, Level, int]]:
    """Each cause with its level and the number of targets that have it: faults first, then the commonest."""
    seen = Counter(pair for result in results for pair in {(f.cause, f.level) for f in standing(result)})
    rows = [(cause, level, number) for (cause, level), number in seen.items()]
    return sorted(rows, key=lambda row: (LEVELS.index(row[1]), -row[2], row[0]))
