"""`attnspec check`: the verdict on each target."""

import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from attnspec.cli.common import add_limits, add_mend_flags, add_report_flags, deliver, limits
from attnspec.cli.feedback import Feedback
from attnspec.cli.output import require_replaceable
from attnspec.cli.so_far import SoFar
from attnspec.loader import expand
from attnspec.parts.required import REQUIRABLE
from attnspec.report import Run
from attnspec.report.terminal import progress, remark
from attnspec.report.words import printable
from attnspec.result import Options, Result, exit_status
from attnspec.settings import Settings, UsageError, find_settings, required_kinds, selection
from attnspec.submissions import Submission, staged
from attnspec.workers import check_all, may_be_large
from attnspec.workers.reads import Stamps


def configure(parser: ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 pass, 1 fail, 2 incomplete or a usage error."
    parser.add_argument(
        "targets",
        nargs="*",
        metavar="TARGET",
        help="file.py, file.py:Class, notebook.ipynb, model.onnx, a folder, a pattern, a module or an adapter file"
        " (default: the targets of [tool.attnspec] in pyproject.toml)",
    )
    parser.add_argument("--watch", action="store_true", help="check again whenever a file that was read is saved")
    parser.add_argument(
        "--each", type=Path, metavar="FOLDER|ZIP", help="check each submission in a folder or an export"
    )
    parser.add_argument("--feedback", type=Path, metavar="DIR", help="also write a page for each target there")
    add_report_flags(parser)
    add_mend_flags(parser)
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
    if arguments.each and (arguments.targets or arguments.watch):
        raise UsageError("--each gives the targets itself, once: leave out TARGET and --watch")
    if (arguments.fix or arguments.diff) and (arguments.each or arguments.feedback or arguments.watch):
        raise UsageError("--fix and --diff do not go with --each, --feedback or --watch: name the files to mend")
    if arguments.watch:
        from attnspec.cli.saves import keep_checking

        keep_checking(partial(_check_once, arguments), arguments.targets, arguments.output)
    return _check_once(arguments)


def _check_once(arguments: Namespace, reads: Stamps | None = None) -> int:
    settings = find_settings(Path.cwd())
    options = _options(arguments, settings)
    if arguments.output:
        require_replaceable(arguments.output)
    if arguments.fix or arguments.diff:
        from attnspec.cli.mend import check_and_mend

        return check_and_mend(_targets(arguments, settings), options, settings, arguments, partial(_quietly, arguments))
    if arguments.each:
        results = _check_class(arguments, settings, options)
    else:
        results = _check_targets(arguments, settings, options, reads)
    deliver(Run(results, settings.stale(results, options)), arguments)
    return exit_status(results)


def _options(arguments: Namespace, settings: Settings) -> Options:
    by_hand = arguments.by_hand or settings.by_hand
    required = required_kinds(arguments.require or settings.require, by_hand)
    strict, select = arguments.strict or settings.strict, selection(arguments.select)
    return Options(strict, select, arguments.dtype, arguments.device, required, by_hand)


def _targets(arguments: Namespace, settings: Settings) -> Sequence[str]:
    targets = [each for target in arguments.targets for each in expand(target)] or settings.targets
    if not targets:
        raise UsageError("give a TARGET, or list `targets` under [tool.attnspec] in pyproject.toml")
    return targets


def _quietly(arguments: Namespace, targets: Sequence[str], options: Options) -> list[Result]:
    done = dict(check_all(targets, options, limits(arguments)))
    return [done[index] for index in range(len(targets))]


def _check_targets(arguments: Namespace, settings: Settings, options: Options, reads: Stamps | None) -> list[Result]:
    targets = _targets(arguments, settings)
    check = check_all if reads is None else partial(check_all, reads=reads)
    if len(targets) == 1 and may_be_large(targets[0]):
        check = partial(check, tell=SoFar(settings, is_text=arguments.format == "text" or bool(arguments.output)).tell)
    return _collected(check(targets, options, limits(arguments)), targets, settings, arguments)


def _check_class(arguments: Namespace, settings: Settings, options: Options) -> list[Result]:
    ours = {os.path.realpath(path) for path in (arguments.output, arguments.feedback) if path}
    with staged(arguments.each, ours) as (submissions, strays):
        if strays:
            remark(printable(f"note: these files hold no code, and have no row: {', '.join(strays)}"))
        names = [submission.name for submission in submissions]
        with closing(_each_result(submissions, options, arguments)) as results:  # workers end before their files go
            return _collected(results, names, settings, arguments)


def _each_result(
    submissions: list[Submission], options: Options, arguments: Namespace
) -> Generator[tuple[int, Result], None, None]:
    for index, submission in enumerate(submissions):
        if submission.refusal:
            yield index, Result.unchecked(submission.name, options, submission.refusal)
    ready = [index for index, submission in enumerate(submissions) if not submission.refusal]
    targets, homes = [submissions[index].target for index in ready], [submissions[index].home for index in ready]
    for position, result in check_all(targets, options, limits(arguments), homes):
        yield ready[position], replace(result, target=submissions[ready[position]].name)


def _collected(
    results: Iterable[tuple[int, Result]], names: Sequence[str], settings: Settings, arguments: Namespace
) -> list[Result]:
    """In the order of the names, and with the waivers applied."""
    feedback = Feedback(arguments.feedback, names) if arguments.feedback else None
    done: dict[int, Result] = {}
    for index, result in progress(results, len(names)):
        done[index] = settings.waive(result)
        if feedback:
            feedback.write(index, result)
        if arguments.format != "html":  # no other format draws them, and a class has many
            result.pictures = []
    return [done[index] for index in range(len(names))]
