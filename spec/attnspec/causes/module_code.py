"""How code builds and keeps its modules."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from attnspec.mending.code import Code, Edit


def is_activation(code: Code) -> bool:
    names = ("relu", "gelu", "silu", "elu", "leaky_relu", "tanh", "sigmoid")
    return code.is_call(code.name) and (code.built_as or code.name).lower() in names


def build_each_anew(code: Code) -> Iterator[Edit]:
    """Build a module for each place, where the code has `[layer] * n` or `[layer for _ in range(n)]`."""
    for part in code.statement.upstream() if code.is_call() else code.parts():
        match part.node:
            case ast.BinOp(ast.List([item]), ast.Mult(), count) | ast.BinOp(count, ast.Mult(), ast.List([item])):
                yield part.becomes(f"[{_another(code.at(item))} for _ in range({code.at(count)})]")
            case ast.ListComp(item) | ast.GeneratorExp(item) if code.at(item).is_variable:
                yield code.at(item).becomes(_another(code.at(item)))


def _another(module: Code) -> str:
    return str(module) if module.is_call() else f"{module.spelt('copy.deepcopy')}({module})"
