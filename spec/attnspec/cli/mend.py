"""`--fix` and `--diff`: look for proven edits, and write them or print them."""

import os
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from attnspec.cli.common import deliver
from attnspec.cli.output import replace_file
from attnspec.mending.drafts import Drafts
from attnspec.mending.search import Progress, Search
from attnspec.mending.targets import after_edits, groups, is_users_own, with_edits, without_edits
from attnspec.report import Run
from attnspec.report.terminal import emit, show
from attnspec.report.words import printable_lines, short_path
from attnspec.result import Finding, Options, Result, exit_status
from attnspec.rules import catalogue
from attnspec.settings import Settings
from attnspec.workers.child import preload

TIMEOUTS = 5  # the search for one target's edits may take so many times as long as its check may
_OUT_OF_TIME = "The search for edits ran out of time: allow more with `--timeout`."
Check = Callable[[Sequence[str], Options], list[Result]]


def check_and_mend(
    targets: Sequence[str], options: Options, settings: Settings, arguments: Namespace, check: Check
) -> int:
    """Gives the exit status, which is that of the code as it then stands in the files."""

    def check_and_waive(some: Sequence[str], asked: Options) -> list[Result]:
        return [settings.waive(result) for result in check(some, asked)]

    if "torch" not in sys.modules:
        preload()  # so that each check is a fork that has it already
    results, patch = _mend(check_and_waive(targets, options), check_and_waive, options, arguments)
    stale = settings.stale(results, options) if arguments.command == "check" else []
    deliver(Run(results, stale), arguments)
    if patch and (arguments.output or arguments.format == "text"):
        _print_patch(patch)
    return exit_status(results)


def _mend(results: list[Result], check: Check, options: Options, arguments: Namespace) -> tuple[list[Result], bytes]:
    """The results to report, and the patch of what is not written."""
    reports, patch = [without_edits(result) for result in results], b""
    for group in groups(results):
        before = [results[index] for index in group]
        progress, is_cut_short = _search(before, check, options, TIMEOUTS * arguments.timeout)
        drafts = progress.state.drafts
        obstacle = _write(drafts) if arguments.fix else None
        if arguments.fix and not obstacle:
            after = check([r.target for r in before], options) if options.select else progress.state.results
            reported = [after_edits(result, progress, index) for index, result in enumerate(after)]
        else:
            reported = [with_edits(result, progress, index) for index, result in enumerate(before)]
            patch += drafts.patch()
        notes = [note for note in (obstacle, _OUT_OF_TIME if is_cut_short else None) if note]
        for index, result in zip(group, reported, strict=True):
            reports[index] = replace(result, notes=[*result.notes, *notes])
    return reports, patch


def _search(results: list[Result], check: Check, options: Options, seconds: float) -> tuple[Progress, bool]:
    """Also whether time ran out. `--select` chooses the faults to mend, and the proof is by every clause."""
    targets = [result.target for result in results]

    def check_drafts(drafts: Drafts) -> list[Result]:
        return check(targets, replace(options, select=(), drafts=tuple(drafts.edited.items())))

    def may_mend(fault: Finding) -> bool:
        return catalogue()[fault.clause].selected(options.select) and is_users_own(fault.file or "", targets)

    search = Search(check_drafts, may_mend, seconds)
    return search.run(check_drafts(Drafts()) if options.select else results), search.is_out_of_time


def _write(drafts: Drafts) -> str | None:
    """The edits were proven together, so no file is written unless all can be. Gives the reason if they cannot."""
    for path in map(Path, drafts.edited):
        if not path.is_file() or path.read_bytes() != drafts.originals[str(path)]:
            return f"Nothing was written, since {short_path(str(path))} has changed meanwhile: run this again."
        if not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)):
            return f"Nothing was written, since {short_path(str(path))} or its folder is read-only."
    for name, data in drafts.edited.items():
        replace_file(Path(name), data)
    return None


def _print_patch(patch: bytes) -> None:
    """Below a text report. In a pipe it has the files' own bytes, so that `git apply` takes the whole output."""
    if sys.stdout.isatty():
        show("\n" + printable_lines(patch.decode("utf-8", "replace").replace("\r\n", "\n")))
    else:
        emit(b"\n" + patch)
