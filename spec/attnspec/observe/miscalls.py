"""Crashes that come from a call: arguments are in the wrong places, or nothing comes back."""

import ast
import inspect
import linecache
import re
from itertools import pairwise
from traceback import walk_tb
from types import FrameType

import torch
from torch import Tensor, nn

from attnspec.subject import Place
from attnspec.trace.errors import Mismatch
from attnspec.trace.frames import Stack, is_users, users_frames
from attnspec.trace.source import functions_of, syntax_of, text_at

_MASK_NAME = re.compile(r"mask(?!ed)|pad(?!ded)|keep|valid|causal", re.IGNORECASE)
_TAKE_NO_MASK = {kind.forward.__code__ for kind in (nn.Linear, nn.Embedding, nn.LayerNorm)}
_VECTORS_NAME = r"(?i)(q|k|v|kv|query|key|value|memory|context|enc\w*)s?$"


def missing_return(stack: Stack, error: BaseException | None) -> Mismatch | None:
    """For a `forward` that ran to its end, has no `return` and keeps nothing, though its result is wanted."""
    for call in stack.ended(error):
        tree = syntax_of(call.code) if call.code.co_name == "forward" else None
        wanted = not call.site.file or not re.match(r"\s*[\w.\[\]]+\(", text_at(call.site))
        if tree and wanted and is_users(call.code.co_filename) and not any(map(_gives_something, ast.walk(tree))):
            place = Place(call.name, call.code.co_filename, tree.body[-1].lineno)
            return Mismatch(place, "ends its `forward` here, and returns nothing", "return-missing")
    return None


def _gives_something(node: ast.AST) -> bool:
    kept = isinstance(node, ast.Attribute | ast.Subscript) and type(node.ctx) is ast.Store
    return kept or isinstance(node, ast.Return | ast.Yield) or getattr(node, "attr", None) in ("append", "update")


def is_miscounted_result(stack: Stack, error: BaseException) -> bool:
    """Whether a line unpacks the result of a function that always returns another number of values."""
    if type(error) is not ValueError or not (frames := users_frames(error)):
        return False
    frame, line = frames[-1]
    statements = (node for node in ast.walk(syntax_of(frame.f_code) or ast.Pass()) if isinstance(node, ast.Assign))
    match next((node for node in statements if node.lineno == line), None):
        case ast.Assign([ast.Tuple(targets)], ast.Call()) if not any(isinstance(t, ast.Starred) for t in targets):
            ended = [c for c in stack.ended(error) if (c.site.file, c.site.line) == (frame.f_code.co_filename, line)]
            counts = _counts_returned(syntax_of(ended[0].code)) if len(ended) == 1 else set()
            return len(counts) == 1 and not counts & {None, len(targets)}
    return False


def _counts_returned(function: ast.FunctionDef | None) -> set[int | None]:
    """The length of the tuple in each `return`; None for one that gives anything else."""
    returned = [node.value for node in ast.walk(function or ast.Pass()) if isinstance(node, ast.Return)]
    return {len(value.elts) if isinstance(value, ast.Tuple) else None for value in returned}


def swapped_at(error: BaseException) -> tuple[Place, str] | None:
    """A line that builds one of the modules in the traceback, and passes a name in the place of another parameter."""
    held = [
        type(module) for frame, _ in users_frames(error) if isinstance(module := frame.f_locals.get("self"), nn.Module)
    ]
    takes = {cls.__name__: list(inspect.signature(cls.__init__).parameters)[1:] for cls in held}
    codes = [(frame.f_code.co_qualname.partition(".")[0], frame.f_code) for frame, _ in users_frames(error)]
    codes += [(cls.__name__, function.__code__) for cls in held for function in functions_of(cls)]
    for name, code in codes:
        for call in (node for node in ast.walk(syntax_of(code) or ast.Pass()) if isinstance(node, ast.Call)):
            parameters = takes.get(ast.unparse(call.func).rpartition(".")[2], [])
            given = {ast.unparse(a).removeprefix("self."): p for a, p in zip(call.args, parameters, strict=False)}
            shared = {*given} & {*parameters}
            if wrong := [word for word, taken in given.items() if word != taken and {word, taken} <= shared]:
                return Place(name, code.co_filename, call.lineno), f"`{wrong[0]}` as `{given[wrong[0]]}`"
    return None


def is_projected_mask(error: BaseException) -> bool:
    """Whether a linear map, an embedding or a norm refused a mask, as it would in any form."""
    return any(_passed(error, value, ".") for value in _projected(error))


def mask_passed_at(error: BaseException) -> tuple[Place, str] | None:
    """The line that passes its mask as an argument on which the callee then stops, and what it passes as what."""
    frame, line = users_frames(error)[-1]
    words = re.findall(r"\w+", linecache.getline(frame.f_code.co_filename, line))
    named = [value for name, value in frame.f_locals.items() if name in words and isinstance(value, Tensor)]
    suspects = [*((value, ".") for value in _projected(error)), *((value, _VECTORS_NAME) for value in named)]
    return next(filter(None, (_passed(error, *suspect) for suspect in suspects)), None)


def _projected(error: BaseException) -> list[object]:
    """What such a module was given, if that is boolean or came from outside as a mask."""
    frames = (frame for frame, _ in walk_tb(error.__traceback__))
    given = (frame.f_locals["input"] for frame in frames if frame.f_code in _TAKE_NO_MASK)
    outer = [inspect.getargvalues(frame) for frame, _ in users_frames(error)[:1]]
    masks = [found.locals.get(name) for found in outer for name in found.args if re.search("mask(?!ed)", name)]
    return [value for value in given if getattr(value, "dtype", None) == torch.bool or any(value is m for m in masks)]


def _passed(error: BaseException, value: object, called: str) -> tuple[Place, str] | None:
    for (caller, line), (callee, _) in reversed(list(pairwise(users_frames(error)))):
        code = callee.f_code
        parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        taken = [name for name in _names(callee, value) if name in parameters]
        if not taken or any(map(_MASK_NAME.search, taken)):
            return None
        if any(map(_MASK_NAME.search, _names(caller, value))) and re.match(called, taken[0]):
            place = Place(caller.f_code.co_qualname.partition(".")[0], caller.f_code.co_filename, line)
            return place, f"a mask as `{taken[0]}`"
    return None


def _names(frame: FrameType, value: object) -> list[str]:
    return [name for name, held in frame.f_locals.items() if held is value]
