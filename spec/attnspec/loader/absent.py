"""What stands in for a value that loading did not produce."""

import linecache
import re
import sys
from types import FrameType
from typing import Any, NoReturn

HOOK = "__attnspec__"  # in the builtins of each of the user's modules but adapters: rewritten code calls it
_LAST_SIZE = "<absent size>"  # the key of a mark among a frame's variables

# The lines in which a use of an Absent can change nothing of a model. Each captures the dotted name that is called.
_LOGS = re.compile(r"\s*[\w.]+\.(debug|info|warn|warning|error|exception|critical|log|add_scalar)\(")
_KEEPS_AN_INSTANCE = re.compile(r"\s*self\.\w+\s*=\s*((?:\w+\.)*[A-Z]\w*)\(")  # self.writer = SummaryWriter()
_IS_A_LONE_CALL = re.compile(r"\s*([\w.]+)\([^()]*\)\s*(#.*\s*)?$")  # seed_everything(0)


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

    def renamed(self, name: str) -> "Absent":
        return Absent(name, self.reason, self.package)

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
        caller = sys._getframe(1)
        if attribute.startswith("_") and not is_users(caller):  # copy, inspect and dataclasses ask for such names
            raise AttributeError(attribute)
        if (logs := _LOGS.match(_line(caller))) and logs[1] == attribute:
            return lambda *args, **kwargs: None
        if self._is_called_as(caller, _KEEPS_AN_INSTANCE) or self._is_called_as(caller, _IS_A_LONE_CALL):
            return self.renamed(f"{self.name}.{attribute}")
        raise AbsentError(self)

    def __call__(self, *args: object, **kwargs: object) -> "Absent":
        caller = sys._getframe(1)
        is_plain = all(isinstance(value, str | int | float | None) for value in (*args, *kwargs.values()))
        if self._is_called_as(caller, _KEEPS_AN_INSTANCE) or (is_plain and self._is_called_as(caller, _IS_A_LONE_CALL)):
            return self.renamed(f"{self.name}()")
        raise AbsentError(self)

    def _is_called_as(self, caller: FrameType, pattern: re.Pattern[str]) -> bool:
        """Whether this is from a missing package, and the caller's line calls it, or a member of it, in that form."""
        found = pattern.match(_line(caller)) if self.package else None
        return found is not None and f"{found[1]}.".startswith(f"{self.name}.")

    def __index__(self) -> NoReturn:
        """Some releases of torch drop this error for a TypeError of their own, so a mark is left."""
        caller = sys._getframe(1)
        caller.f_locals[_LAST_SIZE] = caller.f_lasti, self
        raise AbsentError(self)

    def _use(self, *args: object, **kwargs: object) -> NoReturn:
        raise AbsentError(self)

    @classmethod
    def __torch_function__(cls, function: object, types: object, args: Any = (), kwargs: Any = None) -> NoReturn:
        given = [*args, *(kwargs or {}).values()]
        flat = [item for value in given for item in (value if isinstance(value, list | tuple) else [value])]
        raise AbsentError(next(value for value in flat if isinstance(value, cls)))


def as_absent_error(error: BaseException) -> AbsentError | None:
    """The error itself, or the one that torch replaced with it. None if no Absent caused it."""
    if isinstance(error, AbsentError):
        return error
    innermost = error.__traceback__
    while innermost and innermost.tb_next:
        innermost = innermost.tb_next
    if innermost is None:
        return None
    instruction, absent = innermost.tb_frame.f_locals.get(_LAST_SIZE, (None, None))
    return AbsentError(absent) if instruction == innermost.tb_lasti else None


# Any operator is a real use.
_BINARY = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and or xor"
_OTHER = "lt le gt ge neg pos abs invert bool int float round len iter contains fspath getitem setitem"
for _name in [*_OTHER.split(), *(side + name for name in _BINARY.split() for side in ("", "r"))]:
    setattr(Absent, f"__{_name}__", Absent._use)
