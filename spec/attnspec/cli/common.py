"""What several commands share: the flags that limit a worker, and usage errors."""

import math
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace

from attnspec.report.words import printable_lines
from attnspec.workers import Limits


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


def usage_error(arguments: Namespace, message: object) -> int:
    """Say what is wrong on standard error, and give the exit status."""
    print(printable_lines(f"attnspec {arguments.command}: error: {message}"), file=sys.stderr)
    return 2
