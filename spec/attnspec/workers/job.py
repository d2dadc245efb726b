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
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from attnspec.loader import LoadError
from attnspec.loader.sources import read
from attnspec.workers import child
from attnspec.workers.outcome import NARROW, Mailbox, Stopped
from attnspec.workers.reads import Stamp, Stamps, logged_reads, stamp

T = TypeVar("T")
_START_UP = 120  # seconds allowed for importing torch. The child times its own work; this is for one that cannot.
_CENSUS = 1  # seconds between searches for a worker's descendants, each of which reads all the machine's processes
_FRAME = re.compile(r'File "(.*)", line (\d+)')
_NOT_USERS = ("<", sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]))


@dataclass(frozen=True)
class Limits:
    timeout: float = 60  # seconds for one target, not counting the import of torch
    memory_gb: float = 4  # resident, for one target's process and its descendants
    jobs: int | None = None  # targets at a time; None is one for each core


class Job(Generic[T]):
    def __init__(
        self,
        context: Any,
        work: Callable[[str], T],
        target: str,
        limits: Limits,
        script: child.Script | None = None,
        logs_reads: bool = False,
    ) -> None:
        self._limits = limits
        self._otherwise = "give the script smaller sizes" if script else NARROW
        self._heard = 0  # bytes of a script's output
        self._mailbox = Mailbox(Path(tempfile.mkdtemp(prefix="attnspec-")))
        if logs_reads:
            self._mailbox.reads.touch()
        self._started = self._counted = time.monotonic()
        self._in_descendants = 0  # resident bytes, when they were last counted
        self._told: Stamp = None
        self._overran: str | None = None
        arguments = (work, target, self._mailbox, limits.timeout, script)
        self.process = context.Process(target=child.main, args=arguments, daemon=True)
        self.process.start()

    def is_over(self) -> bool:
        if self._has_ended(0.5 if self._mailbox.outcome.exists() else 0):
            return True
        age = time.monotonic() - self._started
        is_stuck = age > self._limits.timeout + _START_UP and not self._mailbox.delegates.exists()
        if _text_of(self._mailbox.stack_at_timeout) or is_stuck:
            self._has_ended(0.05)  # for the rest of the stack to be written
            at = _users_line(self._mailbox.stack_at_timeout)
            self._overran = (
                f"timed out: the code was still running after {self._limits.timeout:g} s{at}. "
                f"Allow more with `--timeout`, or {self._otherwise}."
            )
        elif age > 0.2 and self._resident() > self._limits.memory_gb * 2**30:
            took = f"the code took over {self._limits.memory_gb:g} GB of memory."
            self._overran = f"{took} Allow more with `--memory`, or {self._otherwise}."
        return self._overran is not None

    def news(self) -> tuple[str, bytes]:
        """A script's status, and what it has printed since this was last asked."""
        printed = b""
        with suppress(FileNotFoundError), self._mailbox.output.open("rb") as file:
            file.seek(self._heard)
            printed = file.read()
        self._heard += len(printed)
        return self._mailbox.get(self._mailbox.status) or "", printed

    def fresh_progress(self) -> T | None:
        """Of a worker that delegates, if it has saved any since this was last asked."""
        saved = stamp(self._mailbox.progress) if self._mailbox.delegates.exists() else None
        is_fresh, self._told = saved != self._told, saved
        return self._mailbox.get(self._mailbox.progress) if is_fresh else None

    def reads(self) -> Stamps:
        return logged_reads(self._mailbox.reads)

    def outcome(self) -> T | Stopped:
        mailbox = self._mailbox
        try:
            outcome: T | Stopped = mailbox.get(mailbox.outcome) if mailbox.outcome.exists() else self._why_it_ended()
            if isinstance(outcome, Stopped):
                return Stopped(outcome.reason, mailbox.get(mailbox.progress))
        except (pickle.UnpicklingError, ImportError, AttributeError) as error:
            return Stopped(f"internal error in attnspec: the result is unreadable: {error}. Please report it.")
        return outcome

    def _why_it_ended(self) -> Stopped:
        code = self.process.exitcode
        if reason := self._overran or self._mailbox.last_words():
            return Stopped(reason)
        if code >= 0:
            return Stopped(f"the code exited, with status {code}. Remove the exit, or {self._otherwise}.")
        at = _users_line(self._mailbox.stack_at_crash)
        hint = ", as the system does when memory runs out" if -code == signal.SIGKILL else ""
        return Stopped(
            f"the process crashed{at}: signal {-code} ({signal.strsignal(-code)}) ended it{hint}. "
            f"Run the code by itself to see why, or {self._otherwise}."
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
        self._mailbox.close()
        shutil.rmtree(self._mailbox.folder, ignore_errors=True)

    def _has_ended(self, patience: float) -> bool:
        self.process.join(patience)
        return not self.process.is_alive()

    def _resident(self) -> int:
        import psutil

        with suppress(psutil.Error):
            worker = psutil.Process(self.process.pid)
            if time.monotonic() - self._counted > _CENSUS and not self._mailbox.delegates.exists():
                self._counted = time.monotonic()
                self._in_descendants = sum(process.memory_info().rss for process in worker.children(recursive=True))
            return int(worker.memory_info().rss) + self._in_descendants
        return 0


def _text_of(stack: Path) -> str:
    return stack.read_text("unicode_escape" if os.sep == "/" else "latin-1", "replace") if stack.exists() else ""


def _users_line(stack: Path) -> str:
    """The innermost line of the user's code in a stack that faulthandler wrote, as " at model.py:3"."""
    for filename, line in _FRAME.findall(_text_of(stack)):
        if not filename.startswith(_NOT_USERS) and "-packages" not in filename:
            with suppress(LoadError):
                return f" at {read(Path(filename)).where(int(line))}"
    return ""
