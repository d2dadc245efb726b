"""`attnspec.check`: the verdict on a class or an instance, in the running Python or notebook."""

import io
import os
import random
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from types import FunctionType, ModuleType

import numpy as np
import torch

from attnspec.bind.program import Binder
from attnspec.checker import check_subject, quietly
from attnspec.loader import Program
from attnspec.report.text import verdict
from attnspec.result import Finding, Options, Result, Stage
from attnspec.settings import selection
from attnspec.subject import joined


class Report(Result):
    """A result that shows itself: as text, and in a notebook as HTML."""

    def __repr__(self) -> str:
        return verdict(self)

    def _repr_html_(self) -> str:
        from attnspec.report.html import fragment

        return fragment(self)


def check(subject: object, *, strict: bool = False, select: Iterable[str] = ()) -> Report:
    """Check a class, an attention function, or a copy of an instance. Its weights and mode, and the seeds, stay."""
    if not isinstance(subject, type | FunctionType | torch.nn.Module):
        raise TypeError(f"check takes a class, a function or a torch module, not {type(subject).__name__}")
    definition = subject if isinstance(subject, type | FunctionType) else type(subject)
    home = _home(definition)
    options = Options(strict, selection([select] if isinstance(select, str) else list(select)))
    with _undisturbed():
        binder = Binder(Program([home], [home]))
        binder.scope["instance"] = subject
        binder.bind_value(definition.__name__, subject, "instance")
        observed = joined(offer.subject(options) for offer in binder.offers())
        report = Report(**vars(check_subject(definition.__name__, observed, options)))
    _cite_cells(report)
    return report


def _cite_cells(report: Report) -> None:
    """Jupyter names a cell's code after a temporary file. Its user knows it as `In[3]`."""
    shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
    if not shell:
        return
    places: list[Finding | Stage] = [*report.findings, *(stage for table in report.shapes for stage in table.stages)]
    for place in places:
        if place.file and (label := shell.compile.format_code_name(os.path.abspath(place.file))):
            place.file = label[1]


def _home(definition: type | FunctionType) -> ModuleType:
    return sys.modules.get(definition.__module__) or ModuleType(definition.__module__)


@contextmanager
def _undisturbed() -> Iterator[None]:
    threads, states = torch.get_num_threads(), (random.getstate(), np.random.get_state())
    torch.set_num_threads(1)  # tiny models are slower on several
    try:
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False), quietly(), redirect_stdout(io.StringIO()):
            yield
    finally:
        torch.set_num_threads(threads)
        random.setstate(states[0])
        np.random.set_state(states[1])
