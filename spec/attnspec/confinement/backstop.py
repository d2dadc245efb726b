"""Where the kernel does not enforce: refuse new programs, and the writes of Python's that got round the view."""

import errno
import os
import sys
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any

from attnspec.confinement import kernel, state
from attnspec.confinement.file_calls import database_file
from attnspec.confinement.patches import Handler
from attnspec.confinement.paths import WRITING, is_device, is_within, named, refusal
from attnspec.confinement.state import Confinement
from attnspec.confinement.view import on_real_paths

_STARTS = {"subprocess.Popen", "os.system", "os.exec", "os.spawn", "os.posix_spawn", "os.startfile"}
_STARTS |= {"_winapi.CreateProcess"}
# For each audit event, the positions among its arguments of each path that it changes, and of that path's `dir_fd`.
_CHANGES: dict[str, list[tuple[int, int | None]]] = {
    "os.mkdir": [(0, 2)],
    "os.remove": [(0, 1)],
    "os.rmdir": [(0, 1)],
    "os.rename": [(0, 2), (1, 3)],
    "os.link": [(0, 2), (1, 3)],
    "os.symlink": [(1, 2)],
    "os.truncate": [(0, None)],
    "os.chmod": [(0, 2)],
    "os.chown": [(0, 3)],
    "os.utime": [(0, 3)],
    "os.chflags": [(0, None)],
    "os.setxattr": [(0, None)],
    "os.removexattr": [(0, None)],
    "_winapi.CopyFile2": [(1, None)],
}
_ON_THE_LINK_ITSELF = {"os.remove", "os.rename", "os.symlink"}
_HEARD = {"open", "sqlite3.connect", *_STARTS, *_CHANGES}


def enforce(confinement: Confinement, homes: Iterable[Path]) -> None:
    """Have the kernel restrict the calling thread, and back it up where it cannot do all."""
    confinement.is_enforced = kernel.restrict(confinement.view.scratch, homes)
    if not confinement.is_enforced:
        _listen()


@cache
def _listen() -> None:
    """Python keeps an audit hook for good, so it is added once. It passes over threads that are not confined."""
    sys.addaudithook(_audit)


def _audit(event: str, args: tuple[Any, ...]) -> None:
    confinement = state.current() if event in _HEARD else None
    if confinement is None or confinement.is_enforced:
        return
    if event in _STARTS:
        raise _no_programs()
    for path in _changed(event, args):
        if not is_within(path, confinement.view.scratch):
            raise refusal(path)


@on_real_paths
def _changed(event: str, args: tuple[Any, ...]) -> list[str]:
    """The real paths that the call would change."""
    if event == "open":
        return _opened(*args)
    if event == "sqlite3.connect":
        database = database_file(args[0])
        return [os.path.realpath(database)] if database else []
    if event == "os.truncate" and isinstance(args[0], int):  # it was allowed to open that for writing
        return []
    paths = [named(args[at], None if folder is None else args[folder]) for at, folder in _CHANGES[event]]
    if event in _ON_THE_LINK_ITSELF:
        return [os.path.join(os.path.realpath(folder), name) for folder, name in map(os.path.split, paths)]
    return [os.path.realpath(path) for path in paths]


def _opened(file: Any, mode: str | None, flags: int) -> list[str]:
    if isinstance(file, int) or not flags & WRITING:
        return []
    path = os.path.realpath(named(file))
    if is_device(path):
        return []
    if mode is None and not os.path.isabs(file):  # `os.open`, whose event does not tell its `dir_fd`
        raise refusal(named(file))
    return [path]


def _no_programs() -> OSError:
    return OSError(errno.EACCES, "a check starts no program on a system that cannot confine it")


def _fork_exec(confinement: Confinement, original: Callable[..., Any], /, *args: Any) -> Any:
    """multiprocessing starts its interpreters with this, which raises no audit event."""
    if not confinement.is_enforced:
        raise _no_programs()
    return original(*args)


HANDLERS: dict[str, Handler] = {"_posixsubprocess:fork_exec": _fork_exec}
