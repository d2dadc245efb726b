"""Run one definition, and enter in the ledger what it turns out to be."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from traceback import extract_tb
from typing import Any

from torch import nn

from attnspec.account import candidates, recognition
from attnspec.account.decoders import bind_decoder
from attnspec.account.flags import Flags
from attnspec.account.ledger import Ledger, Outcome
from attnspec.account.other_networks import run_as_another_network
from attnspec.account.position_tables import bind_table, unbound_table
from attnspec.bind import names, traits
from attnspec.bind.binding import Binding, Unbound
from attnspec.bind.catalogue import Definition
from attnspec.bind.constructor_search import run_search
from attnspec.bind.constructors import constructor, with_arguments
from attnspec.bind.failures import ADAPTER_HINT, failure, unreadable
from attnspec.bind.global_values import global_values
from attnspec.bind.huggingface import conventional_run, users_source
from attnspec.bind.mask_fit import grids
from attnspec.bind.search import Search, TriedCall
from attnspec.bind.set_up import prepared, unprepared
from attnspec.bind.strategies import best_search
from attnspec.bind.trials import Bench, OutOfBudget, Trial
from attnspec.bind.uses import bindings, trains_without_masks
from attnspec.errors import describe
from attnspec.loader import LoadError
from attnspec.observe.components import components_of
from attnspec.observe.specimen import Pass
from attnspec.trace.errors import Unreadable


class Examiner:
    def __init__(self, ledger: Ledger, scope: dict[str, Any]) -> None:
        self.ledger, self.scope = ledger, scope
        self.never_alone: set[Definition] = set()  # they fill a cache in every call, which only their model empties
        self.inner_parts: dict[Definition, bool] = {}  # attentions (True) and positions (False) seen inside a model

    def examine(self, definition: Definition, named: bool = False, instance: str | None = None) -> None:
        """`named` says that the user asked for this one. `instance` is an expression for it, if it is built already."""
        is_factory = candidates.is_factory(definition)
        is_part = named or (candidates.looks_like_a_part(definition) and not is_factory)
        try:
            outcome = self._failure(definition, named, is_part or is_factory, instance)
        except OutOfBudget:
            outcome = Unbound(definition.name, f"No guess at its call was settled. To check it, {ADAPTER_HINT}")
        except Unreadable as error:
            outcome = unreadable(definition.name, str(error))
        except LoadError:
            raise
        except Exception as error:  # our own bug: it is always reported, and the other definitions are still checked
            self.ledger.reported.append(_internal_error(definition, error))
            return
        if outcome is None:
            return
        if is_part or (is_factory and isinstance(outcome, Binding)):  # what a factory makes is tried by itself too
            self.ledger.failed[definition] = outcome
        elif definition.is_module or (
            candidates.is_position_function(definition) and candidates.must_be_checked(definition.value)
        ):
            self.ledger.failed[definition] = outcome
            self.ledger.helpers.add(definition)

    def examine_inner(self, definition: Definition) -> None:
        """For a module that has been checked inside a model, so that nothing is said if it cannot be run alone."""
        if definition in self.never_alone:
            return
        search, attends = self._search(definition), self.inner_parts.get(definition)
        if attends is None and traits.takes_parts(definition, search.slots):
            return
        search.bench.budget //= 4
        with suppress(OutOfBudget, Unreadable):
            tried = run_search(search, thorough=bool(attends))
            if tried and tried.trial.guessed_rotary_tables:
                return  # its model has given it the true table
            if tried and tried.trial.sites is not None and attends in (None, bool(tried.trial.sites)):
                runnable = (each for each in bindings(search, tried, definition) if isinstance(each, Binding))
                partial = [replace(b, options=b.options | {"partial": True, "causal": False}) for b in runnable]
                if definition in self.inner_parts:
                    self.ledger.reported += partial
                self._run_further(search, partial, definition)

    def _search(self, definition: Definition, instance: str | None = None, arguments: str | None = None) -> Search:
        values, bench = global_values(definition), Bench(self.scope, definition.has_attention)
        if instance:
            return Search(definition.name, f"attnspec.copied({instance})", replace(values, helpful=[]), bench)
        if not (definition.is_class or candidates.is_factory(definition) or arguments is not None):
            return Search(definition.name, definition.text, values, bench)
        template = constructor(definition)
        if arguments:
            try:
                values.values = with_arguments(template, definition, arguments) | values.values
            except SyntaxError as error:
                raise LoadError(f"the arguments ({arguments}) are not Python: {error.msg}.") from error
        return Search(definition.name, template, values, bench)

    def _failure(self, definition: Definition, named: bool, is_part: bool, instance: str | None) -> Outcome | None:
        """None if it was bound, or was shown to be another kind of network."""
        arguments = self.ledger.catalogue.program.arguments if named else None
        source = users_source(definition, instance, arguments, self.scope)
        if source and self._accept(*conventional_run(source, self.scope), definition):
            return None
        search, tried = self._search(definition, instance, arguments), None
        if traits.takes_parts(definition, search.slots):
            self.ledger.assembled.add(definition)
        is_for_positions = candidates.is_position_function(definition)
        if arguments:
            search, tried = prepared(search, run_search(search, thorough=True), thorough=True)
        elif definition.is_class or not (is_for_positions or candidates.may_return_a_table(definition)):
            search, tried = best_search(definition, search, is_part or traits.holds_attention(definition))

        may_be_part = is_part or candidates.may_take_sequences(definition)
        if may_be_part and (self._accept(search, tried, definition) or self._accept_table(search, definition)):
            return None
        if is_for_positions and not is_part:
            return unbound_table(definition)
        return self._unless_another_network(search, tried, definition, named, is_part)

    def _unless_another_network(
        self, search: Search, tried: TriedCall | None, definition: Definition, named: bool, is_part: bool
    ) -> Outcome | None:
        """What to report of a definition that was not bound. None if a run shows it to be no part of a Transformer."""
        run = None if named else _finished_run(tried)
        if not run and not is_part and definition.is_module:
            run = run_as_another_network(search)
        if not run:
            return failure(search, tried, definition, may_crash=is_part)
        if doubt := recognition.why_not_another_network(run, definition):
            return unreadable(definition.name, doubt)
        self.ledger.other_networks.update(self.ledger.classes_in(run))
        return None

    def _accept(self, search: Search, tried: TriedCall | None, definition: Definition) -> bool:
        """If what ran is a part of a Transformer, enters its bindings and returns True."""
        if not tried or not (run := tried.trial.run) or tried.trial.sites is None or recognition.is_recurrent(run):
            return False
        trial, ledger = tried.trial, self.ledger
        try:
            kinds = {component.name: component.kind for component in components_of(trial.wiring, definition.name)}
        except Unreadable:
            if run.sites:
                raise
            return False
        if not run.sites and not recognition.is_small_part(trial, definition):
            return False
        if recognition.is_siamese(trial.wiring):
            if not recognition.is_wrapper(run):  # else the model in it is checked on its own
                reason = "It runs its own layers on each of two sequences. Write an adapter that passes one."
                ledger.reported.append(Unbound(definition.name, reason))
            return True
        made = ledger.catalogue.definitions.get(id(type(run.module)), definition)
        if made is not definition and made in ledger.covered:  # a second factory for one class
            ledger.add_checked_lines(search.bench.specimen(trial.guess).built_lines)
        else:
            search.name = type(run.module).__name__ if isinstance(run.module, nn.Module) else definition.name
            self._enter_bindings(search, tried, made, definition)
        classes = [each for each in ledger.classes_in(run) if not ledger.is_overridden(each)]
        ledger.cover([definition, *classes])
        if unprepared(trial.guess.build).always_caches:
            self.never_alone.update(classes)
        self._note_inner_parts(run, classes, kinds)
        return True

    def _enter_bindings(self, search: Search, tried: TriedCall, made: Definition, definition: Definition) -> None:
        """`made` is the class of what ran, which differs from the definition if that is a factory."""
        trial, outcomes = tried.trial, list(bindings(search, tried, made))
        if self.ledger.is_held_by_a_failure(made):
            for binding in (each for each in outcomes if isinstance(each, Binding) and trial.is_one_attention):
                binding.options["w_o"] = False  # the layer around it may have W^O
        self.ledger.reported += outcomes
        if names.says_causal(search.name) and _hides_nothing(trial, outcomes):
            self.ledger.notes.append(f"{search.name} is named as causal, but lets every position see every other.")
        self._run_further(search, [each for each in outcomes if isinstance(each, Binding)], definition)

    def _accept_table(self, search: Search, definition: Definition) -> bool:
        bench = Bench(self.scope)
        binding = candidates.may_return_a_table(definition) and bind_table(definition, search.guess({}), bench)
        if binding:
            self.ledger.reported.append(binding)
            self.ledger.add_checked_lines(bench.coverage_of(binding.guess).lines)
            self.ledger.cover([definition])
        return bool(binding)

    def _run_further(self, search: Search, found: list[Binding], definition: Definition) -> None:
        """Run the bindings in both modes, then one with its cache and one with each flag turned."""
        variable = []
        for binding in found:
            binding.guess = replace(binding.guess, name=search.name)
            coverage = search.bench.coverage_of(binding.guess)
            self.ledger.add_checked_lines(coverage.lines)
            if coverage.training.error and trains_without_masks(search.bench, binding):
                binding.options["trains"] = False
            if binding.plan:
                variable.append((binding, coverage))
        if variable:
            bind_decoder(search, variable[-1][0], self.ledger)
            Flags(search, *variable[0], definition, self.ledger).turn_each()

    def _note_inner_parts(self, run: Pass, classes: list[Definition], kinds: dict[str, str]) -> None:
        if len(run.inputs["x"]) == 1:
            return  # its parts would be run on a batch, for which they may not be written
        attentions = {type(site.call.owner().module) for site in run.sites}
        for inner in (each for each in classes if each.value is not type(run.module)):
            attends = inner.value in attentions and kinds.get(inner.name) in ("multi-head", "attention")
            if attends or kinds.get(inner.name) == "positions":
                self.inner_parts[inner] = attends


def _hides_nothing(trial: Trial, outcomes: list[Outcome]) -> bool:
    """Whether it has attentions, none with a mask of its own, and takes no mask and no flag for one."""
    takes_masks = any(isinstance(each, Unbound) or (each.masks and each.masks.forms) for each in outcomes)
    has_flag = any(isinstance(each, Binding) and each.options.get("causal") for each in outcomes)
    seen = grids(trial)
    return bool(seen) and all(grid.all() for grid in seen) and not takes_masks and not has_flag


def _finished_run(tried: TriedCall | None) -> Pass | None:
    """The search's best run, if it raised nothing and either can be read or is recurrent."""
    if not tried or not (run := tried.trial.run) or run.error:
        return None
    return run if tried.trial.sites is not None or recognition.is_recurrent(run) else None


def _internal_error(definition: Definition, error: Exception) -> Unbound:
    frame = extract_tb(error.__traceback__)[-1]
    at = f"{Path(frame.filename).name}:{frame.lineno}"
    return Unbound(definition.name, f"Internal error in attnspec, at {at}: {describe(error)}. Please report it.")
