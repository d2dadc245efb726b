"""Bind a whole program: the largest components first, since they show how the smaller ones are used."""

import ast
import copy
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import nn

import attnspec
from attnspec.bind import candidates
from attnspec.bind.catalogue import Catalogue, Definition
from attnspec.bind.components import bindings
from attnspec.bind.constructors import constructor, with_arguments
from attnspec.bind.failures import failure
from attnspec.bind.functions import bind_builder, bind_table
from attnspec.bind.script import Binding, Unbound, adapter_file, named
from attnspec.bind.search import Found, Search
from attnspec.bind.surroundings import surroundings
from attnspec.bind.trials import Bench, Guess
from attnspec.bind.ways import searched
from attnspec.loader import LoadError, Program, path_of
from attnspec.observe.frames import GENERATED
from attnspec.observe.graph import Unreadable
from attnspec.observe.inventory import inventory
from attnspec.observe.specimen import Pass
from attnspec.subject import Offer


class Binder:
    def __init__(self, program: Program) -> None:
        self.program, self.catalogue = program, Catalogue(program)
        names = {"copy": copy, "torch": torch, "attnspec": attnspec, "SimpleNamespace": SimpleNamespace}
        self.scope: dict[str, Any] = names | self.catalogue.aliases
        self._bound: list[Binding | Unbound] = []
        self._failed: dict[Definition, Binding | Unbound] = {}
        self._covered: set[Definition] = set()  # what some binding runs
        self._assembled: set[Definition] = set()  # what takes built parts
        self._inner: dict[Definition, bool] = {}  # parts worth a run of their own too, and whether they attend

    @property
    def bindings(self) -> list[Binding | Unbound]:
        """What could not be bound alone may have been run inside another; or may stop where a part of it crashes.

        Nothing is said of our own attempt to assemble a class whose factory crashes.
        """
        factories = [d for d, outcome in self._failed.items() if not d.is_class and isinstance(outcome, Binding)]
        made = {part for factory in factories for part in factory.reach if part in self._assembled}
        moot = self._covered | {part for part in made if isinstance(self._failed.get(part), Unbound)}
        failed = [outcome for definition, outcome in self._failed.items() if definition not in moot]
        crashes = {outcome.stops_at for outcome in failed if isinstance(outcome, Binding)}
        same = (next((c for c in getattr(o, "crashes", ()) if c.stops_at in crashes), o) for o in failed)
        broken = (Unbound(name, f"It could not be defined: {why}") for name, why in self.program.broken.items())
        return [*self._bound, *same, *broken]

    def offers(self) -> Iterator[Offer]:
        for name, binding in named(self.bindings).items():
            exec(compile(binding.text(name), GENERATED, "exec"), self.scope)
            self.scope[name].assumed = binding.assumed
            yield self.scope[name]

    def adapter(self) -> str:
        return adapter_file(self.bindings, {alias: path_of(module) for alias, module in self.catalogue.aliases.items()})

    def bind_all(self) -> "Binder":
        program, catalogue = self.program, self.catalogue
        for entry in program.entries if program.name else ():
            value = reduce(getattr, str(program.name).split("."), entry)
            self.bind_value(str(program.name), value, f"{catalogue.alias_of(vars(entry))}.{program.name}")
        if program.name:
            return self
        asked = sorted(catalogue.asked(), key=lambda d: (not candidates.is_factory(d), -len(d.reach)))
        for definition in asked:
            if definition not in self._covered and (
                candidates.is_factory(definition) or candidates.is_candidate(definition)
            ):
                self._bind(definition)
            # What could not be run whole, or has no `forward`, is still checked in its parts.
            if definition.is_module and definition not in self._covered and candidates.looks_like_a_part(definition):
                asked += [part for part in definition.refers_to if part.is_module and part not in asked]
        self._bind_inner()
        self._bind_builders(asked)
        return self

    def bind_value(self, name: str, value: object, text: str) -> None:
        """One class, function or instance that the user has named."""
        if isinstance(value, type | FunctionType):
            self._bind(self.catalogue.add(name, value, text), asked_for=True)
        else:
            definition = self.catalogue.add(type(value).__name__, type(value), f"type({text})")
            self._bind(definition, asked_for=True, build=f"attnspec.copied({text})")
        self._bind_inner()

    def _search(self, definition: Definition, build: str | None = None, arguments: str | None = None) -> Search:
        around, bench = surroundings(definition), Bench(self.scope, definition.has_attention)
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

    def _bind(self, definition: Definition, asked_for: bool = False, build: str | None = None) -> None:
        """A stumble over one definition costs only that one."""
        factory = candidates.is_factory(definition)
        expected = asked_for or (candidates.looks_like_a_part(definition) and not factory)
        try:
            arguments = self.program.arguments if asked_for else None
            search, found = self._search(definition, build, arguments), None
            if candidates.takes_parts(definition, search.slots):
                self._assembled.add(definition)
            if arguments:
                found = search.run(thorough=True)
            elif definition.is_class or not candidates.is_table(definition):
                search, found = searched(definition, search, expected or factory)
            ran = found is not None and found.trial.sites is not None
            if (found and ran and self._accept(search, found, definition)) or self._accept_table(search, definition):
                return
            if ran and not asked_for and not candidates.holds_attention(definition):
                return  # some other network
            if any(slot.role == "path" for slot in search.slots) and candidates.only_wraps(definition):
                expected = asked_for  # a wrapper that loads a checkpoint; the model in it is checked on its own
            outcome = failure(search, found, definition.name, self.catalogue)
        except LoadError:
            raise
        except Exception as error:
            outcome = Unbound(definition.name, f"Binding stopped with {error!r}. Write an adapter.")
        if expected or (factory and isinstance(outcome, Binding)):  # the class is tried too, unless this is a crash
            self._failed[definition] = outcome

    def _accept(self, search: Search, found: Found, definition: Definition) -> bool:
        """Whether what ran is a Transformer's part."""
        run = found.trial.run
        assert run
        try:
            kinds = {component.name: component.kind for component in inventory(found.trial.wiring, definition.name)}
        except Unreadable:
            return False
        if not run.sites and not candidates.is_small_part(found.trial.wiring, definition, found.trial.guess):
            return False
        if candidates.is_siamese(found.trial.wiring):
            if not candidates.is_wrapper(run):  # else the model in it is checked on its own
                reason = "It runs its own layers on each of two sequences. Write an adapter that passes one."
                self._bound.append(Unbound(definition.name, reason))
            return True
        made = self.catalogue.definitions.get(id(type(run.module)), definition)  # by a factory, perhaps
        if made is definition or made not in self._covered:
            name = type(run.module).__name__ if isinstance(run.module, nn.Module) else definition.name
            for binding in bindings(search, found, made):
                if isinstance(binding, Binding):
                    binding.guess = replace(binding.guess, name=name)
                self._bound.append(binding)
        self._cover(run, definition, kinds)
        return True

    def _cover(self, run: Pass, definition: Definition, kinds: dict[str, str]) -> None:
        ran = {type(call.module) for call in run.tape.stack.calls} | {type(run.module)}
        every = self.catalogue.definitions.values()
        classes = [d for d in every if d.is_class and any(d.value in cls.__mro__ for cls in ran)]
        self._covered |= {definition, *classes}
        self._covered |= {other for d in (definition, *classes) for other in d.reach if not other.is_class}
        attentions = {type(site.call.owner().module) for site in run.sites}
        if run.inputs["x"].shape[0] == 1:
            return  # its parts would be run on a batch, for which they may not be written
        for inner in (d for d in classes if d.value is not type(run.module)):
            attends = inner.value in attentions and kinds.get(inner.name) in ("multi-head", "attention")
            if attends or kinds.get(inner.name) == "positions":
                self._inner[inner] = attends

    def _accept_table(self, search: Search, definition: Definition) -> bool:
        binding = candidates.is_table(definition) and bind_table(definition, search.guess({}), Bench(self.scope))
        if binding:
            self._bound.append(binding)
            self._covered |= set(definition.reach)
        return bool(binding)

    def _bind_inner(self) -> None:
        """A model uses its attention in one way only: with k the same as v, and perhaps never with a mask.

        They have been checked inside it, so nothing is said of one that cannot be run alone.
        """
        for definition, attends in self._inner.items():
            with suppress(Exception):
                search = self._search(definition)
                search.bench.left //= 4
                found = search.run(thorough=attends)
                if found and found.trial.sites is not None and bool(found.trial.sites) == attends:
                    made = [b for b in bindings(search, found, definition) if isinstance(b, Binding)]
                    self._bound += [replace(b, options=b.options | {"partial": True, "causal": False}) for b in made]
        self._inner = {}

    def _bind_builders(self, asked: list[Definition]) -> None:
        """Functions and methods that make masks for a caller to pass in."""
        outer = [b for b in self._bound if isinstance(b, Binding) and not b.options.get("partial")]
        polarities = {keeps for binding in outer for keeps in binding.keeps}
        builders: list[tuple[FunctionType, Guess, str]] = []
        for definition in asked:
            owner = next((binding.guess for binding in outer if binding.guess.name == definition.name), None)
            for function, tree in definition.trees_by_function.items():
                name = function.__name__
                if not candidates.is_mask_builder(name, ast.unparse(tree)):
                    continue
                if not definition.is_class and definition not in self._covered:
                    guess = Guess(name, definition.text, settings=tuple(surroundings(definition).needed))
                    builders.append((function, guess, "module"))
                elif definition.is_class and owner and f".{name}(" not in definition.source:
                    builders.append((function, replace(owner, name=f"{definition.name}.{name}"), f"module.{name}"))
        for function, guess, callee in builders:
            with suppress(Exception):  # the model is checked with masks of our own in any case
                self._bound += bind_builder(function, guess, callee, Bench(self.scope), self.catalogue, polarities)
