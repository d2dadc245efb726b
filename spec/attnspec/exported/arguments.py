"""Mistakes that torch code shows in the arguments of a call. A graph has no calls, so its values must tell."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import numpy as np

from attnspec.paper.cases import Scenario
from attnspec.paper.oracle import causal
from attnspec.parts.attention import Attention
from attnspec.parts.masks import Masking, MaskKind, MaskLostAt
from attnspec.subject import Place


def infer_arguments(attention: Attention) -> None:
    queries = attention.projections[0]
    if attention.role == "cross" and queries.reads != queries.should_read:  # it was handed the memory first
        attention.places.inputs_passed = queries.places.map
    attention.masking = cache(partial(_masking, attention, attention.masking))


def _masking(attention: Attention, observed: Callable[[Scenario], Masking], scenario: Scenario) -> Masking:
    masking = observed(scenario)
    lost = partial(_lost, attention, masking.places.lost)
    return replace(masking, places=replace(masking.places, lost=lost, swapped=partial(_swapped_at, attention)))


def _lost(attention: Attention, observed: Callable[[MaskKind], MaskLostAt], kind: MaskKind) -> MaskLostAt:
    """A padding mask that works in another attention was not handed to this one."""
    others = (peer for peer in attention.peers if peer is not attention and peer.reads_source == attention.reads_source)
    if kind == "padding" and any((peer.masking("masked").sees != peer.own_mask).any() for peer in others):
        return replace(observed(kind), inside=False)
    return observed(kind)


def _swapped_at(decoder: Attention) -> Place | None:
    """Where it applies the source's mask, if a cross-attention applies the causal one."""
    own = decoder.masking("masked")
    for cross in (peer.masking("masked") for peer in decoder.peers if peer.role == "cross"):
        has_the_sources = not own.sees.all() and np.array_equal(own.sees, cross.given)
        if has_the_sources and (cross.sees[0] == causal(decoder.sizes.S)).all():
            return own.places.applied
    return None
