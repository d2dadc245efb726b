"""The statements that no run reached."""

import ast
from collections.abc import Iterable, Iterator
from itertools import groupby

from attnspec.bind.catalogue import Definition
from attnspec.loader import cite
from attnspec.result import Stretch
from attnspec.trace.lines import Lines


def has_run(statement: ast.stmt, file: str, lines: Lines) -> bool:
    return any((file, line) in lines.ran for line in range(statement.lineno, (statement.end_lineno or 0) + 1))


def _blocks(statement: ast.stmt) -> Iterator[list[ast.stmt]]:
    yield from (getattr(statement, part, []) for part in ("body", "orelse", "finalbody"))
    yield from (inner.body for part in ("handlers", "cases") for inner in getattr(statement, part, []))


def _does_nothing(statement: ast.stmt) -> bool:
    """A docstring or a declaration has no code of its own to run."""
    is_text = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    is_declaration = isinstance(statement, ast.AnnAssign) and not statement.value
    return is_text or is_declaration or isinstance(statement, ast.Global | ast.Nonlocal)


def _unrun(block: list[ast.stmt], file: str, lines: Lines) -> Iterator[list[ast.stmt]]:
    """Each run of adjacent statements that was not executed, in this block or inside those that were."""
    statements = [statement for statement in block if not _does_nothing(statement)]
    for ran, row in groupby(statements, lambda statement: has_run(statement, file, lines)):
        if not ran:
            yield list(row)
            continue
        for inner in (inner for statement in row for inner in _blocks(statement)):
            yield from _unrun(inner, file, lines)


def stretch_of(name: str, file: str, first: int, last: int) -> Stretch:
    shown, cell, line = cite(file, first)
    return Stretch(name, shown, cell, line, line + last - first)


def not_run(definitions: Iterable[Definition], lines: Lines) -> list[Stretch]:
    trees = {f.__code__: tree for definition in definitions for f, tree in definition.trees_by_function.items()}
    stretches = [
        stretch_of(code.co_qualname, code.co_filename, row[0].lineno, row[-1].end_lineno or 0)
        for code, tree in trees.items()
        for row in _unrun(tree.body, code.co_filename, lines)
    ]
    return sorted(stretches, key=lambda stretch: (stretch.file, stretch.cell or 0, stretch.line))


def has_unrun_lines(definitions: list[Definition], lines: Lines) -> bool:
    """Whether one of their functions has run, and has left out more than a `raise`."""
    trees = ((f.__code__, tree) for other in definitions for f, tree in other.trees_by_function.items())
    rows = (row for code, tree in trees if code in lines.entered for row in _unrun(tree.body, code.co_filename, lines))
    return any(not isinstance(row[0], ast.Raise) for row in rows)
