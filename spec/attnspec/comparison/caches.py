"""Both sides as they decode: a prompt, and then single steps through their caches."""

from dataclasses import replace
from inspect import Parameter, Signature

from torch import Tensor

from attnspec.comparison.sides import Side
from attnspec.comparison.weights import copy_by_name
from attnspec.observe.decoders import Decoder
from attnspec.observe.observation import ComponentError
from attnspec.observe.specimen import wanted_by
from attnspec.paper.cases import INPUTS
from attnspec.trace.errors import Unreadable

LENGTH = 11
_FEEDS = {"tokens": (1,) * LENGTH, "prompt": (8, 1, 1, 1), "chunks": (7, 2, 1, 1)}  # by the most that a step takes


def stepping(a: Side, b: Side) -> tuple[Side, Side] | None:
    """New instances with the weights of these, whose call is all the steps. None unless both have a cache."""
    if not (a.entry.decoder and b.entry.decoder):
        return None
    feed = next(feed for takes, feed in _FEEDS.items() if takes in (a.entry.decoder.takes, b.entry.decoder.takes))
    return _stepping(a, a.entry.decoder, feed), _stepping(b, b.entry.decoder, feed)


def _stepping(side: Side, decoder: Decoder, feed: tuple[int, ...]) -> Side:
    assert decoder.step
    names = [name for name in INPUTS if name in side.told or name in wanted_by(decoder.step)]
    sized = replace(decoder, recipe=replace(decoder.recipe, sizes=side.sizes))

    def steps(module: object, **inputs: Tensor) -> list[Tensor]:
        return sized.stepped(module, inputs, feed)

    parameters = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in ("module", *names)]
    vars(steps)["__signature__"] = Signature(parameters)
    try:
        twin = Side(side.letter, replace(side.entry, recipe=replace(decoder.recipe, call=steps)), side.sizes)
    except ComponentError as stopped:
        raise Unreadable(f"{side.letter}'s {side.name} could not be built with its cache: {stopped}") from stopped
    if not side.is_trained:
        copy_by_name(side, twin)
    return twin
