"""Who asked for an operation: the chain of the user's calls, read from Python's own frames."""

import sys
import sysconfig
from collections.abc import Iterator
from dis import opmap
from functools import cache, lru_cache
from itertools import islice
from pathlib import Path
from traceback import walk_tb
from types import CodeType, FrameType, TracebackType

import torch
from torch import nn

from attnspec.subject import Place, Span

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


@lru_cache(maxsize=4096)
def _place(component: str, file: str, line: int, code: CodeType, offset: int) -> Place:
    """The place of the instruction at this offset. Python gives some no span, and none under `-X no_debug_ranges`."""
    first, last, column, end_column = next(islice(code.co_positions(), offset // 2, None))
    if first and last and column is not None and end_column:
        return Place(component, file, line, Span(first, column, last, end_column))
    return Place(component, file, line)


def _module_of(frame: FrameType) -> nn.Module | None:
    module = frame.f_locals.get("self")
    return module if isinstance(module, nn.Module) else None


def _component(code: CodeType, module: nn.Module | None) -> str:
    return type(module).__name__ if module is not None else code.co_qualname.partition(".")[0]


class Interpreter(nn.Module):
    """A module that runs a program which is not Python, and itself says where in that it is."""

    place: Place


class Call:
    """One run of a user's function, or of the `forward` of one of torch's modules."""

    def __init__(self, frame: FrameType, caller: "Call | None", made_at: Place) -> None:
        self.frame, self.code, self.caller = frame, frame.f_code, caller
        self.made_at = made_at  # the user's expression that made this call
        self.module = _module_of(frame) if caller else None
        self.arguments: dict[str, object] = dict(frame.f_locals) if caller else {}
        self.name = _component(self.code, self.module)
        self._is_users = is_users(self.code.co_filename)

    def place(self) -> Place:
        """The user's expression that is being evaluated now."""
        if not self._is_users:
            return self.module.place if isinstance(self.module, Interpreter) else self.made_at
        return _place(self.name, self.code.co_filename, self.frame.f_lineno, self.code, self.frame.f_lasti)

    def chain(self) -> Iterator["Call"]:
        """This call and its callers, outward."""
        call: Call | None = self
        while call:
            yield call
            call = call.caller

    def line_in(self, outer: "Call", otherwise: Place) -> Place:
        """The line of the outer call's own function that leads to this call. `otherwise` if the two are the same."""
        return next((call.made_at for call in self.chain() if call.caller is outer), otherwise)

    def owner(self) -> "Call":
        """The outermost of the calls around this one that are methods of the same module."""
        call = next((call for call in self.chain() if call.module is not None), self)
        for outer in call.chain() if call.module is not None else ():
            if outer.module is call.module:
                call = outer
            elif outer.module is not None:  # a function in between, such as a decorator's wrapper, is passed over
                break
        return call


class Stack:
    """Gives the current call. Frames are kept alive, so one frame is one Call."""

    def __init__(self, name: str) -> None:
        self.root = Call(sys._getframe(), None, Place(name))  # stands for whatever calls the user's code
        self._calls = {self.root.frame: self.root}
        self._adapter: object = None

    def start(self, outermost: FrameType, adapter: object) -> None:
        """The search for callers ends at `outermost`, and passes over the function `adapter`."""
        self._calls[outermost] = self.root
        self._adapter = getattr(adapter, "__code__", None)

    @property
    def calls(self) -> list[Call]:
        return list(dict.fromkeys(self._calls.values()))

    def ended(self, error: BaseException | None) -> list[Call]:
        """The calls that this error did not cut short."""
        cut = {frame for frame, _ in walk_tb(error.__traceback__)} if error else set()
        return [call for call in self.calls if call.frame not in cut]

    def here(self) -> tuple[Call, Place]:
        return self._at(sys._getframe(1))

    def outermost(self, call: Call) -> Place:
        """The user's outermost line on the way to this call."""
        return next((c.made_at for c in reversed(list(call.chain())) if c.made_at.file), self.root.made_at)

    def _at(self, frame: FrameType | None) -> tuple[Call, Place]:
        while frame and frame not in self._calls:
            code = frame.f_code
            if code is not self._adapter and (is_users(code.co_filename) or code.co_name == "forward"):
                self._calls[frame] = Call(frame, *self._at(frame.f_back))
            else:
                frame = frame.f_back
        if frame is None:
            return self.root, self.root.made_at
        call = self._calls[frame]
        return call, call.place()


def users_frames(error: BaseException) -> list[tuple[FrameType, int]]:
    """The user's frames in a traceback, each with its line, from the outermost."""
    return [(frame, line) for frame, line in walk_tb(error.__traceback__) if is_users(frame.f_code.co_filename)]


def _users_innermost(error: BaseException) -> TracebackType | None:
    found, trace = None, error.__traceback__
    while trace:
        found = trace if is_users(trace.tb_frame.f_code.co_filename) else found
        trace = trace.tb_next
    return found


def raised_at(error: BaseException, name: str) -> Place:
    """The user's innermost expression in a traceback."""
    if not (trace := _users_innermost(error)):
        return Place(name)
    code, module = trace.tb_frame.f_code, _module_of(trace.tb_frame)
    return _place(_component(code, module), code.co_filename, trace.tb_lineno, code, trace.tb_lasti)


def is_raised_by_user(error: BaseException) -> bool:
    """Whether the user's innermost frame stopped at a `raise` of its own."""
    trace = _users_innermost(error)
    return trace is not None and trace.tb_frame.f_code.co_code[trace.tb_lasti] == opmap["RAISE_VARARGS"]


def common(*calls: Call) -> Call:
    """The innermost call that holds all of these."""
    chains = [set(call.chain()) for call in calls[1:]]
    return next(call for call in calls[0].chain() if all(call in chain for chain in chains))
