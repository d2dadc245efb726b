"""Top-level import statements. What is missing becomes Absent, and a package not yet loaded waits for its first use."""

import ast
import sys
from collections.abc import Callable, Collection
from functools import partial
from types import FunctionType, ModuleType

from attnspec.loader.absent import Absent, AbsentError
from attnspec.loader.errors import LoadError, one_line
from attnspec.loader.modules import is_installed
from attnspec.loader.scope import Scope
from attnspec.loader.syntax import Import, bound_name

# Nearly every model uses these, so nothing is gained by putting them off.
_EAGER = {"torch", "torch.nn", "torch.nn.functional", "numpy", "dataclasses", "typing", "math"}
_EAGER.add("torch.nn.attention.flex_attention")  # it gets its stand-ins only if it is there before a call begins


def run_import(scope: Scope, node: Import, in_try: bool = False, protected: Collection[str] = ()) -> None:
    """Inside a `try`, what is missing is raised as well. `protected` names keep their values."""
    for alias in node.names:
        name = bound_name(alias)
        module = "." * node.level + (node.module or "") if isinstance(node, ast.ImportFrom) else alias.name
        try:
            if name == "*":
                _star(scope, scope.import_module(module), protected)
            elif name not in protected:
                take = _plain if isinstance(node, ast.Import) else _from
                take(scope, module, alias, in_try)
        except Exception as error:  # a library may raise anything as it is imported
            if name == "*":
                scope.stars.append(_unimported(scope, name, module, error))
            elif not isinstance(scope.globals.get(name), type | FunctionType | ModuleType):
                scope.globals[name] = _unimported(scope, name, module, error)
            if in_try:
                raise


def _can_wait(scope: Scope, module: str) -> bool:
    """Whether it is installed, and worth putting off."""
    package = module.partition(".")[0]
    return bool(package) and module not in _EAGER and not scope.find(module, 0) and is_installed(package)


def _plain(scope: Scope, module: str, alias: ast.alias, in_try: bool) -> None:
    name = bound_name(alias)
    earlier = None if alias.asname else scope.deferred.get(name)

    def fetch() -> object:
        if earlier:  # `import a.b` and `import a.c` bind one name, and both must have happened
            earlier()
        return scope.import_module(module) if alias.asname else scope["__import__"](module)

    extends_a_name = not alias.asname and (name in scope.globals or name in _EAGER)
    decides_a_fallback = in_try and "." in module  # only the import shows if the submodule is there
    if not (module in sys.modules or extends_a_name or decides_a_fallback) and _can_wait(scope, module):
        _defer(scope, name, module, fetch)
        return
    if extends_a_name and name in sys.modules and name not in scope.globals:
        scope.globals[name] = scope["__import__"](name)  # torch is there even if its tensorboard is not
    scope.globals[name] = fetch()


def _from(scope: Scope, module: str, alias: ast.alias, in_try: bool) -> None:
    name, bare = bound_name(alias), module.lstrip(".")
    source = partial(scope["__import__"], bare, fromlist=(alias.name,), level=len(module) - len(bare))

    def fetch() -> object:
        holder = source()
        try:
            return getattr(holder, alias.name)
        except AttributeError:
            raise ImportError(f"it has no {alias.name}", name=module) from None

    if _can_wait(scope, module):  # inside a `try`, the fallback depends on whether the name is there
        wait = not in_try and alias.name not in getattr(sys.modules.get(module), "__dict__", ())
    else:
        wait = alias.name in _waiting(source())
    if wait:
        _defer(scope, name, module, fetch)
    else:
        scope.globals[name] = fetch()


def _star(scope: Scope, module: ModuleType, protected: Collection[str]) -> None:
    if isinstance(its := vars(module).get("__builtins__"), Scope):
        scope.stars += its.stars
    waiting, listed = _waiting(module), vars(module).get("__all__")
    public = [name for name in (*vars(module), *waiting) if not name.startswith("_")]
    for name in listed if isinstance(listed, list | tuple) else public:
        if name in waiting:
            if name not in scope.globals:
                _defer(scope, name, module.__name__, partial(getattr, module, name))
        elif name not in protected and hasattr(module, name):
            scope.globals[name] = getattr(module, name)


def _waiting(module: ModuleType) -> list[str]:
    """The imports that one of the project's modules has put off."""
    scope = vars(module).get("__builtins__")
    return [name for name in scope.deferred if name not in scope.globals] if isinstance(scope, Scope) else []


def _defer(scope: Scope, name: str, module: str, fetch: Callable[[], object]) -> None:
    def resolve() -> object:
        try:
            return fetch()
        except Exception as error:  # a library may raise anything as it is imported
            return _unimported(scope, name, module, error)

    scope.globals.pop(name, None)
    scope.pop(name, None)
    scope.deferred[name] = resolve


def _unimported(scope: Scope, name: str, module: str, error: Exception) -> Absent:
    if isinstance(error, ModuleNotFoundError):
        missing = error.name or module
        is_inside_a_package = "." in module and module.startswith(missing)
        if missing.startswith(".") or (is_inside_a_package and scope.find(missing, 0)):
            return Absent(name, f"it needs `{module}`, which the project lacks", None if module[0] == "." else missing)
        return Absent(name, f"it needs {what_is_missing(missing)}", missing)
    if isinstance(error, LoadError | AbsentError):
        return Absent(name, one_line(error).rstrip("."))
    reason = f"importing it from `{module}` failed with {one_line(error)}"
    return Absent(name, reason, module if is_installed(module.partition(".")[0]) else None)


def what_is_missing(module: str) -> str:
    package = module.partition(".")[0]
    if is_installed(package):
        return f"`{module}`, which the installed `{package}` lacks"
    return f"the package `{package}`, which is not installed"
