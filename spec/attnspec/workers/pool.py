"""Run the workers of several targets, a few at a time."""

import multiprocessing
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from multiprocessing.connection import wait
from typing import TypeVar

from attnspec.loader import LoadError, find
from attnspec.loader.sources import lay_drafts
from attnspec.result import Command, Options, Result
from attnspec.workers.child import Script, preload, save_progress, say
from attnspec.workers.job import Job, Limits
from attnspec.workers.outcome import Stopped

T = TypeVar("T")
_TICK = 0.1  # seconds between looks at time and memory


def isolated(work: Callable[[str], T], targets: Sequence[str], limits: Limits) -> Iterator[tuple[int, T | Stopped]]:
    """Each target's index and `work(target)`, in order of completion. `work` and its result must be picklable."""
    method = _start_method()
    if method == "fork" and len(targets) > 1:
        preload()  # a lone child imports torch itself, which spares this process a slow exit
    context = multiprocessing.get_context(method)
    waiting = deque(enumerate(targets))
    running: dict[int, Job[T]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < (limits.jobs or _cores()):
                index, target = waiting.popleft()
                running[index] = Job(context, work, target, limits)
            wait([job.process.sentinel for job in running.values()], _TICK)
            for index in [index for index, job in running.items() if job.is_over()]:
                with closing(running.pop(index)) as job:
                    outcome = job.outcome()
                yield index, outcome
    finally:
        for job in running.values():
            job.close()


def check_all(targets: Sequence[str], options: Options, limits: Limits) -> Iterator[tuple[int, Result]]:
    """Each target's index and result, in order of completion."""
    present = []
    for index, target in enumerate(targets):
        try:
            find(target)
            present.append(index)
        except LoadError as error:
            yield index, Result.unchecked(target, options, str(error))
    for position, outcome in isolated(partial(_check, options), [targets[index] for index in present], limits):
        index = present[position]
        yield index, _cut_short(targets[index], options, outcome) if isinstance(outcome, Stopped) else outcome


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


def _check(options: Options, target: str) -> Result:
    from attnspec.checker import check_or_explain

    lay_drafts(options.drafts)
    return check_or_explain(target, options, save_progress)


def _start_method() -> str:
    """A fork cannot use CUDA once its parent has, and the system libraries of macOS do not survive one."""
    torch = sys.modules.get("torch")
    return "fork" if sys.platform == "linux" and not (torch and torch.cuda.is_initialized()) else "spawn"


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
