"""Bind a model's cache and its decoding loops, as one more offer beside the model itself."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from attnspec.account.caches import CacheSearch, Use
from attnspec.account.ledger import Ledger
from attnspec.account.loops import LoopSearch
from attnspec.account.unrun import has_unrun_lines
from attnspec.bind import names
from attnspec.bind.binding import Binding, Unbound
from attnspec.bind.cache_uses import Controls, function_text
from attnspec.bind.search import Search
from attnspec.bind.set_up import reset_call, reset_methods, set_up_calls, unprepared
from attnspec.bind.slot_options import with_numbers
from attnspec.bind.trials import Bench, Guess
from attnspec.errors import describe
from attnspec.observe.decoders import Decoder, DecoderError, Instance, last_rows_error
from attnspec.observe.generation import Generation
from attnspec.observe.specimen import Recipe
from attnspec.observe.steppings import Steps
from attnspec.paper.cases import SOURCES, Sizes
from attnspec.parts.steppings import SAME
from attnspec.trace.frames import raised_at

_ADVICE = "Say how in an adapter: see docs/modern.md."


class Code(str):
    """An option of an adapter that is written as it is, without quotes."""

    def __repr__(self) -> str:
        return str(self)


def bind_decoder(search: Search, binding: Binding, ledger: Ledger) -> None:
    inputs = set(binding.guess.inputs)
    if inputs & {"x", "tokens"} and "values" not in inputs and binding.guess.sizes.L > 3:
        with suppress(DecoderError):  # it cannot be built with its cache, or cannot run a shorter sequence
            _DecoderBinder(search, binding, ledger).bind()


class _DecoderBinder:
    def __init__(self, search: Search, binding: Binding, ledger: Ledger) -> None:
        assert binding.plan
        self.search, self.binding, self.plan, self.ledger = search, binding, binding.plan, ledger
        self.bench, self.controls = Bench(search.bench.scope), Controls(binding.plan)
        self.is_inner = bool(binding.options.get("partial"))

        module, definitions = search.bench.specimen(binding.guess).module, ledger.catalogue.definitions
        definition = definitions.get(id(type(module))) or definitions.get(id(module))  # None for a library's model
        self.parts = definition.reach if definition else []
        self.loops = LoopSearch(definition, module, self.plan, ledger) if definition else None
        self.set_ups, self.resets = (set_up_calls(module), reset_methods(module)) if definition else ([], [])

        self.switches = {s: "True" for s in search.slots if s.other_value == "True" and names.is_about_a_cache(s.name)}
        guess = search.rebuilt(binding.guess, {**binding.picks, **self.switches}) if self.switches else binding.guess
        build, self.needed_set_up, always_caches = unprepared(guess.build)
        self.is_switched_on = bool(self.switches) or always_caches
        self.guess = replace(guess, build=build).resized(L=min(guess.sizes.L, Sizes.L))
        if self.needed_set_up:
            self.guess = self._after(self.needed_set_up, keeps_caches=guess.sizes.L > Sizes.L)

    def bind(self) -> None:
        has_loops = self.loops and not self.is_inner and self.loops.candidates
        may_have_a_cache = self._may_have_a_cache()
        if not has_loops and not may_have_a_cache:
            return
        runs = self.loops.runs(self.bench, self.instance, self._decoder(self.guess)) if self.loops and has_loops else {}
        use = self._use(list(runs.values())) if may_have_a_cache else None
        if self.needed_set_up and not self._has_checked_its_caches(use, list(runs.values())):
            self._doubt(f"The caches that `{self.needed_set_up}` makes were not seen to give the whole pass.")

        self.instance.as_built.restore()  # a default value or a class's attribute outlives the instance
        options = self._options_for(use) if use else {}
        if runs:
            options["generate"] = Code(f"[{', '.join(runs)}]")
            self.binding.options["causal"] = self.binding.options.get("causal") or self._must_hide_the_future(runs)
        if options:
            self.ledger.lines.add(self.instance.specimen.built_lines)
            self.ledger.reported.append(Binding(self.guess, "decoder", options))

    def _doubt(self, reason: str) -> None:
        advice = f"The cache is wrong, or is meant to be called in another way. {_ADVICE}"
        self.ledger.reported.append(Unbound(self.guess.name, f"{reason} {advice}"))

    # The whole pass

    def _decoder(self, guess: Guess) -> Decoder:
        texts = (f"lambda s: {guess.build}", f"lambda s: [{', '.join(guess.overrides)}]")
        build, overrides = map(self.bench.evaluate, texts)
        return Decoder(Recipe(guess.name, build, self.bench.call(guess), guess.sizes, overrides))

    @cached_property
    def instance(self) -> Instance:
        return Instance(self._decoder(self.guess).recipe)

    def _after(self, set_up: str, keeps_caches: bool) -> Guess:
        """The whole pass after a set-up. With a mask as wide as its caches, it needs them for a shorter sequence."""
        call = with_numbers(set_up, self.guess.sizes)
        first = call if keeps_caches else f"attnspec.uncached(module, lambda module: {call})"
        return replace(self.guess, body=(first, *self.binding.guess.body))

    def _has_checked_its_caches(self, use: Use | None, runs: list[Generation]) -> bool:
        """Whether those of its set-up are exercised, against the whole pass of the model without them."""
        assert self.needed_set_up
        if not use and not any(run.is_cached for run in runs):
            return False
        sizes, outputs = self.binding.guess.sizes, []
        for keeps_caches in (False, True) if sizes != self.guess.sizes else ():
            whole = self._decoder(self._after(self.needed_set_up, keeps_caches))
            with self.instance.running() as module:
                outputs.append(whole.whole(module, Decoder.inputs(sizes), sizes.L))
        return not outputs or last_rows_error(outputs[0], outputs[1], sizes.B) < SAME

    def _must_hide_the_future(self, runs: dict[str, Generation]) -> bool:
        """A loop gives it several tokens, it scores the next one at each, and no caller's mask or flag hides any."""
        flags = [argument.name for argument in self.plan.options]
        flags += [slot.name for slot in self.search.slots if slot.meaning == "flag"]
        is_told = any(map(names.switches_causality, flags)) or not {"mask", "causal"}.isdisjoint(self.guess.inputs)
        return not is_told and all(run.model.scores_every_position and not run.is_fed_singly for run in runs.values())

    # The cache

    def _may_have_a_cache(self) -> bool:
        is_named = self.is_switched_on or self.set_ups or set(self.controls.roles.values()) - {"positions"}
        if is_named and not self._was_checked_in_a_model():
            return True
        return bool(is_named or self.controls.unknown) and has_unrun_lines(self.parts, self.ledger.lines)

    def _was_checked_in_a_model(self) -> bool:
        """A part is judged as its own model calls it."""
        is_decoder = (isinstance(each, Binding) and each.decorator == "decoder" for each in self.ledger.reported)
        return self.is_inner and any(is_decoder)

    def _use(self, runs: list[Generation]) -> Use | None:
        """A right one; or one that shows a fault, unless the code's own loop shows how the cache is called."""
        steps = Steps(self.instance, self._decoder(self.guess))
        search = CacheSearch(self.bench, steps, self.controls, self.set_ups, self.ledger.catalogue, self.is_switched_on)
        use = next((use for use in search.uses if use.is_right), None)
        if not use and (self._was_checked_in_a_model() or any(run.is_cached or run.error for run in runs)):
            use = search.singly() if all(run.is_fed_singly for run in runs) else None
        elif not use:
            use = self._wrong_use(search)
        if use and use.lines:
            self.ledger.lines.add(use.lines)
        return use

    def _wrong_use(self, search: CacheSearch) -> Use | None:
        """A loop that could not be run may feed a prompt token by token, and a library's conventions are its own."""
        may_feed_singly = self.loops and self.loops.project_decodes() and search.singly()
        if self.loops and not may_feed_singly and (use := search.convicting()):
            return use
        controls = [*(argument.name for argument in self.controls.roles), *(slot.name for slot in self.switches)]
        control = f"With `{controls[0]}`" if controls else "With its cache"
        if search.remembering and (controls or self.set_ups or self.is_switched_on):
            error = min(max(use.errors) for use in search.remembering)
            self._doubt(f"{control}, a prompt and then single steps are off by {error:.0%} from the whole pass.")
        elif search.first_error and not search.uses and self.controls.having("start"):
            at, why = raised_at(search.first_error, self.guess.name).cited, describe(search.first_error).rstrip(".")
            self._doubt(f"{control}, a step after a prompt raised {why}, at {at}.")
        return None

    def _options_for(self, use: Use) -> dict[str, object]:
        options: dict[str, object] = {"step": Code(function_text(use.step.text))}
        if use.empty != "None":
            options["empty"] = Code(f"lambda module, s: {use.empty}")
        if use.cache_at is not None:
            options["cache_at"] = Code(repr(use.cache_at))
        if use.takes != "chunks":
            options["takes"] = use.takes
        if any(name == "reset" or names.is_about_a_cache(name) for name in self.resets) and not self.is_inner:
            options["reset"] = Code(f"lambda module: {reset_call(self.resets)}")
        inputs = set(self.guess.inputs)
        options["pads_left"] = (
            {"tokens", "keep"} <= inputs and not inputs & SOURCES and not self.controls.having("positions")
        )
        return options
