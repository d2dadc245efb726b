"""The builtins of one user module: imports that find the project's files first and put off heavy packages."""

import ast
import builtins
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from attnspec.loader import syntax
from attnspec.loader.absent import HOOK, Absent, AbsentError, LoadError, missing_package, one_line
from attnspec.loader.guard import before_import, under
from attnspec.loader.search import file_at, is_installed, locate
from attnspec.loader.sources import home

if TYPE_CHECKING:
    from attnspec.loader.project import Project

_EAGER = {"torch", "torch.nn", "torch.nn.functional", "numpy", "dataclasses", "typing", "math"}


class Scope(dict[str, Any]):
    """Python looks here for any name that the module's globals lack, which is when a deferred import happens."""

    def __init__(self, project: "Project", module: ModuleType, path: Path, roots: list[Path]) -> None:
        super().__init__(vars(builtins), __import__=self._import, open=self._open)
        self.project, self.globals, self.path, self.roots = project, vars(module), path, roots
        self.imported: list[ModuleType] = []  # the project's own
        self.asks: set[str] = set()
        self.deferred: dict[str, Callable[[], object]] = {}
        self._stars: list[Absent] = []  # `from missing import *` may have been the source of any name
        self.globals.update(__builtins__=self, __getattr__=self._attribute)

    def __missing__(self, name: str) -> Any:
        if self.path.suffix == ".ipynb" and name not in self.deferred and HOOK in self:
            self[HOOK].run_ahead(name)
        if name in self.deferred and name not in self.globals:
            self.globals[name] = self.deferred[name]()
            del self.deferred[name]
        if name not in self.globals and self._stars:
            return Absent(name, self._stars[-1].reason, self._stars[-1].package)
        return self.globals[name]

    def _attribute(self, name: str) -> Any:
        if not name.startswith("__"):
            if name not in self.deferred and HOOK in self:
                self[HOOK].run_ahead(name)
            if name in self.globals or name in self.deferred:
                return self.__missing__(name)
            if self.path.stem == "__init__" and (child := file_at(self.path.parent / name)):
                return self._module(child)
        raise AttributeError(f"{self.path.name} defines no {name!r}")

    def _open(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        """Read relative paths from wherever in the project the user would have run the script."""
        if isinstance(file, str | Path) and set(mode) <= set("rbt") and not Path(file).exists():
            file = next((root / file for root in (*self.roots, home()) if (root / file).is_file()), file)
        return open(file, mode, *args, **kwargs)

    def is_projects(self, name: str) -> bool:
        """Whether the name holds one of the project's modules, classes or functions."""
        value = self.globals.get(name)
        if not isinstance(value, ModuleType | type | FunctionType):
            return False
        return self.project.owns(value.__name__ if isinstance(value, ModuleType) else value.__module__)

    def is_library(self, name: str) -> bool:
        if name not in self.globals:
            return name in self.deferred
        value = self.globals[name]
        library = isinstance(value, ModuleType | type | FunctionType) or value is sys.modules["os"].environ
        return library and not self.is_projects(name)

    @staticmethod
    def extends_path(node: ast.AST) -> bool:
        return ast.unparse(node).startswith("sys.path")

    @contextmanager
    def taking_paths(self) -> Iterator[None]:
        """What the block adds to sys.path serves the user's imports, and never ours."""
        before = sys.path[:]
        try:
            yield
        finally:
            self._take_paths(before)
            sys.path[:] = before

    def _take_paths(self, known: Sequence[str]) -> None:
        for entry in sys.path:
            if entry not in known and (folder := (self.path.parent / entry).resolve()) not in self.roots:
                self.roots.insert(1, folder)

    def _module(self, path: Path) -> ModuleType:
        module = self.project.module(path, self.roots, self.asks)
        self.imported.append(module)
        return module

    def _find(self, name: str, level: int) -> Path | None:
        if not level:
            self._take_paths(self.project.sys_path)
            return locate(name, self.roots, self.path)
        base = self.path.parents[min(level, len(self.path.parents)) - 1]
        if path := file_at(base.joinpath(*name.split("."))) if name else base / "__init__.py":
            return path
        raise ModuleNotFoundError(f"No module named {'.' * level + name!r}", name="." * level + name)

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = None, level: int = 0
    ) -> ModuleType:
        path = None if fromlist == [] else self._find(name, level)  # C extensions import with an empty list
        if path is None:
            before_import(name)
            with under(None):
                return builtins.__import__(name, None, None, fromlist or ())
        module = self._module(path)
        if not fromlist and "." in name:  # `import a.b` gives `a`, which finds `b` when asked
            folder = path.parents[name.count(".") - (path.stem != "__init__")]
            return self._module(folder / "__init__.py")
        return module

    def run_import(self, node: ast.Import | ast.ImportFrom, trying: bool, settled: set[str]) -> None:
        """A top-level import. What is missing becomes Absent, and is raised as well inside a `try`."""
        for alias in node.names:
            name = syntax.bound_name(alias)
            module, level = (node.module or "", node.level) if isinstance(node, ast.ImportFrom) else (alias.name, 0)
            if name in settled:
                continue
            fetch = partial(self._fetch, module, level, alias, isinstance(node, ast.ImportFrom))
            try:
                if name == "*":
                    self._star(self._import(module, fromlist=("*",), level=level), settled)
                elif self._can_wait(node, alias, module, level, trying):
                    self._defer(
                        name,
                        fetch
                        if name not in self.deferred or alias.asname
                        else partial(_both, self.deferred[name], fetch),
                        module,
                    )
                elif not self._share_deferred(name, alias.name, node, module, level):
                    self.globals[name] = fetch()
            except Exception as error:
                absent = _unimported(name, module, error)
                if name == "*":
                    self._stars.append(absent)
                elif not isinstance(self.globals.get(name), type | FunctionType | ModuleType):
                    self.globals[name] = absent
                if trying:
                    raise

    def _fetch(self, module: str, level: int, alias: ast.alias, is_from: bool) -> object:
        if not is_from:
            return (
                self._import(module, fromlist=("*",) if alias.asname and self._find(module, 0) else None)
                if not alias.asname or self._find(module, 0)
                else self._library(module)
            )
        source = self._import(module, fromlist=(alias.name,), level=level)
        try:
            return getattr(source, alias.name)
        except AttributeError:
            raise ImportError(f"{module or 'the package'} has no {alias.name}", name=module) from None

    def _library(self, module: str) -> ModuleType:
        self._import(module)
        return import_module(module)

    def _can_wait(self, node: syntax.Import, alias: ast.alias, module: str, level: int, trying: bool) -> bool:
        package = module.partition(".")[0]
        if module in _EAGER or self._find(module, level) or not is_installed(package):
            return False
        if isinstance(node, ast.ImportFrom):  # inside a `try`, the fallback depends on whether the name is there
            return not trying and alias.name not in getattr(sys.modules.get(module), "__dict__", ())
        if trying and module != package:
            return False
        return module not in sys.modules and (bool(alias.asname) or package not in {*self.globals, *_EAGER})

    def _defer(self, name: str, fetch: Callable[[], object], module: str) -> None:
        def resolve() -> object:
            try:
                return fetch()
            except Exception as error:
                return _unimported(name, module, error)

        self.globals.pop(name, None)
        self.pop(name, None)
        self.deferred[name] = resolve

    def _share_deferred(self, name: str, wanted: str, node: syntax.Import, module: str, level: int) -> bool:
        """Take over, still deferred, an import that one of the project's modules has put off."""
        if isinstance(node, ast.ImportFrom) and (path := self._find(module, level)):
            scope = vars(self._module(path))["__builtins__"]
            if wanted in scope.deferred and wanted not in scope.globals:
                self._defer(name, partial(scope.__missing__, wanted), module)
                return True
        return False

    def _star(self, module: ModuleType, settled: set[str]) -> None:
        scope = vars(module).get("__builtins__")
        waiting = {}
        if isinstance(scope, Scope):
            waiting = {name: None for name in scope.deferred if name not in scope.globals}
            self._stars += scope._stars
        listed = vars(module).get("__all__")
        public = [name for name in (*vars(module), *waiting) if not name.startswith("_")]
        for name in listed if isinstance(listed, list | tuple) else public:
            if name in waiting and name not in self.globals:
                self._defer(name, partial(getattr, module, name), module.__name__)
            elif name not in settled and name not in waiting and hasattr(module, name):
                self.globals[name] = getattr(module, name)


def _both(first: Callable[[], object], second: Callable[[], object]) -> object:
    """`import a.b` and `import a.c` bind the same name, and both must have happened."""
    first()
    return second()


def _unimported(name: str, module: str, error: Exception) -> Absent:
    if isinstance(error, ModuleNotFoundError):
        return missing_package(name, error.name or module)
    if isinstance(error, LoadError | AbsentError):
        return Absent(name, one_line(error).rstrip("."))
    return Absent(
        name,
        f"importing it from `{module}` failed with {one_line(error)}",
        module if is_installed(module.partition(".")[0]) else None,
    )
