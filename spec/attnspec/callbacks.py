"""Offers made of plain callables, and how a clause calls one."""

import inspect
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from attnspec.result import Component, Options
from attnspec.rules import Unchecked
from attnspec.subject import Offer, Part, Place, Subject


@dataclass
class Parts(Offer):
    parts: list[tuple[str, Part]]

    def subject(self, options: Options) -> Subject:
        # Only pytest runs a learner, so the report of `attnspec check` must not list one as checked.
        listed = [Component(part.place.component, kind, True) for kind, part in self.parts if kind != "learner"]
        return Subject(listed, list(self.parts))


def place_of(function: Callable[..., Any], role: str) -> Place:
    """Where a callable is defined. One without a name of its own goes by its role."""
    if not callable(function):
        raise TypeError(f"{role}={function!r}, but should be a function")
    function = inspect.unwrap(getattr(function, "func", function))
    name = getattr(function, "__name__", type(function).__name__)
    body = function.__init__ if inspect.isclass(function) else getattr(function, "forward", function)
    code = getattr(body, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return Place(name if name.isidentifier() else role, *((code.co_filename, code.co_firstlineno) if code else ()))


def call(signature: str, function: Callable[[], Any]) -> Any:
    """Run a user's callable. If it raises, the adapter may be at fault as well as the code: that is no verdict."""
    try:
        return function()
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if not _is_library(frame.filename)]
        where = f" at {theirs[-1].filename}:{theirs[-1].lineno}" if theirs else ""
        raise Unchecked(f"{type(error).__name__}{where}: {error}. The adapter should give {signature}.") from error


def _is_library(filename: str) -> bool:
    path = filename.replace("\\", "/")
    return any(
        folder in path
        for folder in ("/attnspec/loops/", "/attnspec/callbacks.py", "/site-packages/", "/dist-packages/")
    )
