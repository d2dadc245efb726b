"""Find the line to mend when it did not run in the forward pass, such as a constant set in `__init__`.

Source text only ever locates a finding. It never makes one.
"""

import ast
import inspect
import linecache
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from attnspec.subject import Place
from attnspec.trace.frames import is_users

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


@dataclass(eq=False)
class _Statement:
    node: ast.stmt
    home: ast.stmt  # the class, function or statement at the top level that holds it
    function: str | None

    @cached_property
    def text(self) -> str:
        return ast.unparse(self.node)

    @cached_property
    def names(self) -> set[str]:
        return _names(self.node)

    @cached_property
    def defines(self) -> set[str]:
        """The names that it sets, fills, or passes something for."""
        names: set[str] = set()
        for node in ast.walk(self.node):
            match node:
                case ast.Name(name, ast.Store()) | ast.Attribute(_, name, ast.Store()) | ast.keyword(str(name)):
                    names.add(name)
                case ast.Subscript(base, _, ast.Store()) | ast.Call(ast.Attribute(base, "append")):
                    names |= _names(base)
                case ast.Call(ast.Attribute(attr="register_buffer"), [ast.Constant(str(name)), *_]):
                    names.add(name)
        return names

    @property
    def lines(self) -> range:
        return range(self.node.lineno, (self.node.end_lineno or 0) + 1)

    def feeds(self, other: "_Statement") -> bool:
        called = self.function in other.names - {"forward", "__init__"}
        near = self.home is other.home or self.home is self.node
        return called or (near and not self.defines.isdisjoint(other.names))


@lru_cache(maxsize=64)
def _statements(tree: ast.Module) -> list[_Statement]:
    def inside(node: ast.AST, home: ast.stmt, function: str | None) -> Iterator[_Statement]:
        if isinstance(node, _SIMPLE):
            yield _Statement(node, home, function)
        for child in () if isinstance(node, (*_SIMPLE, ast.expr)) else ast.iter_child_nodes(node):
            yield from inside(child, home, node.name if isinstance(node, ast.FunctionDef) else function)

    return [statement for home in tree.body for statement in inside(home, home, None)]


def _names(node: ast.AST) -> set[str]:
    found = (getattr(child, "id", None) or getattr(child, "attr", None) for child in ast.walk(node))
    return {name for name in found if name} - {"self", "torch", "nn", "np", "math"}


def behind(place: Place, pattern: str) -> Place:
    """The nearest statement that matches: the one at `place`, or one that gives it a value. Else `place`."""
    every = _statements(parsed(place.file or ""))
    front = [statement for statement in every if place.line in statement.lines]
    front = front or [statement for statement in every if statement.home.lineno == place.line]
    seen = set(front)
    for _ in range(_HOPS):
        for statement in front:
            if re.search(pattern, statement.text):
                lines = (n for n in statement.lines if re.search(pattern, text_at(replace(place, line=n))))
                return Place(
                    getattr(statement.home, "name", place.component), place.file, next(lines, statement.lines[0])
                )
        front = [other for statement in front for other in every if other not in seen and other.feeds(statement)]
        seen.update(front)
    return place


def anywhere(place: Place, pattern: str) -> Place:
    """The file's one statement that matches, if there is just one. Else `place`."""
    found = [s for s in _statements(parsed(place.file or "")) if re.search(pattern, s.text)]
    return replace(place, line=found[0].lines[0]) if len(found) == 1 else place


@lru_cache(maxsize=64)
def _functions(tree: ast.Module) -> dict[tuple[str, int], ast.FunctionDef]:
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    return {(node.name, min([node.lineno, *(part.lineno for part in node.decorator_list)])): node for node in functions}


def syntax_of(function: FunctionType | CodeType) -> ast.FunctionDef | None:
    code = function if isinstance(function, CodeType) else function.__code__
    return _functions(parsed(code.co_filename)).get((code.co_name, code.co_firstlineno))


def functions_of(cls: type) -> Iterator[FunctionType]:
    """The user's own methods of a class, inherited ones too, though not from another package's base class."""
    for base in cls.__mro__:
        installed = "-packages" in (getattr(sys.modules.get(base.__module__), "__file__", None) or "")
        foreign = installed and base.__module__.partition(".")[0] != cls.__module__.partition(".")[0]
        for member in vars(base).values() if base is not nn.Module and not foreign else ():
            if isinstance(member, FunctionType | property | staticmethod | classmethod):
                wrapped: Any = member.fget if isinstance(member, property) else member
                function = inspect.unwrap(wrapped)
                if isinstance(function, FunctionType) and is_users(function.__code__.co_filename):
                    yield function


def methods(module: nn.Module) -> Iterator[tuple[str, ast.FunctionDef]]:
    """Each with its file."""
    return ((f.__code__.co_filename, node) for f in functions_of(type(module)) if (node := syntax_of(f)))


def assignment(module: nn.Module, attribute: str, otherwise: Place) -> Place:
    """Where a module's attribute is set."""
    for file, method in methods(module):
        for statement in _statements(parsed(file)):
            within = method.lineno <= statement.lines[0] <= (method.end_lineno or 0)
            if (
                within
                and attribute in statement.defines
                and re.search(rf"\.{attribute}\b|'{attribute}'", statement.text)
            ):
                return Place(type(module).__name__, file, statement.lines[0])
    return otherwise


def early_exit(module: nn.Module, attribute: str) -> Place | None:
    """The `return` or `break` that ends a loop over a module's attribute in its first round."""
    for file, method in methods(module):
        loops = (node for node in ast.walk(method) if isinstance(node, ast.For) and attribute in _names(node.iter))
        for statement in (statement for loop in loops for statement in loop.body):
            if isinstance(statement, ast.Return | ast.Break):
                return Place(type(module).__name__, file, statement.lineno)
    return None


def is_read(module: nn.Module, attribute: str) -> bool:
    """Whether any method but `__init__` could use the attribute, on a path that may not have been taken."""
    bodies = [method for _, method in methods(module) if method.name != "__init__"]
    return not bodies or any({attribute, "getattr", "children"} & _names(method) for method in bodies)


def is_handed_on(module: nn.Module, attribute: str) -> bool:
    """Whether `__init__` passes the attribute's value to a call, and keeps what that returns."""
    nodes = [node for _, method in methods(module) if method.name == "__init__" for node in ast.walk(method)]
    settings = (node for node in nodes if isinstance(node, ast.Assign) and isinstance(node.value, ast.Name))
    spellings = {f"self.{attribute}"}
    spellings |= {ast.unparse(node.value) for node in settings if f"self.{attribute}" in map(ast.unparse, node.targets)}
    idle = [node.value for node in nodes if isinstance(node, ast.Expr)]
    calls = (node for node in nodes if isinstance(node, ast.Call) and node not in idle)
    passed = (value for call in calls for value in (*call.args, *(keyword.value for keyword in call.keywords)))
    return not spellings.isdisjoint(map(ast.unparse, passed))


def is_optional(place: Place) -> bool:
    """Whether the value that is named at this line is read in a later branch, which may not have been taken."""
    tree, line = parsed(place.file or ""), place.line or 0
    names = {name for statement in _statements(tree) if line in statement.lines for name in statement.defines}
    holding = (f for f in _functions(tree).values() if f.lineno <= line <= (f.end_lineno or 0))
    branches = (node for f in holding for node in ast.walk(f) if isinstance(node, ast.If) and node.lineno > line)
    return any(names & _names(statement) for branch in branches for statement in (*branch.body, *branch.orelse))
