"""One component, built once and recorded in each scenario."""

from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

from attnspec.observe.attention import observe_attention
from attnspec.observe.masking import asked, is_padded, observe_masking, offered
from attnspec.observe.scores import Scores
from attnspec.observe.sites import Site
from attnspec.observe.specimen import Pass, Recipe, Rehearsal, Specimen
from attnspec.observe.wiring import Wiring
from attnspec.paper.cases import Scenario, Sizes
from attnspec.paper.oracle import causal
from attnspec.parts.attention import Attention, Masking, Role
from attnspec.rules import Unchecked
from attnspec.trace.errors import Unreadable, describe
from attnspec.trace.graph import array, on_source_side, same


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
        elif not self.wiring.alone and self._drops_padding_mask():
            scenarios += ("left",)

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
            attention.masking_in_training = cache(partial(self._masking_in_training, site))
            attention.masks_known, attention.trains = self.recipe.masks, not self.masked_training.error
            attention.meant_causal, attention.partial, attention.peers = self.recipe.causal, self.recipe.partial, found
            return attention

        found: list[Attention] = []
        found += [observed(number, site) for number, site in enumerate(self.open.sites)]
        return found

    def _drops_padding_mask(self) -> bool:
        """Whether a padding mask is passed, is meant for the attentions, and reaches none of them.

        A causal mask would hide that as long as the padding is on the right.
        """
        tape, sites = self.open.tape, self.open.sites
        given = tape.inputs.get("keep") or tape.inputs.get("mask")
        if not given or not sites or {"source", "memory"} & self.names or "source" in tape.inputs:
            return False
        uses = [node for node in tape.nodes if node.follows(given) and not node.roots]
        late = (node for node in self.open.graph.live if node.number >= sites[0].products[0].number)
        if any(constant in uses for node in late for constant in node.constants):
            return False
        left_out = (name for name, value in sites[0].call.owner().arguments.items() if value is None)
        return any("mask" in name for name in left_out) or any(node.op == "cumsum" for node in uses)

    @cached_property
    def masked_training(self) -> Rehearsal:
        return Rehearsal(self.specimen, self.recipe.call, training=True, padding=self.padding, scenario="masked")

    @cached_property
    def _modes_agree(self) -> bool:
        usual, trained = self.record("masked").results, self.masked_training.results
        pairs = zip(usual, trained, strict=False)
        return len(usual) == len(trained) and all(same(array(node.value), array(tensor)) for node, tensor in pairs)

    def _masking_in_training(self, usual: Site) -> Masking | None:
        """Of the attention that the same modules and lines compute in training mode."""

        def route(site: Site) -> list[object]:
            return [(call.module, call.site) for call in site.call.owner().chain()]

        try:
            if self.masked_training.error or self._modes_agree:
                return None
            run = self._in_training
            if len(run.sites) == len(self.open.sites):
                twin: Site | None = run.sites[self.open.sites.index(usual)]
            else:
                twin = next((site for site in run.sites if route(site) == route(usual)), None)
            alike = twin is not None and (twin.h, twin.L, twin.S) == (usual.h, usual.L, usual.S)
            return observe_masking(run, twin, self.names) if twin and alike else None
        except Unreadable as error:
            raise Unchecked(f"Its masks could not be read in training mode: {error}.") from error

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
