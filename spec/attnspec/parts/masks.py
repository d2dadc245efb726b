"""What an attention hides, and the functions that build masks. A grid is True where a query may see a key."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from attnspec.paper.oracle import Array
from attnspec.subject import Place

MaskKind = Literal["causal", "padding"]
NO_WEIGHT = 1e-20


@dataclass
class MaskLostAt:
    """Where a mask that has no effect is last seen."""

    place: Place
    inside: bool  # within the attention, and not on the way to it


@dataclass
class MaskPlaces:
    applied: Place
    padding_test: Place  # where ids are compared with the padding's
    spread: Place  # where the mask is repeated for the heads
    made_for_it_alone: Place | None  # where a cross-attention's caller makes a mask that no other attention uses
    built: Callable[[], Place]
    fill_set: Callable[[], Place]  # where the number that stands for −∞ is written
    fill_goes_by_type: Callable[[], bool]  # the function that writes that number tests a dtype
    lost: Callable[[MaskKind], MaskLostAt]
    swapped: Callable[[], Place | None]  # the call that passes it and another tensor under each other's names


@dataclass
class Masking:
    """What an attention hides in one scenario. The arrays are (B, h, L, keys), and sample 0 has no padding."""

    places: MaskPlaces
    given: Array  # what the caller's masks and padding allow
    real: Array  # the queries that are no padding, (B, L)
    sees: Array  # what the code means to let through, whether or not it hides the rest properly
    weights: Array  # when all scores are equal
    bias: Array  # what reaches the softmax when all scores are 0
    how: Literal["none", "fill", "product", "after the softmax"]
    fill: float  # the lowest constant that the code writes into the scores
    padding_axis: Literal["queries", "keys"]
    is_made_from_target: bool  # from the main sequence's masks or tokens
    drops_triangle: bool  # the attention makes or holds a causal mask that has no effect
    is_handed_over: bool  # the attention does not make its mask by itself
    only_blanks_inputs: Callable[[], bool]  # the caller's masks overwrite vectors before it, and reach no scores
    moved_by: Callable[[Array], float]  # how far a head's output moves with a key, at worst among the chosen cells

    @cached_property
    def hidden(self) -> Array:
        """The hidden keys of the queries that see some key."""
        hidden: Array = ~self.sees & self.sees.any(-1, keepdims=True)
        return hidden

    @property
    def hidden_weight(self) -> float:
        """The greatest weight of a hidden key. A score of +∞ takes it all."""
        weights = np.where(np.isposinf(self.bias), 1, np.nan_to_num(np.abs(self.weights)))
        return float(weights[self.hidden].max(initial=0))

    @property
    def lost_weight(self) -> float:
        """How far from 1 a query's weights sum, at worst, because they are masked after the softmax."""
        sums = self.weights.sum(-1)[self.hidden.any(-1)]
        return float(np.nan_to_num(np.abs(sums - 1)).max(initial=0)) if self.how == "after the softmax" else 0.0

    @property
    def leaks(self) -> bool:
        return self.hidden_weight > NO_WEIGHT or self.lost_weight > 1e-4


@dataclass
class MaskBuilder:
    place: Place
    allows: Array  # (B, L, L), read with the polarity of the attention that it is for
    keep: Array  # (B, L)
    joined_at: Place  # the last line that combines two masks
    has_triangle: bool  # one went into it
    composite: bool  # it calls other builders
    read_at: str | None = None  # the file and line where an attention applies the masks that it is given
