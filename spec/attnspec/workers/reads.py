"""The user's files that a worker opens, each as it was at that moment, so that a later save can be told."""

import json
import os
import sys
import sysconfig
from pathlib import Path
from typing import Any

from attnspec.confinement.paths import WRITING

Stamp = tuple[int, int, int] | None  # None if there is no such file
Stamps = dict[Path, Stamp]
_NOT_USERS = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]), "/proc", "/sys", "/dev")


def stamp(path: str | Path) -> Stamp:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size, status.st_ino


def log_reads(log: Path) -> None:
    """From now on. A line is written at each opening, since the worker may be killed at any moment."""
    descriptor, seen = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), set[str]()
    foreign = tuple(folder + os.sep for folder in (*_NOT_USERS, os.path.realpath(log.parent)))

    def note(event: str, args: tuple[Any, ...]) -> None:
        if event != "open" or isinstance(args[0], int) or args[2] & WRITING:
            return
        path = os.path.abspath(os.fsdecode(args[0]))
        if path not in seen and not path.startswith(foreign) and "-packages" not in path and not os.path.isdir(path):
            seen.add(path)
            os.write(descriptor, json.dumps([path, stamp(path)]).encode() + b"\n")

    sys.addaudithook(note)


def logged_reads(log: Path) -> Stamps:
    lines = log.read_bytes().splitlines() if log.exists() else []
    return {Path(path): found and tuple(found) for path, found in map(json.loads, lines)}
