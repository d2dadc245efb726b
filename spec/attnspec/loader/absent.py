"""What stands in for a value that loading did not produce, and the errors of loading."""

import linecache
import re
import sys
from types import FrameType
from typing import Any, NoReturn

HOOK = "__attnspec__"  # present in the builtins of every module that is loaded the safe way
_LOGGING = "(debug|info|warn|warning|error|exception|critical|log|add_scalar)"  # as a statement, it changes no model


class LoadError(Exception):
    """The target cannot be read. The text names the cause and what to do."""


class AbsentError(Exception):
    """Code made real use of an Absent. That is never the user's fault."""

    def __init__(self, absent: "Absent") -> None:
        super().__init__(absent)
        self.absent = absent

    def __str__(self) -> str:
        return f"`{self.absent.name}` is not available: {self.absent.reason}"


def is_users(frame: FrameType | None) -> bool:
    return frame is not None and HOOK in frame.f_builtins


def _line(frame: FrameType) -> str:
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno) if is_users(frame) else ""


class Absent:
    """Stands for a name whose statement was not run or failed, or whose package is missing."""

    __slots__ = ("name", "package", "reason")

    def __init__(self, name: str, reason: str, package: str | None = None) -> None:
        self.name, self.reason, self.package = name, reason, package

    def __repr__(self) -> str:
        return f"Absent({self.name!r})"

    def __format__(self, spec: str) -> str:
        return repr(self)

    def __deepcopy__(self, memo: object) -> "Absent":
        return self

    def __hash__(self) -> int:
        return self._use() if is_users(sys._getframe(1)) else id(self)

    def __eq__(self, other: object) -> bool:
        """A quiet False would send the user's code down a branch that they did not choose."""
        return self._use() if is_users(sys._getframe(1)) else self is other

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_") and not is_users(
            sys._getframe(1)
        ):  # the protocols that copy, inspect and dataclasses ask about
            raise AttributeError(attribute)
        if re.match(rf"\s*[\w.]+\.(?={_LOGGING}\(){attribute}\(", _line(sys._getframe(1))):
            return lambda *args, **kwargs: None
        return Absent(f"{self.name}.{attribute}", self.reason, self.package) if self._is_only_kept() else self._use()

    def __call__(self, *args: object, **kwargs: object) -> "Absent":
        plain = all(isinstance(value, str | int | float | None) for value in (*args, *kwargs.values()))
        return Absent(f"{self.name}()", self.reason, self.package) if self._is_only_kept(plain) else self._use()

    def _is_only_kept(self, plain: bool = True) -> bool:
        """As in `self.writer = SummaryWriter()`: the model is fine unless it goes on to use that object.

        Or `seed_everything(0)`: a statement of its own, with plain arguments, can change nothing of the model's.
        """
        line = _line(sys._getframe(2)) if self.package else ""
        kept = re.match(r"\s*self\.\w+\s*=\s*((?:\w+\.)*[A-Z]\w*)\(", line)
        kept = kept or (re.fullmatch(r"\s*([\w.]+)\([^()]*\)\s*(#.*\s*)?", line) if plain else None)
        return kept is not None and f"{kept[1]}.".startswith(f"{self.name}.")

    def _use(self, *args: object, **kwargs: object) -> NoReturn:
        raise AbsentError(self)

    @classmethod
    def __torch_function__(cls, function: object, types: object, args: Any = (), kwargs: Any = None) -> NoReturn:
        given = [*args, *(kwargs or {}).values()]
        flat = [item for value in given for item in (value if isinstance(value, list | tuple) else [value])]
        raise AbsentError(next(value for value in flat if isinstance(value, cls)))


_BINARY = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and or xor"
_OTHER = "lt le gt ge neg pos abs invert bool int float index round len iter contains fspath getitem setitem"
for _name in [*_OTHER.split(), *(side + name for name in _BINARY.split() for side in ("", "r"))]:
    setattr(Absent, f"__{_name}__", Absent._use)


def one_line(error: BaseException) -> str:
    text = str(error).strip().partition("\n")[0]
    if isinstance(error, LoadError | AbsentError):
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
