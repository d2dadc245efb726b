"""Load a user's definitions."""

import runpy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import ModuleType


class LoadError(Exception):
    """The target cannot be read. The text names the cause and what to do."""


@dataclass(frozen=True)
class Absent:
    """Stands in a module's globals for a name whose statement was not run, or whose package is missing."""

    name: str
    reason: str


@dataclass
class Program:
    entries: list[ModuleType]  # what the target names: one module, or a folder's model files
    modules: list[ModuleType]  # the entries and the project's own modules that they import
    name: str | None = None  # Class, in `model.py:Class(arguments)`
    arguments: str | None = None  # the text between those parentheses
    broken: dict[str, str] = field(default_factory=dict)  # classes and files that could not be defined, and why


def load(path: str) -> ModuleType:
    module = ModuleType("target")
    vars(module).update(runpy.run_path(path))
    return module


@contextmanager
def opened(target: str) -> Iterator[Program]:
    module = load(target)
    yield Program([module], [module])


def cite(filename: str, line: int) -> tuple[str, int | None, int]:
    """A traceback's file and line as a report gives them: the path, the notebook cell if any, and the line."""
    return filename, None, line
