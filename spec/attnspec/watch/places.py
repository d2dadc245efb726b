"""Where the running code is: the user's line, and the call of their model."""

import inspect
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

from torch import nn

from attnspec.subject import Place
from attnspec.trace.frames import is_users


@cache
def is_own(filename: str) -> bool:
    """The user's, and not in a library that they have installed."""
    return is_users(filename) and not any(map(_holds_packages, Path(filename).parents))


@cache
def _holds_packages(folder: Path) -> bool:
    """Those that `pip install --target` fills may have any name."""
    is_searched = str(folder) in sys.path[1:]
    return folder.name in ("site-packages", "dist-packages") or (is_searched and any(folder.glob("*.dist-info")))


def frames(start: FrameType | None = None) -> Iterator[FrameType]:
    """From the innermost."""
    frame: FrameType | None = start or sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def place_of(frame: FrameType, line: int | None = None) -> Place:
    code = frame.f_code
    name = code.co_qualname.partition(".")[0]
    return Place(
        Path(code.co_filename).name if name.startswith("<") else name, code.co_filename, line or frame.f_lineno
    )


def here(start: FrameType | None = None) -> Place:
    """The innermost line that the user can mend."""
    frame = next((frame for frame in frames(start) if is_own(frame.f_code.co_filename)), None)
    return place_of(frame) if frame else Place("The script")


def where_none_is_passed() -> Place:
    """For an attention with no mask: the user's line from which a None has been handed down, or else its own."""
    callers = list(frames())
    own = [frame for frame in callers if is_own(frame.f_code.co_filename)]
    innermost = next((frame for frame in callers if frame.f_code.co_name == "forward" or frame in own), None)
    if own and innermost is own[0] and not any("mask" in name for name in _left_out(own[0])):
        return here()
    return here(next((frame for frame in own if not _left_out(frame)), None))


def _left_out(frame: FrameType) -> list[str]:
    return [name for name, value in _arguments(frame).items() if value is None]


def _arguments(frame: FrameType) -> dict[str, Any]:
    code, variables = frame.f_code, frame.f_locals
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return {name: variables[name] for name in names if name in variables}


@dataclass
class ModelCall:
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    place: Place
    is_training: bool

    def by_name(self) -> dict[str, Any]:
        """The arguments that were given. Raises TypeError if they do not fit `forward`."""
        bound = inspect.signature(self.module.forward).bind(*self.args, **self.kwargs)
        return dict(zip(bound.signature.parameters, bound.args, strict=False)) | bound.kwargs


def model_call() -> ModelCall | None:
    """The outermost `forward` that is running."""
    forwards = [frame for frame in frames() if frame.f_code.co_name == "forward"]
    for frame in reversed(forwards):
        if (module := _module_of(frame)) is not None:
            caller = _call_of(module, frame)
            if caller is None:  # as `model.forward(x)`
                arguments = dict(list(_arguments(frame).items())[1:])
                return ModelCall(module, (), arguments, _site(frame), module.training)
            given = caller.f_locals
            return ModelCall(module, tuple(given["args"]), dict(given["kwargs"]), _site(frame), module.training)
    return None


def _module_of(frame: FrameType) -> nn.Module | None:
    """The module whose method is running, whatever that calls its first argument."""
    first = next(iter(_arguments(frame).values()), None)
    if not isinstance(first, nn.Module):
        return None
    is_method = "self" in _arguments(frame) or hasattr(type(first), frame.f_code.co_name)
    return first if is_method else None


def _call_of(module: nn.Module, forward: FrameType) -> FrameType | None:
    """Torch's own frame, which has the arguments as they were before `forward` set any of its variables."""
    torchs = (frame for frame in frames(forward) if frame.f_code is nn.Module._call_impl.__code__)
    return next((frame for frame in torchs if frame.f_locals["self"] is module), None)


def _site(forward: FrameType) -> Place:
    """The line that called it, or that called a method such as `decode` which did."""
    for frame in frames(forward.f_back):
        is_method = _module_of(frame) is not None
        if is_own(frame.f_code.co_filename) and (not is_method or _drives_the_model(frame)):
            return place_of(frame)
    return here(forward.f_back)


def _drives_the_model(frame: FrameType) -> bool:
    """Whether it chooses tokens or steps, as `generate` does, and so is no mere part of the model."""
    return not {"argmax", "multinomial", "topk", "backward"}.isdisjoint(frame.f_code.co_names)
