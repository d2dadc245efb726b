"""What several commands share: the flags that limit a worker, and usage errors."""

import math
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import TYPE_CHECKING

from attnspec.report.words import printable_lines

if TYPE_CHECKING:
    from attnspec.workers import Limits


def positive(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise ArgumentTypeError(f"{text!r} is not a positive number")


def add_limits(parser: ArgumentParser) -> None:
    parser.add_argument("--timeout", type=positive, metavar="SECONDS", help="stop a target that takes longer")
    parser.add_argument(
        "--memory", type=positive, metavar="GB", dest="memory_gb", help="stop a target that takes more memory"
    )


def limits(arguments: Namespace) -> "Limits":
    """From the flags of `add_limits`, and `--jobs` where the command has it."""
    from attnspec.workers import Limits

    names = ("timeout", "memory_gb", "jobs")
    return Limits(**{name: value for name, value in vars(arguments).items() if name in names and value is not None})


def usage_error(arguments: Namespace, message: object) -> int:
    """Say what is wrong on standard error, and give the exit status."""
    print(printable_lines(f"attnspec {arguments.command}: error: {message}"), file=sys.stderr)
    return 2
