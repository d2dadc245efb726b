"""One component, built once and recorded in each scenario and mode."""

from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any, cast

from attnspec.errors import describe
from attnspec.observe.attention import observe_attention
from attnspec.observe.construction import Construction
from attnspec.observe.given_masks import asked, is_padded, offered
from attnspec.observe.masking import observe_masking
from attnspec.observe.refused_signal_designs import refuse_drawn_patches, refuse_partial_networks
from attnspec.observe.rotary_tables import Tables
from attnspec.observe.scores import Scores
from attnspec.observe.sites import Site
from attnspec.observe.specimen import Pass, Recipe, Specimen, UnrecordedCall
from attnspec.observe.state import refuse_leftovers
from attnspec.observe.wiring import Wiring, refuse_fused_inputs, refuse_two_towers
from attnspec.paper.cases import REAL_IDS, SOURCES, VECTORS, Scenario, Sizes
from attnspec.paper.oracle import causal
from attnspec.paper.tolerance import same
from attnspec.parts.attention import Attention, Role
from attnspec.parts.masks import Masking
from attnspec.rules import Unchecked
from attnspec.trace.errors import OwnError, Unreadable
from attnspec.trace.graph import array, on_source_side
from attnspec.trace.tape import Node


class ComponentError(Exception):
    """Building or calling the component raised `error`. The wrapper tells the user's errors from attnspec's own."""

    def __init__(self, error: Exception) -> None:
        super().__init__(describe(error))
        self.error = error


def built(recipe: Recipe, sizes: Sizes) -> Specimen:
    try:
        return Specimen(recipe, sizes)
    except OwnError:
        raise
    except Exception as error:  # the user's constructor may raise anything
        raise ComponentError(error) from error


def first_pass(recipe: Recipe, scenario: Scenario, padding: dict[str, int]) -> Pass:
    """Build the component and record one call. Raises ComponentError if either fails."""
    run = built(recipe, recipe.sizes).record(recipe.call, scenario, padding)
    if run.error:
        raise ComponentError(run.error)
    return run


def lookups_of_made_ids(run: Pass) -> list[Node]:
    """The embeddings of ids that the code computes from its tokens, which the tape does not take for inputs."""
    tokens = [node for node in run.tape.inputs.values() if node.ids]
    lookups = (node for node in run.tape.nodes if node.op == "embedding" and not node.roots)
    return [node for node in lookups if any(map(node.follows, tokens))]


class _WatchedSizes:
    """Stands for the sizes, and notes which of them are read."""

    def __init__(self, sizes: Sizes, read: set[str]) -> None:
        self._sizes, self._read = sizes, read

    def __getattr__(self, name: str) -> Any:
        self._read.add(name)
        return getattr(self._sizes, name)


class Observation:
    """One instance with its recorded passes. Raises ComponentError if it cannot be built, or its first call fails."""

    def __init__(self, recipe: Recipe, sizes: Sizes) -> None:
        self.recipe, self.sizes = recipe, sizes
        self.sizes_read: set[str] = set()  # the names of the sizes that `recipe.build` reads
        watched = replace(recipe, build=lambda s: recipe.build(cast(Sizes, _WatchedSizes(s, self.sizes_read))))
        self.specimen = built(watched, sizes)
        self.first_training = UnrecordedCall(self.specimen, recipe.call, training=True)  # before any evaluation
        self.open = self.specimen.record(recipe.call, "open", {})  # the pass in which the caller hides nothing
        if self.open.error:
            raise ComponentError(self.open.error)
        self.padding = self.open.padding()
        if not REAL_IDS.isdisjoint(self.padding.values()):  # it took some of the real tokens for padding
            self.open = self.specimen.record(recipe.call, "open", self.padding)
        self.names = offered(self.open, self.padding)  # the inputs through which the caller can hide something
        self.record = cache(self._record)
        self.construction = cache(partial(Construction, self.specimen))
        self.tables = Tables(self.specimen, self.open)

    def _record(self, scenario: Scenario) -> Pass:
        if scenario == "open" or self.names <= set(VECTORS):  # vectors alone hide nothing
            return self.open
        run = self.specimen.record(self.recipe.call, scenario, self.padding)
        if run.error:
            raise Unreadable(f"with a mask or padding it raised {describe(run.error)}")
        if len(run.sites) != len(self.open.sites):
            raise Unreadable("it takes another path when something is masked")
        return run

    @cached_property
    def wiring(self) -> Wiring:
        refuse_leftovers(self.open)
        if not self.open.output.value.numel():
            raise Unreadable("its output is empty at the lengths that were tried")
        wiring = Wiring(self.open, self.specimen.module)
        refuse_two_towers(wiring)
        refuse_fused_inputs(wiring)
        refuse_drawn_patches(self.open.graph)
        refuse_partial_networks(self.open.graph, wiring.networks, self.open.sites)
        return wiring

    @cached_property
    def attentions(self) -> list[Attention]:
        scenarios = self._scenarios()
        found = [self._attention(number, site, scenarios) for number, site in enumerate(self.open.sites)]
        for attention in found:
            attention.peers = found
        return found

    def _attention(self, number: int, site: Site, scenarios: tuple[Scenario, ...]) -> Attention:
        attention = observe_attention(
            site, self._role(site), partial(self._masking, number), scenarios, self.construction, self.tables.table_of
        )
        attention.padded = is_padded(site, self.names)
        attention.from_tokens = bool(self.open.tape.lookups)
        attention.masks_known = self.recipe.masks
        attention.meant_causal = self.recipe.causal
        attention.partial = self.recipe.partial
        attention.needs_w_o = self.recipe.w_o and not self.recipe.partial
        attention.trains = not self._masked_training.error and not self.replaces_tokens_in_training
        attention.is_causal_in_training = cache(partial(self._is_causal_in_training, number))
        attention.masking_in_training = cache(partial(self._masking_in_training, site))
        return attention

    def _role(self, site: Site) -> Role:
        from_source = [on_source_side(feed.source) for feed in site.feeds]
        if self.wiring.alone:
            return "alone"
        if any(from_source):
            return "encoder" if all(from_source) else "cross"
        return "decoder" if SOURCES & set(self.open.tensors) else "stack"

    def _masking(self, number: int, scenario: Scenario) -> Masking:
        try:
            run = self.record(scenario)
            return observe_masking(run, run.sites[number], self.names)
        except Unreadable as error:
            raise Unchecked(f"Its masks could not be read: {error}.") from error

    def _scenarios(self) -> tuple[Scenario, ...]:
        """The scenarios that the attentions must get right. Only one that stands alone is given every kind of mask."""
        if self.wiring.alone and self.names & {"mask", "memory_mask"}:
            return "open", "masked", "left", "pattern", "empty"
        if self.wiring.alone:
            pads_on_the_left = bool(self.names & {"keep", "source_keep"})
        else:
            pads_on_the_left = self._drops_padding_mask()
        return ("open", "masked", "left") if pads_on_the_left else ("open", "masked")

    def _drops_padding_mask(self) -> bool:
        """Whether a padding mask is passed, is meant for the attentions, and reaches none of them.

        A causal mask would hide that as long as the padding is on the right.
        """
        tape, sites = self.open.tape, self.open.sites
        mask = tape.inputs.get("keep") or tape.inputs.get("mask")
        if not mask or not sites or SOURCES & set(tape.inputs):
            return False
        made_of_it = [node for node in tape.nodes if node.follows(mask) and not node.roots]
        from_first_attention = (node for node in self.open.graph.live if node.number >= sites[0].products[0].number)
        if any(constant in made_of_it for node in from_first_attention for constant in node.constants):
            return False
        left_out = (name for name, value in sites[0].call.owner().arguments.items() if value is None)
        counts_positions = any(node.op == "cumsum" for node in made_of_it)  # as code for padding on the left does
        return counts_positions or any("mask" in name for name in left_out)

    # Training mode. It is recorded only if it computes something else than evaluation mode.

    @cached_property
    def _masked_training(self) -> UnrecordedCall:
        return UnrecordedCall(self.specimen, self.recipe.call, training=True, padding=self.padding, scenario="masked")

    @cached_property
    def training_pass(self) -> Pass:
        return self.specimen.record(self.recipe.call, "masked", self.padding, training=True)

    @property
    def training_error(self) -> Exception | None:
        return self.first_training.error or self._masked_training.error

    @cached_property
    def other_pass_in_training(self) -> Pass | None:
        """The masked pass in training mode. None if that raises, or gives the results of evaluation mode."""
        if self._masked_training.error:
            return None
        usual = [array(node.value) for node in self.record("masked").results]
        trained = [array(tensor) for tensor in self._masked_training.results]
        modes_agree = len(usual) == len(trained) and all(map(same, usual, trained))
        return None if modes_agree else self.training_pass

    @cached_property
    def replaces_tokens_in_training(self) -> bool:
        """Whether training mode replaces tokens, as word dropout and scheduled sampling do.

        The attentions then cannot be traced back to the input.
        """
        try:
            run = self.other_pass_in_training if self.open.tape.lookups else None
        except Unreadable:  # the clauses on masks report that
            return False
        return run is not None and len(lookups_of_made_ids(run)) > len(lookups_of_made_ids(self.open))

    def _masking_in_training(self, usual: Site) -> Masking | None:
        try:
            run = self.other_pass_in_training
            twin = run and self._twin_in(usual, run)
            return observe_masking(run, twin, self.names) if run and twin else None
        except Unreadable as error:
            raise Unchecked(f"Its masks could not be read in training mode: {error}.") from error

    def _twin_in(self, usual: Site, run: Pass) -> Site | None:
        """The attention of another pass that the same modules and lines compute."""

        def route(site: Site) -> list[object]:
            return [(call.module, call.made_at) for call in site.call.owner().chain()]

        if len(run.sites) == len(self.open.sites):
            twin: Site | None = run.sites[self.open.sites.index(usual)]
        else:
            twin = next((site for site in run.sites if route(site) == route(usual)), None)
        return twin if twin and (twin.h, twin.L, twin.S) == (usual.h, usual.L, usual.S) else None

    def _is_causal_in_training(self, number: int) -> bool:
        """Whether, in training mode, each real query sees just its past, and leaves no weight on what is hidden."""
        run = self.training_pass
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
