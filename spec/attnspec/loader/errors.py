"""The ways in which loading can stop, and whose fault each is."""

from collections.abc import Iterator
from contextlib import contextmanager

from attnspec.errors import describe
from attnspec.loader.absent import AbsentError


class LoadError(Exception):
    """The target cannot be read. The text names the cause and what to do."""


class Unparsable(LoadError):
    """Python rejects the text, or it is no text or notebook at all."""


class NothingToLoad(LoadError):
    """A folder has no file that may hold a part."""


class Refused(BaseException):
    """Stops code that does work. Not an Exception, or a handler might take it for a failed download and try again."""


class Failed(Exception):
    """A statement or an expression of the user's did not finish. `error` is what stopped it."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(error)
        self.error = error


class InternalError(BaseException):
    """A bug in the loader. Not an Exception, so that no handler on its way out takes it for the user's."""


@contextmanager
def users_code() -> Iterator[None]:
    """Whatever stops the block comes out as Failed."""
    try:
        yield
    except (Exception, Refused, SystemExit) as error:
        raise Failed(error) from error


@contextmanager
def our_code() -> Iterator[None]:
    """For the places where the user's code calls back into the loader, as an import does."""
    try:
        yield
    except (LoadError, AbsentError, ImportError, OSError, MemoryError, RecursionError):
        raise
    except Exception as error:
        raise InternalError(f"internal error in attnspec: {one_line(error)}. Please report it.") from error


def one_line(error: BaseException) -> str:
    """Our own errors are whole sentences, so they go without their type."""
    is_ours = isinstance(error, LoadError | AbsentError)
    return str(error).strip().partition("\n")[0] if is_ours else describe(error)
