"""How code builds and keeps its modules."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from attnspec.mending.code import Code, Edit


def is_activation(code: Code) -> bool:
    """Whether it builds an activation or applies one."""
    names = ("relu", "gelu", "silu", "elu", "leaky_relu", "tanh", "sigmoid")
    return code.is_call(code.name) and (code.built_as or code.name).lower() in names


def applies_an_activation(code: Code) -> bool:
    """As `F.relu(x)` does. `nn.ReLU()` only builds one."""
    return is_activation(code) and bool(code.arguments)


def unused_attributes(code: Code) -> dict[str, Code]:
    """What `__init__` sets on `self` and nothing uses: each as `self.name`, with its place."""
    unused = code.unused
    return {name: place for name, place in code.attributes.items() if name in unused}


def build_each_anew(code: Code) -> Iterator[Edit]:
    """Build a module for each place, where the code has `[layer] * n` or `[layer for _ in range(n)]`."""
    for part in code.statement.upstream() if code.is_call() else code.parts():
        match part.node:
            case ast.BinOp(ast.List([item]), ast.Mult(), count) | ast.BinOp(count, ast.Mult(), ast.List([item])):
                yield part.becomes(f"[{_new_or_copied(code.at(item))} for _ in range({code.at(count)})]")
            case ast.ListComp(item) | ast.GeneratorExp(item) if code.at(item).is_variable:
                yield code.at(item).becomes(_new_or_copied(code.at(item)))


def _new_or_copied(module: Code) -> str:
    return str(module) if module.is_call() else f"{module.spelt('copy.deepcopy')}({module})"
