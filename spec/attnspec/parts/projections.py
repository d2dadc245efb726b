"""The way from a sequence to an attention's Q, K or V."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from attnspec.paper.oracle import Array, Map
from attnspec.paper.tolerance import close, is_affine
from attnspec.parts.rotary import Turn
from attnspec.subject import Place


@dataclass
class ProjectionPlaces:
    map: Place  # the linear map, or the product if there is none
    first_own_step: Place  # the first that it does not share with the earlier of Q, K and V
    change: Place  # the first step after the map that is neither a rearrangement nor a constant factor
    change_asked: Place  # the attention's own line that leads to that step, which may lie in a helper
    split: Place
    repeat: Place | None  # copies its heads, for the query heads that share them
    dropped_map: Place | None  # a map of its input, in the same module, whose result is left unused
    built: Callable[[], Place]  # where the map's module is put in a second place


@dataclass(eq=False)
class Projection:
    name: Literal["Q", "K", "V"]
    places: ProjectionPlaces
    reads: str  # which sequence; equal names stand for equal values
    should_read: str
    projected: bool  # a linear map is on the way
    weights_named_for: set[str]  # which of Q, K and V; this only ever picks a line
    after_map: Map  # all that happens between the linear map and the product, on flat arrays
    has_activation: bool  # among those steps
    width: int  # of those arrays
    gain: float  # the constant factor in `after_map`
    length: int  # of the sequence
    positions: Array  # the (sample, position) of each query, (B, h, L, 2), or of its keys, (B, h, L, keys, 2)
    uniform: Array  # (B, h, length, ·): the vectors, less the bias, when every position holds the same input
    uniform_norms: Array  # of those vectors, for each query or for each of its keys
    has_a_bias_by_position: bool  # what is added to the vectors differs from one position to the next
    reads_whole_width: bool  # every head depends on every feature of the input
    is_split_before_repeat: Callable[[], bool]  # until its heads are copied, one axis holds the positions
    turn: Turn | None = None  # what rotary positions do to it, rightly or wrongly

    @cached_property
    def is_linear(self) -> bool:
        return is_affine(self.after_map, self.width)

    @cached_property
    def image_of_ones(self) -> Array:
        image: Array = self.after_map(np.ones(self.width)) - self.after_map(np.zeros(self.width))
        return image

    @cached_property
    def is_plain(self) -> bool:
        """Between the linear map and the product there are only rearrangements and a constant factor."""
        return self.is_linear and close(self.image_of_ones, float(self.image_of_ones.mean()))

    @cached_property
    def is_clipped(self) -> bool:
        """Small numbers pass as they are, and large ones of either sign are cut to the same bound."""
        if self.is_linear or self.has_activation:
            return False
        signs = np.random.default_rng(0).choice([-1.0, 1.0], self.width)
        large, small = self.after_map(1e4 * signs), self.after_map(1e-2 * signs)
        return close(self.after_map(-1e5 * signs), -large) and close(self.after_map(-2e-2 * signs), -2 * small)

    @cached_property
    def misplaced_rows(self) -> float:
        """The share of the rows that do not come from their own position of their own sample."""
        if self.positions.shape[-2] != self.length:
            return 1.0
        samples, positions = np.meshgrid(np.arange(len(self.positions)), np.arange(self.length), indexing="ij")
        expected = np.expand_dims(np.stack([samples, positions], -1), (1,) if self.name == "Q" else (1, 2))
        return float((self.positions != expected).any(-1).mean())

    @property
    def rows_are_in_place(self) -> bool:
        return not self.misplaced_rows

    @cached_property
    def heads_keep_their_weights(self) -> bool:
        """A head is the same map at every position of every sample, as far as equal inputs can show that."""
        norms = self.uniform_norms.reshape(*self.uniform.shape[:2], -1)
        return not self.projected or not self.is_plain or close(norms, np.broadcast_to(norms[:1, :, :1], norms.shape))

    @property
    def is_split(self) -> bool:
        return self.rows_are_in_place and self.heads_keep_their_weights

    @cached_property
    def groups(self) -> tuple[int, ...]:
        """For each head, the number of its matrix, in the order in which they first appear."""
        vectors = self.uniform[0, :, 0]
        firsts = [
            next(i for i, other in enumerate(vectors) if close(vector, other, equal_nan=True)) for vector in vectors
        ]
        return tuple(np.unique(firsts, return_inverse=True)[1].tolist())

    @property
    def distinct_heads(self) -> int:
        return len(set(self.groups))

    def shares_weights_with(self, other: "Projection") -> bool:
        """Whether one of its heads makes the same of an input as the other's first head does."""
        mine, theirs = self.uniform.reshape(-1, self.uniform.shape[-1]), other.uniform[0, 0, 0]
        if not (self.projected and other.projected and mine.shape[1] == len(theirs) > 1 and np.ptp(theirs) > 0):
            return False
        if not (self.heads_keep_their_weights and other.heads_keep_their_weights):
            return False  # a wrong split deals the rows of one fused matrix to both
        return close(mine[np.abs(mine - theirs).max(-1).argmin()], theirs)
