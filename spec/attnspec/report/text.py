"""The compact verdict, as plain text. Colour is added in attnspec.report.terminal."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import zip_longest

from attnspec.report.run import Run
from attnspec.report.words import (
    cause_names,
    census,
    changed_lines,
    citation,
    class_summary,
    counterpart_at,
    obstacles,
    place,
    printable,
    standing,
    summary,
    uncovered,
    where,
)
from attnspec.result import Finding, Picture, Result, ShapeTable

GRID_LIMIT = 24  # rows and columns; a larger mask shows its top left corner


def render(run: Run) -> str:
    if len(run.results) == 1:
        blocks = [verdict(run.results[0])]
    else:
        blocks = [f"{inert([f'== {result.target}: {result.verdict}'])}\n{verdict(result)}" for result in run.results]
        blocks.append(inert(_class_table(run.results)))
    if run.stale:
        blocks.append(inert(f"stale: {waiver.stale_note}" for waiver in run.stale))
    return "\n\n".join(blocks) + "\n"


def verdict(result: Result) -> str:
    """Everything about one target."""
    in_full = [f for f in standing(result) if result.fails(f)]
    lines = []
    for finding in result.mended:
        lines += [f"{where(result, finding)}  mended  {finding.cause}  [{citation(finding.clause)}]"]
        lines += [*_hanging("  ", finding.message), *_edit(finding), ""]
    for finding in in_full:
        lines += [*_finding(result, finding), ""]
    lines += _assumed(result)
    lines += _remarks(result)
    if result.not_covered:
        lines.append(f"not covered: {uncovered(result)}")
    for name, reason in obstacles(result):
        lines += _hanging(f"not checked: {name}: ", reason)
    return inert([*lines, f"{result.verdict}: {summary(result)}"])


def _remarks(result: Result) -> list[str]:
    """A line for the hazards, one for the variants, and one for each waived finding and each note."""
    lines = []
    for level in () if result.strict else ("hazard", "variant"):
        if found := standing(result, level):
            lines.append(f"{level}s: " + ", ".join(_with_components(cause, found) for cause in cause_names(found)))
    for finding in result.findings:
        if finding.waived is not None:
            lines += _hanging(f"waived: {finding.cause} ({finding.component}): ", finding.waived)
    for note in result.notes:
        lines += _hanging("note: ", note)
    return lines


def describe(result: Result, finding: Finding) -> str:
    """One finding in full."""
    return inert(_finding(result, finding))


def grid(rows: Iterable[Iterable[float]]) -> str:
    """Who sees whom: `#` where the row may see the column, `.` where it may not."""
    return "\n".join(" ".join("#" if cell else "." for cell in row) for row in rows)


def shape_table(table: ShapeTable) -> str:
    rows = [(s.name, s.symbols, str(tuple(s.shape)), place(s.file, s.cell, s.line)) for s in table.stages]
    notes = [line for note in table.notes for line in _hanging("  note: ", note)]
    return inert([table.component, *(f"  {line}" for line in columns(rows)), *notes])


def columns(rows: Iterable[Sequence[str]]) -> list[str]:
    """Rows of cells, aligned."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    padded = ([cell + " " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)] for row in cells)
    return ["  ".join(row).rstrip() for row in padded]


def _width(text: str) -> int:
    return len(text) + sum(unicodedata.east_asian_width(character) in "WF" for character in text)


def inert(lines: Iterable[str]) -> str:
    """A CI log reads `::` at the start of a line, and `##[` anywhere, as a command. Users' text must not give one."""
    return re.sub(r"(?m)^( *:)(?=:)|(##)(?=\[)", r"\1\2\\", "\n".join(map(printable, lines)))


def _hanging(label: str, text: str) -> list[str]:
    first, *rest = text.rstrip().split("\n")
    return [label + first, *(f"    {line}" for line in rest)]


def _finding(result: Result, finding: Finding) -> list[str]:
    lines = [f"{where(result, finding)}  {finding.level}  {finding.cause}  [{citation(finding.clause)}]"]
    lines += _hanging("  ", finding.message)
    if finding.source:
        lines.append(f"    {finding.line} | {finding.source}")
    if other := finding.counterpart:
        lines.append(f"  in A: {counterpart_at(other)}")
        if other.source:
            lines.append(f"    {other.line} | {other.source}")
    if finding.picture and finding.picture.kind == "mask":
        lines += [f"    {line}" for line in _side_by_side(finding.picture)]
    return [*lines, f"  help: {finding.help}", *_edit(finding)]


def _edit(finding: Finding) -> list[str]:
    lines = []
    for change in finding.edit:
        lines.append(f"  edit: {place(change.file, change.cell, change.line)}")
        lines += [f"    {line}" for line in changed_lines(change)]
    return lines


def _side_by_side(picture: Picture) -> list[str]:
    masks = (picture.expected, picture.observed)
    left, right = (grid(row[:GRID_LIMIT] for row in mask[:GRID_LIMIT]).splitlines() for mask in masks)
    cut = any(len(mask) > GRID_LIMIT or any(len(row) > GRID_LIMIT for row in mask) for mask in masks)
    legend = f"{picture.title} (# where the row sees the column{f'; the first {GRID_LIMIT} of each' if cut else ''})"
    return [
        legend,
        *columns((a, "", b) for a, b in [("expected", "observed"), *zip_longest(left, right, fillvalue="")]),
    ]


def _with_components(cause: str, findings: Iterable[Finding]) -> str:
    return f"{cause} ({', '.join(dict.fromkeys(f.component for f in findings if f.cause == cause))})"


def _assumed(result: Result) -> list[str]:
    """A line for each assumption, naming the components that share it."""
    sharing: dict[str, dict[str, None]] = {}
    for component in result.components:
        if component.assumed:
            sharing.setdefault(" ".join(component.assumed.split()), {})[component.name] = None
    labelled = ((", ".join(names), text) for text, names in sharing.items())
    lines = [text if text.startswith(f"{label}(") else f"{label}: {text}" for label, text in labelled]
    return [("         " if index else "assumed: ") + line for index, line in enumerate(lines)]


def _class_table(results: Sequence[Result]) -> list[str]:
    rows = [("target", "verdict", "causes")]
    for result in results:
        names = cause_names(filter(result.fails, result.findings))
        if obstacles(result):
            names.append(f"({result.obstacle or 'not all checked'})")
        rows.append((result.target, result.verdict, ", ".join(names)))
    lines = [*columns(rows), ""]
    if causes := [(cause, level, str(number)) for cause, level, number in census(results)]:
        lines += [*columns([("cause", "level", "targets"), *causes]), ""]
    return [*lines, class_summary(results)]
