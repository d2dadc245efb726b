"""The inputs that both sides are given."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from attnspec.comparison.sides import Side
from attnspec.paper.cases import TOKENS, Scenario, Sizes, case
from attnspec.paper.oracle import Array, causal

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
    is_optional: bool = False  # correct code may refuse it
    may_hide_all: bool = False  # a query that sees no key has no agreed result, and may give NaN
    is_stepped: bool = False  # a wrong value stays in the cache, so only the first difference is one for certain

    def inputs_for(self, side: Side, other: Side) -> dict[str, Array]:
        """Each pads with its own id."""
        ids = other.padding | side.padding
        return self.inputs | {name: np.where(self.inputs[_KEEP[name]], self.inputs[name], ids[name]) for name in ids}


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
            yield _unusual(self._trial("with padding on the left", self.sizes, "left", orders[0]))
        a, b = (side.told & {"mask", "memory_mask"} for side in self.sides)
        if a and a == b and not orders[0]:
            yield _unusual(self._trial("with any mask", self.sizes, "pattern", False))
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


def _unusual(trial: Trial) -> Trial:
    return replace(trial, is_optional=True, may_hide_all=True)
