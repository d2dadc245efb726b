"""Find the line to mend when it did not run in the forward pass, such as a constant set in `__init__`.

Source text only ever locates a finding. It never makes one.
"""

import ast
import inspect
import linecache
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from types import FunctionType

from torch import nn

from attnspec.observe.frames import is_users
from attnspec.subject import Place

_HOPS = 6
_SIMPLE = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr, ast.Return)


def parsed(file: str) -> ast.Module:
    return _parse("".join(linecache.getlines(file)))


@lru_cache(maxsize=64)
def _parse(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except SyntaxError:
        return ast.Module([], [])


def text_at(place: Place) -> str:
    return linecache.getline(place.file or "", place.line or 0)


def _spans(node: ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or 0)


def _statements(scope: ast.AST) -> list[ast.stmt]:
    return [node for node in ast.walk(scope) if isinstance(node, _SIMPLE)]


def _names(node: ast.AST) -> set[str]:
    found = (getattr(child, "id", None) or getattr(child, "attr", None) for child in ast.walk(node))
    return {name for name in found if name} - {"self", "torch", "nn", "np", "math"}


def _defined(statement: ast.stmt) -> set[str]:
    """The names that a statement sets, fills, or passes something for."""
    names: set[str] = set()
    for node in ast.walk(statement):
        match node:
            case ast.Name(name, ast.Store()) | ast.Attribute(_, name, ast.Store()) | ast.keyword(str(name)):
                names.add(name)
            case ast.Subscript(base, _, ast.Store()):
                names |= _names(base)
            case ast.Call(ast.Attribute(attr="register_buffer"), [ast.Constant(str(name)), *_]):
                names.add(name)
            case ast.Call(ast.Attribute(base, "append")):
                names |= _names(base)
    return names


def behind(place: Place, pattern: str) -> Place:
    """The nearest statement that matches: the one at `place`, or one that gives it a value. Else `place`."""
    tree = parsed(place.file or "")
    front = [node for node in _statements(tree) if _spans(node, place.line or 0)]
    starting = [node for node in _functions(tree).values() if node.lineno == place.line]
    front = front or [statement for function in starting for statement in _statements(function)]
    seen = set(front)
    for _ in range(_HOPS):
        for statement in front:
            if re.search(pattern, ast.unparse(statement)):
                lines = range(statement.lineno, (statement.end_lineno or 0) + 1)
                line = next((n for n in lines if re.search(pattern, text_at(replace(place, line=n)))), lines[0])
                holder = next(node for node in tree.body if _spans(node, line))
                return Place(getattr(holder, "name", place.component), place.file, line)
        front = [node for statement in front for node in _sources(tree, statement) if node not in seen]
        seen.update(front)
    return place


def anywhere(place: Place, pattern: str) -> Place:
    """The file's one statement that matches, if there is just one. Else `place`."""
    tree = parsed(place.file or "")
    found = [node for node in _statements(tree) if re.search(pattern, ast.unparse(node))]
    return replace(place, line=found[0].lineno) if len(found) == 1 else place


def _sources(tree: ast.Module, statement: ast.stmt) -> Iterator[ast.stmt]:
    home = next(node for node in tree.body if _spans(node, statement.lineno))
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    for name in sorted(_names(statement)):
        near = [node for node in _statements(home) if name in _defined(node) and node is not statement]
        yield from near
        yield from (node for node in tree.body if isinstance(node, _SIMPLE) and name in _defined(node))
        for function in functions:
            if function.name == name and name not in ("forward", "__init__"):
                yield from _statements(function)


@lru_cache(maxsize=64)
def _functions(tree: ast.Module) -> dict[tuple[str, int], ast.FunctionDef]:
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    return {(node.name, min(part.lineno for part in (node, *node.decorator_list))): node for node in functions}


def syntax_of(function: FunctionType) -> ast.FunctionDef | None:
    code = function.__code__
    return _functions(parsed(code.co_filename)).get((code.co_name, code.co_firstlineno))


def functions_of(cls: type) -> Iterator[FunctionType]:
    """The user's own methods of a class, inherited ones too."""
    for base in cls.__mro__:
        for member in vars(base).values() if base is not nn.Module else ():
            if isinstance(member, FunctionType | property | staticmethod | classmethod):
                function = inspect.unwrap(getattr(member, "fget", member))
                if isinstance(function, FunctionType) and is_users(function.__code__.co_filename):
                    yield function


def methods(module: nn.Module) -> Iterator[tuple[str, ast.FunctionDef]]:
    """Each with its file."""
    return ((f.__code__.co_filename, node) for f in functions_of(type(module)) if (node := syntax_of(f)))


def assignment(module: nn.Module, attribute: str, otherwise: Place) -> Place:
    """Where a module's attribute is set."""
    for file, method in methods(module):
        for statement in _statements(method):
            stores = (isinstance(node, ast.Attribute) and node.attr == attribute for node in ast.walk(statement))
            if attribute in _defined(statement) and (any(stores) or "register_buffer" in ast.unparse(statement)):
                return Place(type(module).__name__, file, statement.lineno)
    return otherwise


def is_read(module: nn.Module, attribute: str) -> bool:
    """Whether any method but `__init__` could use the attribute, on a path that may not have been taken."""
    bodies = [method for _, method in methods(module) if method.name != "__init__"]
    return not bodies or any({attribute, "getattr", "children"} & _names(method) for method in bodies)
