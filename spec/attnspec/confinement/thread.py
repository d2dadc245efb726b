"""Confine one thread of a Python that goes on afterwards, as `attnspec.check` and the pytest plugin need.

A fork would be simpler, and cannot run autograd once its parent has used CUDA.
"""

import atexit
import ctypes
import gc
import inspect
import os
import shutil
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack, chdir
from contextvars import copy_context
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Self, TypeVar

from attnspec.confinement import backstop, file_calls, kernel, logs, state
from attnspec.confinement.patches import Handler, Patches, namespaces
from attnspec.confinement.refusals import chain
from attnspec.confinement.state import Confinement
from attnspec.confinement.view import View

T = TypeVar("T")
Call = Callable[..., Any]
_TICK = 0.1  # seconds between looks at the thread. On Windows, Ctrl-C does not break an endless wait.


class ConfinedThread:
    """Within the block, `run` calls functions on one confined thread. Other threads are not affected."""

    def __init__(self, *homes: Path) -> None:
        """`homes` are where the user's code and files are."""
        self._homes = homes
        self._calls: SimpleQueue[tuple[Call, Future[Any]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=copy_context().run, args=[self._serve], name="attnspec", daemon=True)
        self._is_stuck = False

    def __enter__(self) -> Self:
        self._confinement = Confinement(View(Path(tempfile.mkdtemp(prefix="attnspec-"))))
        with ExitStack() as stack:
            stack.callback(_clear_away, self._confinement.view)
            stack.enter_context(logs.restored(self._confinement))
            _PATCHES.hold()  # until the thread ends
            self._thread.start()
            stack.callback(self._stop)
            self.run(partial(_inherit, _thread_locals()))
            self.run(self._confine)
            if not self.run(kernel.detach_working_directory):
                stack.enter_context(chdir(os.curdir))
            # The session's garbage is not finalised in the view, and the code's garbage is not left to the session.
            gc.freeze()
            stack.callback(gc.unfreeze)
            stack.callback(self._collect)
            self._exits = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._exits.close()

    @property
    def environment(self) -> dict[str, str]:
        return self._confinement.environment

    def run(self, work: Callable[[], T]) -> T:
        """Ctrl-C stops the work and waits for it. A second one leaves it behind, still confined."""
        if self._is_stuck:
            raise RuntimeError("the confined thread was interrupted, and has not stopped")
        future: Future[T] = Future()
        try:
            self._calls.put((work, future))
            self._wait_for(future)
        except BaseException:
            self._is_stuck = True
            if not future.done():
                _interrupt(self._thread)
            self._wait_for(future)
            self._is_stuck = not self._thread.is_alive()
            raise
        return future.result(timeout=0)

    def _wait_for(self, future: Future[Any]) -> None:
        while not future.done() and self._thread.is_alive():
            wait([future], _TICK)

    def _serve(self) -> None:
        try:
            while call := self._calls.get():
                _fulfil(*call)
                del call
        finally:
            _PATCHES.release()

    def _confine(self) -> None:
        backstop.enforce(self._confinement, self._homes)
        state.bind_thread(self._confinement)

    def _collect(self) -> None:
        if not self._is_stuck:
            self.run(gc.collect)

    def _stop(self) -> None:
        self._calls.put(None)
        if not self._is_stuck:
            self._thread.join()


def _thread_locals() -> list[tuple[threading.local, dict[str, Any]]]:
    """What modules keep for the calling thread. Code that set it at its import expects to find it."""
    values = (value for names in namespaces() for value in list(names.values()))
    return [(value, dict(vars(value))) for value in values if type(value) is threading.local]


def _inherit(thread_locals: list[tuple[threading.local, dict[str, Any]]]) -> None:
    for local, contents in thread_locals:
        vars(local).update(contents)


def _fulfil(work: Call, future: Future[Any]) -> None:
    try:
        future.set_result(work())
    except BaseException as error:
        for each in chain(error):  # or the code's objects would be finalised by whoever drops the traceback
            _clear_frames(each)
        if not future.done():
            future.set_exception(error)


def _clear_frames(error: BaseException) -> None:
    """Before Python 3.13, a frame that was inspected keeps a copy of its variables until they are read again."""
    traceback.clear_frames(error.__traceback__)
    for frame, _ in traceback.walk_tb(error.__traceback__):
        frame.f_locals  # noqa: B018


def _interrupt(thread: threading.Thread) -> None:
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(KeyboardInterrupt))


def _clear_away(view: View) -> None:
    """A library that the code was the first to use may have noted the temporary folder, for the rest of the session."""
    view.close()
    for name in [name for name, value in os.environ.items() if value.startswith(view.scratch)]:
        del os.environ[name]
    if os.path.isdir(view.temporary) and os.listdir(view.temporary):
        atexit.register(shutil.rmtree, view.scratch, ignore_errors=True)
    else:
        shutil.rmtree(view.scratch, ignore_errors=True)


# The ways in which code on the thread could have something run elsewhere, or later.


def _start_thread(confinement: Confinement, original: Call, /, function: Call, *args: Any, **kwargs: Any) -> Any:
    def confined(*its_args: Any, **its_kwargs: Any) -> None:
        state.bind_thread(confinement)
        try:
            function(*its_args, **its_kwargs)
        finally:
            _PATCHES.release()

    _PATCHES.hold()
    try:
        return original(confined, *args, **kwargs)
    except (RuntimeError, TypeError):
        _PATCHES.release()
        raise


def _at_exit(_: Confinement, original: Call, function: Call, /, *args: Any, **kwargs: Any) -> Any:
    """It would run unconfined. Python's own clean-up, and what a package asks for as it is imported, must still run."""
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
    caller = next(frame for frame in frames if frame.f_globals.get("__package__") != __package__)
    is_pythons = str(caller.f_globals.get("__name__")).partition(".")[0] in sys.stdlib_module_names
    is_importing = any(frame.f_code.co_filename.startswith("<frozen importlib") for frame in frames)
    if is_pythons or (is_importing and "-packages" in caller.f_code.co_filename):
        return original(function, *args, **kwargs)
    return function


def _start_program(confinement: Confinement, original: Call, /, *args: Any, **kwargs: Any) -> None:
    """The environment is the whole session's, so each program is told of the scratch folder as it starts."""
    call = inspect.signature(original).bind(*args, **kwargs)
    given = call.arguments.get("env")
    call.arguments["env"] = {**(os.environ if given is None else given), **confinement.environment}
    original(*call.args, **call.kwargs)


def _on_signal(_: Confinement, original: Call, /, signalnum: int, handler: object) -> Any:
    """The handler would run on the main thread, and only that thread may set one."""
    return signal.getsignal(signalnum)


_HANDLERS: dict[str, Handler] = {
    "_thread:start_new_thread": _start_thread,
    "_thread:start_joinable_thread": _start_thread,
    "subprocess:Popen.__init__": _start_program,
    "atexit:register": _at_exit,
    "signal:signal": _on_signal,
}
_PATCHES = Patches(file_calls.HANDLERS | logs.HANDLERS | backstop.HANDLERS | _HANDLERS)
