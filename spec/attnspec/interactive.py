"""`attnspec.check`, `attnspec.compare` and `attnspec.monitor`: verdicts in the running Python or notebook."""

import os
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import Any, TextIO

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from attnspec.checker import check_inventory, check_or_explain, home_of, inventory_around, quietly
from attnspec.confinement import ConfinedThread, is_confined
from attnspec.loader import LoadError
from attnspec.report.text import verdict
from attnspec.result import Counterpart, Finding, Options, Result, Stage, Stretch
from attnspec.settings import required_kinds, selection


class Report(Result):
    """A result that shows itself: as text, and in a notebook as HTML."""

    def __repr__(self) -> str:
        return verdict(self)

    def _repr_html_(self) -> str:
        from attnspec.report.html import fragment

        return fragment(self)


def check(
    subject: object,
    *,
    strict: bool = False,
    select: Iterable[str] = (),
    require: Iterable[str] = (),
    by_hand: bool = False,
) -> Report:
    """Check a class, an attention function, a copy of an instance, or any target of `attnspec check` by its path.

    Its weights and mode, the seeds and your files stay as they are.
    """
    required = required_kinds(_words(require), by_hand)
    options = Options(strict, selection(_words(select)), require=required, by_hand=by_hand)
    if isinstance(subject, str | os.PathLike):
        source, work = Path(subject), partial(_checked_target, os.fspath(subject), options)
    elif isinstance(subject, type | FunctionType | torch.nn.Module):
        definition = subject if isinstance(subject, type | FunctionType) else type(subject)
        source = Path(getattr(home_of(definition), "__file__", None) or os.curdir)
        work = partial(_checked, subject, definition, options)
    else:
        raise TypeError(f"check takes a class, a function, a torch module or a path, not {type(subject).__name__}")
    return _confined(work, source)


def compare(a: object, b: object) -> Report:
    """Whether B computes what A does, and where they part. Each is an instance, a class, a function or a target.

    Instances are compared with the weights that they hold. They, the seeds and your files stay as they are.
    """
    from attnspec.comparison.targets import compare_targets

    first, second = _comparable(a), _comparable(b)
    source = second if isinstance(second, str) else getattr(home_of(second), "__file__", None)
    return _confined(partial(compare_targets, first, second), Path(source or os.curdir))


def _comparable(subject: object) -> str | type | FunctionType | torch.nn.Module:
    if isinstance(subject, str | os.PathLike):
        return str(os.fspath(subject))
    if not isinstance(subject, type | FunctionType | torch.nn.Module):
        raise TypeError(f"compare takes classes, functions, torch modules or paths, not {type(subject).__name__}")
    return subject


def _confined(work: Callable[[], Result], source: Path) -> Report:
    with _undisturbed(), _uncompiled(), ConfinedThread(Path.cwd(), source) as thread:
        try:
            thread.run(partial(torch.set_num_threads, 1))  # tiny models are slower on several
            report = Report(**vars(thread.run(work)))
        except Exception as error:  # the checker reports the errors of the user's code, and raises none of them
            error.add_note("This is an internal error in attnspec. Please report it.")
            raise
    _cite_cells(report)
    return report


def _words(given: Iterable[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def _checked(subject: object, definition: type | FunctionType, options: Options) -> Result:
    """On a new thread, torch's modes are the default ones, whichever the caller is in."""
    with quietly():
        return check_inventory(definition.__name__, inventory_around(subject), options)


def _checked_target(target: str, options: Options) -> Result:
    try:
        return check_or_explain(target, options)
    except LoadError as error:
        return Result.unchecked(target, options, str(error))


@contextmanager
def monitor(*, strict: bool = False, select: Iterable[str] = ()) -> Iterator[Report]:
    """Check the first steps of the training or decoding in a `with` block. The report is filled when the block ends.

    Weights, gradients and random streams end as they would without it.
    """
    from attnspec.running import Monitor

    watch = Monitor(Options(strict, selection(_words(select))))
    report = Report("the monitored block", strict, reason="The block has not ended yet.")
    try:
        with watch.watching():
            yield report
    finally:
        with _undisturbed(), _uncompiled(), ConfinedThread(Path.cwd(), Path.cwd()) as thread:
            vars(report).update(vars(thread.run(partial(watch.result, report.target))))
        _cite_cells(report)


def _cite_cells(report: Report) -> None:
    """Jupyter names a cell's code after a temporary file. Its user knows it as `In[3]`."""
    shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
    if not shell:
        return
    stages = (stage for table in report.shapes for stage in table.stages)
    places: list[Finding | Stage | Stretch | Counterpart] = [*report.findings, *stages, *report.not_run]
    places += [*report.not_covered, *(finding.counterpart for finding in report.findings if finding.counterpart)]
    for place in places:
        if place.file and (label := shell.compile.format_code_name(os.path.abspath(place.file))):
            place.file = label[1]


@contextmanager
def _undisturbed() -> Iterator[None]:
    threads, states = torch.get_num_threads(), (random.getstate(), np.random.get_state())
    _start_autograd()
    try:
        # NumPy's threads would spin between the oracle's small products, and take the cores from the work.
        with torch.random.fork_rng(devices=[]), threadpool_limits(1, "blas"), redirect_stdout(_Hushed(sys.stdout)):
            yield
    finally:
        torch.set_num_threads(threads)
        random.setstate(states[0])
        np.random.set_state(states[1])


@contextmanager
def _uncompiled() -> Iterator[None]:
    """The compiler's cache and its pool of workers are the session's, and confined code must use neither."""
    has_compiled = "torch._dynamo" in sys.modules  # importing it takes seconds
    with torch.compiler.set_stance("force_eager") if has_compiled else nullcontext():
        yield


def _start_autograd() -> None:
    """The first backward pass starts a lasting thread for each GPU. Started by the check, those would stay confined."""
    with torch.inference_mode(False), torch.enable_grad():
        torch.ones((), device="cpu", requires_grad=True).neg().backward()


class _Hushed:
    """A stream that drops what confined threads print."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        return len(text) if self._stream is None or is_confined() else self._stream.write(text)

    def flush(self) -> None:
        if self._stream is not None:
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
