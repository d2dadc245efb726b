"""A component as a whole."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from attnspec.paper.cases import Sizes
from attnspec.paper.oracle import Array
from attnspec.parts.attention import Attention
from attnspec.subject import Place


@dataclass
class Event:
    place: Place
    text: str = ""


@dataclass
class Unused(Event):
    prototype: bool = False  # copies of it run in its place


@dataclass
class Dependence:
    """How far a layer's, stack's or model's real outputs move with its inputs, relative to their size."""

    place: Place
    causal: bool  # by its attentions' masks
    from_tokens: bool
    reach: Callable[[Literal["target", "source"]], Array]  # output i with input j
    by_padding: Callable[[], float | None]
    by_other_samples: Callable[[], float]
    by_order: Callable[[], float]
    not_finite: Callable[[], Event | None]


@dataclass
class Model:
    """A component as a whole, be it one attention or an encoder–decoder."""

    place: Place
    has_weights: bool
    has_dropout: bool
    trains: bool  # the call also runs in training mode
    training_crash: Event | None  # if not, and the code is to blame
    unregistered: Callable[[], list[Event]]
    unused: Callable[[], list[Unused]]
    cuts: Callable[[], list[Event]]
    backward_error: Callable[[], Event | None]
    mutations: Callable[[], list[Event]]
    random_in_eval: Callable[[], list[Event]]
    idle_in_training: Callable[[], list[Event]]


@dataclass
class Run:
    """What it took to get through the forward pass."""

    place: Place
    crash: Event | None = None
    attends: bool = False
    calls_view: bool = False
    views: list[Place] = field(default_factory=list)  # those that torch refuses
    devices: list[Place] | None = None  # the lines that name a GPU; None if that could not be seen
    mismatch: Event | None = None
    mismatch_cause: str = "unexplained"


@dataclass
class Resizable:
    """A component that can be built and called at other sizes."""

    place: Place
    sizes: Sizes
    longest: Sizes | None  # with the longest sequences that the code says that it takes
    free: frozenset[str]  # the sizes that its constructor is given
    two_sequences: bool
    is_table: bool  # a fixed positional encoding, and no more
    takes_widths: bool  # one attention, whose constructor is given d_k and d_v
    failure: Callable[[Sizes], Event | None]  # an exception that is no deliberate refusal
    is_refused: Callable[[Sizes], bool]  # the code says that it does not take these sizes
    shortens: Callable[[], bool]  # it drops or pools positions
    attentions: Callable[[Sizes], list[Attention]]  # none if it cannot be built so

    def takes(self, sizes: Sizes) -> bool:
        return not self.is_refused(sizes) and self.failure(sizes) is None
