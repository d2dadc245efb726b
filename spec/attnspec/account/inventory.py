"""What a loaded target offers to be checked, and afterwards what of it was never run."""

from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from attnspec.loader import Program
from attnspec.loader.frameworks import advice_for_code
from attnspec.loader.sources import shown
from attnspec.result import Obstacle, Stretch, Uncovered
from attnspec.subject import Offer, Subject

if TYPE_CHECKING:
    from attnspec.account.binder import Binder


class Inventory:
    """An adapter file gives its own offers; anything else is bound."""

    def __init__(self, programs: list[Program], instance: object = None) -> None:
        """With an `instance`, which may also be a class or a function, only that is checked."""
        self.program, self.instance = programs[0], instance
        values = (value for program in programs for entry in program.entries for value in vars(entry).values())
        self.adapted = [] if instance is not None else [value for value in values if isinstance(value, Offer)]

    @cached_property
    def binder(self) -> "Binder":
        from attnspec.account.binder import Binder  # it needs torch, which an adapter of plain functions does not

        return Binder(self.program, self.instance)

    def offers(self, before_each: Callable[[], None] = lambda: None) -> Iterator[Offer]:
        """`before_each` is called before each piece of work on the user's code."""
        if not self.adapted:
            yield from self.binder.offers(before_each)
        for offer in self.adapted:
            before_each()
            yield offer

    def unreached(self) -> str:
        """For a run that is stopped now."""
        waiting = [] if self.adapted else self.binder.unfinished()
        files = sorted({shown(Path(f.__code__.co_filename)) for definition in waiting for f in definition.functions})
        if len(self.program.entries) > 1 and files:
            return f"These files were not reached, or not finished: {', '.join(files)}."
        return "What is listed was checked before that."

    def obstacle(self) -> Obstacle | None:
        """Once all has been run."""
        if self.program.has_unparsable_code and self.program.broken:
            return "unparsable"
        return "unfinished" if not self.adapted and self.binder.has_unfinished_code() else None

    def advice_to_export(self) -> str | None:
        """For code that imports another framework, and has no torch module."""
        if self.adapted or any(definition.is_module for definition in self.binder.catalogue.definitions.values()):
            return None
        return advice_for_code(self.program.entries)

    def notes(self) -> list[str]:
        return [*self.program.notes, *([] if self.adapted else self.binder.ledger.notes)]

    @property
    def _has_users_code(self) -> bool:
        """An adapter may load none of a project's files."""
        return not self.adapted or len(self.program.modules) > len(self.program.entries)

    def not_run(self) -> list[Stretch]:
        return self.binder.not_run(self.adapted) if self._has_users_code else []

    def own_losses(self, offers: list[Offer]) -> Iterator[Subject]:
        """Call each loss in a model's `forward` that its binding did not reach."""
        if self._has_users_code and (waiting := self.binder.forwards_with_a_loss()):
            from attnspec.watch.own_loss import observe_own_losses  # few checks need what it imports

            yield from observe_own_losses(offers, waiting, self.binder.ledger.lines)

    def not_covered(self) -> list[Uncovered]:
        return [] if self.adapted else self.binder.not_covered()
