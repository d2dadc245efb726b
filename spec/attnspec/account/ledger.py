"""The account of a program's definitions: which were bound, which ran inside others, and which were not."""

import inspect
from collections.abc import Iterable
from types import CodeType

from torch import nn

from attnspec.bind.binding import Binding, Unbound
from attnspec.bind.catalogue import Catalogue, Definition
from attnspec.observe.specimen import Pass
from attnspec.trace.lines import Lines


class Ledger:
    def __init__(self, catalogue: Catalogue) -> None:
        self.catalogue = catalogue
        self.bound: list[Binding | Unbound] = []
        self.failed: dict[Definition, Binding | Unbound] = {}  # a Binding here shows a crash
        self.covered: set[Definition] = set()  # it runs in some binding
        self.others: set[Definition] = set()  # it ran in a network of another kind
        self.losses: list[Definition] = []
        self.assembled: set[Definition] = set()  # it takes built parts
        self.helpers: set[Definition] = set()  # it failed, and does not look like a part by itself
        self.lines = Lines()  # of all runs
        self.judged: set[CodeType] = (
            set()
        )  # the functions that ran where every rule applies, as under a flag not all do
        self.notes: list[str] = []

    def classes_in(self, run: Pass) -> list[Definition]:
        """Those whose code ran, and those that only hold modules whose code ran."""
        ran = {call.module for call in run.tape.stack.calls}
        holders = run.module.modules() if isinstance(run.module, nn.Module) else ()
        kinds = {type(module) for module in (*ran, *(m for m in holders if not ran.isdisjoint(m.modules())))}
        bases = {base for kind in (*kinds, type(run.module)) for base in kind.__mro__}
        return [d for d in self.catalogue.definitions.values() if d.is_class and d.value in bases]

    def take_lines(self, lines: Lines) -> None:
        """Of a binding that is checked in full."""
        self.lines.add(lines)
        self.judged |= lines.entered

    def cover(self, definitions: Iterable[Definition]) -> None:
        """These, and whatever has been entered: a function, or a module that did nothing to a tensor."""
        self.covered.update(definitions)
        for definition in self.catalogue.definitions.values():
            entry = vars(definition.value).get("forward") if definition.is_class else definition.value
            if getattr(inspect.unwrap(entry) if entry else None, "__code__", None) in self.judged:
                self.covered.add(definition)

    def failures(self) -> list[Binding | Unbound]:
        """What could not be bound alone may have been run inside another; or may stop where a part of it crashes."""
        failed = [outcome for definition, outcome in self.failed.items() if not self._is_moot(definition)]
        crashes = {outcome.stops_at for outcome in failed if isinstance(outcome, Binding)}
        return [next((c for c in getattr(o, "crashes", ()) if c.stops_at in crashes), o) for o in failed]

    def _is_moot(self, definition: Definition) -> bool:
        """Nothing is said of a helper whose user is reported, nor of our attempt to do what a crashing factory does."""
        if definition in self.covered or (definition in self.helpers and definition in self.others):
            return True
        users = {other: outcome for other, outcome in self.failed.items() if definition in other.reach[1:]}
        if definition in self.helpers:
            return any(user not in self.helpers and user not in self.covered for user in users)
        factory_crashes = any(not user.is_class and isinstance(outcome, Binding) for user, outcome in users.items())
        return factory_crashes and definition in self.assembled and isinstance(self.failed[definition], Unbound)
