"""How a component fares when it is built and called at other sizes."""

from dataclasses import fields, replace
from functools import cache
from types import FunctionType

from attnspec.observe.observation import Observation
from attnspec.observe.specimen import Pass, Rehearsal, Specimen
from attnspec.paper.cases import Sizes
from attnspec.parts.attention import Attention
from attnspec.parts.model import Event, Resizable
from attnspec.subject import Place
from attnspec.trace.errors import Mismatch, Unreadable, describe, is_obstacle, is_refusal
from attnspec.trace.frames import raised_at
from attnspec.trace.graph import on_source_side


class Resized:
    """One component's runs at other sizes, each made once."""

    def __init__(self, observation: Observation) -> None:
        self.observation, self.recipe = observation, observation.recipe
        self.error = cache(self._error)

    def _specimen(self, sizes: Sizes) -> Specimen:
        usual = self.observation
        same_build = all(getattr(sizes, name) == getattr(usual.sizes, name) for name in usual.asked_for)
        return usual.specimen.resized(sizes) if same_build else Specimen(self.recipe, sizes)

    def _error(self, sizes: Sizes) -> Exception | None:
        call, padding = self.recipe.call, self.observation.padding
        try:
            specimen = self._specimen(sizes)
            error = Rehearsal(specimen, call, padding=padding).error
            if not error and sizes.d_k != sizes.d_v:
                specimen.record(call, "open", padding).sites  # noqa: B018 (reading them may raise)
        except Exception as raised:
            return raised
        return error

    def is_refused(self, sizes: Sizes) -> bool:
        error = self.error(sizes)
        return error is not None and not isinstance(error, Unreadable) and (is_refusal(error) or is_obstacle(error))

    def failure(self, sizes: Sizes) -> Event | None:
        error = self.error(sizes)
        if isinstance(error, Mismatch):
            return Event(error.place, str(error))
        if error is None or isinstance(error, Unreadable) or self.is_refused(sizes):
            return None
        place = raised_at(error, self.recipe.name)
        in_adapter = place.component == getattr(self.recipe.call, "__name__", None)
        return Event(Place(self.recipe.name) if in_adapter else place, describe(error))

    def _added_positions(self) -> list[int]:
        """How many more positions than its input has each attention gets, as queries and as keys."""
        sizes, sites = self.observation.sizes, self.observation.open.sites
        lengths = [pair for site in sites for pair in zip(site.feeds, (site.L, site.S), strict=False)]
        return [length - (sizes.S if on_source_side(feed.source) else sizes.L) for feed, length in lengths] or [0]

    def shortens(self) -> bool:
        """Whether the code drops or pools positions, and so needs more than one."""
        usual, shortest = self.observation, replace(self.observation.sizes, L=1, S=1)
        short = self._specimen(shortest).record(self.recipe.call, "open", usual.padding)
        return min(self._added_positions()) < 0 or (_has_empty_value(short) and not _has_empty_value(usual.open))

    def longest(self) -> Sizes | None:
        """The sizes at which the attentions get the longest sequence that the code states."""
        sizes, stated = self.observation.sizes, self.recipe.longest
        if not stated:
            return None
        length = stated - max(*self._added_positions(), 0)  # a class token takes a position too
        batch = sizes.B if length <= Sizes.max_len else min(sizes.B, 2)
        return replace(sizes, B=batch, L=length, S=length, max_len=stated)

    def attentions(self, sizes: Sizes) -> list[Attention]:
        try:
            return Observation(self.recipe, sizes).attentions
        except Exception:
            return []


def _has_empty_value(run: Pass) -> bool:
    return any(not node.value.numel() for node in run.tape.nodes)


def observe_resizable(observation: Observation) -> Resizable:
    resized, free = Resized(observation), observation.asked_for & {field.name for field in fields(Sizes)}
    if isinstance(observation.specimen.module, FunctionType):
        free |= {"d_model"}  # it goes by its input
    has_source = bool({"memory", "source", "k"} & set(observation.open.tensors))
    return Resizable(
        place=observation.open.place(),
        sizes=observation.sizes,
        longest=resized.longest(),
        free=frozenset(free),
        two_sequences=has_source and not observation.recipe.partial,
        is_table=False,
        takes_widths=observation.wiring.alone and {"d_k", "d_v"} <= free,
        failure=resized.failure,
        is_refused=resized.is_refused,
        shortens=resized.shortens,
        attentions=cache(resized.attentions),
    )
