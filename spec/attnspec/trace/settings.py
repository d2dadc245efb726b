"""The arguments and config fields that an expression is computed from, with the values that they had in a run."""

import ast
import inspect
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import NamedTuple

from torch import Tensor

from attnspec.trace.configured import field_read
from attnspec.trace.flow import definition, passed_for
from attnspec.trace.frames import Call
from attnspec.trace.source import syntax_of
from attnspec.trace.syntax import Written, written_at


class Setting(NamedTuple):
    name: str
    value: object


def settings_behind(expression: Written, calls: list[Call]) -> Iterator[Setting]:
    """Values are followed back through assignments and through these calls, but not through tensors of data."""
    pending, seen = [expression], set()
    while pending:
        use = pending.pop()
        if use.node in seen:
            continue
        seen.add(use.node)
        runs = [call for call in calls if call.caller and use.function and syntax_of(call.code) is use.function]
        if any(_is_data(_value(use.node, call.frame.f_locals)) for call in runs):
            continue
        if earlier := definition(use):
            pending.append(earlier)
        elif isinstance(use.node, ast.Name):
            for call in (call for call in runs if use.node.id in call.arguments):
                site = written_at(call.made_at)
                passed = site and passed_for(use, site)
                if passed and not isinstance(passed.node, ast.Constant):
                    pending.append(passed)
                else:
                    yield Setting(use.node.id, call.arguments[use.node.id])
        elif field := field_read(use.node):
            holder, name = field
            if ast.unparse(holder) != "self":
                yield from (Setting(name, _value(use.node, call.frame.f_globals | call.arguments)) for call in runs)
        else:
            pending += map(use.at, _operands(use.node))


def _is_data(value: object) -> bool:
    return isinstance(value, Tensor) and value.numel() > 1


def _value(node: ast.AST, variables: Mapping[str, object]) -> object:
    """Of a variable or a field, and None for anything else. None of the user's code is run."""
    if isinstance(node, ast.Name):
        return variables.get(node.id)
    if not (field := field_read(node)):
        return None
    holder, name = _value(field[0], variables), field[1]
    if isinstance(holder, dict):
        return dict.get(holder, name)
    return None if isinstance(holder, ModuleType) else inspect.getattr_static(holder, name, None)


def _operands(node: ast.AST) -> list[ast.expr]:
    """What it is computed from. That leaves out the function of a call, and the test of a conditional."""
    match node:
        case ast.Call(function, arguments, keywords):
            receivers = [function.value] if isinstance(function, ast.Attribute) else []
            return [*receivers, *arguments, *(keyword.value for keyword in keywords)]
        case ast.IfExp(_, one, other):
            return [one, other]
    return [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
