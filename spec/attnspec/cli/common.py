"""What several commands share: workers and their limits, and printing a report."""

import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from attnspec.cli.output import save
from attnspec.report import FORMATS, Run, render
from attnspec.report.terminal import emit, show
from attnspec.settings import UsageError
from attnspec.workers import Limits, Stopped, isolated

T = TypeVar("T")


def _positive(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise ArgumentTypeError(f"{text!r} is not a positive number")


def add_format(parser: ArgumentParser) -> None:
    parser.add_argument("--format", choices=FORMATS, default="text", help="of the report (default: text)")
    parser.add_argument("--output", type=Path, metavar="FILE", help="write the report there, and print the text")


def add_report_flags(parser: ArgumentParser) -> None:
    add_format(parser)
    parser.add_argument("--strict", action="store_true", help="fail on variants and hazards too")
    parser.add_argument(
        "--select",
        action="append",
        default=[],
        metavar="NAMES",
        help="only these clauses or topics, with commas between",
    )


def add_mend_flags(parser: ArgumentParser) -> None:
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--fix", action="store_true", help="mend each fault for which an edit is proven")
    either.add_argument("--diff", action="store_true", help="print those edits as a patch, and write nothing")


def add_limits(parser: ArgumentParser) -> None:
    flags = (("--timeout", "timeout", "SECONDS", "longer"), ("--memory", "memory_gb", "GB", "more memory"))
    for flag, field, unit, excess in flags:
        text = f"stop a target that takes {excess} (default: %(default)g)"
        parser.add_argument(flag, dest=field, type=_positive, default=getattr(Limits, field), metavar=unit, help=text)


def limits(arguments: Namespace) -> Limits:
    """From the flags of `add_limits`, and `--jobs` where the command has it."""
    return Limits(arguments.timeout, arguments.memory_gb, getattr(arguments, "jobs", None))


def in_a_worker(work: Callable[[str], T], target: str, arguments: Namespace) -> T:
    [(_, outcome)] = isolated(work, [target], limits(arguments))
    if isinstance(outcome, Stopped):
        raise UsageError(outcome.reason)
    return outcome


def deliver(report: Run, arguments: Namespace) -> None:
    """As the flags of `add_format` say."""
    if arguments.output:
        try:
            save(arguments.output, render(report, arguments.format).encode())
        finally:  # the file and the text do not fail together
            print_report(report, "text")
    else:
        print_report(report, arguments.format)


def print_report(run: Run, format: str) -> None:
    if format == "text":
        show(render(run, format))
    else:
        emit(render(run, format).encode())
