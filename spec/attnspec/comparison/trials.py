"""The inputs that both sides are given, and which of their outputs should then agree."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from attnspec.comparison.alignment import Link
from attnspec.comparison.layouts import distance, laid_out, ranked
from attnspec.comparison.sides import Side
from attnspec.observe.specimen import Pass
from attnspec.paper.cases import TOKENS, Scenario, Sizes, case
from attnspec.paper.oracle import Array, causal
from attnspec.trace.errors import Unreadable
from attnspec.trace.tape import Node

ORDER = {"mask", "causal"}
_PADDING = {"tokens": {"mask", "keep", "lengths"}, "source": {"memory_mask", "source_keep", "source_lengths"}}
_KEEP = {"tokens": "keep", "source": "source_keep"}
_SPECIAL = 4  # ids below this often mark something
LARGE = 20_000_000  # weights, from which a model gets a shorter long input


@dataclass
class Trial:
    words: str  # completes "They differ …"
    sizes: Sizes
    inputs: dict[str, Array]  # with any token at the padding
    is_optional: bool = False  # correct code may refuse it, or give NaN
    is_stepped: bool = False  # a wrong value stays in the cache, so only the first difference is one for certain

    def inputs_for(self, side: Side, other: Side) -> dict[str, Array]:
        """Each pads with its own id."""
        ids = other.padding | side.padding
        return self.inputs | {name: np.where(self.inputs[_KEEP[name]], self.inputs[name], ids[name]) for name in ids}

    def real(self, output: Node) -> Tensor:
        """Where an output is not at a padded position, and is finite."""
        real, shape, s = output.value.isfinite(), output.shape, self.sizes
        for length, name in ((s.L, "keep"), (s.S, "source_keep")):
            keep = torch.from_numpy(self.inputs[name])
            if shape[:1] == (s.B * length,):
                return real & keep.view(-1, *[1] * (len(shape) - 1))
            if s.B in shape and length in shape:
                batch, time = shape.index(s.B), shape.index(length)
                spread = [size if axis in (batch, time) else 1 for axis, size in enumerate(shape)]
                return real & (keep if batch < time else keep.T).reshape(spread)
        return real

    def error(self, link: Link, observed: Tensor | None = None) -> float:
        """Of B's output, or of another value in its place."""
        observed = link.b.value if observed is None else observed
        return distance(torch.where(laid_out(self.real(link.a), link.layout), observed, link.expected), link.expected)


class Trials:
    """Those that are fair to both: what only one of them can be told to hide is not hidden."""

    def __init__(self, a: Side, b: Side, sizes: Sizes, is_drop_in: bool) -> None:
        self.sides, self.sizes, self.is_drop_in = (a, b), sizes, is_drop_in
        self.padded = [name for name in TOKENS if self._can_pad(name)]

    def __iter__(self) -> Iterator[Trial]:
        orders = self._orders()
        yield self._trial("", self.sizes, "open", orders[0])
        if self.padded or len(orders) > 1:
            words = "with padding" if self.padded else "with a causal mask"
            yield self._trial(words, self.sizes, "masked", orders[-1])
        if self._pads_on_the_left:
            yield replace(self._trial("with padding on the left", self.sizes, "left", orders[0]), is_optional=True)
        a, b = (side.told & {"mask", "memory_mask"} for side in self.sides)
        if a and a == b and not orders[0]:
            yield replace(self._trial("with any mask", self.sizes, "pattern", False), is_optional=True)
        yield self.long

    @property
    def long(self) -> Trial:
        """It shows windows, and gives every expert some work."""
        is_large = max(side.count for side in self.sides) > LARGE
        batch, length = (1, 19) if is_large else (self.sizes.B, 41)
        sizes = replace(self.sizes, B=batch, L=length, S=length + 2)
        return replace(self._trial(f"on {length} positions", sizes, "open", self._orders()[-1]), is_optional=True)

    def at_equal_lengths(self) -> Trial:
        return self._trial("at equal lengths", replace(self.sizes, S=self.sizes.L), "masked", self._orders()[-1])

    def for_decoding(self, length: int) -> Trial:
        trial = self._trial("through their caches", replace(self.sizes, L=length), "open", is_causal=True)
        return replace(trial, is_stepped=True)

    def notes(self) -> Iterator[str]:
        a, b = self.sides
        for side, other in ((a, b), (b, a)):
            if any(side.told & _PADDING[name] and name not in self.padded for name in TOKENS):
                yield f"{other.letter}'s {other.name} takes no padding mask, so none was given to {side.letter}'s."
        if "tokens" in self.padded and not self._pads_on_the_left and a.told & _PADDING["tokens"]:
            yield f"B's {b.name} takes no padding mask, so they were compared only with padding on the right."
        if a.padding and b.padding and a.padding != b.padding:
            ids = (" and ".join(map(str, dict.fromkeys(side.padding.values()))) for side in self.sides)
            yield "A pads with the id {} and B with {}. Each was given its own.".format(*ids)

    @property
    def _pads_on_the_left(self) -> bool:
        return "tokens" in self.padded and (self.is_drop_in or self._all_take(_PADDING["tokens"]))

    def _all_take(self, inputs: set[str]) -> bool:
        return all(side.told & inputs for side in self.sides)

    def _can_pad(self, name: str) -> bool:
        """A port of a whole model must cope with the padding that the original takes."""
        has_an_id = any(name in side.padding and name in side.told for side in self.sides)
        is_needed = bool(self.sides[0].told & _PADDING[name]) and name in self.sides[0].told
        return has_an_id or is_needed or self._all_take(_PADDING[name])

    def _orders(self) -> list[bool]:
        """Whether the masks hide the future. They always do if one side does so by itself."""
        if not any(side.told & ORDER for side in self.sides):
            return [False]
        if not self.is_drop_in and any(side.is_causal for side in self.sides):
            return [True]
        return [False, True] if self._all_take(ORDER) else [False]

    def _trial(self, words: str, sizes: Sizes, scenario: Scenario, is_causal: bool) -> Trial:
        inputs = case(sizes, scenario, {})
        for name in TOKENS:
            inputs[name] = self._tokens(name, inputs[name].shape)
            if name not in self.padded:
                inputs[_KEEP[name]] = np.ones_like(inputs[_KEEP[name]])
        if scenario != "pattern":
            keep, source_keep = inputs["keep"], inputs["source_keep"]
            order = causal(sizes.L) if is_causal else np.ones((sizes.L, sizes.L), bool)
            inputs |= {"causal": order, "mask": order & keep[:, None], "lengths": keep.sum(1)}
            inputs |= {"memory_mask": np.repeat(source_keep[:, None], sizes.L, 1), "source_lengths": source_keep.sum(1)}
        return Trial(words, sizes, inputs)

    def _tokens(self, name: str, shape: tuple[int, ...]) -> Array:
        """From all over the vocabulary, as far as it is known."""
        lookups = [node for side in self.sides for node in side.first.tape.lookups if name in node.roots]
        rows = [table.shape[0] for node in lookups for table in node.constants if table.real and not table.ids]
        count, padding = min(rows, default=0), {id_ for side in self.sides for id_ in side.padding.values()}
        ids = range(_SPECIAL, count) if count > 2 * _SPECIAL else range(1, _SPECIAL)
        drawn: Array = np.random.default_rng(len(name)).choice([id_ for id_ in ids if id_ not in padding], shape)
        return drawn


def outputs(a: Pass, b: Pass, is_drop_in: bool) -> tuple[list[Link], list[str]]:
    """The outputs that correspond, and notes on those that only one has. Raises Unreadable if the main ones do not."""
    own_a, own_b = _outputs(a, is_drop_in), _outputs(b, is_drop_in)
    mains, links = own_a[:1] + own_b[:1], []
    for node in own_a[:]:
        fitting = [each for other in own_b if (each := _link(node, other))]
        if fitting:
            links.append(min(fitting, key=lambda link: distance(link.b.value, link.expected) > 1e-3))
            own_a.remove(node)
            own_b.remove(links[-1].b)
    if not links and len(mains) == 2:
        last_a, last_b = _last_position(a, mains[0]), _last_position(b, mains[1])
        if bool(last_a) != bool(last_b) and (link := _link(last_a or mains[0], last_b or mains[1])):
            return [link], [f"{'B' if last_a else 'A'} returns only the last position, so only that was compared."]
    if not any(link.a in mains or link.b in mains for link in links):
        shapes = [" and ".join(str(node.shape) for node in own) or "no tensor" for own in (own_a, own_b)]
        raise Unreadable("A returns {}, and B {}".format(*shapes))
    extras = (("A", own_a), ("B", own_b))
    return links, [f"Only {side} returns a tensor of shape {node.shape}." for side, own in extras for node in own]


def _outputs(run: Pass, everything: bool) -> list[Node]:
    """That with the most work behind it comes first. Attention weights and caches have no agreed form."""
    nodes = [node for node in dict.fromkeys(run.results) if node.value.numel()]
    usual = [node for node in nodes if node.roots and len(node.shape) in (2, 3)]
    usual = [node for node in usual if len(node.shape) == 2 or run.graph.sizes.B in node.shape]
    return sorted(nodes if everything or not usual else usual, key=lambda node: -node.ancestry.bit_count())


def _link(a: Node, b: Node) -> Link | None:
    return next((Link(a, b, layout) for _, layout in ranked(a.value, b.value)), None)


def _last_position(run: Pass, node: Node) -> Node | None:
    """One more step on the tape."""
    if not (axes := run.graph.axes(node)) or len(node.shape) != 3:
        return None
    return run.tape.record(lambda: node.tensor.permute(axes)[:, -1]).results[0]
