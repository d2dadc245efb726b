"""The position-wise feed-forward network."""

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

    @property
    def place(self) -> Place:
        return self.between_maps.place
