"""The user's modules for one target: each loaded once, under a name that nothing else has, and all dropped after."""

import ast
import itertools
import linecache
import re
import sys
import traceback
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from attnspec.loader import syntax
from attnspec.loader.absent import Absent
from attnspec.loader.errors import LoadError, Unparsable, one_line, our_code
from attnspec.loader.import_paths import Layout, layout_of
from attnspec.loader.project_folder import project_folder
from attnspec.loader.runner import Runner, with_late_values
from attnspec.loader.scope import Scope, scope_of
from attnspec.loader.sources import Source, read, shown, writer_of
from attnspec.loader.unparsed import may_hold_parts
from attnspec.loader.work_guard import under, watch_files

_serial = itertools.count(1)


class Project:
    def __init__(self) -> None:
        watch_files()
        self.sys_path = sys.path[:]
        self._modules: dict[Path, ModuleType] = {}
        self._runners: dict[ModuleType, Runner] = {}
        self._names: set[str] = set()
        self._wanted: set[str] = set()
        self._lines_before: dict[str, Any] = {}
        self._unreadable: dict[Path, str] = {}
        self._unparsable: set[Path] = set()
        self.folder_of = cache(project_folder)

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

    def layout_of(self, path: Path) -> Layout:
        script = writer_of(path) or path
        return layout_of(script, self.folder_of(script))

    def entry(self, path: Path, wanted: Iterable[str] = ()) -> ModuleType:
        """A file that the user named, or might run as a script. Imports also start from the links on the way to it."""
        layout = self.layout_of(path.resolve())
        if path != path.resolve():
            layout.roots += [root for root in self.layout_of(path).roots if root not in layout.roots]
        return self._script(path, layout, wanted)

    def entries(self, path: Path, wanted: Iterable[str]) -> list[ModuleType]:
        """That file; and if it is a notebook, those that it writes and that may hold a part."""
        entry = self.entry(path, wanted)
        scope = scope_of(entry)
        written = [each for each in scope.source.written.values() if each.lost.parts or syntax.PART.search(each.text)]
        return [entry, *(self._script(source.path, scope.layout, wanted) for source in written)]

    def _script(self, path: Path, layout: Layout, wanted: Iterable[str]) -> ModuleType:
        module = self.module(path, layout, wanted)
        if module in self._runners:
            with our_code():
                self._runners[module].run_main()
        return module

    def module(self, path: Path, layout: Layout, wanted: Iterable[str]) -> ModuleType:
        """`wanted` holds the names that the importer may look up, in this module or through it in any other."""
        path = layout.written[path].path if path in layout.written else path.resolve()
        with under(None), our_code():
            self._provide(set(wanted) - self._wanted)
            if path not in self._modules:
                self._load(path, layout)
        return self._modules[path]

    def _provide(self, names: set[str]) -> None:
        """Have the loaded modules compute what they skipped, if it is among these names."""
        if not names:
            return
        self._wanted |= names
        late: dict[Absent, object] = {}
        for runner in list(self._runners.values()):
            late |= runner.provide(names)
        if late:  # `from settings import *` made copies of the stand-ins
            for module in self._modules.values():
                vars(module).update(with_late_values(vars(module), late))

    def reached(self, entries: list[ModuleType]) -> list[ModuleType]:
        """The entries and what they import, without folders that have no `__init__.py`."""
        modules = list(entries)
        for module in modules:
            modules += [new for new in scope_of(module).imported if new not in modules]
        return [module for module in modules if scope_of(module).source.text or Path(str(module.__file__)).exists()]

    def broken(self) -> dict[str, str]:
        files = {shown(path): why for path, why in self._unreadable.items() if may_hold_parts(path)}
        return files | {name: why for runner in self._runners.values() for name, why in runner.broken.items()}

    def has_unparsable_code(self) -> bool:
        """A file that it tried to load, or a notebook's cell that may hold a part."""
        sources = (scope_of(module).source for module in self._modules.values())
        return bool(self._unparsable) or any(source.lost.has_unparsable_part for source in sources)

    def why_unreadable(self, path: Path) -> str | None:
        return self._unreadable.get(path.resolve())

    def _read(self, path: Path, layout: Layout) -> Source:
        if written := next((source for source in layout.written.values() if source.path == path), None):
            return written
        if path.stem == "__init__" and not path.exists() and not writer_of(path):
            return Source(path, "", ast.Module([], []))
        try:
            return read(path)
        except LoadError as error:
            self._unreadable[path] = str(error)
            if isinstance(error, Unparsable):
                self._unparsable.add(path)
            raise

    def _load(self, path: Path, layout: Layout) -> None:
        source = self._read(path, layout)
        stem = path.parent.name if path.stem == "__init__" else path.stem
        module = ModuleType(re.sub(r"\W|^(?=\d)", "_", stem) + f"__{next(_serial)}", ast.get_docstring(source.tree))
        module.__file__ = str(path)
        scope = Scope(self, module, source, layout)
        self._modules[path] = sys.modules[module.__name__] = module
        self._names.add(module.__name__)
        self._lines_before[str(path)] = linecache.cache.get(str(path))
        lines = [f"{line}\n" for line in source.text.split("\n")]
        linecache.cache[str(path)] = (len(source.text), None, lines, str(path))
        if syntax.is_adapter(source.text, source.tree):
            _run_adapter(source, scope)
            return
        folder = layout.folder if path.is_relative_to(layout.folder) else self.folder_of(path)
        runner = self._runners[module] = Runner(scope, folder)
        runner.provide(self._wanted)
        runner.run()
        _hide_superseded(source.tree, runner.classes, lines)


def _run_adapter(source: Source, scope: Scope) -> None:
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
