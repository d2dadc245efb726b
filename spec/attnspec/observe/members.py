"""What a module holds, whether or not it is registered."""

import ast
from collections.abc import Iterator

from torch import Tensor, nn

from attnspec.subject import Place
from attnspec.trace.flow import nearest
from attnspec.trace.frames import Call
from attnspec.trace.source import assignment

_MODULE_FIELDS = frozenset(vars(nn.Module()))
_PLAIN = frozenset({int, float, bool, str, type(None)})


def members(root: object) -> Iterator[tuple[nn.Module, str, nn.Module | Tensor]]:
    """Every module and tensor that a module holds, at any depth, with its owner and attribute."""
    pending, seen = [root] if isinstance(root, nn.Module) else [], set()
    while pending:
        owner = pending.pop()
        if id(owner) in seen:
            continue
        seen.add(id(owner))
        plain = {name: value for name, value in vars(owner).items() if name not in _MODULE_FIELDS}
        for attributes in (owner._modules, owner._parameters, owner._buffers, plain):
            for name, value in attributes.items():
                for member in () if type(value) in _PLAIN else _held(value):
                    yield owner, name, member
                    if isinstance(member, nn.Module):
                        pending.append(member)


def tensor_members(root: object) -> list[Tensor]:
    return [member for *_, member in members(root) if isinstance(member, Tensor)]


def stored_at(root: object, tensor: Tensor, otherwise: Place) -> Place | None:
    """The line that makes this tensor an attribute. None if no module holds it, and `otherwise` if no line is found."""
    return next((assignment(owner, name, otherwise) for owner, name, held in members(root) if held is tensor), None)


def _held(value: object) -> Iterator[nn.Module | Tensor]:
    if isinstance(value, nn.Module | Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _held(item)


def made_twice(call: Call, otherwise: Place) -> Place:
    """The line that put one of the modules around this call in a second place, if any did."""
    modules = [each.module for each in call.chain() if each.module is not None]
    held = list(members(modules[-1])) if modules else []

    def holders(module: nn.Module) -> list[tuple[nn.Module, str]]:
        return [(owner, name) for owner, name, member in held if member is module]

    for module in reversed(modules):
        # A wrapper that was only handed a function does not hold the innermost module.
        if len(holders(module)) > 1 and _holds(module, modules[0]):
            owner, name = holders(module)[-1]
            while isinstance(owner, nn.ModuleList | nn.Sequential) and holders(owner):
                owner, name = holders(owner)[0]
            place = assignment(owner, name, otherwise)
            return nearest(place, _is_repetition) or place
    return otherwise


def _holds(outer: nn.Module, inner: nn.Module) -> bool:
    return outer is inner or any(member is inner for *_, member in members(outer))


def _is_repetition(node: ast.AST) -> bool:
    """Whether it is `[layer] * n` or a comprehension."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
        return isinstance(node.left, ast.List) or isinstance(node.right, ast.List)
    return isinstance(node, ast.ListComp | ast.GeneratorExp | ast.DictComp)
