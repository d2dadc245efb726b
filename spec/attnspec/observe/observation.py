"""One component, built once and recorded in each scenario."""

from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

from attnspec.cases import Scenario, Sizes
from attnspec.observe.attention import observe_attention
from attnspec.observe.frames import raised_at
from attnspec.observe.graph import Unreadable, on_source_side
from attnspec.observe.masking import asked, is_padded, observe_masking, offered
from attnspec.observe.scores import Scores
from attnspec.observe.sites import Site
from attnspec.observe.source import text_at
from attnspec.observe.specimen import Pass, Recipe, Rehearsal, Specimen
from attnspec.observe.wiring import Wiring
from attnspec.oracle import causal
from attnspec.parts import Attention, Masking, Role
from attnspec.rules import Unchecked


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def is_refusal(error: BaseException) -> bool:
    """The author's own `assert` or `raise`: a stated limit, and no fault."""
    return isinstance(error, AssertionError) or text_at(raised_at(error, "")).lstrip().startswith("raise")


class Observation:
    """Raises whatever building it, or its first call, raises."""

    def __init__(self, recipe: Recipe, sizes: Sizes) -> None:
        self.recipe, self.sizes = recipe, sizes
        self.asked_for: set[str] = set()  # the sizes that `build` reads
        self.specimen = Specimen(replace(recipe, build=self._build), sizes)
        self.training = Rehearsal(self.specimen, recipe.call, training=True)  # before any call in evaluation mode
        self.open = self.specimen.record(recipe.call, "open", {})
        if self.open.error:
            raise self.open.error
        self.padding = self.open.padding()
        if not {1, 2, 3}.isdisjoint(self.padding.values()):
            self.open = self.specimen.record(recipe.call, "open", self.padding)
        self.names = offered(self.open, self.padding)
        self.record = cache(self._record)

    def _build(self, sizes: Sizes) -> Any:
        asked_for = self.asked_for

        class Noting:
            def __getattr__(self, name: str) -> Any:
                asked_for.add(name)
                return getattr(sizes, name)

        return self.recipe.build(Noting())  # type: ignore[arg-type]

    def _record(self, scenario: Scenario) -> Pass:
        hides = self.names - {"x", "memory", "values", "q", "k", "v"}
        if scenario == "open" or not hides:
            return self.open
        run = self.specimen.record(self.recipe.call, scenario, self.padding)
        if run.error:
            raise Unreadable(f"with a mask or padding it raised {describe(run.error)}")
        if len(run.sites) != len(self.open.sites):
            raise Unreadable("it takes another path when something is masked")
        return run

    @cached_property
    def wiring(self) -> Wiring:
        return Wiring(self.open, self.specimen.module)

    @cached_property
    def attentions(self) -> list[Attention]:
        scenarios: tuple[Scenario, ...] = ("open", "masked")
        if self.wiring.alone and self.names & {"keep", "source_keep", "mask", "memory_mask"}:
            scenarios += ("left", "pattern", "empty") if self.names & {"mask", "memory_mask"} else ("left",)

        def observed(number: int, site: Site) -> Attention:
            def masking(scenario: Scenario) -> Masking:
                try:
                    run = self.record(scenario)
                    return observe_masking(run, run.sites[number], self.names)
                except Unreadable as error:
                    raise Unchecked(f"Its masks could not be read: {error}.") from error

            attention = observe_attention(site, self._role(site), masking, scenarios)
            attention.padded, attention.from_tokens = is_padded(site, self.names), bool(self.open.tape.lookups)
            attention.is_causal_in_training = cache(partial(self._is_causal_in_training, number))
            attention.masks_known = self.recipe.masks
            attention.meant_causal, attention.partial, attention.peers = self.recipe.causal, self.recipe.partial, found
            return attention

        found: list[Attention] = []
        found += [observed(number, site) for number, site in enumerate(self.open.sites)]
        return found

    @cached_property
    def _in_training(self) -> Pass:
        return self.specimen.record(self.recipe.call, "masked", self.padding, training=True)

    def _is_causal_in_training(self, number: int) -> bool:
        """For every real query of every sample, with no weight left on what is hidden."""
        run = self._in_training
        try:
            if run.error or len(run.sites) != len(self.open.sites):
                return False
            scores, (_, real) = Scores(run.sites[number]), asked(run.sites[number], run.inputs, self.names)
        except Unreadable:
            return False
        sees = scores.sees
        if sees.shape[-1] != sees.shape[-2] or not scores.hides_properly or scores.cleared.swapaxes(1, 2)[real].any():
            return False
        return bool((sees == causal(sees.shape[-1])).swapaxes(1, 2)[real].all())

    def _role(self, site: Site) -> Role:
        sides = {on_source_side(feed.source) for feed in site.feeds}
        if self.wiring.alone:
            return "alone"
        if sides != {False}:
            return "encoder" if sides == {True} else "cross"
        return "decoder" if {"source", "memory"} & set(self.open.tensors) else "stack"
