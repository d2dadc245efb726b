"""Bind a whole program: the largest components first, since they show how the smaller ones are used."""

import copy
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import Any

import torch

import attnspec
from attnspec.account import candidates, uncovered, unrun, unwritten
from attnspec.account.examiner import Examiner
from attnspec.account.huggingface import bind_librarys
from attnspec.account.ledger import Ledger, Outcome
from attnspec.account.mask_builders import bind_builders_beside, bind_mask_builders
from attnspec.account.rivals import rivals
from attnspec.account.rotations import bind_rotations
from attnspec.account.turns import Turns
from attnspec.account.unexercised import unexercised
from attnspec.account.unfinished import is_unfinished
from attnspec.adapter import TorchComponent
from attnspec.bind.binding import Binding, Unbound, adapter_file
from attnspec.bind.catalogue import Catalogue, Definition
from attnspec.bind.huggingface import source_in, source_of
from attnspec.bind.traits import is_named_a_part
from attnspec.huggingface.models import class_of, is_model, is_the_librarys
from attnspec.loader import Program, path_of
from attnspec.result import Stretch, Uncovered
from attnspec.subject import Offer
from attnspec.trace.frames import GENERATED


class Binder:
    def __init__(self, program: Program, instance: object = None) -> None:
        self.program, self.catalogue = program, Catalogue(program)
        self.is_named = bool(program.name or program.saved) or instance is not None  # only one thing is asked for
        imports = {"copy": copy, "torch": torch, "attnspec": attnspec, "SimpleNamespace": SimpleNamespace}
        self.scope: dict[str, Any] = {**imports, "instance": instance, **self.catalogue.aliases}  # an adapter's globals
        self.ledger = Ledger(self.catalogue)
        self.examiner = Examiner(self.ledger, self.scope)
        self.turns = Turns()
        self.asked: list[Definition] = []  # all that has to be accounted for
        self.waiting: list[Definition] = []  # those of them that have not had their turn

    @property
    def bindings(self) -> list[Outcome]:
        broken = (Unbound(name, f"It could not be loaded: {why}") for name, why in self.program.broken.items())
        return [*self.ledger.reported, *self.ledger.failures(), *broken]

    def offers(self, before_each: Callable[[], None]) -> Iterator[Offer]:
        """Each as soon as it is bound. What failed comes last, since a later binding may yet run it."""
        done = 0
        for _ in self._steps():
            fresh, done = self.ledger.reported[done:], len(self.ledger.reported)
            yield from map(self.offer_for, fresh)
            before_each()
        yield from map(self.offer_for, self.bindings[done:])

    def adapter(self) -> str:
        return adapter_file(self.bindings, {alias: path_of(module) for alias, module in self.catalogue.aliases.items()})

    def unfinished(self) -> list[Definition]:
        """The modules and functions that have not been run yet."""
        left = (d for d in (*self.waiting, *self.ledger.failed) if d not in self.ledger.covered)
        return [d for d in left if d.is_module or candidates.may_take_sequences(d)]

    def has_unfinished_code(self) -> bool:
        return is_unfinished(self.asked, self.ledger)

    def not_run(self, adapted: list[Offer]) -> list[Stretch]:
        """In the parts that were asked for, and in all that was entered. `adapted` are an adapter's offers."""
        lines = self.ledger.lines
        for offer in adapted:
            if isinstance(offer, TorchComponent):
                lines.add(offer.lines())
        every = self.catalogue.definitions.values()
        entered = [d for d in every if any(function.__code__ in lines.entered for function in d.functions)]
        parts = [d for d in self.asked if d.is_module or d in self.ledger.failed]
        return unrun.not_run([*entered, *parts], lines)

    def forwards_with_a_loss(self) -> set[str]:
        """By qualified name, those whose loss has not run."""
        found = uncovered.not_covered(_scopes_of(self.catalogue.definitions.values()), [], self.ledger.lines)
        return {each.name for each in found if each.kind == "loss" and each.name.endswith(".forward")}

    def not_covered(self) -> list[Uncovered]:
        """In the target's files; or, if it names a class, in that and its parts."""
        if self.is_named:
            scopes = _scopes_of(part for definition in self.asked for part in definition.reach)
        else:
            scopes = [scope for entry in self.program.entries for scope in uncovered.scopes(str(entry.__file__))]
        return uncovered.not_covered(scopes, self.ledger.losses, self.ledger.lines)

    def offer_for(self, outcome: Outcome) -> Offer:
        """What its text gives in an adapter."""
        defined: dict[str, Any] = {}
        exec(compile(outcome.text("check"), GENERATED, "exec"), self.scope, defined)
        defined["check"].assumed = outcome.assumed
        if isinstance(outcome, Binding):
            defined["check"].rivals = partial(rivals, outcome, self.offer_for)
        offer: Offer = defined["check"]
        return offer

    def _steps(self) -> Iterator[None]:
        """Does all the work, and pauses after each definition."""
        yield from self._bind_named() if self.is_named else self._bind_asked()
        yield from self._bind_inner()
        ledger = self.ledger
        bind_rotations([d for d in self.asked if not unwritten.stub(d)], ledger, self.scope)
        if not self.is_named:
            bind_mask_builders([d for d in self.asked if not unwritten.stub(d)], ledger, self.scope)
        elif self.scope["instance"] is not None and self.asked:
            bind_builders_beside(self.asked[0], ledger, self.scope)
        for definition in self.catalogue.definitions.values():
            has_run = definition in ledger.covered or definition in ledger.other_networks
            if gap := (has_run and unwritten.misspelling(definition)) or unexercised(definition, ledger.lines):
                ledger.reported.append(gap)

    def _bind_named(self) -> Iterator[None]:
        """The class, function or instance that the user has named."""
        if config := self.program.saved:
            bind_librarys(source_in(config.parent), self.ledger, self.scope)
            yield
            return
        aliases = (self.catalogue.alias_of(vars(entry)) for entry in self.program.entries)
        for text in [f"{alias}.{self.program.name}" for alias in aliases] if self.program.name else ["instance"]:
            value = eval(text, self.scope)
            if is_model(value) and is_the_librarys(class_of(value)):
                bind_librarys(source_of(value, text, self.program.arguments), self.ledger, self.scope)
                yield
                continue
            if isinstance(value, type | FunctionType):
                definition, instance = self.catalogue.add(self.program.name or value.__name__, value, text), None
            else:
                definition = self.catalogue.add(type(value).__name__, type(value), f"type({text})")
                instance = text
            self.asked.append(definition)
            self.examiner.examine(definition, named=True, instance=instance)
            yield

    def _bind_asked(self) -> Iterator[None]:
        self.asked = sorted(self.catalogue.asked(), key=lambda d: (not candidates.is_factory(d), -len(d.reach)))
        self.waiting = self.asked[:]
        yield
        while self.waiting:
            for definition in self.turns.take(self._account_for, self.turns.next_of(self.waiting), self._is_owed):
                if definition.is_module and definition not in self.ledger.covered:  # it is still checked in its parts
                    parts = [part for part in definition.refers_to if part.is_module and part not in self.asked]
                    self.asked += parts
                    self.waiting += parts
                if definition.is_module or candidates.may_take_sequences(definition):  # a pause looks at all that wait
                    yield
                self.waiting.remove(definition)

    def _is_owed(self, definition: Definition) -> bool:
        """Whether it may be a part, and has not been accounted for."""
        if definition.is_module:
            return definition not in self.ledger.covered
        kinds = (candidates.may_take_sequences, candidates.is_position_function, candidates.is_factory)
        is_unrun_part = definition not in self.ledger.covered and any(is_kind(definition) for is_kind in kinds)
        return is_unrun_part or bool(_unwritten_part(definition))

    def _account_for(self, definition: Definition) -> None:
        if definition.is_module:
            self._account_for_module(definition)
        elif stub := _unwritten_part(definition):
            self.ledger.reported.append(stub)
        else:
            self.examiner.examine(definition)

    def _account_for_module(self, module: Definition) -> None:
        # A norm or a table of positions is still checked by itself, in whatever network it is used.
        is_another_network = module in self.ledger.other_networks and not is_named_a_part(module)
        if candidates.is_a_loss(module):
            self.ledger.losses.append(module)
        elif not is_another_network and not candidates.is_never_called(module):
            self.examiner.examine(module)

    def _bind_inner(self) -> Iterator[None]:
        """A model uses its attention in one way only: with k the same as v, and perhaps never with a mask.

        So that and the positions are run alone too. Other parts are, only if the model left some of their lines unrun.
        """
        ledger, first = self.ledger, list(self.examiner.inner_parts)
        bound = {outcome.guess.name for outcome in ledger.reported if isinstance(outcome, Binding)}
        inside = [d for d in self.catalogue.definitions.values() if d.is_module and d in ledger.covered]

        def is_owed(definition: Definition) -> bool:
            return definition in first or unrun.has_unrun_lines([definition], ledger.lines)

        inner, done = [*first, *(d for d in inside if d not in first and d.name not in bound)], len(ledger.reported)
        for _ in self.turns.take(self.examiner.examine_inner, inner, is_owed):
            if len(ledger.reported) > done:
                done = len(ledger.reported)
                yield


def _unwritten_part(function: Definition) -> Unbound | None:
    return unwritten.stub(function) if candidates.is_named_for_a_part(function) else None


def _scopes_of(definitions: Iterable[Definition]) -> list[uncovered.Scope]:
    functions = (pair for definition in definitions for pair in definition.trees_by_function.items())
    return [uncovered.Scope(f.__code__.co_filename, f.__qualname__, tree.body) for f, tree in functions]
