"""Bind a model's cache and its decoding loops, as one more offer beside the model itself."""

import ast
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice

from attnspec.account.caches import CacheSearch, Use, function_text
from attnspec.account.ledger import Ledger
from attnspec.account.mentions import called
from attnspec.account.uncovered import losses_and_loops, scopes
from attnspec.account.unrun import has_unrun_lines
from attnspec.bind import names
from attnspec.bind.binding import Binding, Unbound
from attnspec.bind.cache_uses import Controls
from attnspec.bind.catalogue import Definition
from attnspec.bind.generators import loop_calls, takes_the_model
from attnspec.bind.search import Search
from attnspec.bind.set_up import before_set_up, reset_methods, set_up_calls
from attnspec.bind.slot_options import with_numbers
from attnspec.bind.slots import annotation, parameters
from attnspec.bind.trials import Bench, Guess
from attnspec.loader import syntax
from attnspec.observe.decoders import Decoder, Failed, Instance, last_rows_error
from attnspec.observe.generation import Generation, LanguageModel
from attnspec.observe.specimen import Recipe
from attnspec.paper.cases import Sizes
from attnspec.parts.steppings import SAME
from attnspec.trace.lines import Lines

_MOST_LOOPS = 3
_ADVICE = "Say how they are called in an adapter: see docs/modern.md."
_NAMED_A_LOOP = r"generat|sampl|decod|complet"


class Code(str):
    """An option of an adapter that is written as it is, without quotes."""

    def __repr__(self) -> str:
        return str(self)


def bind_decoder(search: Search, binding: Binding, ledger: Ledger) -> None:
    inputs = set(binding.guess.inputs)
    if inputs & {"x", "tokens"} and "values" not in inputs and binding.guess.sizes.L > 3:
        with suppress(Failed):  # it cannot be built with its cache, or cannot run a shorter sequence
            _DecoderBinder(search, binding, ledger).bind()


class _DecoderBinder:
    def __init__(self, search: Search, binding: Binding, ledger: Ledger) -> None:
        assert binding.plan
        self.plan, self.ledger = binding.plan, ledger
        module = search.bench.specimen(binding.guess).module
        definitions = ledger.catalogue.definitions
        self.definition = definitions.get(id(type(module))) or definitions.get(id(module))  # None for a library's
        self.parts = self.definition.reach if self.definition else []
        self.binding = binding
        self.has_a_causal_flag = any(s.role == "flag" and names.switches_causality(s.name) for s in search.slots)
        self.is_inner = bool(binding.options.get("partial"))
        self.bench, self.controls = Bench(search.bench.scope), Controls(binding.plan)
        self.switches = {s: "True" for s in search.slots if s.turned == "True" and names.is_about_a_cache(s.name)}
        guess = search.rebuilt(binding.guess, {**binding.picks, **self.switches}) if self.switches else binding.guess
        build, self.needed_set_up = before_set_up(guess.build)
        self.usual_length = guess.sizes.L
        self.guess = replace(guess, build=build).resized(L=min(guess.sizes.L, Sizes.L))
        if self.needed_set_up:
            self.guess = self._after(self.needed_set_up, keeps_caches=self.usual_length > Sizes.L)
        self.set_ups, self.resets = (set_up_calls(module), reset_methods(module)) if self.definition else ([], [])
        self.loops = list(self._loops(module))

    def _after(self, set_up: str, keeps_caches: bool) -> Guess:
        """The whole pass after a set-up. A mask as wide as the caches makes it need them for a shorter sequence."""
        call = with_numbers(set_up, self.guess.sizes)
        first = call if keeps_caches else f"attnspec.uncached(module, lambda module: {call})"
        return replace(self.guess, body=(first, *self.binding.guess.body))

    def _decoder(self, guess: Guess) -> Decoder:
        texts = (f"lambda s: {guess.build}", f"lambda s: [{', '.join(guess.settings)}]")
        build, settings = map(self.bench.evaluate, texts)
        return Decoder(Recipe(guess.name, build, self.bench.call(guess), guess.sizes, settings))

    @cached_property
    def whole(self) -> Decoder:
        return self._decoder(self.guess)

    def _sees_through_its_caches(self, use: Use | None, loops: list[Generation]) -> bool:
        """Whether they are exercised, against a whole pass that is the one of the model without them."""
        assert self.needed_set_up
        if not use and not any(loop.is_cached for loop in loops):
            return False
        if self.usual_length == self.guess.sizes.L:
            return True
        inputs, outputs = Decoder.inputs(self.binding.guess.sizes), []
        for keeps_caches in (False, True):
            with self.instance.running() as module:
                whole = self._decoder(self._after(self.needed_set_up, keeps_caches))
                outputs.append(whole.whole(module, inputs, self.usual_length))
        return last_rows_error(outputs[0], outputs[1], self.guess.sizes.B) < SAME

    @cached_property
    def instance(self) -> Instance:
        return Instance(self.whole.recipe)

    def bind(self) -> None:
        if self._was_checked_in_a_model() and not has_unrun_lines(self.parts, self.ledger.lines):
            return
        runs = dict(islice(self._running_loops(), _MOST_LOOPS))
        use = self._use(list(runs.values())) if self._may_have_a_cache() else None
        if self.needed_set_up and not self._sees_through_its_caches(use, list(runs.values())):
            reason = f"The caches that `{self.needed_set_up}` makes were not seen to give the whole pass."
            self.ledger.reported.append(Unbound(self.guess.name, f"{reason} {_ADVICE}"))
        options = self._options_for(use) if use else {}
        if runs:
            options["generate"] = Code(f"[{', '.join(runs)}]")
            self.binding.options["causal"] = self.binding.options.get("causal") or self._must_hide_the_future(runs)
        if options:
            self.ledger.lines.add(self.instance.specimen.built_lines)
            self.ledger.reported.append(Binding(self.guess, "decoder", options))

    def _must_hide_the_future(self, runs: dict[str, Generation]) -> bool:
        """It scores the next token at every position, and neither a mask nor a flag of its caller's does the hiding."""
        has_a_flag = any(names.switches_causality(argument.name) for argument in self.plan.options)
        is_told = has_a_flag or self.has_a_causal_flag or bool({"mask", "causal"} & set(self.guess.inputs))
        return not is_told and all(run.model.scores_every_position for run in runs.values())

    # The cache

    def _may_have_a_cache(self) -> bool:
        if self.switches or self.set_ups or set(self.controls.roles.values()) - {"positions"}:
            return True
        return bool(self.controls.unknown) and has_unrun_lines(self.parts, self.ledger.lines)

    def _use(self, loops: list[Generation]) -> Use | None:
        """A right one; or one that shows a fault, unless the code's own loop shows how the cache is called."""
        catalogue, is_on = self.ledger.catalogue, bool(self.switches)
        search = CacheSearch(self.bench, self.instance, self.whole, self.controls, self.set_ups, catalogue, is_on)
        use = next((use for use in search.uses if use.is_right), None)
        if not use and not any(loop.is_cached or loop.error for loop in loops) and not self._was_checked_in_a_model():
            use = search.convicting()
            if not use and (wrong := [each for each in search.uses if search.remembers(each)]):
                self.ledger.reported.append(self._doubt(min(max(each.errors) for each in wrong)))
        if use and use.lines:
            self.ledger.lines.add(use.lines)
        return use

    def _was_checked_in_a_model(self) -> bool:
        """A part is judged as its own model calls it."""
        is_decoder = (isinstance(each, Binding) and each.decorator == "decoder" for each in self.ledger.reported)
        return self.is_inner and any(is_decoder)

    def _doubt(self, error: float) -> Unbound:
        controls = [*(argument.name for argument in self.controls.roles), *(slot.name for slot in self.switches)]
        reason = (
            f"With {f'`{controls[0]}`' if controls else 'its cache'}, a prompt and then single steps are off by "
            f"{error:.0%} from the whole pass. The cache is wrong, or is meant to be called in another way. "
            "Say how in an adapter: see docs/modern.md."
        )
        return Unbound(self.guess.name, reason)

    def _options_for(self, use: Use) -> dict[str, object]:
        options: dict[str, object] = {"step": Code(function_text(use.step.text))}
        if use.empty != "None":
            options["empty"] = Code(f"lambda module, s: {use.empty}")
        if use.cache_at is not None:
            options["cache_at"] = Code(repr(use.cache_at))
        if use.takes != "chunks":
            options["takes"] = use.takes
        if self.resets and not self.is_inner:
            options["reset"] = Code(f"lambda module: {self._reset_calls()}")
        has_keep = {"tokens", "keep"} <= set(self.guess.inputs) and not {"source", "memory"} & set(self.guess.inputs)
        options["pads_left"] = has_keep and not self.controls.having("positions") and not self.loops
        return options

    def _reset_calls(self) -> str:
        calls = [f"module.{name}()" for name in self.resets]
        return calls[0] if len(calls) == 1 else f"({', '.join(calls)})"

    # Decoding loops

    def _loops(self, module: object) -> Iterator[list[str]]:
        """For each method or function that looks like one, the calls to try."""
        if not self.definition or self.is_inner or self.plan.inputs != {"tokens"} or len(self.plan.methods) > 1:
            return
        for function, tree in self.definition.trees_by_function.items():
            method = getattr(module, function.__name__, None)
            if function.__name__ != "forward" and callable(method) and _is_a_loop(tree):
                yield list(loop_calls(f"module.{function.__name__}", parameters(method), self.plan))
        for other in self.ledger.catalogue.asked():
            if not other.is_class and any(map(_is_a_loop, other.trees)) and self._is_for_this_model(other):
                yield list(loop_calls(other.text, other.parameters, self.plan))

    def _is_for_this_model(self, function: Definition) -> bool:
        """By the annotation of its parameter, or since the program has no other model of tokens."""
        taking = next(filter(takes_the_model, function.parameters), None)
        if not taking or self.guess.name in re.findall(r"\w+", annotation(taking)):
            return bool(taking)
        others = (d for d in self.ledger.catalogue.definitions.values() if d.is_module and d not in self.parts)
        return not any("Embedding(" in part.source for other in others for part in other.reach)

    def _running_loops(self) -> Iterator[tuple[str, Generation]]:
        try:
            model = LanguageModel(self.instance, self.whole) if any(self.loops) else None
        except Failed:
            return
        for calls in self.loops if model else ():
            assert model
            for text in (function_text(each) for call in calls for each in self._prepared(call)):
                with suppress(Failed):
                    with Lines().noting() as lines:
                        run = Generation(model, self.bench.evaluate(text))
                    if run.repeats_itself or (run.is_understood and run.error >= 0):
                        self.ledger.lines.add(lines)
                        yield text, run
                        break

    def _prepared(self, call: str) -> list[str]:
        """After the set-up and the reset, where the program's script calls them itself."""
        one_sample = replace(self.guess.sizes, B=1)
        set_ups = [with_numbers(each, one_sample) for each in self.set_ups[:1]]
        is_left_to_callers = [each for each in set_ups if not self._is_called_by_a_loop(each)]
        resets = [self._reset_calls()] if set(self.resets) & self._called_by_scripts else []
        first = [*is_left_to_callers, *resets]
        return [f"({', '.join([*first, call])})[-1]"] if first else [call]

    def _is_called_by_a_loop(self, call: str) -> bool:
        name = call.removeprefix("module.").partition("(")[0]
        trees = (tree for each in self.ledger.catalogue.definitions.values() for tree in each.trees)
        return any(_is_a_loop(tree) and name in called(ast.walk(tree)) for tree in trees)

    @cached_property
    def _called_by_scripts(self) -> set[str]:
        """The names that the project calls outside the model's classes and outside decoding loops."""
        program, own = self.ledger.catalogue.program, {part.name for part in self.parts}
        bodies = [
            scope.body
            for entry in program.entries
            for scope in scopes(str(entry.__file__))
            if scope.name.partition(".")[0] not in own and not _has_a_decoding_loop(scope.body)
        ]
        nodes = [node for body in bodies for statement in body for node in syntax.in_scope(statement)]
        entries = {str(entry.__file__) for entry in program.entries}
        sources = program.neighbours.sources(mentioning=self.guess.name) if program.neighbours else ()
        nodes += [node for source in sources if str(source.path) not in entries for node in ast.walk(source.tree)]
        return called(nodes)


def _has_a_decoding_loop(body: list[ast.stmt]) -> bool:
    return any(kind == "decoding loop" for kind, _ in losses_and_loops(body))


def _is_a_loop(function: ast.FunctionDef) -> bool:
    """By its look, or by its name if it has a loop at all."""
    has_a_loop = any(isinstance(node, ast.For | ast.While) for node in ast.walk(function))
    kinds = {kind for kind, _ in losses_and_loops(function.body)} if has_a_loop else set()
    if not has_a_loop or kinds - {"decoding loop"}:
        return False
    return bool(kinds or re.search(_NAMED_A_LOOP, function.name))
