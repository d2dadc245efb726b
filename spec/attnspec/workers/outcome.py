"""How a worker's outcome reaches its parent, and the reason that is given when the work did not finish."""

import os
import pickle
import traceback
from dataclasses import dataclass
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from attnspec.loader import LoadError, as_absent_error
from attnspec.loader.errors import InternalError, one_line
from attnspec.loader.scope import Scope
from attnspec.loader.sources import place

NARROW = "name one class at small sizes, as in `attnspec check 'model.py:Class(arguments)'`"


@dataclass(frozen=True)
class Stopped:
    reason: str  # what happened, and what to do next
    progress: Any = None  # what the work last gave to `save_progress`


class Mailbox:
    """Files in a worker's scratch folder, which it writes and its parent reads."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.outcome, self.progress = folder / "outcome.pickle", folder / "progress.pickle"
        self.status, self.output = folder / "status.pickle", folder / "output.txt"  # of a script
        self.reads = folder / "reads.jsonl"  # its parent makes this, if it wants to be told
        self.delegates = folder / "delegates"  # it is there once the worker has workers, each with limits of its own
        self.stack_at_crash, self.stack_at_timeout = folder / "crash.txt", folder / "timeout.txt"
        self._reader, self._writer = Pipe(duplex=False)  # for saying that files cannot be written

    def put(self, file: Path, pickled: bytes) -> None:
        """Whole or not at all, since the worker may be killed at any moment."""
        draft = self.folder / "draft"
        draft.write_bytes(pickled)
        os.replace(draft, file)

    def get(self, file: Path) -> Any:
        return pickle.loads(file.read_bytes()) if file.exists() else None

    def put_last_words(self, error: BaseException) -> None:
        """For a worker that cannot leave its outcome."""
        if isinstance(error, OSError):
            reason = (
                f"the result could not be written in {self.folder.parent}: {error.strerror}. "
                "Make room there, or set TMPDIR to another folder."
            )
        else:
            reason = reason_for(error)
        self._writer.send(reason)

    def last_words(self) -> str | None:
        return self._reader.recv() if self._reader.poll() else None

    def close(self) -> None:
        self._reader.close()
        self._writer.close()


def reason_for(error: BaseException) -> str:
    """An error that came through none of the user's code is ours."""
    if isinstance(error, LoadError | InternalError):
        return str(error)
    frames = list(traceback.walk_tb(error.__traceback__))
    users = [(frame, line) for frame, line in frames if isinstance(frame.f_builtins, Scope)]
    frame, line = (users or frames)[-1]
    at = place(frame.f_code.co_filename, line)
    if isinstance(error, SystemExit):
        return f"the code exited, with {error.code!r}, at {at}. Remove the exit, or {NARROW}."
    if isinstance(error, MemoryError):
        return f"the code ran out of memory at {at}. To build less, {NARROW}."
    if users or as_absent_error(error):
        return f"the code stopped at {at}: {one_line(error)}. Mend that, or {NARROW}."
    return f"internal error in attnspec, at {at}: {one_line(error)}. Please report it."
