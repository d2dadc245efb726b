"""Imports that Python would fail on, whether or not the checked code uses their names.

A missing package says nothing about the code, and nor does a name that another release of a library may have had.
A misspelling does, and so does a name that the project's own file lacks.
"""

import ast
import pkgutil
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType

from attnspec.loader import syntax
from attnspec.loader.errors import LoadError
from attnspec.loader.folders import is_package
from attnspec.loader.import_paths import candidates
from attnspec.loader.modules import file_of, is_library
from attnspec.loader.project import Project
from attnspec.loader.scope import Scope, scope_of
from attnspec.loader.sources import shown
from attnspec.loader.unparsed import text_of

# torch keeps the public names of these modules from release to release, but for a few of its earliest.
_STABLE = ("torch", "torch.nn", "torch.nn.functional")
_ONCE_IN_TORCH = ("torch.legacy", "torch.rfft", "torch.irfft", "torch.ifft")
_MAKES_NAMES = re.compile(r"\b(globals|locals|vars|exec)\(|sys\.modules|^def __getattr__", re.MULTILINE)


@dataclass
class BadImport:
    name: str  # what is imported
    message: str  # to follow the import's place
    is_mistake: bool = True


def bad_imports(project: Project, scope: Scope) -> Iterator[tuple[BadImport, str]]:
    """Those of a loaded module, each with its place. An import under `if` or `try` may never run, and is left alone."""
    statements = (node for node in scope.source.tree.body if isinstance(node, syntax.Import))
    for node in statements:
        for alias in node.names:
            if isinstance(node, ast.Import):
                bad = _examine(project, scope, alias.name, 0, None)
            else:
                bad = _examine(project, scope, node.module or "", node.level, None if alias.name == "*" else alias.name)
            if bad:
                yield bad, scope.source.where(alias.lineno)


def _examine(project: Project, scope: Scope, module: str, level: int, member: str | None) -> BadImport | None:
    path = scope.file_for(module, level)
    if path is None and not level and is_library(module):
        return _in_library(module, member)
    if path is None:
        return _in_project_folder(scope, module, level)
    if not _is_sure(scope, module, level, path):
        return None
    if why := project.why_unreadable(path):
        return BadImport(shown(path), f"imports it, and {why}")
    return _in_project_file(project, scope, module, level, member) if member else None


def _mistake(module: str, name: str, meant: str | None) -> BadImport:
    advice = f"Did you mean `{meant}`?" if meant else "Mend or remove the import."
    message = f"imports it, but it does not exist, so Python stops there. {advice}"
    return BadImport(f"{module}.{name}".lstrip("."), message)


def _misspelt(name: str, known: Iterable[str]) -> str | None:
    """The known name that differs only in case, or in one letter, or by a swap of two. `_x` is no slip for `x`."""
    near = (other for other in known if other != name and other.startswith("_") == name.startswith("_"))
    slips = [other for other in near if _is_one_slip(name.lower(), other.lower())]
    return min(slips, key=lambda other: (other.lower() != name.lower(), other), default=None)


def _is_one_slip(typed: str, meant: str) -> bool:
    while typed and typed[0] == meant[:1]:
        typed, meant = typed[1:], meant[1:]
    added, left_out, changed = typed[1:] == meant, typed == meant[1:], typed[1:] == meant[1:]
    return added or left_out or changed or typed[1::-1] + typed[2:] == meant


def _modules_in(path: Path | None) -> set[str]:
    """Those of a package, given its `__init__.py`."""
    if path is None or path.stem != "__init__":
        return set()
    return {module.name for module in pkgutil.iter_modules([str(path.parent)])}


# The project's own files.


def _is_sure(scope: Scope, module: str, level: int, path: Path) -> bool:
    """Whether Python would take this very file. It may be that we only guessed, or that a missing package is meant."""
    if level or path in scope.layout.written:
        return True
    found = [(root, file) for root, file in candidates(module, tuple(scope.roots), scope.path) if file.exists()]
    is_only = [file for _, file in found] == [path]
    return is_only and not is_package(found[0][0]) and path.is_relative_to(scope.layout.folder)


def _in_project_file(project: Project, scope: Scope, module: str, level: int, member: str) -> BadImport | None:
    try:
        holder = scope["__import__"](module, fromlist=(member,), level=level)
        its = scope_of(holder)
        known = _names_of(its) | _modules_in(its.path)
        if member in known or hasattr(holder, member) or _may_have_any_name(project, holder):
            return None
    except LoadError:  # from a submodule, which counts by itself if it may hold a part
        return None
    meant = _misspelt(member, known)
    may_be_a_missing_file = its.path.stem == "__init__" and not its.source.text
    return None if may_be_a_missing_file and not meant else _mistake(module, member, meant)


def _names_of(scope: Scope) -> set[str]:
    """All that the module might set, in statements that were run or not."""
    tree = scope.source.tree
    declared = (name for node in ast.walk(tree) if isinstance(node, ast.Global) for name in node.names)
    return {*scope.globals, *scope.deferred, *syntax.binds(tree), *declared}


def _may_have_any_name(project: Project, module: ModuleType) -> bool:
    """Through `import *` of something missing, or because it makes names as it runs."""
    scope = scope_of(module)
    has_star = "*" in syntax.binds(scope.source.tree)
    givers = [scope_of(giver) for giver in project.reached([module])] if has_star else [scope]
    return bool(scope.stars) or any(_MAKES_NAMES.search(giver.source.text) for giver in givers)


def _in_project_folder(scope: Scope, module: str, level: int) -> BadImport | None:
    """A module that is not there may be generated, or have stayed behind when one file was copied out."""
    package, _, name = module.rpartition(".")
    if not (level or package):
        return None
    meant = _misspelt(name, _modules_in(scope.file_for(package, level)))
    return _mistake(package, name, meant) if meant else None


# Libraries. Importing one can take seconds, so that is done only to confirm a doubt.


def _in_library(module: str, member: str | None) -> BadImport | None:
    parent, *inner = module.split(".")
    steps = [(name, False) for name in inner]
    if member:
        steps.append((member, True))
    for name, is_member in steps:
        if f"{parent}.{name}" not in sys.modules and name not in (known := _offered(parent, is_member)):
            in_doubt = parent in sys.modules or _misspelt(name, known)
            return _judged(parent, name, is_member) if in_doubt and _fails(parent, name, is_member) else None
        parent += f".{name}"
    return None


def _offered(module: str, with_members: bool) -> set[str]:
    """Its submodules, and perhaps its members. For one that is not loaded, those are all the words of its source."""
    path = file_of(module)
    names = _modules_in(path)
    if module in sys.modules:
        return names.union(dir(sys.modules[module])) if with_members else names
    with suppress(OSError):
        if path and with_members:
            names.update(re.findall(r"\w+", text_of(path)))
    return names


def _fails(parent: str, name: str, is_member: bool) -> bool:
    """Whether the parent can be imported, and the name cannot."""
    try:
        holder = import_module(parent)
        if not (is_member and hasattr(holder, name)):
            import_module(f"{parent}.{name}")
    except Exception as error:  # a library may raise anything, and whatever uses the name will report that
        return isinstance(error, ModuleNotFoundError) and error.name == f"{parent}.{name}"
    return False


def _judged(parent: str, name: str, is_member: bool) -> BadImport:
    meant = _misspelt(name, _offered(parent, is_member))
    never_there = parent in _STABLE and not name.startswith("_")
    if (meant or never_there) and f"{parent}.{name}" not in _ONCE_IN_TORCH:
        return _mistake(parent, name, meant)
    message = f"imports `{parent}.{name}`, which the installed release lacks. Another release may have it."
    return BadImport(f"{parent}.{name}", message, is_mistake=False)
