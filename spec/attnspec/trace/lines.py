"""Which of the user's lines ran, and which of their parameters were ever given a value."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

from attnspec.trace.frames import is_users


@dataclass
class Lines:
    ran: set[tuple[str, int]] = field(default_factory=set)  # by file and line
    entered: set[CodeType] = field(default_factory=set)
    given: set[tuple[CodeType, str]] = field(default_factory=set)  # parameters with a value but False or 0
    off: set[tuple[CodeType, str]] = field(default_factory=set)  # parameters that were False or 0

    def add(self, other: "Lines") -> None:
        self.ran |= other.ran
        self.entered |= other.entered
        self.given |= other.given
        self.off |= other.off

    @contextmanager
    def noting(self) -> Iterator["Lines"]:
        """Take in what the block runs. A debugger or a coverage tool is set aside meanwhile."""
        earlier = sys.gettrace()
        sys.settrace(self._on_call)
        try:
            yield self
        finally:
            sys.settrace(earlier)

    def _on_call(self, frame: FrameType, event: str, _: object) -> Any:
        code = frame.f_code
        if not is_users(code.co_filename):
            return None
        self.entered.add(code)
        arguments = frame.f_locals
        for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
            value = arguments.get(name)
            if type(value) in (bool, int) and not value:
                self.off.add((code, name))
            elif value is not None:
                self.given.add((code, name))
        return self._on_line

    def _on_line(self, frame: FrameType, event: str, _: object) -> Any:
        self.ran.add((frame.f_code.co_filename, frame.f_lineno))
        return self._on_line
