"""The inside of a worker: cut off from terminal, network and the user's files, and unable to outlive its parent."""

import faulthandler
import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from attnspec.confinement import confine_process
from attnspec.loader import Absent, AbsentError, LoadError, find
from attnspec.loader.errors import one_line
from attnspec.loader.project_folder import project_folder
from attnspec.loader.scope import Scope
from attnspec.loader.sources import home, leave_home, place

# What the child leaves in its scratch folder, apart from the working and temporary folders that the user's code has.
OUTCOME, PROGRESS, STACK = "outcome.pickle", "progress.pickle", "stack.txt"
NARROW = "name one class at small sizes, as in `attnspec check 'model.py:Class(arguments)'`"
_NETWORK = {"socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr", "socket.getnameinfo"}
_ADDRESSED = {"socket.connect", "socket.bind", "socket.sendto", "socket.sendmsg"}


@dataclass(frozen=True)
class Limits:
    timeout: float = 60  # seconds for one target, not counting the import of torch
    memory_gb: float = 4  # resident, for one target's process and its descendants
    jobs: int | None = None  # targets at a time; None is one for each core


@dataclass(frozen=True)
class Stopped:
    reason: str  # what happened, and what to do next
    progress: Any = None  # what the work last gave to `save_progress`


@dataclass(frozen=True)
class _Outbox:
    """Where a worker leaves values for its parent."""

    folder: Path
    pid: int

    @property
    def is_ours(self) -> bool:
        """False in a fork by the user's code, which returns through the worker's functions as well."""
        return os.getpid() == self.pid

    def leave(self, name: str, pickled: bytes) -> None:
        """Whole or not at all, since the worker may be killed at any moment."""
        (self.folder / "unfinished").write_bytes(pickled)
        (self.folder / "unfinished").replace(self.folder / name)


_outbox: _Outbox | None = None


def save_progress(value: object) -> None:
    """Called by the work. If the worker is stopped later, its parent still gets the last such value."""
    if _outbox and _outbox.is_ours:
        _outbox.leave(PROGRESS, pickle.dumps(value))


class OfflineError(AbsentError, OSError):
    """An OSError to the user's own fallback, and no fault of theirs to the checker."""


@cache
def preload() -> None:
    """Import torch and the checker. Frozen objects cost no collection, and so stay shared with forks."""
    for variable in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ.setdefault(variable, "1")
    gc.disable()
    try:
        import_module("attnspec.loader.small_tensors")
        import_module("attnspec.checker").warm()
        gc.freeze()
        gc.set_threshold(50_000)  # a check makes many small objects, and keeps most of them
    finally:
        gc.enable()


def main(work: Callable[[str], object], target: str, scratch: Path, timeout: float) -> NoReturn:
    global _outbox
    _outbox = _Outbox(scratch, os.getpid())
    try:
        _bind_to_parent()
        _cut_off(scratch)
        with open(scratch / STACK, "w") as stack:
            faulthandler.enable(stack)
            outcome = _attempt(work, target, scratch, timeout, stack.fileno())
        if _outbox.is_ours:
            _outbox.leave(OUTCOME, outcome)
            if _has_children():
                kill_descendants(os.getpid())
    finally:
        os._exit(0)  # no teardown, and none of the user's threads or exit handlers


def _attempt(work: Callable[[str], object], target: str, scratch: Path, timeout: float, stack: int) -> bytes:
    try:
        preload()
        os.chdir(confine_process(scratch, _project_of(target), home()))
        sys.addaudithook(_no_network)
        sys.modules["torch"].set_num_threads(1)
        faulthandler.dump_traceback_later(min(timeout, 1e6), file=stack)  # the parent takes that as time being up
        return pickle.dumps(work(target))
    except BaseException as error:
        return pickle.dumps(Stopped(_reason(error)))
    finally:
        faulthandler.cancel_dump_traceback_later()


def _project_of(target: str) -> Path:
    """For an installed module, or what is no target at all, it is the user's working directory."""
    with suppress(LoadError):
        if isinstance(path := find(target)[0], Path):
            return project_folder(path / "__init__.py" if path.is_dir() else path)
    return home()


def _reason(error: BaseException) -> str:
    if isinstance(error, LoadError):
        return str(error)
    frames = list(traceback.walk_tb(error.__traceback__))
    users = [(frame, line) for frame, line in frames if isinstance(frame.f_builtins, Scope)]
    frame, line = (users or frames)[-1]
    at = place(frame.f_code.co_filename, line)
    if isinstance(error, SystemExit):
        return f"the code exited, with {error.code!r}, at {at}. Remove the exit, or {NARROW}."
    if isinstance(error, MemoryError):
        return f"the code ran out of memory at {at}. To build less, {NARROW}."
    if users or isinstance(error, AbsentError):
        return f"the code stopped at {at}: {one_line(error)}. Mend that, or {NARROW}."
    return f"internal error in attnspec, at {at}: {one_line(error)}. Please report it."


def _bind_to_parent() -> None:
    """Lead a process group, and have all of it killed when the parent ends, however that happens."""
    parent = multiprocessing.parent_process()
    assert parent
    multiprocessing.current_process().daemon = False  # a daemon may not start a DataLoader's workers
    if sys.platform != "win32":
        os.setsid()
    if sys.platform == "linux":
        import fcntl

        # The kernel signals the owner of a pipe when its other end closes. That needs no Python, which may be stuck.
        fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(parent.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)
        if not parent.is_alive():
            os._exit(1)
    else:
        threading.Thread(target=_follow, args=(parent,), daemon=True).start()


def _follow(parent: multiprocessing.process.BaseProcess) -> None:
    parent.join()
    kill_descendants(os.getpid())
    os._exit(1)


def _cut_off(scratch: Path) -> None:
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(nothing, descriptor)
    sys.stdin = open(os.devnull)  # noqa: SIM115
    sys.stdout = sys.stderr = open(os.devnull, "w", encoding="utf-8", errors="replace")  # noqa: SIM115
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    leave_home(str(scratch))
    os.environ.update(HF_HUB_OFFLINE="1", MPLBACKEND="agg", PYTHONBREAKPOINT="0")


def _no_network(event: str, args: tuple[Any, ...]) -> None:
    if event in _NETWORK or (event in _ADDRESSED and isinstance(args[1], tuple)):
        raise OfflineError(Absent("network", "a check runs offline"))


def _has_children() -> bool:
    if sys.platform != "win32":
        try:
            os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return False
    return True


def kill_descendants(pid: int) -> None:
    """Those too that have left the process group."""
    import psutil

    with suppress(psutil.Error):
        for process in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                process.kill()
