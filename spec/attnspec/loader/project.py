"""The user's modules for one target: each loaded once, under a name that nothing else has, and all dropped after."""

import ast
import itertools
import linecache
import re
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from attnspec.loader import syntax
from attnspec.loader.absent import Absent, LoadError, one_line
from attnspec.loader.guard import under, watch_files
from attnspec.loader.runner import Runner
from attnspec.loader.scope import Scope
from attnspec.loader.search import project_folder, roots_of
from attnspec.loader.sources import MAX_NOTEBOOK_BYTES, Source, is_notebook, read, shown

_serial = itertools.count(1)


class Project:
    def __init__(self) -> None:
        watch_files()
        self.sys_path = sys.path[:]
        self._modules: dict[Path, ModuleType] = {}
        self._runners: dict[ModuleType, Runner] = {}
        self._names: set[str] = set()
        self._asked: set[str] = set()
        self._lines_before: dict[str, Any] = {}
        self._unreadable: dict[str, str] = {}

    def close(self) -> None:
        for name in self._names:
            sys.modules.pop(name, None)
        for filename, entry in self._lines_before.items():
            linecache.cache.pop(filename, None)
            if entry:
                linecache.cache[filename] = entry
        sys.path[:] = self.sys_path

    def owns(self, module_name: str) -> bool:
        return module_name in self._names

    def loaded(self, path: Path) -> ModuleType | None:
        return self._modules.get(path.resolve())

    def entry(self, path: Path, asks: Iterable[str] = ()) -> ModuleType:
        """A file that the user named, or might run as a script."""
        module = self.module(path, roots_of(path), asks)
        if module in self._runners:
            self._runners[module].run_main()
        return module

    def module(self, path: Path, roots: list[Path], asks: Iterable[str]) -> ModuleType:
        """`asks` are the names that the importer may look up, in this module or through it in any other."""
        path = path.resolve()
        with under(None):
            self._ask(set(asks) - self._asked)
            if path not in self._modules:
                self._load(path, roots)
        return self._modules[path]

    def _ask(self, names: set[str]) -> None:
        self._asked |= names
        arrived: dict[Absent, object] = {}
        for runner in list(self._runners.values()) if names else ():
            arrived |= runner.want(names)
        for module in self._modules.values() if arrived else ():  # `from settings import *` made copies
            stand_ins = {name: value for name, value in vars(module).items() if isinstance(value, Absent)}
            vars(module).update({name: arrived.get(value, value) for name, value in stand_ins.items()})

    def reached(self, entries: list[ModuleType]) -> list[ModuleType]:
        """The entries and what they import, without folders that have no `__init__.py`."""
        modules = list(entries)
        for module in modules:
            modules += [new for new in vars(module)["__builtins__"].imported if new not in modules]
        return [module for module in modules if Path(str(module.__file__)).exists()]

    def broken(self) -> dict[str, str]:
        return self._unreadable | {
            name: why for runner in self._runners.values() for name, why in runner.broken.items()
        }

    def _read(self, path: Path) -> Source:
        if path.stem == "__init__" and not path.exists():
            return Source(path, "", ast.Module([], []))
        try:
            return read(path)
        except LoadError as error:
            if may_hold_parts(path):
                self._unreadable[shown(path)] = str(error)
            raise

    def _load(self, path: Path, roots: list[Path]) -> None:
        source = self._read(path)
        stem = path.parent.name if path.stem == "__init__" else path.stem
        module = ModuleType(re.sub(r"\W|^(?=\d)", "_", stem) + f"__{next(_serial)}", ast.get_docstring(source.tree))
        module.__file__ = str(path)
        scope = Scope(self, module, source, roots)
        self._modules[path] = sys.modules[module.__name__] = module
        self._names.add(module.__name__)
        self._lines_before[str(path)] = linecache.cache.get(str(path))
        lines = [f"{line}\n" for line in source.text.split("\n")]
        linecache.cache[str(path)] = (len(source.text), None, lines, str(path))
        if syntax.is_adapter(source.text, source.tree):
            _run_whole(source, scope)
            return
        runner = self._runners[module] = Runner(source, scope, project_folder(path))
        runner.want(self._asked)
        runner.run()
        _hide_superseded(source.tree, runner.classes, lines)


def may_hold_parts(path: Path) -> bool:
    """From the bytes, so that it can be told of a file that does not parse."""
    try:
        with path.open(encoding="latin-1") as file:
            text = file.read(MAX_NOTEBOOK_BYTES).replace("\0", "")
    except OSError:
        return True
    return bool(syntax.PART.search(re.sub(r'\\n|^\s*"', "\n", text, flags=re.M) if is_notebook(path) else text))


def _run_whole(source: Source, scope: Scope) -> None:
    try:
        with scope.taking_paths():
            exec(compile(source.tree, str(source.path), "exec", dont_inherit=True), scope.globals)
    except (Exception, SystemExit) as error:
        lines = [line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_globals is scope.globals]
        where = source.where(lines[-1] if lines else getattr(error, "lineno", 1))
        raise LoadError(f"the adapter stopped at {where}: {one_line(error)}") from error


def _hide_superseded(tree: ast.Module, current: dict[str, ast.ClassDef], lines: list[str]) -> None:
    """Before Python 3.13, inspect.getsource takes the first class of a name, so the others are renamed for it."""
    for node in syntax.in_scope(tree):
        if isinstance(node, ast.ClassDef) and node.name in current and node.lineno < current[node.name].lineno:
            lines[node.lineno - 1] = re.sub(r"(class\s+\w+)", r"\1_", lines[node.lineno - 1], count=1)
