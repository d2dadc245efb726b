"""Run one component and hand its parts to the clauses."""

from collections.abc import Iterator
from dataclasses import fields, replace
from functools import cache, cached_property
from typing import Any

import torch

from attnspec.cases import Scenario, Sizes
from attnspec.observe import learning, state
from attnspec.observe.attention import observe_attention
from attnspec.observe.blocks import observe_feed_forward, observe_norm
from attnspec.observe.dependence import observe_dependence
from attnspec.observe.embedding import observe_embeddings
from attnspec.observe.frames import raised_at
from attnspec.observe.graph import Unreadable, on_source_side
from attnspec.observe.inventory import inventory
from attnspec.observe.masking import is_padded, observe_masking, offered
from attnspec.observe.sites import Site
from attnspec.observe.source import text_at
from attnspec.observe.specimen import Pass, Recipe, Rehearsal, Specimen, wanted_by
from attnspec.observe.wiring import Wiring
from attnspec.oracle import causal
from attnspec.parts import Attention, Event, Masking, Model, Resizable, Role, Run
from attnspec.result import Component
from attnspec.rules import Unchecked
from attnspec.subject import Part, Subject


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def is_refusal(error: BaseException) -> bool:
    """The author's own `assert` or `raise`: a stated limit, and no fault."""
    return isinstance(error, AssertionError) or text_at(raised_at(error, "")).lstrip().startswith("raise")


def observe(recipe: Recipe, assumed: str | None) -> Subject:
    """Never raises for what the user's code does: that is a crash, or a reason why it was not checked."""
    try:
        observation = Observation(recipe, recipe.sizes)
        if observation.open.error:
            raise observation.open.error
        components = inventory(observation.wiring, recipe.name)
        parts = list(observation.parts())
    except Unreadable as error:
        if recipe.partial:
            return Subject()
        return Subject([Component(recipe.name, "unknown", False, f"It ran, but {error}.", assumed)])
    except Exception as error:
        place = raised_at(error, recipe.name)
        if recipe.certain and place.file:
            run = Run(place, Event(place, describe(error)), [], [])
            return Subject([Component(recipe.name, "unknown", True, None, assumed)], [("run", run)])
        where = f" at line {place.line} of {place.component}" if place.line else ""
        return Subject([Component(recipe.name, "unknown", False, f"{describe(error)}{where}.", assumed)])
    components[0].assumed = assumed
    return Subject(components, parts)


class Observation:
    def __init__(self, recipe: Recipe, sizes: Sizes) -> None:
        self.recipe, self.sizes = recipe, sizes
        self.asked_for: set[str] = set()
        self.specimen = Specimen(replace(recipe, build=self._build), sizes)
        self.training = Rehearsal(self.specimen, recipe.call, training=True)  # before any call in evaluation mode
        self.open = self.specimen.record(recipe.call, "open", {})
        self.padding = {} if self.open.error else self.open.padding()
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

    def parts(self) -> Iterator[tuple[str, Part]]:
        return (
            part
            for part in self._parts()
            if not self.recipe.partial or part[0] in ("attention", "resizable", "model", "run")
        )

    def _parts(self) -> Iterator[tuple[str, Part]]:
        wiring, place = self.wiring, self.open.place()
        attentions = self.attentions()
        masked = self.record("masked")
        yield from (("attention", attention) for attention in attentions)
        yield from (("norm", observe_norm(block)) for block in wiring.norms)
        yield from (("feed_forward", observe_feed_forward(block)) for block in wiring.networks)
        for stack in map(wiring.observe, wiring.stacks):
            yield from (
                ("layer", layer) for layer in stack.layers if not wiring.alone or layer.sublayers[0].sum is not None
            )
            yield "stack", stack
        fixed = self.sizes.L != Sizes().L
        embeddings = [replace(e, attentions=attentions) for e in observe_embeddings(wiring, fixed)]
        yield from (("embedding", embedding) for embedding in embeddings)
        if logits := learning.observe_logits(wiring):
            yield "logits", logits
        if attentions and not wiring.alone:
            own = [a.masking("masked").sees for a in attentions if a.role in ("decoder", "stack")]
            is_causal = bool(own) and not any((sees & ~causal(sees.shape[-1])).any() for sees in own)
            padded = {on_source_side(site.feeds[1].source) for site in self.open.sites if is_padded(site, self.names)}
            if dependence := observe_dependence(self.open, masked, place, is_causal, padded):
                yield "dependence", dependence

        modes = (self.specimen.building, self.open.tape, masked.tape)
        devices = [] if torch.accelerator.is_available() else [place for mode in modes for place in mode.devices]
        yield "run", Run(place, None, [place for mode in modes for place in mode.views], devices)
        yield "model", self._model(masked)
        free = frozenset(self.asked_for & {field.name for field in fields(Sizes)})
        two = bool({"memory", "source", "k"} & set(wanted_by(self.recipe.call))) and not self.recipe.partial
        table = any(embedding.table.any() and not embedding.learned for embedding in embeddings) and not attentions
        alone = wiring.alone and {"d_k", "d_v"} <= free
        yield "resizable", Resizable(place, self.sizes, free, two, table, alone, self._failure, self._attentions_at)
        if alone:
            yield from (("attention", attention) for attention in self._unequal_widths())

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
            attention.meant_causal, attention.partial, attention.peers = self.recipe.causal, self.recipe.partial, found
            return attention

        found: list[Attention] = []
        found += [observed(number, site) for number, site in enumerate(self.open.sites)]
        return found

    def _role(self, site: Site) -> Role:
        sides = {on_source_side(feed.source) for feed in site.feeds}
        if self.wiring.alone:
            return "alone"
        if sides != {False}:
            return "encoder" if sides == {True} else "cross"
        return "decoder" if {"source", "memory"} & set(self.open.tensors) else "stack"

    def _model(self, masked: Pass) -> Model:
        specimen, run, call = self.specimen, self.open, self.recipe.call

        @cache
        def repeats(seed: int) -> bool:
            return state.repeats(run, Rehearsal(specimen, call, padding=self.padding, seed=seed))

        def mutations() -> Iterator[Event]:
            if not self.recipe.partial:  # inside a model, its input is a temporary
                yield from state.changed_inputs(masked)
            if not repeats(1) and not repeats(0):
                place = state.lasting_change(run, specimen.module, run.output.place)
                yield Event(place, "gives another output when it is called again on the same input")

        def random_in_eval() -> Iterator[Event]:
            yield from (Event(d.place, f"{d.rate:g}") for d in run.tape.dropouts if d.active and d.rate)
            if not repeats(1) and repeats(0):
                yield Event(state.random_step(run))

        def idle_in_training() -> Iterator[Event]:
            return state.idle_dropouts(specimen, run, self.training, Rehearsal(specimen, call, training=True))

        return Model(
            place=run.place(),
            unregistered=cache(lambda: list(learning.unregistered(run, specimen.module))),
            unused=cache(lambda: list(learning.unused(run, specimen.module))),
            cuts=cache(lambda: list(learning.cuts(run))),
            backward_error=cache(lambda: learning.backward_error(run)),
            mutations=cache(lambda: list(mutations())),
            random_in_eval=cache(lambda: list(random_in_eval())),
            idle_in_training=cache(lambda: list(idle_in_training())),
        )

    def _failure(self, sizes: Sizes) -> Event | None:
        try:
            same_build = all(getattr(sizes, name) == getattr(self.sizes, name) for name in self.asked_for)
            specimen = self.specimen.resized(sizes) if same_build else Specimen(self.recipe, sizes)
            error = Rehearsal(specimen, self.recipe.call, padding=self.padding).error
        except Exception as raised:
            error = raised
        return Event(raised_at(error, self.recipe.name), describe(error)) if error and not is_refusal(error) else None

    def _attentions_at(self, sizes: Sizes) -> list[Attention]:
        try:
            other = Observation(self.recipe, sizes)
            return [] if other.open.error else other.attentions()
        except Exception:
            return []

    def _unequal_widths(self) -> list[Attention]:
        """With d_k ≠ d_v, where the code allows it and takes them as the widths of one head."""
        for sizes in self.sizes.unequal_widths():
            if found := [a for a in self._attentions_at(sizes) if (a.sizes.d_k, a.sizes.d_v) == (sizes.d_k, sizes.d_v)]:
                return found
        return []
