"""Feed-forward networks, norms, and the layers and stacks that join them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from attnspec.paper.oracle import Array, Map
from attnspec.subject import Place

Joint = Literal["direct", "norm", "added", "weighted", "changed", "aside", "broken"]


@dataclass
class FeedForward:
    place: Place
    last_place: Place
    input: Array
    run: Map
    activation: Map  # between the two maps, on flat arrays
    hidden_width: int
    gated: bool
    normed: bool
    ending: Map  # after the second map
    ending_width: int


@dataclass
class Norm:
    place: Place
    op: str
    input: Array
    run: Map
    parameters: list[Array]
    statistics_at: Place
    built_at: Callable[[], Place]  # the line that makes its module


@dataclass
class Sublayer:
    """The values around one sub-layer, each (B, L, d_model). None is a step that does not happen."""

    kind: Literal["self-attention", "cross-attention", "feed-forward"]
    place: Place
    place_in_layer: Place
    sum_place: Place
    x: Array  # what the previous step gave
    normed_from: Array | None  # the input of a norm that comes first
    input: Array
    output: Array
    normed_output: Array | None  # a norm on the branch
    sum: Array | None
    skip: Array | None
    routed: bool  # a mixture of experts
    gated: bool  # a learned factor is on the way to the sum
    extra_terms: bool  # a third tensor joins the sum
    skip_twice: bool  # and it is the skip again
    entangled: bool  # its input is made from x, but is not x
    norm_after: bool
    dropped_norm: Place | None  # a norm of its input or its sum whose result goes nowhere
    dropped_at: Place
    dropped: list[Literal["branch", "stream"]]
    weights: frozenset[int]  # which parameters it uses
    made_at: Callable[[Place], Place]  # where its module was put in a second place
    norms: list[tuple[frozenset[int], Callable[[], Place]]]


@dataclass
class Layer:
    place: Place  # where the stack calls it
    name: str
    flat: bool  # its sub-layers are written out in the stack's own method
    sublayers: list[Sublayer]
    parallel: bool
    extra_norms: list[Place]
    has_dropout: bool  # anywhere in the component


@dataclass
class Stack:
    place: Place
    layers: list[Layer]
    joints: list[tuple[Joint, Place]]  # after each layer: to the next, or to the output
    final_norm: Place | None
    needs_memory: bool
    memory: list[tuple[Place, bool]]  # each cross-attention, and whether it reads the encoder's output
