"""The user's source as trees, and the way from a place to its expression and back."""

import ast
import linecache
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from attnspec.subject import Place, Span

_DEFINITIONS = (ast.FunctionDef, ast.ClassDef)


def parsed(file: str) -> ast.Module:
    return _parse("".join(linecache.getlines(file)))


@lru_cache(maxsize=64)
def _parse(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except SyntaxError:
        return ast.Module([], [])


def span_of(node: ast.expr | ast.stmt) -> Span:
    return Span(node.lineno, node.col_offset, node.end_lineno or node.lineno, node.end_col_offset or 0)


def last_name(node: ast.AST) -> str | None:
    """`sin`, for both `sin` and `torch.sin`."""
    return getattr(node, "id", None) or getattr(node, "attr", None)


def names_in(node: ast.AST) -> set[str]:
    """The variables and attributes that it mentions, without those that nearly every statement does."""
    return {name for name in map(last_name, ast.walk(node)) if name} - {"self", "torch", "nn", "np", "math"}


@dataclass(frozen=True)
class Written:
    """An expression or a statement, with its file and the definitions around it, from the outermost."""

    node: ast.expr | ast.stmt
    file: str
    around: tuple[ast.FunctionDef | ast.ClassDef, ...]

    @property
    def function(self) -> ast.FunctionDef | None:
        return next((outer for outer in reversed(self.around) if isinstance(outer, ast.FunctionDef)), None)

    def at(self, node: ast.expr | ast.stmt) -> "Written":
        """Another node in the same function."""
        return Written(node, self.file, self.around)

    def parts(self) -> Iterator["Written"]:
        """This and every expression inside it, outer ones first."""
        return (self.at(node) for node in ast.walk(self.node) if isinstance(node, ast.expr | ast.stmt))

    def place(self, component: str) -> Place:
        """`component` is the name to use outside any class or function."""
        return Place(self.around[0].name if self.around else component, self.file, self.node.lineno, span_of(self.node))


def everything_in(file: str) -> list[Written]:
    """Every statement and expression of a file, each before those that it holds."""
    return _everything(parsed(file), file)


@lru_cache(maxsize=64)
def _everything(tree: ast.Module, file: str) -> list[Written]:
    found: list[Written] = []

    def visit(node: ast.AST, around: tuple[ast.FunctionDef | ast.ClassDef, ...]) -> None:
        if isinstance(node, ast.expr | ast.stmt):
            found.append(Written(node, file, around))
        for child in ast.iter_child_nodes(node):
            visit(child, (*around, node) if isinstance(node, _DEFINITIONS) else around)

    visit(tree, ())
    return found


def written_at(place: Place) -> Written | None:
    """The smallest expression or statement that covers a place's span."""
    return _covering(parsed(place.file), place.file, place.span) if place.file and place.span else None


@lru_cache(maxsize=1024)
def _covering(tree: ast.Module, file: str, inner: Span) -> Written | None:
    spans = ((each, span_of(each.node)) for each in reversed(_everything(tree, file)))
    return next((each for each, span in spans if span[:2] <= inner[:2] and inner[2:] <= span[2:]), None)
