"""Load a user's definitions without running their script. Importing this does not import torch."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import reduce
from importlib import import_module
from pathlib import Path
from types import ModuleType

from attnspec.loader import syntax
from attnspec.loader.absent import Absent, AbsentError, LoadError, one_line
from attnspec.loader.neighbours import Neighbours
from attnspec.loader.project import Project, may_hold_parts
from attnspec.loader.scope import Scope
from attnspec.loader.search import file_at, origin_of, sources_in
from attnspec.loader.sources import Source, cite, home, read, shown
from attnspec.loader.targets import expand, find

__all__ = [
    "Absent",
    "AbsentError",
    "LoadError",
    "Neighbours",
    "Program",
    "Source",
    "cite",
    "expand",
    "find",
    "load",
    "opened",
    "path_of",
    "syntax",
]

_open: list[Project] = []


@dataclass
class Program:
    entries: list[ModuleType]  # what the target names: one module, or a folder's model files
    modules: list[ModuleType]  # the entries and the project's own modules that they import
    name: str | None = None  # Class, in `model.py:Class(arguments)`
    arguments: str | None = None  # the text between those parentheses
    broken: dict[str, str] = field(default_factory=dict)  # classes and files that could not be defined, and why
    neighbours: Neighbours | None = None
    notes: list[str] = field(default_factory=list)  # what was passed over, and cannot have held a part


@contextmanager
def opened(target: str) -> Iterator[Program]:
    """Load a target afresh. Its modules, and their source lines in linecache, last as long as the block."""
    place, name, arguments = find(target)
    with closing(Project()) as project:
        _open.append(project)
        try:
            if isinstance(place, str):
                entries = [_installed(place)]
                program = Program(entries, list(entries), name, arguments)
            else:
                asks = re.findall(r"\w+", f"{name or ''} {arguments or ''}")
                entries = _folder(project, place, asks) if place.is_dir() else [project.entry(place, asks)]
                neighbours = Neighbours(project, Path(str(entries[0].__file__)))
                program = Program(entries, project.reached(entries), name, arguments, project.broken(), neighbours)
            if name:
                _require(program, name, target)
            yield program
        finally:
            _open.remove(project)


def load(path: str | os.PathLike[str]) -> ModuleType:
    """The definitions in a file or notebook, without running its script.

    The path is taken from the calling file's folder, or else from the working directory.
    """
    caller = sys._getframe(1)
    folders = [home() / Path(caller.f_globals.get("__file__", "")).parent, home()]
    places = [folder / os.path.expanduser(path) for folder in folders]
    file = next((found for place in places if (found := place if place.is_file() else file_at(place))), None)
    if file is None:
        if isinstance(path, str) and isinstance(module := find(path)[0], str):
            return _installed(module)
        raise LoadError(f"there is no file named {path}.")
    if isinstance(scope := caller.f_builtins, Scope):
        return scope.adopt(scope.project.entry(file.resolve(), scope.asks))
    return (_open[-1] if _open else Project()).entry(file.resolve())


def path_of(module: ModuleType) -> str:
    """What to give `load` to get this module again."""
    if isinstance(vars(module).get("__builtins__"), Scope):
        return Path(shown(Path(str(module.__file__)))).as_posix()
    return module.__name__


def _installed(name: str) -> ModuleType:
    cached = sys.dont_write_bytecode
    sys.dont_write_bytecode = cached or "-packages" not in (origin_of(name.partition(".")[0]) or "")  # an editable one
    try:
        return import_module(name)
    except (Exception, SystemExit) as error:
        raise LoadError(f"importing {name} failed with {one_line(error)}") from error
    finally:
        sys.dont_write_bytecode = cached


def _folder(project: Project, folder: Path, asks: list[str]) -> list[ModuleType]:
    entries = []
    for path in filter(may_hold_parts, sources_in(folder)):
        with suppress(LoadError):  # the project has noted it as broken
            if not _is_adapter(path):
                entries.append(project.entry(path.resolve(), asks))
    if not entries:
        reasons = project.broken().values()
        raise LoadError(
            " ".join(reasons) or f"no file in {shown(folder)} defines a torch module or attention function."
        )
    return list(dict.fromkeys(entries))


def _is_adapter(path: Path) -> bool:
    try:
        return b"attnspec" in path.read_bytes() and syntax.is_adapter((source := read(path)).text, source.tree)
    except (OSError, LoadError):
        return False


def _require(program: Program, name: str, target: str) -> None:
    """Raise unless an entry defines the name, and keep one entry for each thing of that name."""
    holders: dict[int, ModuleType] = {}
    for entry in program.entries:
        with suppress(AttributeError):
            try:
                found: object = reduce(getattr, name.split("."), entry)
            except AbsentError as error:
                found = error.absent
            if isinstance(found, Absent):
                raise LoadError(f"{name} could not be defined: {found.reason}.")
            holders.setdefault(id(found), entry)
    if not holders:
        classes = {
            key: None
            for entry in program.entries
            for key, value in vars(entry).items()
            if isinstance(value, type) and (hasattr(value, "forward") or value.__module__ == entry.__name__)
        }
        listed = f"Its classes are {', '.join(classes)}." if classes else "It has no classes."
        raise LoadError(f"{target.partition(f':{name}')[0]} defines no {name}. {listed}")
    program.entries = list(holders.values())
