"""What several commands share: workers and their limits, and printing a report."""

import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from typing import TypeVar

from attnspec.report import Run, render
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


def print_report(run: Run, format: str) -> None:
    if format == "text":
        show(render(run, format))
    else:
        emit(render(run, format).encode())
