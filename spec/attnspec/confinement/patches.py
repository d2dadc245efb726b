"""Replace functions for confined threads alone, and only for as long as there is such a thread."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import update_wrapper
from pkgutil import resolve_name
from types import MethodType, ModuleType
from typing import Any

from attnspec.confinement import state, view

Handler = Callable[..., Any]  # takes the confinement, the original function, and then that function's arguments

# Importing needs the system's own calls. The others are large, and look these functions up where they live.
_LEFT_ALONE = {"posix", "nt", "_io", "torch", "numpy", "scipy", "sympy"}


class StandIn:
    """Outside confinement it acts as the original, so a reference to it that is kept does no harm."""

    def __init__(self, name: str, original: Callable[..., Any], handler: Handler) -> None:
        update_wrapper(self, original)
        self._name, self.original, self._handler = name, original, handler

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        confinement = state.current()
        if confinement is None or view.uses_real_paths():
            return self.original(*args, **kwargs)
        return self._handler(confinement, self.original, *args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """A built-in function that is kept in a class does not become a method."""
        return MethodType(self, instance) if instance is not None and hasattr(self.original, "__get__") else self

    def __eq__(self, other: object) -> bool:
        """For tests such as `os.stat in os.supports_fd`."""
        return other is self or other is self.original

    def __hash__(self) -> int:
        return hash(self.original)

    def __reduce__(self) -> tuple[Any, ...]:
        return resolve_name, (self._name,)


class Patches:
    """Stand-ins by name, as in "os:remove" or "logging:Handler.handle". What this Python lacks is passed over."""

    def __init__(self, handlers: dict[str, Handler]) -> None:
        self._handlers = handlers
        self._applied: list[tuple[object, str, StandIn]] = []
        self._holders = 0
        self._lock = threading.RLock()

    def hold(self) -> None:
        with self._lock:
            self._holders += 1
            if self._holders == 1:
                self._apply()

    def release(self) -> None:
        with self._lock:
            self._holders -= 1
            if self._holders == 0:
                self._remove()

    def _apply(self) -> None:
        for name, owner, attribute in list(self._places()):
            stand_in = StandIn(name, getattr(owner, attribute), self._handlers[name])
            setattr(owner, attribute, stand_in)
            self._applied.append((owner, attribute, stand_in))
        _rebind({id(stand_in.original): stand_in for *_, stand_in in self._applied})

    def _remove(self) -> None:
        _rebind({id(stand_in): stand_in.original for *_, stand_in in self._applied})
        for owner, attribute, stand_in in self._applied:
            if vars(owner).get(attribute) is stand_in:
                setattr(owner, attribute, stand_in.original)
        self._applied.clear()

    def _places(self) -> Iterator[tuple[str, Any, str]]:
        for name in self._handlers:
            module, _, path = name.partition(":")
            inside, _, attribute = path.rpartition(".")
            with suppress(ImportError, AttributeError):
                owner = resolve_name(f"{module}:{inside}")
                if hasattr(owner, attribute):
                    yield name, owner, attribute


def _rebind(replacements: dict[int, object]) -> None:
    """Reach the names that `from os import remove` made. A notebook's own `open` calls one of those."""
    for names in namespaces():
        if not replacements.keys().isdisjoint(map(id, list(names.values()))):
            names.update({key: replacements[id(old)] for key, old in names.copy().items() if id(old) in replacements})


def namespaces() -> Iterator[dict[str, Any]]:
    """The globals of the loaded modules."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] not in _LEFT_ALONE and issubclass(type(module), ModuleType):
            yield object.__getattribute__(module, "__dict__")  # without making a lazy module load itself
