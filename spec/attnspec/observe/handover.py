"""A crash that comes from a call: a mask is handed over where the callee takes vectors."""

import re
from itertools import pairwise
from traceback import walk_tb
from types import FrameType

from torch import nn

from attnspec.observe.frames import is_users
from attnspec.subject import Place

_MASK_NAME = re.compile(r"mask|pad|keep|valid|causal", re.IGNORECASE)


def mask_passed_at(error: BaseException) -> tuple[Place, str] | None:
    """The line that passes its mask as an argument that a linear map then refuses, and that argument's name."""
    every = list(walk_tb(error.__traceback__))
    fed = [frame.f_locals["input"] for frame, _ in every if frame.f_code is nn.Linear.forward.__code__]
    frames = [(frame, line) for frame, line in every if fed and is_users(frame.f_code.co_filename)]
    for (caller, line), (callee, _) in reversed(list(pairwise(frames))):
        code = callee.f_code
        parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        taken = [name for name in _names(callee, fed[-1]) if name in parameters]
        if not taken or any(map(_MASK_NAME.search, taken)):
            return None
        if any(map(_MASK_NAME.search, _names(caller, fed[-1]))):
            return Place(caller.f_code.co_qualname.partition(".")[0], caller.f_code.co_filename, line), taken[0]
    return None


def _names(frame: FrameType, value: object) -> list[str]:
    return [name for name, held in frame.f_locals.items() if held is value]
