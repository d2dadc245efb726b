"""The account of a program's definitions: which were bound, which ran inside others, and which were not."""

import inspect
from collections.abc import Iterable
from types import CodeType

from torch import nn

from attnspec.account.unwritten import is_a_stub
from attnspec.bind.binding import Binding, Unbound
from attnspec.bind.catalogue import Catalogue, Definition
from attnspec.bind.traits import holds_attention
from attnspec.observe.specimen import Pass
from attnspec.trace.lines import Lines

Outcome = Binding | Unbound


class Ledger:
    def __init__(self, catalogue: Catalogue) -> None:
        self.catalogue = catalogue
        self.reported: list[Outcome] = []  # final, in the order in which they were found
        self.failed: dict[Definition, Outcome] = {}  # a later run may yet cover these; a Binding here shows a crash
        self.covered: set[Definition] = set()  # it runs in some binding
        self.other_networks: set[Definition] = set()  # it ran in a network of another kind
        self.losses: list[Definition] = []
        self.assembled: set[Definition] = set()  # it takes built parts
        self.helpers: set[Definition] = set()  # it failed, and does not look like a part by itself
        self.lines = Lines()  # of all runs
        self.fully_checked: set[CodeType] = set()  # the functions that ran with no flag turned, where all rules apply
        self.checked_flags: set[str] = set()  # such as "fused=True"
        self.notes: list[str] = []

    def classes_in(self, run: Pass) -> list[Definition]:
        """Those whose code ran, those that only hold modules whose code ran, and the bases of both."""
        ran = {call.module for call in run.tape.stack.calls}
        held = run.module.modules() if isinstance(run.module, nn.Module) else ()
        holders = [module for module in held if not ran.isdisjoint(module.modules())]
        classes = {base for module in (*ran, *holders, run.module) for base in type(module).__mro__}
        return [d for d in self.catalogue.definitions.values() if d.is_class and d.value in classes]

    def add_checked_lines(self, lines: Lines) -> None:
        self.lines.add(lines)
        self.fully_checked |= lines.entered

    def cover(self, definitions: Iterable[Definition]) -> None:
        """These, and whatever has been entered: a function, or a module that did nothing to a tensor."""
        self.covered.update(definitions)
        for definition in self.catalogue.definitions.values():
            entry = vars(definition.value).get("forward") if definition.is_class else definition.value
            if entry and getattr(inspect.unwrap(entry), "__code__", None) in self.fully_checked:
                self.covered.add(definition)

    def is_overridden(self, base: Definition) -> bool:
        """Whether it is a base class with an attention, whose own `forward` has been written and has not run."""
        forward = vars(base.value).get("forward")
        tree = base.trees_by_function.get(forward) if forward else None
        if not forward or not tree or is_a_stub(tree) or not base.value.__subclasses__():
            return False
        return holds_attention(base) and forward.__code__ not in self.fully_checked

    def is_held_by_a_failure(self, part: Definition) -> bool:
        """Whether a module that holds this part could not be checked."""
        return any(holder.is_module and part in holder.refers_to for holder in self.failed.keys() - self.covered)

    def failures(self) -> list[Outcome]:
        """Those left to report. One whose guess stopped at another's crash is reported as that crash."""
        failed = [outcome for definition, outcome in self.failed.items() if not self._is_explained(definition)]
        crash_sites = {outcome.stops_at for outcome in failed if isinstance(outcome, Binding)}

        def as_crash(outcome: Outcome) -> Outcome:
            guesses = outcome.crashes if isinstance(outcome, Unbound) else []
            return next((guess for guess in guesses if guess.stops_at in crash_sites), outcome)

        return list(map(as_crash, failed))

    def _is_explained(self, definition: Definition) -> bool:
        """Whether its failure says nothing new: it ran elsewhere, or what uses it is reported."""
        if definition in self.covered:
            return True
        users = {other: outcome for other, outcome in self.failed.items() if definition in other.reach[1:]}
        if definition in self.helpers:
            return definition in self.other_networks or bool(users.keys() - self.helpers - self.covered)
        factory_crashes = any(not user.is_class and isinstance(outcome, Binding) for user, outcome in users.items())
        return factory_crashes and definition in self.assembled and isinstance(self.failed[definition], Unbound)
