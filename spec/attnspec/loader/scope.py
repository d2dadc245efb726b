"""The builtins of one user module: its imports find the project's files first, and its names may come late."""

import builtins
import importlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property, partial
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, Protocol

from attnspec.loader.absent import Absent
from attnspec.loader.errors import our_code
from attnspec.loader.import_paths import Layout, enclosing_package, locate
from attnspec.loader.ipython import SHELL, shell
from attnspec.loader.modules import file_at, in_site_packages
from attnspec.loader.sources import Source, home
from attnspec.loader.syntax import binds, names_used_from_imports
from attnspec.loader.work_guard import before_import, under


class Modules(Protocol):
    """What a scope needs of its project."""

    sys_path: list[str]  # as it was before the user's code ran

    def owns(self, module_name: str) -> bool: ...
    def module(self, path: Path, layout: Layout, wanted: Iterable[str]) -> ModuleType: ...
    def entry(self, path: Path, wanted: Iterable[str]) -> ModuleType: ...


class Scope(dict[str, Any]):
    """Python looks here for any name that the module's globals lack, which is when a deferred import happens."""

    def __init__(self, project: Modules, module: ModuleType, source: Source, layout: Layout) -> None:
        super().__init__(vars(builtins), __import__=self._import, open=self._open)
        self[SHELL] = shell
        self.project, self.globals, self.source, self.layout = project, vars(module), source, layout
        self.path, self.roots = source.stands_for or source.path, layout.roots
        layout.written |= source.written
        self._locate = cache(partial(locate, importer=self.path, project=layout.folder))
        self.imported: list[ModuleType] = []  # the project's own
        self.deferred: dict[str, Callable[[], object]] = {}  # how to get each name that waits for its first use
        self.stars: list[Absent] = []  # `from missing import *` may have been the source of any name
        self.run_ahead: Callable[[str], None] = lambda name: None  # runs the later statement that defines a name
        self.globals.update(__builtins__=self, __getattr__=self._attribute)

    @cached_property
    def wanted(self) -> set[str]:
        """The names that the modules which this one imports must provide."""
        return names_used_from_imports(self.source.tree)

    def __missing__(self, name: str) -> Any:
        if self.source.is_notebook and name not in self.deferred:
            self.run_ahead(name)
        if name in self.globals:
            return self.globals[name]
        if name in self.deferred:
            self.globals[name] = self.deferred[name]()
            del self.deferred[name]
            return self.globals[name]
        if written := self._written_with(name):
            return getattr(written, name)
        if self.stars:
            return self.stars[-1].renamed(name)
        raise KeyError(name)

    def _attribute(self, name: str) -> Any:
        """The module's `__getattr__`."""
        if not name.startswith("__"):
            if name not in self.deferred:
                self.run_ahead(name)
            if name in self.globals or name in self.deferred or self._written_with(name):
                return self.__missing__(name)
            if self.path.stem == "__init__" and (child := self._file_at(self.path.parent / name)):
                return self._module(child)
        raise AttributeError(f"{self.path.name} defines no {name!r}")

    def _written_with(self, name: str) -> ModuleType | None:
        """A notebook also offers the names of the files that it writes."""
        written = self.source.written if self.source.is_notebook else {}
        paths = [path for path, source in written.items() if name in binds(source.tree)]
        return self._module(paths[-1]) if paths else None

    def _file_at(self, stem: Path) -> Path | None:
        return self.layout.written_at(stem) or file_at(stem)

    def _open(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        """Read relative paths from wherever in the project the user would have run the script."""
        if isinstance(file, str | Path) and set(mode) <= set("rbt") and not _is_in_scratch(file):
            file = next((root / file for root in self.roots if (root / file).is_file()), file)
        return open(file, mode, *args, **kwargs)

    def is_projects(self, name: str) -> bool:
        """Whether the name holds one of the project's modules, classes or functions."""
        value = self.globals.get(name)
        if not isinstance(value, ModuleType | type | FunctionType):
            return False
        return self.project.owns(value.__name__ if isinstance(value, ModuleType) else value.__module__)

    def is_library(self, name: str) -> bool:
        """Whether the name holds something of an installed package's, or waits to."""
        if name not in self.globals:
            return name in self.deferred
        value = self.globals[name]
        library = isinstance(value, ModuleType | type | FunctionType) or value is os.environ
        return library and not self.is_projects(name)

    @contextmanager
    def taking_paths(self) -> Iterator[None]:
        """What the block adds to sys.path serves the user's imports, and never ours."""
        before = sys.path[:]
        try:
            yield
        finally:
            self._take_paths(before)
            sys.path[:] = [*before, *(entry for entry in sys.path if entry not in before and _is_installed(entry))]

    def _take_paths(self, known: Sequence[str]) -> None:
        for entry in sys.path:
            if isinstance(entry, str | Path) and entry not in known and not _is_installed(entry):
                folder = (self.path.parent / entry).resolve()
                if folder not in self.roots:
                    self.roots.insert(1, folder)

    def _module(self, path: Path) -> ModuleType:
        return self.adopt(self.project.module(path, self.layout, self.wanted))

    def adopt(self, module: ModuleType) -> ModuleType:
        """Count it among the modules that this one imports."""
        if module not in self.imported:
            self.imported.append(module)
        return module

    @our_code()
    def find(self, name: str, level: int) -> Path | None:
        """The project's file for an import, or None if it has none. A relative import must have one."""
        if not level:
            self._take_paths(self.project.sys_path)
            written = (self.layout.written_at(root.joinpath(*name.split("."))) for root in self.roots)
            return next(filter(None, written), None) or self._locate(name, tuple(self.roots))
        base = self.path.parents[min(level, len(self.path.parents)) - 1]
        if not name:
            return base / "__init__.py"
        if path := self._file_at(base.joinpath(*name.split("."))):
            return path
        raise ModuleNotFoundError(f"No module named {'.' * level + name!r}", name="." * level + name)

    def file_for(self, name: str, level: int) -> Path | None:
        """As `find`, with None for a relative import too."""
        try:
            return self.find(name, level)
        except ModuleNotFoundError:
            return None

    def import_module(self, name: str, package: object = None) -> ModuleType:
        """As importlib's, with relative names taken from this file."""
        bare = name.lstrip(".")
        if path := self.find(bare, len(name) - len(bare)):
            return self._module(path)
        before_import(name)
        with under(None):
            return importlib.import_module(name)

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = None, level: int = 0
    ) -> ModuleType:
        if fromlist == []:  # only C code passes a list, when it imports for its own use
            return builtins.__import__(name)
        path = None if level else enclosing_package(name, fromlist or (), self.path)
        if path := path or self.find(name, level):
            module = self._module(path)
            if fromlist or "." not in name:
                return module
            # `import a.b` gives `a`, which finds `b` when asked.
            stem = path.parent if path.stem == "__init__" else path
            return self._module(stem.parents[name.count(".") - 1] / "__init__.py")
        before_import(name)
        with under(None):
            module = builtins.__import__(name, None, None, fromlist or ())
        if module is importlib:
            module = ModuleType("importlib")
            vars(module).update(import_module=self.import_module, __getattr__=partial(getattr, importlib))
        return module


def scope_of(module: ModuleType) -> Scope:
    """For one of the project's modules."""
    scope: Scope = vars(module)["__builtins__"]
    return scope


def _is_installed(entry: object) -> bool:
    """Some packages put their vendored code on sys.path."""
    return in_site_packages(str(entry))


def _is_in_scratch(file: str | Path) -> bool:
    """Whether it is in a scratch working directory, where the code itself may have put it."""
    return Path.cwd() != home() and os.path.exists(file)
