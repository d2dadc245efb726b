"""Who asked for an operation: the chain of the user's calls, read from Python's own frames."""

import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from traceback import walk_tb
from types import CodeType, FrameType, TracebackType

import torch
from torch import nn

from attnspec.subject import Place

GENERATED = "<adapter>"
_LIBRARIES = (Path(torch.__file__).parent, Path(__file__).parents[1])
_STANDARD = Path(sysconfig.get_path("stdlib"))
_PLUMBING = {"einops", "einx", "fancy_einsum", "numpy", "opt_einsum"}


@cache
def is_users(filename: str) -> bool:
    path = Path(filename)
    standard = path.is_relative_to(_STANDARD) and "site-packages" not in path.parts
    library = any(map(path.is_relative_to, _LIBRARIES)) or not _PLUMBING.isdisjoint(path.parent.parts[-2:])
    return not (standard or library or filename in (GENERATED, "<string>") or filename.startswith("<frozen"))


@dataclass(eq=False)
class Call:
    """One run of a user's function, or of the `forward` of one of torch's modules."""

    code: CodeType
    module: nn.Module | None
    caller: "Call | None"
    site: Place  # the user's line that made this call
    arguments: dict[str, object]

    @property
    def name(self) -> str:
        return type(self.module).__name__ if self.module is not None else self.code.co_qualname.partition(".")[0]

    def chain(self) -> Iterator["Call"]:
        """This call and its callers, outward."""
        call: Call | None = self
        while call:
            yield call
            call = call.caller

    def owner(self) -> "Call":
        """The outermost of the calls around this one that are methods of the same module."""
        call = next((call for call in self.chain() if call.module is not None), self)
        while call.caller and call.caller.module is call.module and call.module is not None:
            call = call.caller
        return call


class Stack:
    """Gives the current call. Frames are kept alive, so one frame is one Call."""

    def __init__(self, outermost: FrameType, name: str, adapter: object) -> None:
        self._adapter = getattr(adapter, "__code__", None)
        self.root = Call(outermost.f_code, None, None, Place(name), {})
        self._calls = {outermost: self.root}

    @property
    def calls(self) -> list[Call]:
        return list(self._calls.values())

    def ended(self, error: BaseException | None) -> list[Call]:
        """The calls that this error did not cut short."""
        cut = {frame for frame, _ in walk_tb(error.__traceback__)} if error else set()
        return [call for frame, call in self._calls.items() if frame not in cut]

    def here(self) -> tuple[Call, Place]:
        return self._at(sys._getframe(1))

    def outermost(self, call: Call) -> Place:
        """The user's outermost line on the way to this call."""
        return next((c.site for c in reversed(list(call.chain())) if c.site.file), self.root.site)

    def _at(self, frame: FrameType | None) -> tuple[Call, Place]:
        while frame and frame not in self._calls:
            code = frame.f_code
            if code is not self._adapter and (is_users(code.co_filename) or code.co_name == "forward"):
                self._calls[frame] = Call(frame.f_code, _self(frame), *self._at(frame.f_back), dict(frame.f_locals))
                break
            frame = frame.f_back
        call = self._calls[frame] if frame else self.root
        if frame and is_users(call.code.co_filename):
            return call, Place(call.name, call.code.co_filename, frame.f_lineno)
        return call, call.site


def _self(frame: FrameType) -> nn.Module | None:
    module = frame.f_locals.get("self")
    return module if isinstance(module, nn.Module) else None


def users_frames(error: BaseException) -> list[tuple[FrameType, int]]:
    """The user's frames in a traceback, each with its line, from the outermost."""
    return [(frame, line) for frame, line in walk_tb(error.__traceback__) if is_users(frame.f_code.co_filename)]


def raised_at(error: BaseException, name: str) -> Place:
    """The user's innermost line in a traceback."""
    place = Place(name)
    trace: TracebackType | None = error.__traceback__
    while trace:
        code, module = trace.tb_frame.f_code, _self(trace.tb_frame)
        if is_users(code.co_filename):
            place = Place(Call(code, module, None, place, {}).name, code.co_filename, trace.tb_lineno)
        trace = trace.tb_next
    return place


def common(*calls: Call) -> Call:
    """The innermost call that holds all of these."""
    chains = [set(call.chain()) for call in calls[1:]]
    return next(call for call in calls[0].chain() if all(call in chain for chain in chains))
