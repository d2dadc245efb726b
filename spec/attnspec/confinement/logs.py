"""Keep the logging of confined code apart from that of its session, whose handlers have the user's files open."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from attnspec.confinement import state
from attnspec.confinement.patches import Handler
from attnspec.confinement.state import Confinement

_MADE_IN = "_attnspec_scratch"  # an attribute of each handler that confined code made


def _is_made_in(confinement: Confinement | None, handler: logging.Handler) -> bool:
    return confinement is not None and getattr(handler, _MADE_IN, None) == confinement.view.scratch


def _mark(confinement: Confinement, original: Callable[..., None], handler: Any, /, *args: Any, **kwargs: Any) -> None:
    original(handler, *args, **kwargs)
    setattr(handler, _MADE_IN, confinement.view.scratch)
    if isinstance(handler, logging.FileHandler):  # on another thread, one that opens late would open the real file
        handler.addFilter(lambda record: state.current() is confinement)


def _if_its_own(confinement: Confinement, original: Callable[..., Any], handler: Any, /, *args: Any, **kw: Any) -> Any:
    return original(handler, *args, **kw) if _is_made_in(confinement, handler) else None


HANDLERS: dict[str, Handler] = {
    "logging:Handler.__init__": _mark,
    "logging:Handler.handle": _if_its_own,
    "logging:FileHandler.close": _if_its_own,
}


@contextmanager
def restored(confinement: Confinement) -> Iterator[None]:
    """After the block each logger has its level and its handlers back, and none that writes to the view."""
    before = {logger: (logger.level, logger.handlers[:]) for logger in _loggers()}
    try:
        yield
    finally:
        for logger in _loggers():
            level, handlers = before.get(logger, (logger.level, []))
            for handler in logger.handlers:
                if isinstance(handler, logging.FileHandler) and _is_made_in(confinement, handler):
                    handler.close()
                elif handler not in handlers:
                    handlers.append(handler)
            logger.handlers[:] = handlers
            if logger.level != level:
                logger.setLevel(level)


def _loggers() -> list[logging.Logger]:
    named = list(logging.root.manager.loggerDict.values())
    return [logging.root, *(logger for logger in named if isinstance(logger, logging.Logger))]
