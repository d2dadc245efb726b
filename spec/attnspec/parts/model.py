"""A component as a whole, be it one attention or an encoder–decoder."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal

from attnspec.paper.cases import Scenario, Sizes
from attnspec.paper.oracle import Array
from attnspec.parts.attention import Attention
from attnspec.subject import Place

Side = Literal["target", "source"]  # the only sequence of a component is its target
Mode = Literal["evaluation", "training"]

NOTHING = 1e-6  # an output that moves by less, relative to its size, has only been rounded otherwise
GRADIENT_TOLERANCE = 1e-3  # relative to the gradient's length
SAME_SEED, OTHER_SEED = 0, 1  # the first call's seed, and another


@dataclass
class Failure:
    """Where a call went wrong, and how."""

    place: Place
    text: str
    witness: str | None = None  # for an exception: how plain torch was seen to raise it too


@dataclass
class Miscall:
    """A line that passes an argument in the place of another."""

    place: Place
    argument: str
    parameter: str


@dataclass
class Run:
    """How the first forward pass went."""

    place: Place
    crash: Failure | None = None
    miscall: Miscall | None = None  # one that led to the crash
    returns_nothing_at: Place | None = None  # the end of a `forward` whose result is wanted
    misfit: Failure | None = None  # a step of an attention whose operands do not fit Eq. 1
    has_attention: bool = False
    views: dict[Place, bool] = field(default_factory=dict)  # each `view`, and whether the tensor's layout allows it
    gpus: list[Place] | None = None  # the lines that name a GPU; None if that could not be seen


@dataclass
class Weight:
    """A tensor that is to be learned, and that the output is computed from."""

    place: Place
    is_registered: bool
    count: int  # of its numbers
    moves_output: Callable[[], float]  # if it is changed, as training would
    kept_in: str | None = None  # if it is not: the attribute that holds it, unless each call makes it anew


@dataclass
class Member:
    """A parameter, or a module with parameters, and what the forward pass does with it."""

    place: Place
    name: str
    # skipped: an item of a list whose other items run. discarded: it runs, and its result goes nowhere.
    # copied: only copies of it run. unread: no method mentions it.
    fate: Literal["used", "skipped", "discarded", "copied", "unread"]
    count: int = 0  # of the weights that it holds, if it is not used


@dataclass
class Model:
    """Its parameters, its gradients, its state and its two modes."""

    place: Place
    has_weights: bool
    trains: bool  # the call also runs in training mode
    training_crash: Failure | None  # if it does not, and no argument that was left out can be to blame
    weights: Callable[[], list[Weight]]
    members: Callable[[], list[Member]]  # without those that a path which was not taken may use
    gradient_errors: Callable[[], dict[Place, float]]  # for each line that leaves the autograd graph
    overwrite_before_backward: Callable[[], Failure | None]  # a write in place that stops the backward pass
    input_writes: Callable[[], dict[str, Place]]  # the inputs that a call changes, and where
    repeats: Callable[[int], bool]  # whether a later call, under this seed, gives the first one's output
    later_call_moves: Callable[[], float]  # how far, under the first one's seed
    keeps_activations: Callable[[], bool]  # a call stores something that it computed from its input
    resets_state: Callable[[], str | None]  # a method, other than those of a call, that sets what a call sets
    state_changed_at: Callable[[], Place | None]  # a line of the forward pass that sets an attribute or a buffer
    output_at: Callable[[], Place]
    random_at: Callable[[], Place]  # the first draw of random numbers that reaches the output, or else the first
    # For each dropout whose rate is not 0: the rate at which it really drops.
    dropout_in_evaluation: dict[Place, float]
    dropout_in_training: dict[Place, float]
    dropout_in_later_training: Callable[[], dict[Place, float]]  # after a call in evaluation mode

    @property
    def has_dropout(self) -> bool:
        return bool(self.dropout_in_evaluation or self.dropout_in_training)

    @property
    def is_random(self) -> bool:
        """Whether its output in evaluation mode changes with the seed, and with nothing else."""
        return not self.repeats(OTHER_SEED) and self.repeats(SAME_SEED)


@dataclass
class Dependence:
    """How far a layer's, stack's or model's outputs move with its inputs, relative to their size."""

    place: Place
    from_tokens: bool
    causal_modes: Callable[[], list[Mode]]  # in which it is meant to be causal, to go by its attentions' masks
    reach: Callable[[Side, Mode], Array]  # [i, j]: how far output i moves with input j
    looks_ahead_in_training_at: Callable[[], Place]  # the first line whose result moves with a later position
    convolves_ahead_at: Callable[[], Place | None]  # the first convolution among the layers that reads a later position
    by_padding: Callable[[], float | None]  # None if it is not told what is padding
    by_other_samples: Callable[[], float]
    by_order: Callable[[], float]
    real_outputs: Callable[[Scenario], Array]
    first_nan_at: Callable[[Scenario], Place]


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
    failure: Callable[[Sizes], Failure | None]  # an exception that is no deliberate refusal
    is_refused: Callable[[Sizes], bool]  # the code says that it does not take these sizes
    shortens: Callable[[], bool]  # it drops or pools positions
    attentions: Callable[[Sizes], list[Attention]]  # none if it cannot be built so

    def takes(self, sizes: Sizes) -> bool:
        return not self.is_refused(sizes) and self.failure(sizes) is None

    def at(self, **changes: int) -> Sizes:
        """Its usual sizes, but for these."""
        return replace(self.sizes, **changes)

    @property
    def unequal_lengths(self) -> Sizes:
        return self.at(S=self.sizes.L + 2) if self.sizes.S == self.sizes.L else self.sizes
