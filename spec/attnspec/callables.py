"""The plain callables that an adapter offers: where one is defined, and what to make of an error that it raises."""

import dis
import sys
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from types import TracebackType
from typing import Any, TypeVar

from attnspec.errors import describe
from attnspec.result import Component, Options
from attnspec.rules import Unchecked
from attnspec.subject import Offer, Part, Place, Subject

T = TypeVar("T")


@dataclass
class Parts(Offer):
    """An offer whose parts are the same under any options."""

    parts: list[tuple[str, Part]]

    def subject(self, options: Options) -> Subject:
        # Only pytest runs a learner, so the report of `attnspec check` must not list one as checked.
        listed = [Component(part.place.component, kind, True) for kind, part in self.parts if kind != "learner"]
        return Subject(listed, list(self.parts))


def offered_at(function: Callable[..., Any], role: str) -> Place:
    """Where the function that an adapter gives as `role=` is defined."""
    if not callable(function):
        raise TypeError(f"{role}={function!r}, but should be a function")
    return Place.of(function, role)


def call(signature: str, function: Callable[[], T]) -> T:
    """Run a user's callable. If it raises, the adapter may be at fault as well as the code: that is no verdict."""
    try:
        return function()
    except Exception as error:
        entry = _last_of_the_users(error)
        where = f" at {entry.tb_frame.f_code.co_filename}:{entry.tb_lineno}" if entry else ""
        raise Unchecked(f"{type(error).__name__}{where}: {error}. The adapter should give {signature}.") from error


@dataclass(frozen=True)
class Failure:
    """Why there is no answer. In doubt, the code may be declining the input, or the adapter may be calling it amiss."""

    text: str
    place: Place
    in_doubt: bool = True

    def __str__(self) -> str:
        return f"{self.text} ({self.place.file}:{self.place.line})" if self.place.file else self.text


def failure_of(error: BaseException, place: Place) -> Failure:
    """`place` is that of the function which was called."""
    text, entry = f"raises {describe(error)}", _last_of_the_users(error, place.file)
    if entry is None:
        return Failure(text, place)
    code = entry.tb_frame.f_code
    is_raise_statement = dis.opname[code.co_code[entry.tb_lasti]] == "RAISE_VARARGS"
    is_deliberate = is_raise_statement or isinstance(error, AssertionError | NotImplementedError)
    is_the_machines = isinstance(error, ImportError | MemoryError | OSError | SystemExit) or _is_out_of_memory(error)
    return Failure(text, replace(place, file=code.co_filename, line=entry.tb_lineno), is_deliberate or is_the_machines)


def _last_of_the_users(error: BaseException, their_file: str | None = None) -> TracebackType | None:
    """The innermost entry of the traceback that is in the user's code. `their_file` counts even if it is installed."""
    last, entry = None, error.__traceback__
    while entry is not None:
        file = entry.tb_frame.f_code.co_filename
        if file == their_file or not _is_installed(file):
            last = entry
        entry = entry.tb_next
    return last


def _is_installed(file: str) -> bool:
    path = Path(file)
    if file.startswith("<frozen") or {"site-packages", "dist-packages"} & set(path.parts):
        return True
    return path.is_relative_to(Path(__file__).parent) or path.is_relative_to(sysconfig.get_path("stdlib"))


def _is_out_of_memory(error: BaseException) -> bool:
    """On a GPU. Callables that do not use torch are checked without it."""
    return "torch" in sys.modules and isinstance(error, sys.modules["torch"].OutOfMemoryError)
