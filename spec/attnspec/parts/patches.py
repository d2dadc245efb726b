"""The bottom of a model of images or frames, which turns them into a sequence."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from attnspec.paper.oracle import Array
from attnspec.paper.tolerance import ROUNDING
from attnspec.subject import Place


@dataclass
class Cut:
    """A rearrangement of an image, or of a convolution's result, into one row for each position."""

    place: Place
    shape: tuple[int, ...]  # of what it cuts up: (B, channels, ...)
    origins: Array  # (B, positions, numbers in a row, axes of `shape`): where each number of each row comes from

    @cached_property
    def scattered_rows(self) -> Array:
        """(B, positions): the rows that are not one box of their own sample, through all the channels.

        Each channel may be cut on its own instead, if the boxes are squares.
        """
        first, last = self.origins.min(2), self.origins.max(2)
        sides = last - first + 1
        is_a_box = (sides.prod(-1) == self.origins.shape[2]) & (sides[..., 0] == 1)
        is_own = first[..., 0] == np.arange(len(first))[:, None]
        are_squares = sides.shape[-1] == 4 and (sides[..., 2] == sides[..., 3]).all() and is_a_box.all()
        has_all_channels = sides[..., 1] == self.shape[1]
        is_one_plane = are_squares and sides[0, 0, 1] == 1 and sides[0, 0, 2] < self.shape[2]
        scattered: Array = ~(is_a_box & is_own & (has_all_channels | is_one_plane))
        return scattered


@dataclass
class Positions:
    """What the first layer gets for a blank image."""

    blank: Array  # (B, L, d_model)
    table: Array  # the same without the class tokens: (B, patches, d_model)
    place: Place  # where a table is added, or should be
    is_added: bool
    made_at: Callable[[], Place]  # where the table gets its shape

    @cached_property
    def distinct(self) -> int:
        """How many different vectors the first sample's patches get."""
        rows = self.table[0]
        rounding = ROUNDING * np.abs(rows).max()
        return sum(bool((np.abs(rows[:at] - row).max(-1) > rounding).all()) for at, row in enumerate(rows))


@dataclass
class Patches:
    place: Place
    cuts: list[Cut]
    positions: Positions | None  # None where something else may tell them: overlapping patches, or the attention
    # The first value of one sample that moves with the other samples, and how far the output does.
    by_other_samples: Callable[[], tuple[Place, float] | None]
