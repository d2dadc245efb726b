"""What no run reached: the statements that never ran, and the losses and loops among them."""

import ast
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Literal, NamedTuple

from attnspec.account.mentions import called
from attnspec.bind.catalogue import Definition
from attnspec.bind.usage import label
from attnspec.loader import cite, syntax
from attnspec.result import Stretch, Uncovered
from attnspec.trace.lines import Lines
from attnspec.trace.syntax import parsed

Kind = Literal["loss", "training loop", "decoding loop"]
# Names of the calls by which a loss or a decoding loop is known.
_LOSSES = re.compile(r"(binary_)?cross_entropy\w*|kl_div|\w+_loss|\w*[a-zA-Z]Loss|criterion|loss_f\w*")
_CHOICES = {"argmax", "multinomial", "topk", "max", "sample"}
_GROWTH = {"cat", "concat", "append", "hstack", "concatenate"}


class Scope(NamedTuple):
    """A function, a class, or the top level of a file, whose name is empty."""

    file: str
    name: str
    body: list[ast.stmt]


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


def _stretch(name: str, file: str, first: int, last: int) -> Stretch:
    shown, cell, line = cite(file, first)
    return Stretch(name, shown, cell, line, line + last - first)


def not_run(definitions: Iterable[Definition], lines: Lines) -> list[Stretch]:
    trees = {f.__code__: tree for definition in definitions for f, tree in definition.trees_by_function.items()}
    stretches = [
        _stretch(code.co_qualname, code.co_filename, row[0].lineno, row[-1].end_lineno or 0)
        for code, tree in trees.items()
        for row in _unrun(tree.body, code.co_filename, lines)
    ]
    return sorted(stretches, key=lambda stretch: (stretch.file, stretch.cell or 0, stretch.line))


def has_unrun_lines(definitions: list[Definition], lines: Lines) -> bool:
    """Whether one of their functions has run, and has left out more than a `raise`."""
    trees = ((f.__code__, tree) for other in definitions for f, tree in other.trees_by_function.items())
    rows = (row for code, tree in trees if code in lines.entered for row in _unrun(tree.body, code.co_filename, lines))
    return any(not isinstance(row[0], ast.Raise) for row in rows)


def _is_a_decoding_loop(node: ast.AST) -> bool:
    """A loop of so many steps that chooses a token and adds it to what it has."""
    if not (isinstance(node, ast.While) or (isinstance(node, ast.For) and _counts(node))):
        return False
    calls = called(ast.walk(node))
    grows = calls & _GROWTH or any(isinstance(target, ast.Subscript) for target in syntax.stores(node))
    return bool(calls & _CHOICES and grows) and "backward" not in calls


def _counts(loop: ast.For) -> bool:
    return any(name.endswith("range") for name in called(ast.walk(loop.iter)))


def work_in(statements: Iterable[ast.stmt], name: str = "") -> Iterator[tuple[Kind, ast.stmt | ast.expr]]:
    """The losses and loops in a function's body, by their look. A training loop's loss is part of that loop."""
    nodes = [node for statement in statements for node in syntax.in_scope(statement)]
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    updates = [call for call in calls if label(call.func) in ("backward", "fit") or name == "training_step"]
    losses = [call for call in calls if _LOSSES.fullmatch(label(call.func))]
    if updates:
        yield "training loop", updates[0]
    elif losses:
        yield "loss", losses[0]
    if loop := next((node for node in nodes if isinstance(node, ast.stmt) and _is_a_decoding_loop(node)), None):
        yield "decoding loop", loop


def _scopes(node: ast.Module | syntax.Definition, path: str) -> Iterator[tuple[str, list[ast.stmt]]]:
    yield path, node.body
    for inner in (inner for statement in node.body for inner in syntax.in_scope(statement)):
        if isinstance(inner, syntax.Definition):
            yield from _scopes(inner, f"{path}.{inner.name}".lstrip("."))


def scopes(file: str) -> Iterator[Scope]:
    """The top level of a file, and each function and class in it."""
    return (Scope(file, name, body) for name, body in _scopes(parsed(file), ""))


def not_covered(every: Iterable[Scope], losses: Iterable[Definition], lines: Lines) -> list[Uncovered]:
    """`losses` are the modules that were passed over as such."""
    found: dict[tuple[str, str, Kind], Stretch] = {}
    for file, name, body in every:
        for kind, node in work_in(body, name.rpartition(".")[2]):
            if (file, node.lineno) not in lines.ran and not name.endswith("__init__"):
                found[file, name, kind] = _stretch(name or "the script", file, node.lineno, node.end_lineno or 0)
    for function, tree in (pair for loss in losses for pair in loss.trees_by_function.items()):
        file, name = function.__code__.co_filename, function.__qualname__
        if function.__name__ in ("forward", "__call__") and function.__code__ not in lines.entered:
            found.setdefault((file, name, "loss"), _stretch(name, file, tree.lineno, tree.end_lineno or 0))
    return [Uncovered(**vars(stretch), kind=kind) for (*_, kind), stretch in found.items()]
