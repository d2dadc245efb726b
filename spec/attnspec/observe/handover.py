"""A crash that comes from a call: a mask is handed over where the callee takes vectors."""

import linecache
import re
from itertools import pairwise
from traceback import walk_tb
from types import FrameType

from torch import Tensor, nn

from attnspec.observe.frames import is_users
from attnspec.subject import Place

_MASK_NAME = re.compile(r"mask|pad|keep|valid|causal", re.IGNORECASE)
_VECTORS_NAME = r"(?i)(q|k|v|kv|query|key|value|memory|context|enc\w*)s?$"


def is_projected_mask(error: BaseException) -> bool:
    """Whether a linear map refused a mask, as it would in any form."""
    return any(_passed(error, value, ".") for value in _projected(error))


def mask_passed_at(error: BaseException) -> tuple[Place, str] | None:
    """The line that passes its mask as an argument on which the callee then stops, and that argument's name."""
    frame, line = _frames(error)[-1]
    words = re.findall(r"\w+", linecache.getline(frame.f_code.co_filename, line))
    named = [value for name, value in frame.f_locals.items() if name in words and isinstance(value, Tensor)]
    suspects = [*((value, ".") for value in _projected(error)), *((value, _VECTORS_NAME) for value in named)]
    return next(filter(None, (_passed(error, *suspect) for suspect in suspects)), None)


def _projected(error: BaseException) -> list[object]:
    frames = (frame for frame, _ in walk_tb(error.__traceback__))
    return [frame.f_locals["input"] for frame in frames if frame.f_code is nn.Linear.forward.__code__]


def _frames(error: BaseException) -> list[tuple[FrameType, int]]:
    return [(frame, line) for frame, line in walk_tb(error.__traceback__) if is_users(frame.f_code.co_filename)]


def _passed(error: BaseException, value: object, called: str) -> tuple[Place, str] | None:
    for (caller, line), (callee, _) in reversed(list(pairwise(_frames(error)))):
        code = callee.f_code
        parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        taken = [name for name in _names(callee, value) if name in parameters]
        if not taken or any(map(_MASK_NAME.search, taken)):
            return None
        if any(map(_MASK_NAME.search, _names(caller, value))) and re.match(called, taken[0]):
            return Place(caller.f_code.co_qualname.partition(".")[0], caller.f_code.co_filename, line), taken[0]
    return None


def _names(frame: FrameType, value: object) -> list[str]:
    return [name for name, held in frame.f_locals.items() if held is value]
