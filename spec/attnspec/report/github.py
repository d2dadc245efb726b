"""GitHub Actions workflow commands, which put each finding on its line of a pull request."""

from collections.abc import Iterator

from attnspec.report.run import Run
from attnspec.report.words import (
    citation,
    class_summary,
    obstacles,
    printable,
    printable_lines,
    short_path,
    standing,
    where,
)
from attnspec.result import Level

COMMANDS = {"fault": "error", "hazard": "warning", "variant": "notice"}
MESSAGE = str.maketrans({"%": "%25", "\n": "%0A"})
PROPERTY = str.maketrans({"%": "%25", ":": "%3A", ",": "%2C"})


def render(run: Run) -> str:
    """GitHub shows the first ten annotations of a kind and drops the rest, so the gravest go first."""
    lines = [*_findings(run, "fault"), *_not_checked(run), *_findings(run, "hazard"), *_findings(run, "variant")]
    lines += [_command("warning", waiver.stale_note, title="stale waiver") for waiver in run.stale]
    return "\n".join([*lines, class_summary(run.results), ""])


def _findings(run: Run, level: Level) -> Iterator[str]:
    for result in run.results:
        for finding in standing(result, level):
            yield _command(
                "error" if result.fails(finding) else COMMANDS[level],
                f"{where(result, finding)}: {finding.message}\nhelp: {finding.help}",
                file=finding.file and short_path(finding.file),
                line=None if finding.cell else finding.line,  # a cell's lines are not the file's
                title=f"{level} {finding.cause} [{citation(finding.clause)}]",
            )


def _not_checked(run: Run) -> Iterator[str]:
    for result in run.results:
        for name, reason in obstacles(result):
            yield _command("error", f"{name}: {reason}", title=f"not checked in {result.target}")


def _command(name: str, message: str, **properties: str | int | None) -> str:
    given = ",".join(f"{key}={printable(str(value)).translate(PROPERTY)}" for key, value in properties.items() if value)
    return f"::{name} {given}::{printable_lines(message).translate(MESSAGE)}"
