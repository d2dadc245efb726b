"""The position-wise feed-forward network."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from attnspec.paper.oracle import Array, Map
from attnspec.paper.tolerance import close
from attnspec.subject import Place

GATE_INPUTS = (-1.0, 0.5, 2.0)  # evenly spaced


@dataclass
class Stage:
    """Some steps of a network, as a function on a flat array of `width` numbers."""

    place: Place
    width: int
    run: Map


@dataclass
class Gate:
    """One hidden unit that is made of two branches, a and b."""

    place: Place  # where they meet
    activation_at: Place
    second_branch_at: Place
    has_two_branches: bool  # and does not read one of them twice
    table: Array  # [i, j]: the unit, when a is GATE_INPUTS[i] and b is GATE_INPUTS[j]

    @property
    def linear_branches(self) -> int:
        """In how many of the two the unit is linear."""
        return sum(close(2 * table[1], table[0] + table[2]) for table in (self.table, self.table.T))

    @property
    def is_a_sum(self) -> bool:
        steps = np.diff(self.table, axis=0)
        return close(steps, np.broadcast_to(steps[:, :1], steps.shape))


@dataclass
class FeedForward:
    input: Array  # random, and of the shape that `run` takes: (B, L, d_model)
    run: Map | None  # None for an expert, which runs on some positions only
    between_maps: Stage  # the paper has its ReLU here
    after_maps: Stage  # and nothing here
    is_gated: bool  # its hidden units are products of two branches
    gate: Callable[[], Gate | None]
    has_norm: bool  # between its maps
    convolves_at: Callable[[], Place | None]  # a convolution over several positions, if nothing else mixes them
    setting_of_end: Callable[[], str | None]  # the argument that chooses what follows its last map
    # How far the component's output moves.
    moved_by_a_relu: Callable[[], float]  # after its first map
    moved_by_a_plain_end: Callable[[], float]  # with no activation after its last map

    @property
    def place(self) -> Place:
        return self.between_maps.place
