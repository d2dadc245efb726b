"""What the source of a module's class says about its attributes, on paths that a run may not have taken."""

import ast
import inspect
import linecache
import sys
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from attnspec.subject import Place
from attnspec.trace.flow import statements_in
from attnspec.trace.frames import is_users
from attnspec.trace.syntax import names_in, parsed, span_of


def text_at(place: Place) -> str:
    return linecache.getline(place.file or "", place.line or 0)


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
        for statement in statements_in(file):
            node = statement.written.node
            if method in statement.written.around and attribute in statement.defines and _names_it(node, attribute):
                return Place(type(module).__name__, file, node.lineno, span_of(node))
    return otherwise


def _names_it(statement: ast.AST, attribute: str) -> bool:
    """As an attribute or in a string, and not merely as a variable of the same name."""
    return any(attribute in (getattr(node, "attr", None), getattr(node, "value", None)) for node in ast.walk(statement))


def early_exit(module: nn.Module, attribute: str) -> Place | None:
    """The `return` or `break` that ends a loop over a module's attribute in its first round."""
    for file, method in methods(module):
        loops = (node for node in ast.walk(method) if isinstance(node, ast.For) and attribute in names_in(node.iter))
        for statement in (statement for loop in loops for statement in loop.body):
            if isinstance(statement, ast.Return | ast.Break):
                return Place(type(module).__name__, file, statement.lineno)
    return None


def is_read(module: nn.Module, attribute: str) -> bool:
    """Whether any method but `__init__` could use the attribute, on a path that may not have been taken."""
    bodies = [method for _, method in methods(module) if method.name != "__init__"]
    return not bodies or any({attribute, "getattr", "children"} & names_in(method) for method in bodies)


def is_handed_on(module: nn.Module, attribute: str) -> bool:
    """Whether `__init__` passes the attribute's value to a call, and keeps what that returns."""
    nodes = [node for _, method in methods(module) if method.name == "__init__" for node in ast.walk(method)]
    assignments = (node for node in nodes if isinstance(node, ast.Assign) and isinstance(node.value, ast.Name))
    spellings = {f"self.{attribute}"}
    spellings |= {
        ast.unparse(node.value) for node in assignments if f"self.{attribute}" in map(ast.unparse, node.targets)
    }
    idle = [node.value for node in nodes if isinstance(node, ast.Expr)]
    calls = (node for node in nodes if isinstance(node, ast.Call) and node not in idle)
    passed = (value for call in calls for value in (*call.args, *(keyword.value for keyword in call.keywords)))
    return not spellings.isdisjoint(map(ast.unparse, passed))


def is_optional(place: Place) -> bool:
    """Whether the value that is named at this line is read in a later branch, which may not have been taken."""
    file, line = place.file or "", place.line or 0
    names = {name for statement in statements_in(file) if line in statement.lines for name in statement.defines}
    holding = (f for f in _functions(parsed(file)).values() if f.lineno <= line <= (f.end_lineno or 0))
    branches = (node for f in holding for node in ast.walk(f) if isinstance(node, ast.If) and node.lineno > line)
    return any(names & names_in(statement) for branch in branches for statement in (*branch.body, *branch.orelse))
