"""Rotary positions, as they are measured: what a position does to a head's Q, K or V."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from attnspec.paper.oracle import Array
from attnspec.paper.tolerance import close
from attnspec.subject import Place

TABLE_ROUNDING = 1e-2  # sines and cosines may be stored in half precision
_SLOWEST = 2e-6  # radians; a smaller angle is lost in the rounding of float32


@dataclass
class HalfPrecision:
    """A step that holds positions or angles in a type of 16 bits."""

    place: Place
    dtype: str


@dataclass
class TablePlaces:
    power: Place  # that gives the frequencies
    floor: Place | None  # a floor division on the way to that
    doubling: Place | None  # gives each angle to two features
    angles: Place  # positions times frequencies


@dataclass
class Table:
    """How the sines and cosines are made."""

    places: Callable[[], TablePlaces]
    is_seen: bool  # it is computed when the model is built or called, so that its types are known
    grows: bool  # its frequencies do, with whole turns counted
    rounded: HalfPrecision | None
    rounded_in_a_half_model: Callable[[], HalfPrecision | None]


@dataclass
class TurnPlaces:
    call: Place  # the attention's own line that asks for the rotation
    beside: Callable[[], Place]  # the innermost line that asks for it and has the other of Q and K at hand
    swap: Place | None  # puts each feature's partner in its place
    sum: Place  # adds a term with a sine to one with a cosine


@dataclass(eq=False)
class Turn:
    """Measured with the same vector at every position."""

    places: TurnPlaces
    along: Literal["positions", "heads", "samples"]  # the axis on which the angle changes
    vectors: Array  # a few such measurements, as (count, B, h, length, d)
    first_head: Callable[[], Array]  # more than d of them, as (count, length, d)
    factor: float  # on the lengths, as in YaRN
    is_learned: bool
    table: Callable[[], Table]

    @cached_property
    def matrices(self) -> Array:
        """(length, d, d): the first head's vector at a position is that at position 0, times this."""
        vectors = self.first_head()
        changes = (vectors - vectors[:, :1]).swapaxes(0, 1)
        matrices: Array = np.eye(vectors.shape[-1]) + np.linalg.pinv(vectors[:, 0], rcond=1e-5) @ changes
        return matrices

    @property
    def stays_in_its_head(self) -> bool:
        vectors = self.first_head().swapaxes(0, 1)
        return close(vectors[0] @ self.matrices, vectors, TABLE_ROUNDING)

    @property
    def lengths(self) -> Array:
        """Each vector's, over that of position 0."""
        lengths: Array = np.linalg.norm(self.vectors, axis=-1)
        return lengths / lengths[..., :1]

    @property
    def keeps_lengths(self) -> bool:
        return close(self.lengths, 1, TABLE_ROUNDING)

    @property
    def gives_each_feature_an_angle(self) -> bool:
        """Whether each new feature is a cosine times one old feature, plus a sine times another."""
        return close(np.square(self.matrices).sum(1), 1, TABLE_ROUNDING)

    @property
    def has_lost_a_sign(self) -> bool:
        is_symmetric = close(self.matrices, self.matrices.swapaxes(1, 2), TABLE_ROUNDING)
        return bool(self.pairs) and is_symmetric and self.gives_each_feature_an_angle and not self.keeps_lengths

    @cached_property
    def partners(self) -> dict[int, int]:
        """For each feature that is turned, the one that is mixed into it."""
        mixed = np.abs(self.matrices).max(0) * (1 - np.eye(self.matrices.shape[-1]))
        return {int(i): int(mixed[:, i].argmax()) for i in np.flatnonzero(mixed.max(0) > _SLOWEST)}

    @property
    def pairs(self) -> list[tuple[int, int]]:
        return [(i, j) for i, j in self.partners.items() if i < j and self.partners.get(j) == i]

    @property
    def turned(self) -> int:
        """How many of a head's features change with the position, however slowly."""
        vectors = self.first_head()
        return int((vectors != vectors[:, :1]).any((0, 1)).sum())

    @cached_property
    def steps(self) -> Array:
        """(length − 1, pairs): the angle from each position to the next, between −π and π."""
        first, second = np.array(self.pairs, int).reshape(-1, 2).T
        turns = self.matrices[:, first, first] + 1j * self.matrices[:, first, second]
        return np.angle(turns[1:] * turns[:-1].conj())

    @property
    def frequencies(self) -> Array:
        """Each pair's angle for one position, in radians. The first pair's direction counts as positive."""
        frequencies: Array = self.steps[0] * np.sign(self.steps[0, :1])
        return frequencies

    @property
    def listed_frequencies(self) -> str:
        return ", ".join(f"{frequency:.3g}" for frequency in self.frequencies[:6]) + " radians"

    @property
    def has_equal_frequencies(self) -> bool:
        earlier, later = self.frequencies[:-1], self.frequencies[1:]
        return bool((np.isclose(earlier, later, rtol=1e-4, atol=0) & (np.abs(later) > 10 * _SLOWEST)).any())

    @property
    def has_growing_frequencies(self) -> bool:
        """One of many radians shows in a vector as any angle at all: a large one, or one in the other direction."""
        highest = max([1, *self.frequencies[:1]]) + TABLE_ROUNDING
        return bool(((self.frequencies > highest) | (self.frequencies < -TABLE_ROUNDING)).any()) or self.table().grows

    @property
    def is_on_a_grid(self) -> bool:
        """Whether most steps are one and the same and some are quite another, as along the rows of an image."""
        apart = np.abs(np.exp(1j * self.steps[:, None]) - np.exp(1j * self.steps)).max(-1, initial=0)
        return bool((apart < TABLE_ROUNDING).mean(1).max() >= 0.5 and apart.max() > 0.3)

    @property
    def pairing(self) -> Literal["neighbours", "halves", "other"]:
        gaps = {j - i for i, j in self.pairs}
        if gaps == {1}:
            return "neighbours"
        return "halves" if len(gaps) == 1 else "other"

    @property
    def base(self) -> float | None:
        """The b of b^(−2i/d), to three digits, from the first two frequencies. d counts the turned features."""
        if len(self.pairs) < 2 or self.is_on_a_grid or self.is_learned or not self.frequencies[1] > 0:
            return None
        first, second = self.pairs[0]
        half = second - first if self.pairing == "halves" else self.turned / 2
        return float(f"{(self.frequencies[0] / self.frequencies[1]) ** half:.3g}")

    @property
    def slowed_by(self) -> float:
        """The factor by which the slowest pair falls short of the base's formula, as it does for a longer context."""
        if self.base is None:
            return 1.0
        exact = self.frequencies[self.frequencies > 100 * _SLOWEST]
        if len(exact) < 2:
            return 1.0
        return float(f"{(exact[1] / exact[0]) ** (len(exact) - 1) / exact[-1]:.2g}")
