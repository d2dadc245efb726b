"""The inside of a worker: cut off from terminal, network and the user's files, and unable to outlive its parent."""

import faulthandler
import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from attnspec.causes import causes
from attnspec.confinement import confine_process, is_confined
from attnspec.loader import Absent, AbsentError, LoadError, find
from attnspec.loader.project_folder import project_folder
from attnspec.loader.sources import home, leave_home
from attnspec.workers.outcome import Mailbox, Stopped, reason_for
from attnspec.workers.reads import log_reads

_NETWORK = {"socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr", "socket.getnameinfo"}
_ADDRESSED = {"socket.connect", "socket.bind", "socket.sendto", "socket.sendmsg"}

_mailboxes: dict[int, Mailbox] = {}  # by process id, since a fork by the user's code returns through our functions too
_timers: dict[int, Callable[[], None]] = {}  # likewise; each starts a worker's time


@dataclass(frozen=True)
class Script:
    """For a worker that runs the user's whole script, in their working directory and on all the cores."""

    has_network: bool = False


@contextmanager
def delegating() -> Iterator[None]:
    """Called by the work, around workers of its own. Its own time starts afresh after them."""
    _mailboxes[os.getpid()].delegates.touch()
    faulthandler.cancel_dump_traceback_later()  # a fork would inherit the timer's lock, and not its thread
    try:
        yield
    finally:
        _timers[os.getpid()]()


def say(status: str) -> None:
    """Called by the work, for a parent that shows what it is doing."""
    if mailbox := _mailboxes.get(os.getpid()):
        with suppress(OSError):
            mailbox.put(mailbox.status, pickle.dumps(status))


def save_progress(value: object) -> None:
    """Called by the work. If the worker is stopped later, its parent still gets the last such value."""
    if mailbox := _mailboxes.get(os.getpid()):
        with suppress(OSError):  # if the disk stays full, the outcome says so
            mailbox.put(mailbox.progress, pickle.dumps(value))


class OfflineError(AbsentError, OSError):
    """An OSError to the user's own fallback, and no fault of theirs to the checker."""


@cache
def preload(on_one_thread: bool = True) -> None:
    """Import torch and the checker. Frozen objects cost no collection, and so stay shared with forks."""
    for variable in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS") if on_one_thread else ():
        os.environ.setdefault(variable, "1")
    gc.disable()
    try:
        import_module("attnspec.loader.small_tensors")
        import_module("attnspec.checker").warm()
        gc.freeze()
        gc.set_threshold(50_000)  # a check makes many small objects, and keeps most of them
    finally:
        gc.enable()


@cache
def preload_for_many() -> None:
    """Also what most checks import on the way. Torch's own attention imports SymPy as soon as it is given a mask."""
    preload()
    causes()
    for module in ("numpy.random", "numpy.ma", "torch.fx.experimental.symbolic_shapes", "psutil"):
        import_module(module)
    gc.freeze()


def main(
    work: Callable[[str], object], target: str, mailbox: Mailbox, timeout: float, script: Script | None
) -> NoReturn:
    _mailboxes[os.getpid()] = mailbox
    try:
        _bind_to_parent()
        _cut_off(mailbox, script)
        outcome = _attempt(work, target, mailbox, timeout, script)
        if os.getpid() in _mailboxes:
            mailbox.put(mailbox.outcome, outcome)
            if _has_children():
                kill_descendants(os.getpid())
    except BaseException as error:
        mailbox.put_last_words(error)
    finally:
        os._exit(0)  # no teardown, and none of the user's threads or exit handlers


def _attempt(
    work: Callable[[str], object], target: str, mailbox: Mailbox, timeout: float, script: Script | None
) -> bytes:
    """The pickled outcome."""
    with open(mailbox.stack_at_crash, "w") as at_crash, open(mailbox.stack_at_timeout, "w") as at_timeout:
        faulthandler.enable(at_crash)
        try:
            if not is_confined():  # as the worker of a worker is already
                _shut_in(target, mailbox, script)
            _timers[os.getpid()] = partial(faulthandler.dump_traceback_later, min(timeout, 1e6), file=at_timeout)
            _timers[os.getpid()]()
            return pickle.dumps(work(target))
        except BaseException as error:
            return pickle.dumps(Stopped(reason_for(error)))
        finally:
            faulthandler.cancel_dump_traceback_later()


def _shut_in(target: str, mailbox: Mailbox, script: Script | None) -> None:
    leave_home(str(mailbox.folder))
    if script:
        preload(on_one_thread=False)
        os.chdir(home())  # C code finds its data only in the real folder
        confine_process(mailbox.folder, _project_of(target), home())
    else:
        preload()
        os.chdir(confine_process(mailbox.folder, _project_of(target), home()))
        sys.modules["torch"].set_num_threads(1)
    if not (script and script.has_network):
        os.environ["HF_HUB_OFFLINE"] = "1"
        sys.addaudithook(_no_network)
    if mailbox.reads.exists():
        log_reads(mailbox.reads)


def _project_of(target: str) -> Path:
    """For an installed module, or what is no target at all, it is the user's working directory."""
    with suppress(LoadError):
        if isinstance(path := find(target)[0], Path):
            return project_folder(path / "__init__.py" if path.is_dir() else path)
    return home()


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


def _cut_off(mailbox: Mailbox, script: Script | None) -> None:
    nothing = os.open(os.devnull, os.O_RDWR)
    output = os.open(mailbox.output, os.O_WRONLY | os.O_CREAT | os.O_APPEND) if script else nothing
    for descriptor, file in enumerate((nothing, output, output)):
        os.dup2(file, descriptor)
    sys.stdin = open(os.devnull)  # noqa: SIM115
    sys.stdout = sys.stderr = open(output, "w", buffering=1, encoding="utf-8", errors="replace")  # noqa: SIM115
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.environ.update(MPLBACKEND="agg", PYTHONBREAKPOINT="0")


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
