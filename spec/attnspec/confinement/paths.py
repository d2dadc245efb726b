"""Small facts about paths, which are plain strings here because every file call passes through this package."""

import errno
import os
import sys
from typing import Any

from attnspec.confinement.kernel import DEVICES

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)


def is_device(path: str) -> bool:
    """Whether writing to this absolute path changes no file."""
    return path.startswith((*DEVICES, f"/proc/{os.getpid()}/", os.path.abspath(os.devnull)))


def named(path: Any, dir_fd: int | None = None) -> str:
    """What a function of `os` means by a path or a descriptor, and its `dir_fd`."""
    if isinstance(path, int):
        return _opened_as(path)
    return os.fsdecode(path) if dir_fd is None or dir_fd < 0 else os.path.join(_opened_as(dir_fd), os.fsdecode(path))


def _opened_as(descriptor: int) -> str:
    if sys.platform == "darwin":
        import fcntl

        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return os.readlink(f"/proc/self/fd/{descriptor}")


def failure(number: int, path: str) -> OSError:
    """The error that the system would give."""
    return OSError(number, os.strerror(number), path)


def refusal(path: str) -> OSError:
    return OSError(errno.EACCES, "a check changes no file outside its scratch folder", path)
