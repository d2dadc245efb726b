"""The kinds of error that a run of the user's code can end in."""

from traceback import walk_tb
from types import FrameType

from attnspec.confinement import may_be_refusal
from attnspec.loader import as_absent_error
from attnspec.subject import Place
from attnspec.trace.frames import is_raised_by_user, raised_at, users_frames


class Unreadable(Exception):
    """The code does something that cannot be read as one of the paper's parts. That is never a fault."""


class Opaque(Unreadable):
    """It hands its values to something whose inside cannot be watched, so no other call would help."""


class Mismatch(Unreadable):
    """It cannot be read further because it is certainly wrong."""

    def __init__(self, place: Place, text: str) -> None:
        super().__init__(text)
        self.place = place


class OwnError(Exception):
    """attnspec failed while it prepared an instance. That is not to be blamed on the user's constructor."""


def as_seen(error: Exception) -> Exception:
    """Without a GPU, `flex_attention` refuses much that is valid, so its errors say nothing of the user's code."""
    modules = (frame.f_globals.get("__name__") for frame, _ in walk_tb(error.__traceback__))
    if "torch.nn.attention.flex_attention" in modules:
        return Opaque(f"it calls `flex_attention` at {raised_at(error, '').cited}, whose inside cannot be watched")
    return error


def is_refusal(error: BaseException) -> bool:
    """The author's own `assert` or `raise`: a stated limit, and no fault."""
    return isinstance(error, AssertionError) or is_raised_by_user(error)


def is_obstacle(error: BaseException) -> bool:
    """Whether the check itself may have caused it: by a name that it did not load, or a write that it stopped."""
    return isinstance(error, Unreadable) or as_absent_error(error) is not None or may_be_refusal(error)


def may_lack_an_argument(error: BaseException) -> bool:
    """Whether it may only mean that something which was left out, such as labels, is needed on this path."""
    if is_refusal(error) or is_obstacle(error):
        return True
    if isinstance(error, AttributeError):
        return error.obj is None
    return isinstance(error, TypeError) and any(_holds_none(frame) for frame, _ in users_frames(error))


def _holds_none(frame: FrameType) -> bool:
    """In a variable, or in an attribute of `self` that the function reads."""
    own = getattr(frame.f_locals.get("self"), "__dict__", {})
    attributes = [own[name] for name in frame.f_code.co_names if name in own]
    return any(value is None for value in (*frame.f_locals.values(), *attributes))
