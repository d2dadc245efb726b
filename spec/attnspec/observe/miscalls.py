"""Crashes that come from a call: its arguments are in the wrong places, or the wrong thing comes back."""

import ast
import inspect
import re
from collections.abc import Iterator
from itertools import pairwise
from traceback import walk_tb
from types import CodeType, FrameType

import torch
from torch import nn

from attnspec.parts.model import Miscall
from attnspec.subject import Place
from attnspec.trace.errors import Mismatch
from attnspec.trace.flow import statement_at
from attnspec.trace.frames import Stack, is_users, users_frames
from attnspec.trace.source import functions_of, syntax_of

_TAKE_NO_MASK = {kind.forward.__code__ for kind in (nn.Linear, nn.Embedding, nn.LayerNorm)}
# These match the names of variables.
_MASK = re.compile(r"mask(?!ed)|pad(?!ded)|keep|valid|causal", re.IGNORECASE)
_VECTORS = re.compile(r"(q|k|v|kv|query|key|value|memory|context|enc\w*)s?", re.IGNORECASE)


class MissingReturn(Mismatch):
    """A `forward` ran to its end and gave nothing back, though its result is wanted."""


def missing_return(stack: Stack, error: BaseException | None) -> MissingReturn | None:
    for call in stack.ended(error):
        is_forward = call.code.co_name == "forward" and is_users(call.code.co_filename)
        tree = syntax_of(call.code) if is_forward else None
        if tree and not any(map(_hands_something_on, ast.walk(tree))):
            is_called_for_effect = isinstance(statement_at(call.made_at), ast.Expr)
            if not is_called_for_effect:
                place = Place(call.name, call.code.co_filename, tree.body[-1].lineno)
                return MissingReturn(place, "its `forward` returns nothing")
    return None


def _hands_something_on(node: ast.AST) -> bool:
    """Whether this syntax returns a value, or puts one into an attribute or a container."""
    stores = isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store)
    return stores or isinstance(node, ast.Return | ast.Yield) or getattr(node, "attr", None) in ("append", "update")


def is_miscounted_result(stack: Stack, error: BaseException) -> bool:
    """Whether a line unpacks the result of a function that always returns another number of values."""
    if type(error) is not ValueError or not (frames := users_frames(error)):
        return False
    file, line = frames[-1][0].f_code.co_filename, frames[-1][1]
    match statement_at(Place("", file, line)):
        case ast.Assign([ast.Tuple(targets)], ast.Call()) if not any(isinstance(t, ast.Starred) for t in targets):
            called = [call for call in stack.ended(error) if (call.made_at.file, call.made_at.line) == (file, line)]
            count = _count_returned(called[0].code) if len(called) == 1 else None
            return count not in (None, len(targets))
    return False


def _count_returned(code: CodeType) -> int | None:
    """How many values a function returns, if every `return` writes out a tuple of that length."""
    returned = [node.value for node in _nodes_of(code) if isinstance(node, ast.Return)]
    counts = {len(value.elts) if isinstance(value, ast.Tuple) else None for value in returned}
    return counts.pop() if len(counts) == 1 else None


def _nodes_of(code: CodeType) -> Iterator[ast.AST]:
    tree = syntax_of(code)
    return ast.walk(tree) if tree else iter(())


def miscall_behind(error: BaseException) -> Miscall | None:
    """The wrong call that led to a crash. It is guessed from names, which is safe since it only picks the line."""
    if isinstance(error, NameError):  # no argument can have caused it
        return None
    return _projected_mask(error) or _mask_for_vectors(error) or _swapped_arguments(error)


def is_projected_mask(error: BaseException) -> bool:
    """Whether a linear map, an embedding or a norm refused a mask, as it would in any form."""
    return _projected_mask(error) is not None


def _projected_mask(error: BaseException) -> Miscall | None:
    frames = (frame for frame, _ in walk_tb(error.__traceback__))
    refused = [frame.f_locals["input"] for frame in frames if frame.f_code in _TAKE_NO_MASK]
    if not refused or not users_frames(error):
        return None
    outermost, _ = users_frames(error)[0]
    is_boolean = getattr(refused[0], "dtype", None) == torch.bool
    came_as_mask = any(re.search("mask(?!ed)", name) for name in _parameters_holding(outermost, refused[0]))
    return _mask_passed_on(error, refused[0]) if is_boolean or came_as_mask else None


def _mask_for_vectors(error: BaseException) -> Miscall | None:
    """The wrong call by which a mask came to the failing line as vectors, such as the keys."""
    frame, line = users_frames(error)[-1]
    read = {node.id for node in _nodes_of(frame.f_code) if isinstance(node, ast.Name) and node.lineno == line}
    tensors = [value for name, value in frame.f_locals.items() if name in read and isinstance(value, torch.Tensor)]
    miscalls = (_mask_passed_on(error, tensor) for tensor in tensors)
    return next((miscall for miscall in miscalls if miscall and _VECTORS.fullmatch(miscall.parameter)), None)


def _mask_passed_on(error: BaseException, value: object) -> Miscall | None:
    """Follow a value outward, to a caller that calls it a mask and passes it for a parameter that is none."""
    for (caller, line), (callee, _) in reversed(list(pairwise(users_frames(error)))):
        parameters = _parameters_holding(callee, value)
        if not parameters or any(map(_MASK.search, parameters)):
            return None
        if any(_MASK.search(name) for name, held in caller.f_locals.items() if held is value):
            return Miscall(_place_in(caller.f_code, line), "a mask", parameters[0])
    return None


def _parameters_holding(frame: FrameType, value: object) -> list[str]:
    arguments = inspect.getargvalues(frame)
    return [name for name in arguments.args if name in arguments.locals and arguments.locals[name] is value]


def _swapped_arguments(error: BaseException) -> Miscall | None:
    """A line that builds one of the modules in the traceback, and gives two of its parameters each other's names."""
    frames = [frame for frame, _ in users_frames(error)]
    classes = [type(frame.f_locals["self"]) for frame in frames if isinstance(frame.f_locals.get("self"), nn.Module)]
    signatures = {cls.__name__: list(inspect.signature(cls.__init__).parameters)[1:] for cls in classes}
    methods = [function.__code__ for cls in classes for function in functions_of(cls)]
    for code in [frame.f_code for frame in frames] + methods:
        for call in (node for node in _nodes_of(code) if isinstance(node, ast.Call)):
            home, _, callee = ast.unparse(call.func).rpartition(".")
            parameters = [] if home in ("nn", "torch.nn") else signatures.get(callee, [])  # torch has these names too
            arguments = [ast.unparse(argument).removeprefix("self.") for argument in call.args]
            for argument, parameter in zip(arguments, parameters, strict=False):
                if argument != parameter and argument in parameters and parameter in arguments:
                    return Miscall(_place_in(code, call.lineno), f"`{argument}`", parameter)
    return None


def _place_in(code: CodeType, line: int) -> Place:
    return Place(code.co_qualname.partition(".")[0], code.co_filename, line)
