"""One worker as its parent sees it: started, watched for time and memory, heard, and cleared away."""

import os
import pickle
import re
import shutil
import signal
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

from attnspec.loader import LoadError
from attnspec.loader.sources import read
from attnspec.workers import child
from attnspec.workers.child import NARROW, Limits, Stopped

T = TypeVar("T")
_START_UP = 120  # seconds allowed for importing torch. The child times its own work; this is for one that cannot.
_FRAME = re.compile(r'File "(.*)", line (\d+)')
_NOT_USERS = ("<", sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]))


class Job(Generic[T]):
    def __init__(self, context: Any, work: Callable[[str], T], target: str, limits: Limits) -> None:
        self._limits = limits
        self._scratch = Path(tempfile.mkdtemp(prefix="attnspec-"))
        self._started = time.monotonic()
        self._overran: str | None = None
        arguments = (work, target, self._scratch, limits.timeout)
        self.process = context.Process(target=child.main, args=arguments, daemon=True)
        self.process.start()

    def is_over(self) -> bool:
        if self._has_ended(0.5 if (self._scratch / child.OUTCOME).exists() else 0):
            return True
        age = time.monotonic() - self._started
        if self._stack().startswith("Timeout") or age > self._limits.timeout + _START_UP:
            self._has_ended(0.05)  # for the rest of the stack to be written
            self._overran = (
                f"timed out: the code was still running after {self._limits.timeout:g} s{self._at()}. "
                f"Allow more with `--timeout`, or {NARROW}."
            )
        elif age > 0.2 and self._resident() > self._limits.memory_gb * 2**30:
            self._overran = (
                f"the code took over {self._limits.memory_gb:g} GB of memory. Allow more with `--memory`, or {NARROW}."
            )
        return self._overran is not None

    def outcome(self) -> T | Stopped:
        try:
            outcome: T | Stopped = self._left(child.OUTCOME, self._why_it_ended)
            if isinstance(outcome, Stopped):
                return Stopped(outcome.reason, self._left(child.PROGRESS, lambda: None))
        except (pickle.UnpicklingError, ImportError, AttributeError) as error:
            return Stopped(f"internal error in attnspec: the result is unreadable: {error}. Please report it.")
        return outcome

    def _left(self, name: str, otherwise: Callable[[], object]) -> Any:
        path = self._scratch / name
        return pickle.loads(path.read_bytes()) if path.exists() else otherwise()

    def _why_it_ended(self) -> Stopped:
        code = self.process.exitcode
        if self._overran:
            return Stopped(self._overran)
        if code >= 0:
            return Stopped(f"the code exited, with status {code}. Remove the exit, or {NARROW}.")
        hint = ", as the system does when memory runs out" if -code == signal.SIGKILL else ""
        return Stopped(
            f"the process crashed{self._at()}: signal {-code} ({signal.strsignal(-code)}) ended it{hint}. "
            f"Run the code by itself to see why, or {NARROW}."
        )

    def close(self) -> None:
        if self.process.is_alive():
            child.kill_descendants(self.process.pid)
            self.process.kill()
        if sys.platform != "win32":
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.join()
        self.process.close()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _has_ended(self, patience: float) -> bool:
        self.process.join(patience)
        return not self.process.is_alive()

    def _resident(self) -> int:
        import psutil

        with suppress(psutil.Error):
            worker = psutil.Process(self.process.pid)
            return sum(process.memory_info().rss for process in (worker, *worker.children(recursive=True)))
        return 0

    def _stack(self) -> str:
        path = self._scratch / child.STACK
        return path.read_text("unicode_escape" if os.sep == "/" else "latin-1", "replace") if path.exists() else ""

    def _at(self) -> str:
        """The innermost line of the user's code in the stack that the child left."""
        for filename, line in _FRAME.findall(self._stack()):
            if not filename.startswith(_NOT_USERS) and "-packages" not in filename:
                with suppress(LoadError):
                    return f" at {read(Path(filename)).where(int(line))}"
        return ""
