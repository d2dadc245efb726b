"""The losses, training loops and decoding loops that a check does not run."""

import ast
import re
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from attnspec.account.mentions import called
from attnspec.account.unrun import stretch_of
from attnspec.bind.catalogue import Definition
from attnspec.bind.usage import label
from attnspec.loader import syntax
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


def _is_a_decoding_loop(node: ast.AST) -> bool:
    """A loop of so many steps that chooses a token and adds it to what it has."""
    if not (isinstance(node, ast.While) or (isinstance(node, ast.For) and _counts(node))):
        return False
    calls = called(ast.walk(node))
    grows = calls & _GROWTH or any(isinstance(target, ast.Subscript) for target in syntax.stores(node))
    return bool(calls & _CHOICES and grows) and "backward" not in calls


def _counts(loop: ast.For) -> bool:
    return any(name.endswith("range") for name in called(ast.walk(loop.iter)))


def losses_and_loops(statements: Iterable[ast.stmt], name: str = "") -> Iterator[tuple[Kind, ast.stmt | ast.expr]]:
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
        for kind, node in losses_and_loops(body, name.rpartition(".")[2]):
            if (file, node.lineno) not in lines.ran and not name.endswith("__init__"):
                found[file, name, kind] = stretch_of(name or "the script", file, node.lineno, node.end_lineno or 0)
    for function, tree in (pair for loss in losses for pair in loss.trees_by_function.items()):
        file, name = function.__code__.co_filename, function.__qualname__
        if function.__name__ in ("forward", "__call__") and function.__code__ not in lines.entered:
            found.setdefault((file, name, "loss"), stretch_of(name, file, tree.lineno, tree.end_lineno or 0))
    return [Uncovered(**vars(stretch), kind=kind) for (*_, kind), stretch in found.items()]
