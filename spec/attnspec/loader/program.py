"""Open a target: its modules, and what could not be loaded."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import reduce
from importlib import import_module
from pathlib import Path
from types import ModuleType

from attnspec.loader import syntax
from attnspec.loader.absent import Absent, AbsentError
from attnspec.loader.bad_imports import bad_imports
from attnspec.loader.errors import LoadError, NothingToLoad, Unparsable, one_line
from attnspec.loader.folders import Listing
from attnspec.loader.import_statements import what_is_missing
from attnspec.loader.modules import file_at, is_installed
from attnspec.loader.neighbours import Neighbours
from attnspec.loader.project import Project
from attnspec.loader.project_folder import project_folder
from attnspec.loader.saved_models import code_beside, saved_config
from attnspec.loader.scope import Scope, scope_of
from attnspec.loader.sources import home, read, shown, writer_of
from attnspec.loader.targets import find
from attnspec.loader.unparsed import may_hold_parts

_open: list[Project] = []  # those of the `opened` blocks that are running


@dataclass
class Program:
    entries: list[ModuleType]  # what the target names: one module, or a folder's model files
    modules: list[ModuleType]  # the entries and the project's own modules that they import
    name: str | None = None  # Class, in `model.py:Class(arguments)`
    arguments: str | None = None  # the text between those parentheses
    broken: dict[str, str] = field(default_factory=dict)  # classes and files that could not be defined, and why
    neighbours: Neighbours | None = None
    notes: list[str] = field(default_factory=list)  # what was passed over, and cannot have held a part
    has_unparsable_code: bool = False
    saved: Path | None = None  # the config.json, if the target is a saved Hugging Face model


@contextmanager
def opened(target: str) -> Iterator[Program]:
    """Load a target afresh. Its modules, and their source lines in linecache, last as long as the block."""
    place, name, arguments = find(target)
    with closing(Project()) as project:
        _open.append(project)
        try:
            if isinstance(place, str):
                library = _installed(place)
                program = Program([library], [library])
            elif not name and (config := saved_config(place)):
                library = _installed("transformers")
                program = Program([library], [library], broken=code_beside(place), saved=config)
            elif place.suffix == ".json":
                raise LoadError(f"{shown(place)} should be JSON with a `model_type`, and takes no `:Name`.")
            else:
                program = _program(project, place, re.findall(r"\w+", f"{name or ''} {arguments or ''}"))
            program.name, program.arguments = name, arguments
            if name:
                _keep_entries_that_define(program, name, target)
            yield program
        finally:
            _open.remove(project)


def load(path: str | os.PathLike[str]) -> ModuleType:
    """The definitions in a file or notebook, without running its script.

    The path is taken from the calling file's folder, from those above it in its project, or else from the working
    directory. A module's name is found as a target is.
    """
    caller = sys._getframe(1)
    found = _named_by(caller.f_globals.get("__file__"), path)
    if isinstance(found, str):
        return _installed(found)
    if isinstance(scope := caller.f_builtins, Scope):
        return scope.adopt(scope.project.entry(found, scope.wanted))
    return (_open[-1] if _open else Project()).entry(found)


def _named_by(caller: str | None, path: str | os.PathLike[str]) -> Path | str:
    for folder in _starting_folders(caller):
        place = folder / os.path.expanduser(path)
        if place.is_file() or writer_of(place):
            return place.resolve()
        if file := file_at(place):
            return file.resolve()
    found = find(os.fspath(path))[0]
    return found / "__init__.py" if isinstance(found, Path) and found.is_dir() else found


def _starting_folders(caller: str | None) -> Iterator[Path]:
    if caller:
        file = home() / caller
        yield file.parent
        project = project_folder(file)
        yield from (folder for folder in file.parents[1:] if folder.is_relative_to(project))
    yield home()


def path_of(module: ModuleType) -> str:
    """What to give `load` to get this module again."""
    if isinstance(vars(module).get("__builtins__"), Scope):
        return Path(shown(Path(str(module.__file__)))).as_posix()
    return module.__name__


def _installed(name: str) -> ModuleType:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        missing = error.name or name
        advice = "" if is_installed(missing.partition(".")[0]) else " Install it."
        raise LoadError(f"importing {name} failed: it needs {what_is_missing(missing)}.{advice}") from error
    except (Exception, SystemExit) as error:
        raise LoadError(f"importing {name} failed with {one_line(error)}") from error


def _program(project: Project, place: Path, wanted: list[str]) -> Program:
    entries, notes = _folder(project, place, wanted) if place.is_dir() else (project.entries(place, wanted), [])
    neighbours = Neighbours(project, Path(str(entries[0].__file__)))
    program = Program(entries, project.reached(entries), broken=project.broken(), neighbours=neighbours, notes=notes)
    for scope in map(scope_of, program.modules):
        program.notes += scope.source.lost.notes
        for bad, where in bad_imports(project, scope):
            if bad.is_mistake:
                program.broken.setdefault(bad.name, f"{where} {bad.message}")
            else:
                program.notes.append(f"{where} {bad.message}")
    program.notes = list(dict.fromkeys(program.notes))
    program.has_unparsable_code = project.has_unparsable_code()
    return program


def _folder(project: Project, folder: Path, wanted: list[str]) -> tuple[list[ModuleType], list[str]]:
    """Its model files, and notes on what was passed over."""
    entries: list[ModuleType] = []
    listing = Listing.of(folder)
    for path in filter(may_hold_parts, listing.paths):
        with suppress(LoadError):  # the project has noted it as broken
            if not _is_adapter(path):
                entries += project.entries(path, wanted)
    if not entries:
        nothing = f"no file in {shown(folder)} defines a torch module or attention function."
        if not (broken := project.broken()):
            raise NothingToLoad(" ".join([nothing, *listing.notes]))
        error = Unparsable if project.has_unparsable_code() else LoadError
        raise error(" ".join([*broken.values(), *listing.notes]))
    return list(dict.fromkeys(entries)), listing.notes


def _is_adapter(path: Path) -> bool:
    try:
        return b"attnspec" in path.read_bytes() and syntax.is_adapter((source := read(path)).text, source.tree)
    except (OSError, LoadError):
        return False


def _keep_entries_that_define(program: Program, name: str, target: str) -> None:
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
        raise LoadError(
            f"{target.partition(f':{name}')[0]} defines no {name}. {_list_of_classes(program.entries, name)}"
        )
    program.entries = list(holders.values())


def _list_of_classes(entries: list[ModuleType], wanted: str) -> str:
    names = dict.fromkeys(
        name
        for entry in entries
        for name, value in vars(entry).items()
        if isinstance(value, type) and (hasattr(value, "forward") or value.__module__ == entry.__name__)
    )
    if not names and (near := get_close_matches(wanted, getattr(entries[0], "__all__", []))):  # it loads them on demand
        return f"The nearest names are {', '.join(near)}."
    return f"Its classes are {', '.join(names)}." if names else "It has no classes."
