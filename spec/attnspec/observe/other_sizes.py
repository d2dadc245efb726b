"""How a component fares when it is built and called at other sizes."""

from dataclasses import fields, replace
from functools import cache
from types import FunctionType

import numpy as np

from attnspec.observe.observation import ComponentError, Observation, built
from attnspec.observe.plain_runs import PlainCall, confirmed
from attnspec.observe.scores import Scores
from attnspec.observe.specimen import Pass, Specimen, UnrecordedCall
from attnspec.paper.cases import Sizes
from attnspec.parts.attention import Attention
from attnspec.parts.model import Failure, Resizable
from attnspec.subject import Place
from attnspec.trace.errors import Mismatch, Unreadable, is_obstacle, is_refusal
from attnspec.trace.graph import on_source_side


class Resized:
    """One component's runs at other sizes, each made once."""

    def __init__(self, usual: Observation) -> None:
        self.usual, self.recipe = usual, usual.recipe
        self.error, self.failure = cache(self._error), cache(self._failure)

    def _suits_usual_instance(self, sizes: Sizes) -> bool:
        """Whether the usual instance can be called at these sizes: its constructor reads none that differs."""
        return all(getattr(sizes, name) == getattr(self.usual.sizes, name) for name in self.usual.sizes_read)

    def _specimen(self, sizes: Sizes) -> Specimen:
        return self.usual.specimen.resized(sizes) if self._suits_usual_instance(sizes) else built(self.recipe, sizes)

    def _error(self, sizes: Sizes) -> Exception | None:
        try:
            specimen = self._specimen(sizes)
            error = UnrecordedCall(specimen, self.recipe.call, padding=self.usual.padding).error
            if not error and sizes.d_k != sizes.d_v:  # code that confuses the two may still run
                _ = specimen.record(self.recipe.call, "open", self.usual.padding).sites
        except ComponentError as stopped:
            return stopped.error
        except Unreadable as unreadable:
            return unreadable
        return error

    def is_refused(self, sizes: Sizes) -> bool:
        if "images" in self.usual.open.tensors and sizes.L != self.usual.sizes.L:
            return True  # the image decides the length
        error = self.error(sizes)
        return error is not None and not isinstance(error, Unreadable) and (is_refusal(error) or is_obstacle(error))

    def _failure(self, sizes: Sizes) -> Failure | None:
        error = self.error(sizes)
        if isinstance(error, Mismatch):
            return Failure(error.place, str(error))
        if error is None or isinstance(error, Unreadable) or self.is_refused(sizes):
            return None
        earlier = [self.usual.sizes] if self._suits_usual_instance(sizes) else []  # that call may have left some state
        steps = [PlainCall(each, padding=self.usual.padding) for each in (*earlier, sizes)]
        if not (crash := confirmed(self.recipe, error, *steps)):
            return None
        in_adapter = crash.failure.place.component == getattr(self.recipe.call, "__name__", None)
        return replace(crash.failure, place=Place(self.recipe.name)) if in_adapter else crash.failure

    def _added_positions(self) -> list[int]:
        """For the queries and the keys of each attention: how many more positions they have than the input."""
        sizes, sites = self.usual.sizes, self.usual.open.sites
        lengths = [pair for site in sites for pair in zip(site.feeds[:2], (site.L, site.S), strict=True)]
        return [length - (sizes.S if on_source_side(feed.source) else sizes.L) for feed, length in lengths] or [0]

    def shortens(self) -> bool:
        """Whether the code picks, drops, pools or normalises across positions, and so needs more than one."""
        usual = self.usual.open
        if _squeezes_its_input(usual) or any(node.op == "instance_norm" for node in usual.graph.live):
            return True
        if _picks_a_later_position(usual):
            return True
        shortest = self._specimen(replace(self.usual.sizes, L=1, S=1))
        run = shortest.record(self.recipe.call, "open", self.usual.padding)
        return min(self._added_positions()) < 0 or (_has_empty_value(run) and not _has_empty_value(usual))

    def longest(self) -> Sizes | None:
        """The sizes at which the attentions get the longest sequence that the code states."""
        sizes, stated = self.usual.sizes, self.recipe.longest
        if not stated or self.usual.open.graph.signal_starts:  # a limit may count frames, or what is made of them
            return None
        length = stated - max(*self._added_positions(), 0)  # a class token takes a position too
        batch = sizes.B if length <= Sizes.max_len else min(sizes.B, 2)  # long sequences are slow
        return replace(sizes, B=batch, L=length, S=length, max_len=stated)

    def attentions(self, sizes: Sizes) -> list[Attention]:
        try:
            return Observation(self.recipe, sizes).attentions
        except (ComponentError, Unreadable):
            return []


def _squeezes_its_input(run: Pass) -> bool:
    """Whether the code does `x.squeeze(1)`, which is meant for an axis of channels and would drop a single position."""
    squeezes = (child for node in run.tape.inputs.values() for child in node.children if child.op == "squeeze")
    return any(len(node.args) > 1 or node.kwargs for node in squeezes)


def _picks_a_later_position(run: Pass) -> bool:
    """Whether the code does something like `x[:, 1]`, which names a position that is neither the first nor the last."""
    for node in (node for node in run.graph.live if node.op == "getitem" and node.live_parents):
        index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
        if (axes := run.graph.axes(node.live_parents[0])) and axes[1] < len(index):
            position = index[axes[1]]
            if isinstance(position, int) and position not in (0, -1):
                return True
    return False


def _has_empty_value(run: Pass) -> bool:
    return any(not node.value.numel() for node in run.tape.nodes)


def _is_causal_self_attention(observation: Observation) -> bool:
    """Whether it is one attention with a triangle of its own, so that its keys are at its queries' positions."""
    sites = observation.open.sites
    if len(sites) != 1 or sites[0].L != sites[0].S or not observation.wiring.alone:
        return False
    sees = Scores(sites[0]).sees
    return sees.shape[-1] == sites[0].S and bool((sees == np.tri(sites[0].S, dtype=bool)).all())


def observe_resizable(observation: Observation) -> Resizable:
    resized = Resized(observation)
    free = observation.sizes_read & {field.name for field in fields(Sizes)}
    if isinstance(observation.specimen.module, FunctionType):
        free |= {"d_model"}  # a function takes its width from its input
    has_source = bool({"memory", "source", "k"} & set(observation.open.tensors))
    return Resizable(
        place=observation.open.place(),
        sizes=observation.sizes,
        longest=resized.longest(),
        free=frozenset(free),
        two_sequences=has_source and not observation.recipe.partial and not _is_causal_self_attention(observation),
        is_table=False,
        takes_widths=observation.wiring.alone and {"d_k", "d_v"} <= free,
        failure=resized.failure,
        is_refused=resized.is_refused,
        shortens=resized.shortens,
        attentions=cache(resized.attentions),
    )
