"""A crash that comes from a call: a mask is handed over where the callee takes vectors."""

import linecache
import re
from itertools import pairwise
from traceback import walk_tb
from types import FrameType

import torch

from attnspec.observe.frames import is_users
from attnspec.subject import Place

_MASK_NAME = re.compile(r"mask|pad|keep|valid|causal", re.IGNORECASE)


def mask_passed_at(error: BaseException) -> tuple[Place, str] | None:
    """The line that passes its mask as an argument that a linear map then refuses, and that argument's name."""
    frames = [(frame, line) for frame, line in walk_tb(error.__traceback__) if is_users(frame.f_code.co_filename)]
    if "must have the same dtype" not in str(error) or not frames:
        return None
    frame, line = frames[-1]
    words = re.findall(r"\w+", linecache.getline(frame.f_code.co_filename, line))
    masks = [value for name, value in frame.f_locals.items() if name in words and _is_boolean(value)]
    if len(masks) != 1:
        return None
    for (caller, line), (callee, _) in reversed(list(pairwise(frames))):
        code = callee.f_code
        parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        taken = [name for name in _names(callee, masks[0]) if name in parameters]
        if not taken or any(map(_MASK_NAME.search, taken)):
            return None
        if any(map(_MASK_NAME.search, _names(caller, masks[0]))):
            return Place(caller.f_code.co_qualname.partition(".")[0], caller.f_code.co_filename, line), taken[0]
    return None


def _is_boolean(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype == torch.bool


def _names(frame: FrameType, value: object) -> list[str]:
    return [name for name, held in frame.f_locals.items() if held is value]
