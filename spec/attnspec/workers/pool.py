"""Run the workers of several targets, a few at a time."""

import multiprocessing
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, chdir, closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from importlib import import_module
from multiprocessing.connection import wait
from pathlib import Path
from typing import TypeVar

from attnspec.confinement import ready_to_confine
from attnspec.loader import LoadError, find
from attnspec.loader.sources import lay_drafts
from attnspec.result import Command, Options, Result
from attnspec.workers.child import Script, preload, preload_for_many, save_progress, say
from attnspec.workers.job import Job, Limits
from attnspec.workers.outcome import Stopped
from attnspec.workers.reads import Stamps

T = TypeVar("T")
_FEW = 4  # targets. For more, it pays to import beforehand what only some checks need.
_TICK = 0.1  # seconds between looks at time and memory


def isolated(
    work: Callable[[str], T],
    targets: Sequence[str],
    limits: Limits,
    homes: Sequence[Path] = (),
    reads: Stamps | None = None,
    tell: Callable[[T], None] | None = None,
) -> Iterator[tuple[int, T | Stopped]]:
    """Each target's index and `work(target)`, in order of completion. `work` and its result must be picklable.

    `homes` gives each target a working directory of its own. `reads` is filled with the user's files that were read.
    `tell` gets the progress of a large target.
    """
    method = _start_method()
    if method == "fork" and len(targets) > 1:
        preload()  # a lone child imports torch itself, which spares this process a slow exit
    context = multiprocessing.get_context(method)
    waiting = deque(enumerate(targets))
    running: dict[int, Job[T]] = {}
    with kept_loaded() if len(targets) > _FEW else nullcontext(), _closing_all(running):
        while waiting or running:
            while waiting and len(running) < (limits.jobs or _cores()):
                index, target = waiting.popleft()
                with _at_home(homes, index):
                    running[index] = Job(context, work, target, limits, logs_reads=reads is not None)
            wait([job.process.sentinel for job in running.values()], _TICK)
            for job in running.values():
                if tell and (progress := job.fresh_progress()):
                    tell(progress)
            for index, job in list(running.items()):
                with _at_home(homes, index):  # the reason for a stop gives a path from there
                    if not job.is_over():
                        continue
                    with closing(running.pop(index)):
                        outcome = job.outcome()
                        if reads is not None:
                            reads.update(job.reads() | reads)  # of two readings of one file, the earlier is kept
                yield index, outcome


@contextmanager
def _closing_all(running: dict[int, Job[T]]) -> Iterator[None]:
    try:
        yield
    finally:
        for job in running.values():
            job.close()


@contextmanager
def kept_loaded() -> Iterator[None]:
    """For a process that will check again and again. Where workers are not forked, each imports torch itself."""
    if _start_method() != "fork":
        yield
        return
    preload_for_many()
    import_module("attnspec.workers.large_targets")
    with ready_to_confine():
        yield


def check_all(
    targets: Sequence[str],
    options: Options,
    limits: Limits,
    homes: Sequence[Path] = (),
    reads: Stamps | None = None,
    tell: Callable[[Result], None] | None = None,
) -> Iterator[tuple[int, Result]]:
    """Each target's index and result, in order of completion."""
    present = []
    for index, target in enumerate(targets):
        try:
            with _at_home(homes, index):
                find(target)
            present.append(index)
        except LoadError as error:
            yield index, Result.unchecked(target, options, str(error))
    within = replace(limits, jobs=max((limits.jobs or _cores()) // max(len(present), 1), 1))  # for a large target
    work, their_homes = partial(_check, options, within), [homes[index] for index in present if homes]
    for position, outcome in isolated(work, [targets[index] for index in present], limits, their_homes, reads, tell):
        index = present[position]
        yield index, _cut_short(targets[index], options, outcome) if isinstance(outcome, Stopped) else outcome


def may_be_large(target: str) -> bool:
    """A folder or a package."""
    try:
        place, name, _ = find(target)
    except LoadError:
        return False
    return not name and (not isinstance(place, Path) or place.is_dir() or place.stem == "__init__")


def _at_home(homes: Sequence[Path], index: int) -> AbstractContextManager[None]:
    return chdir(homes[index]) if homes else nullcontext()


def run_script(
    command: Command, options: Options, limits: Limits, script: Script, on_news: Callable[[str, bytes], None]
) -> Result:
    """`on_news` gets the run's status and the script's latest output, ten times a second."""
    context = multiprocessing.get_context(_start_method())
    with closing(Job[Result](context, partial(_run, command, options), command.target, limits, script)) as job:
        while not job.is_over():
            on_news(*job.news())
            wait([job.process.sentinel], _TICK)
        on_news(*job.news())
        outcome = job.outcome()
    return _cut_short(command.target, options, outcome) if isinstance(outcome, Stopped) else outcome


def _run(command: Command, options: Options, _: str) -> Result:
    from attnspec.running import check_script

    lay_drafts(options.drafts)
    return check_script(command, options, save_progress, say)


def _cut_short(target: str, options: Options, stopped: Stopped) -> Result:
    """The results that the worker had when it was stopped, with the reason for the stop before their own."""
    result: Result = stopped.progress or Result.unchecked(target, options, "")
    result.reason = f"{stopped.reason} {result.reason}" if result.reason else stopped.reason
    return result


def _check(options: Options, limits: Limits, target: str) -> Result:
    from attnspec.checker import check_or_explain

    lay_drafts(options.drafts)
    if _start_method() != "fork" or not may_be_large(target):
        return check_or_explain(target, options, save_progress)
    from attnspec.workers.large_targets import readings

    return check_or_explain(
        target, options, save_progress, readings=partial(readings, partial(isolated, limits=limits))
    )


def _start_method() -> str:
    """A fork cannot use CUDA once its parent has, and the system libraries of macOS do not survive one."""
    torch = sys.modules.get("torch")
    return "fork" if sys.platform == "linux" and not (torch and torch.cuda.is_initialized()) else "spawn"


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
