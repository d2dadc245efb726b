"""Bind a whole program: the largest components first, since they show how the smaller ones are used."""

import copy
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import nn

import attnspec
from attnspec.account import candidates, other_networks, unrun
from attnspec.account.caches import Cache
from attnspec.account.flags import Flags
from attnspec.account.ledger import Ledger
from attnspec.account.mask_builders import bind_builders
from attnspec.account.position_tables import bind_table, unbound_table
from attnspec.account.unexercised import unexercised
from attnspec.account.unrun import could_run_more
from attnspec.adapter import TorchComponent
from attnspec.bind import traits
from attnspec.bind.binding import Binding, Remark, Unbound, adapter_file
from attnspec.bind.catalogue import Catalogue, Definition
from attnspec.bind.components import bindings, trains_without_masks
from attnspec.bind.constructor_search import run_search
from attnspec.bind.constructors import constructor, with_arguments
from attnspec.bind.failures import failure, unseen
from attnspec.bind.global_values import global_values
from attnspec.bind.search import Found, Search
from attnspec.bind.strategies import best_search
from attnspec.bind.trials import Bench, Exhausted
from attnspec.loader import LoadError, Program, path_of
from attnspec.observe.inventory import inventory
from attnspec.observe.specimen import Pass
from attnspec.result import Stretch, Uncovered
from attnspec.subject import Offer
from attnspec.trace.errors import Unreadable
from attnspec.trace.frames import GENERATED
from attnspec.trace.lines import Lines


class Binder:
    def __init__(self, program: Program, instance: object = None) -> None:
        self.program, self.catalogue = program, Catalogue(program)
        self.is_named = bool(program.name) or instance is not None  # only one thing is asked for
        names = {"copy": copy, "torch": torch, "attnspec": attnspec, "SimpleNamespace": SimpleNamespace}
        names |= {} if instance is None else {"instance": instance}
        self.scope: dict[str, Any] = names | self.catalogue.aliases
        self.ledger = Ledger(self.catalogue)
        self.asked: list[Definition] = []  # all that has to be accounted for
        self.waiting: list[Definition] = []  # those of them that have not had their turn
        self._inner: dict[Definition, bool] = {}  # parts worth a run of their own too, and whether they attend

    @property
    def bindings(self) -> list[Binding | Unbound]:
        broken = (Unbound(name, f"It could not be loaded: {why}") for name, why in self.program.broken.items())
        return [*self.ledger.bound, *self.ledger.failures(), *broken]

    def offer(self, binding: Binding | Unbound) -> Offer:
        """What the binding's text gives in an adapter."""
        defined: dict[str, Any] = {}
        exec(compile(binding.text("check"), GENERATED, "exec"), self.scope, defined)
        defined["check"].assumed = binding.assumed
        offer: Offer = defined["check"]
        return offer

    def offers(self, before_each: Callable[[], None]) -> Iterator[Offer]:
        """Each as soon as it is bound. What failed comes last, since a later binding may yet run it."""
        done = 0
        for _ in self._steps():
            fresh, done = self.ledger.bound[done:], len(self.ledger.bound)
            yield from map(self.offer, fresh)
            before_each()
        yield from map(self.offer, self.bindings[done:])

    def adapter(self) -> str:
        return adapter_file(self.bindings, {alias: path_of(module) for alias, module in self.catalogue.aliases.items()})

    def bind_all(self) -> "Binder":
        for _ in self._steps():
            pass
        return self

    def unfinished(self) -> list[Definition]:
        """The modules and functions that have not been run yet."""
        left = (d for d in (*self.waiting, *self.ledger.failed) if d not in self.ledger.covered)
        return [d for d in left if d.is_module or candidates.is_candidate(d)]

    def not_run(self, adapted: list[Offer]) -> list[Stretch]:
        """Of all that was asked for and is a part, and of all that was entered. `adapted` are an adapter's offers."""
        lines = self.ledger.lines
        for offer in adapted:
            lines.add(offer.lines() if isinstance(offer, TorchComponent) else Lines())
        every = self.catalogue.definitions.values()
        entered = [d for d in every if any(function.__code__ in lines.entered for function in d.functions)]
        parts = [d for d in self.asked if d.is_module or d in self.ledger.failed]
        return unrun.not_run([*entered, *parts], lines)

    def not_covered(self) -> list[Uncovered]:
        """In the target's files; or, if it names a class, in that and its parts."""
        if self.is_named:
            functions = (f for definition in self.asked for d in definition.reach for f in d.trees_by_function.items())
            scopes = [(f.__code__.co_filename, f.__qualname__, tree.body) for f, tree in functions]
        else:
            scopes = [scope for entry in self.program.entries for scope in unrun.scopes(str(entry.__file__))]
        return unrun.not_covered(scopes, self.ledger.losses, self.ledger.lines)

    def _steps(self) -> Iterator[None]:
        """Bind a definition at a time."""
        yield from self._bind_named() if self.is_named else self._bind_asked()
        yield from self._bind_inner()
        if not self.is_named:
            bind_builders(self.asked, self.ledger, self.scope)
        for definition in self.catalogue.definitions.values():
            self.ledger.bound += list(unexercised(definition, self.ledger.lines))[:1]

    def _bind_named(self) -> Iterator[None]:
        """The class, function or instance that the user has named."""
        aliases = (self.catalogue.alias_of(vars(entry)) for entry in self.program.entries)
        for text in [f"{alias}.{self.program.name}" for alias in aliases] if self.program.name else ["instance"]:
            value = eval(text, self.scope)
            if isinstance(value, type | FunctionType):
                definition, build = self.catalogue.add(self.program.name or value.__name__, value, text), None
            else:
                definition = self.catalogue.add(type(value).__name__, type(value), f"type({text})")
                build = f"attnspec.copied({text})"
            self.asked.append(definition)
            self._bind(definition, named=True, build=build)
            yield

    def _bind_asked(self) -> Iterator[None]:
        self.asked = sorted(self.catalogue.asked(), key=lambda d: (not candidates.is_factory(d), -len(d.reach)))
        self.waiting = self.asked[:]
        yield
        while self.waiting:
            definition = self.waiting[0]
            if definition not in self.ledger.covered:
                self._account_for(definition)
            # What could not be run whole, or has no `forward`, is still checked in its parts.
            if definition.is_module and definition not in self.ledger.covered:
                parts = [part for part in definition.refers_to if part.is_module and part not in self.asked]
                self.asked += parts
                self.waiting += parts
            yield
            self.waiting.pop(0)

    def _account_for(self, definition: Definition) -> None:
        if not definition.is_module:
            may_be_part = candidates.is_candidate(definition) or candidates.is_position_function(definition)
            if may_be_part or candidates.is_factory(definition):
                self._bind(definition)
        elif candidates.is_a_loss(definition):
            self.ledger.losses.append(definition)
        elif not candidates.is_never_called(definition) and not self._is_known_as_other(definition):
            self._bind(definition)

    def _is_known_as_other(self, definition: Definition) -> bool:
        """A norm or a table of positions is still checked by itself, wherever it is used."""
        return definition in self.ledger.others and not traits.is_named_a_part(definition)

    def _search(self, definition: Definition, build: str | None = None, arguments: str | None = None) -> Search:
        around, bench = global_values(definition), Bench(self.scope, definition.has_attention)
        if build:
            return Search(definition.name, build, replace(around, helpful=[]), bench)
        if not (definition.is_class or candidates.is_factory(definition) or arguments is not None):
            return Search(definition.name, definition.text, around, bench)
        template = constructor(definition)
        try:
            around.values = (with_arguments(template, definition, arguments) if arguments else {}) | around.values
        except SyntaxError as error:
            raise LoadError(f"the arguments ({arguments}) are not Python: {error.msg}.") from error
        return Search(definition.name, template, around, bench)

    def _bind(self, definition: Definition, named: bool = False, build: str | None = None) -> None:
        """A stumble over one definition costs only that one."""
        factory = candidates.is_factory(definition)
        likely = named or (candidates.looks_like_a_part(definition) and not factory)
        try:
            outcome = self._failure_to_bind(definition, named, likely or factory, build)
        except LoadError:
            raise
        except Exception as error:
            outcome = Unbound(definition.name, f"Binding stopped with {error!r}, in attnspec. Please report it.")
        is_position_function = candidates.is_position_function(definition)
        owed = definition.is_module or (is_position_function and candidates.must_be_accounted_for(definition.value))
        # The class that a factory makes is tried too, so only a crash is held against the factory.
        if outcome and (likely or owed or (factory and isinstance(outcome, Binding))):
            self.ledger.failed[definition] = outcome
            if not likely and not factory:
                self.ledger.helpers.add(definition)

    def _failure_to_bind(
        self, definition: Definition, named: bool, likely: bool, build: str | None
    ) -> Binding | Unbound | None:
        """None if it was bound, or was shown to be something else."""
        arguments = self.program.arguments if named else None
        search, found = self._search(definition, build, arguments), None
        if traits.takes_parts(definition, search.slots):
            self.ledger.assembled.add(definition)
        if arguments:
            found = run_search(search, thorough=True)
        elif definition.is_class or not (
            candidates.is_table(definition) or candidates.is_position_function(definition)
        ):
            search, found = best_search(definition, search, likely or traits.holds_attention(definition))
        may_be_part = likely or candidates.is_candidate(definition)
        if may_be_part and (self._accept(search, found, definition) or self._accept_table(search, definition)):
            return None
        if candidates.is_position_function(definition) and not likely:
            return unbound_table(definition)
        ran = found.trial if found and found.trial.run and not found.trial.run.error else None
        if ran and ran.run and (ran.sites is not None or other_networks.is_recurrent(ran.run)) and not named:
            return self._as_other(ran.run, definition)
        if not likely and definition.is_module and (trial := other_networks.other_run(search)) and trial.run:
            return self._as_other(trial.run, definition)
        return failure(search, found, definition, may_crash=likely)

    def _as_other(self, run: Pass, definition: Definition) -> Unbound | None:
        doubt = other_networks.doubt(run, definition)
        if not doubt and traits.holds_attention(definition) and not other_networks.is_recurrent(run):
            doubt = "no part of a Transformer was seen in it"
        if doubt:
            return unseen(definition.name, doubt)
        self.ledger.others.update(self.ledger.classes_in(run))
        return None

    def _accept(self, search: Search, found: Found | None, definition: Definition) -> bool:
        """Whether what ran is a Transformer's part."""
        run = found and found.trial.run
        if not found or not run or found.trial.sites is None or other_networks.is_recurrent(run):
            return False
        try:
            kinds = {component.name: component.kind for component in inventory(found.trial.wiring, definition.name)}
        except Unreadable:
            return False
        if not run.sites and (
            run.tape.exits or not candidates.is_small_part(found.trial.wiring, definition, found.trial.guess)
        ):
            return False
        if candidates.is_siamese(found.trial.wiring):
            if not candidates.is_wrapper(run):  # else the model in it is checked on its own
                reason = "It runs its own layers on each of two sequences. Write an adapter that passes one."
                self.ledger.bound.append(Unbound(definition.name, reason))
            return True
        made = self.catalogue.definitions.get(id(type(run.module)), definition)  # by a factory, perhaps
        if made is definition or made not in self.ledger.covered:
            search.name = type(run.module).__name__ if isinstance(run.module, nn.Module) else definition.name
            self._take(search, list(bindings(search, found, made)), definition)
        else:
            self.ledger.take_lines(search.bench.specimen(found.trial.guess).built_lines)
        self._cover(run, definition, kinds)
        return True

    def _take(self, search: Search, found: list[Binding | Unbound], definition: Definition, keep: bool = True) -> None:
        """Enter these bindings, with what their caches and flags add. Without `keep`, enter only what is added."""
        ledger, runnable = self.ledger, [binding for binding in found if isinstance(binding, Binding)]
        for binding in runnable:
            binding.guess = replace(binding.guess, name=search.name)
        tours = [search.bench.tour(binding.guess) for binding in runnable]
        for binding, tour in zip(runnable, tours, strict=True):
            ledger.take_lines(tour.lines)
            if tour.training.error and trains_without_masks(search.bench, binding):
                binding.options["trains"] = False
        ledger.bound += found if keep else []
        varied = [(binding, tour) for binding, tour in zip(runnable, tours, strict=True) if binding.plan]
        for binding, _ in varied[-1:]:
            if differs := Cache(binding, self.scope, self.catalogue).exercise(ledger.lines):
                ledger.bound.append(differs)
        for binding, tour in varied[:1]:
            flags = Flags(search, binding, definition, ledger.lines)
            for outcome in flags.outcomes(tour, could_run_more(definition, ledger.lines)):
                if isinstance(outcome, Remark):
                    ledger.notes.append(outcome.text)
                else:
                    ledger.bound.append(outcome)

    def _cover(self, run: Pass, definition: Definition, kinds: dict[str, str]) -> None:
        classes = self.ledger.classes_in(run)
        self.ledger.cover([definition, *classes])
        attentions = {type(site.call.owner().module) for site in run.sites}
        if run.inputs["x"].shape[0] == 1:
            return  # its parts would be run on a batch, for which they may not be written
        for inner in (d for d in classes if d.value is not type(run.module)):
            attends = inner.value in attentions and kinds.get(inner.name) in ("multi-head", "attention")
            if attends or kinds.get(inner.name) == "positions":
                self._inner[inner] = attends

    def _accept_table(self, search: Search, definition: Definition) -> bool:
        bench = Bench(self.scope)
        binding = candidates.is_table(definition) and bind_table(definition, search.guess({}), bench)
        if binding:
            self.ledger.bound.append(binding)
            self.ledger.take_lines(bench.tour(binding.guess).lines)
            self.ledger.cover([definition])
        return bool(binding)

    def _bind_inner(self) -> Iterator[None]:
        """A model uses its attention in one way only: with k the same as v, and perhaps never with a mask.

        They have been checked inside it, so nothing is said of one that cannot be run alone. Other parts are run alone
        only for flags and arguments that the model does not pass on.
        """
        inside = (d for d in self.catalogue.definitions.values() if d.is_module and d in self.ledger.covered)
        rest = [d for d in inside if d not in self._inner and d not in self._outermost()]
        for definition in (*self._inner, *rest):
            if definition in self._inner or could_run_more(definition, self.ledger.lines, own=True):
                with suppress(Exhausted, Unreadable):
                    self._bind_alone(definition)
                yield

    def _outermost(self) -> list[Definition]:
        names = {binding.guess.name for binding in self.ledger.bound if isinstance(binding, Binding)}
        return [definition for definition in self.catalogue.definitions.values() if definition.name in names]

    def _bind_alone(self, definition: Definition) -> None:
        search, attends = self._search(definition), self._inner.get(definition)
        if attends is None and traits.takes_parts(definition, search.slots):
            return
        search.bench.left //= 4
        found = run_search(search, thorough=bool(attends))
        if found and found.trial.sites is not None and attends in (None, bool(found.trial.sites)):
            made = (binding for binding in bindings(search, found, definition) if isinstance(binding, Binding))
            partial = [replace(b, options=b.options | {"partial": True, "causal": False}) for b in made]
            self._take(search, [*partial], definition, keep=attends is not None)
