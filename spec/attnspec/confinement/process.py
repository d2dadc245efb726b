"""Confine a whole process for good, as a worker does: it exists only to run the user's code."""

import os
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from attnspec.confinement import backstop, file_calls, logs, state
from attnspec.confinement.patches import Patches
from attnspec.confinement.paths import is_within, named
from attnspec.confinement.view import View

_PATCHES = Patches(file_calls.HANDLERS | logs.HANDLERS | backstop.HANDLERS)


@contextmanager
def ready_to_confine() -> Iterator[None]:
    """Spares each fork in the block a search of all the modules. This process is not confined, and acts as before."""
    _PATCHES.hold()
    try:
        yield
    finally:
        _PATCHES.release()


def confine_process(scratch: Path, project: Path, home: Path) -> str:
    """Call it on the only thread. Gives the project's twin, which is the folder to work in.

    `home` is the user's own working directory.
    """
    confinement = state.Confinement(View(scratch))
    twin = confinement.view.skeleton(project)
    os.environ.update(confinement.environment)
    tempfile.tempdir = confinement.view.temporary
    _disconnect_open_files(confinement.view.scratch)
    _PATCHES.hold()
    backstop.enforce(confinement, [project, home])
    state.bind_process(confinement)
    return twin


def _disconnect_open_files(scratch: str) -> None:
    """A fork inherits the files that its parent is writing, and no rule applies to a file that is open already."""
    if sys.platform == "win32":
        return
    import fcntl

    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):  # the listing's own descriptor is gone
            is_writable = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_WRONLY | os.O_RDWR)
            if is_writable and stat.S_ISREG(os.fstat(descriptor).st_mode) and not is_within(named(descriptor), scratch):
                os.dup2(nothing, descriptor)
    os.close(nothing)
