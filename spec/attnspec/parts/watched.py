"""What was measured in a real run: a batch, its labels, the updates, a decoded sentence, and how the script ended."""

from dataclasses import dataclass, field
from typing import Literal

from attnspec.subject import Place

MendKind = Literal["inverted", "added", "other id"]
MaskForm = Literal["none", "no triangle", "high triangle", "triangle"]  # a high one shows a query the next key


@dataclass(frozen=True)
class Mend:
    """A change to one mask that, when the pass was run again, made the trouble go away."""

    kind: MendKind
    place: Place


@dataclass
class Sight:
    """Which tokens the logits at one position are computed from."""

    position: int
    length: int  # of its sentence, without padding
    seen: list[int]  # positions in its own sentence
    other_samples: int  # how many of them it sees
    attention_at: Place
    mask_at: Place  # where the mask is made, or where none is passed
    mask: MaskForm
    moved: float = 0.0  # how far its logits move when the tokens that it should not see are changed
    mend: Mend | None = None
    is_along_the_batch: bool = False  # of the other samples it sees only its own position, and of its own no other

    @property
    def later(self) -> list[int]:
        return [position for position in self.seen if position > self.position]


@dataclass
class Padding:
    """The padding of one token input."""

    place: Place  # of an attention that it reaches
    id: int
    cells: int
    seen: int  # how many of those the scored logits are computed from
    is_masked: bool  # the pass holds a mask that is made from these tokens
    moved: float = 0.0
    mend: Mend | None = None


@dataclass
class Batch:
    """One forward pass of training, with its true arguments and masks."""

    place: Place
    loss: float
    first_nan_at: Place | None = None
    nan_mend: Mend | None = None
    sight: Sight | None = None  # if the labels are the tokens themselves
    padding: list[Padding] = field(default_factory=list)


@dataclass
class Labels:
    """What a loss does with the logits."""

    place: Place
    pull: float = 1.0  # the gradient on the label when the model is sure of another class, over that when it is unsure
    softmax_at: Place | None = None  # a softmax of the logits of which no logarithm is taken
    is_linear: bool = False  # the gradient is the same whatever the logits are
    mixes_rows_at: Place | None = None  # a step that normalises over something else than one position's classes
    mixes_rows_by: Literal["reshape", "softmax"] = "reshape"
    scored: int = 0
    shift: int | None = None  # each label is the input token this many places on
    is_transposed: bool = False  # that is so only if batch and time are swapped before the labels are flattened
    padding_id: int | None = None
    scored_padding: int = 0
    end_id: int | None = None
    ends: int = 0
    scored_ends: int = 0


@dataclass
class Rate:
    """A scheduler of the learning rate."""

    place: Place
    optimizer_at: Place
    steps: int
    updates: int
    rate: float  # at the last update
    base: float
    peak: float | None  # the highest rate, if it rises and then falls as the root of the step
    is_equation_3: bool  # what it multiplies the base by is a rate already
    may_step_later: bool  # the code holds a call that could step it, and that the run did not reach


@dataclass
class Updates:
    """The first updates of one model's weights."""

    place: Place  # of the step
    backward_at: Place
    optimizer_at: Place
    count: int
    with_gradients: int
    cleared: list[bool]  # for each update after the first, whether the last one's gradients were gone before it
    discarded: list[bool]  # for each update, whether an earlier batch's gradients were cleared before it used them
    left_out: list[str]  # the weights that get a gradient, are in no optimiser, and never change
    evaluating_at: Place | None  # a call of the model, in evaluation mode and with idle dropout, that was trained on
    rates: list[Rate]


@dataclass
class Reading:
    """Which position a decoding step takes its token from."""

    place: Place
    newest: int
    read: list[int]


@dataclass
class Sentence:
    """The first steps of one decoding loop."""

    place: Place  # where it calls the model
    dropouts: list[tuple[Place, float]]  # those that drop, with their rates
    is_training_mode: bool
    readings: list[Reading] = field(default_factory=list)
    start: int | None = None
    trained_start: int | None = None
    sight: Sight | None = None  # of an earlier position, if training was causal and that can matter
    from_training: float | None = None  # how far its logits lie from those of training's pass on the same tokens
    loses: Literal["newest", "earlier"] | None = None  # tokens that are not given to the model
    is_cached: bool = False
    sees_previous: bool = True
    attention_at: Place | None = None
    same_position_at: Place | None = None  # where two cached steps get the same position


@dataclass
class Script:
    place: Place
    error: str | None = None  # what it raised by itself
