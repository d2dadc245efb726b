"""`attnspec check`: the verdict on each target."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from pathlib import Path

from attnspec.cli.common import add_limits, add_report_flags, deliver, limits
from attnspec.cli.output import require_replaceable
from attnspec.loader import expand
from attnspec.parts.required import REQUIRABLE
from attnspec.report import Run
from attnspec.report.terminal import progress
from attnspec.result import Options, Result, exit_status
from attnspec.settings import UsageError, find_settings, required_kinds, selection
from attnspec.workers import check_all


def configure(parser: ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 pass, 1 fail, 2 incomplete or a usage error."
    parser.add_argument(
        "targets",
        nargs="*",
        metavar="TARGET",
        help="file.py, file.py:Class, notebook.ipynb, a folder, a pattern, a module or an adapter file"
        " (default: the targets of [tool.attnspec] in pyproject.toml)",
    )
    add_report_flags(parser)
    parser.add_argument(
        "--require",
        action="append",
        default=[],
        metavar="KINDS",
        help=f"a fault if one of these parts is missing, with commas between: {', '.join(REQUIRABLE)}",
    )
    parser.add_argument("--by-hand", action="store_true", help="a fault if ready-made code computes a required part")
    parser.add_argument("--jobs", type=_jobs, metavar="N", help="targets at a time (default: one for each core)")
    add_limits(parser)
    parser.add_argument("--dtype", choices=("float64", "float32", "float16", "bfloat16"), help="the type to run in")
    parser.add_argument("--device", default="cpu", help="the torch device to run on (default: cpu)")


def _jobs(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def run(arguments: Namespace) -> int:
    settings, select = find_settings(Path.cwd()), selection(arguments.select)
    if arguments.output:
        require_replaceable(arguments.output)
    targets = [each for target in arguments.targets for each in expand(target)] or settings.targets
    if not targets:
        raise UsageError("give a TARGET, or list `targets` under [tool.attnspec] in pyproject.toml")
    by_hand = arguments.by_hand or settings.by_hand
    required = required_kinds(arguments.require or settings.require, by_hand)
    options = Options(arguments.strict or settings.strict, select, arguments.dtype, arguments.device, required, by_hand)
    results = [settings.waive(result) for result in _check(targets, options, arguments)]
    deliver(Run(results, settings.stale(results, options)), arguments)
    return exit_status(results)


def _check(targets: Sequence[str], options: Options, arguments: Namespace) -> list[Result]:
    done: dict[int, Result] = {}
    for index, result in progress(check_all(targets, options, limits(arguments)), len(targets)):
        if arguments.format != "html":  # no other format draws them, and a class has many
            result.pictures = []
        done[index] = result
    return [done[index] for index in range(len(targets))]
