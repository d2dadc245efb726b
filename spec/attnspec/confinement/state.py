"""Which confinement, if any, the calling thread is in."""

import os
import threading
from dataclasses import dataclass, field

from attnspec.confinement.view import View

_CACHES = ("TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH", "NUMBA_CACHE_DIR")


@dataclass(eq=False)
class Confinement:
    view: View
    is_enforced: bool = False  # by the kernel
    changes: set[tuple[str, ...]] = field(default_factory=set)  # the removals, moves and links that have been made

    @property
    def environment(self) -> dict[str, str]:
        """Variables that give compilers and other programs somewhere to write."""
        caches = {name: os.path.join(self.view.scratch, "caches", name.lower()) for name in _CACHES}
        return {"TMPDIR": self.view.temporary, **caches}


class _Thread(threading.local):
    confinement: Confinement | None = None


_thread = _Thread()


def current() -> Confinement | None:
    return _thread.confinement


def is_confined() -> bool:
    return _thread.confinement is not None


def bind_thread(confinement: Confinement) -> None:
    _thread.confinement = confinement


def bind_process(confinement: Confinement) -> None:
    """The class's value is that of each thread which has none of its own."""
    _Thread.confinement = _thread.confinement = confinement
