"""The position-wise feed-forward network."""

from collections.abc import Callable
from dataclasses import dataclass

from attnspec.paper.oracle import Array, Map
from attnspec.subject import Place


@dataclass
class Stage:
    """Some steps of a network, as a function on a flat array of `width` numbers."""

    place: Place
    width: int
    run: Map


@dataclass
class FeedForward:
    input: Array  # random, and of the shape that `run` takes: (B, L, d_model)
    run: Map
    between_maps: Stage  # the paper has its ReLU here
    after_maps: Stage  # and nothing here
    is_gated: bool  # its hidden units are products of two branches
    has_norm: bool  # between its maps
    # How far the component's output moves.
    moved_by_a_relu: Callable[[], float]  # after its first map
    moved_by_a_plain_end: Callable[[], float]  # with no activation after its last map

    @property
    def place(self) -> Place:
        return self.between_maps.place
