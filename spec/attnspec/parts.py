"""The parts of torch code as clauses see them: NumPy arrays and functions, batch first, whatever the code's layout."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from attnspec.cases import Scenario, Sizes
from attnspec.oracle import Array, Weights
from attnspec.result import Stage
from attnspec.subject import Place

Function = Callable[[Array], Array]
# alone: the component is just this attention. stack: self-attention in a component with one sequence.
Role = Literal["alone", "encoder", "decoder", "cross", "stack"]
Joint = Literal["direct", "norm", "added", "weighted", "changed", "aside", "broken"]


@dataclass(eq=False)
class Projection:
    """The way from a sequence to Q, K or V."""

    name: str
    place: Place
    parts_at: Place  # where it parts from the ways to the earlier ones
    named_for: set[str]  # which of Q, K and V its weights' name suggests; this only ever picks a line
    changed_at: Place
    split_at: Place
    passed_at: Place | None  # the call, if that is what hands over the wrong sequence
    made_at: Callable[[], Place]
    reads: str  # which sequence: equal names are equal values
    should_read: str
    projected: bool
    dropped_at: Place | None  # if not: a map of its input, in the same module, whose result is left unused
    after: Function  # all that happens between the linear map and the product, on flat arrays
    width: int  # of those arrays
    gain: float  # the constant factor in that
    positions: Array  # the (sample, position) of each query, (B, h, L, 2), or of its keys, (B, h, L, keys, 2)
    uniform: Array  # (B, h, length, ·): the vectors, less the bias, when every position holds the same input
    lengths: Array  # of those vectors, for each query or each of its keys
    whole: bool  # every head depends on the whole width of the input


@dataclass
class Masking:
    """What an attention hides in one scenario. The arrays are (B, h, L, keys)."""

    given: Array  # what the caller's masks and padding allow
    real: Array  # the queries that are no padding, (B, L)
    sees: Array  # what the code means to let through, whether or not it hides the rest properly
    weights: Array  # when all scores are equal
    bias: Array  # what reaches the softmax when all scores are 0
    how: Literal["none", "fill", "product", "after"]
    fill: float  # the lowest constant that the code writes into the scores
    applied_at: Place
    built_at: Callable[[], Place]
    padding_at: Place
    hides_padded_queries: bool  # and not padded keys
    from_target: bool  # it is made from the main sequence's masks or tokens
    own_mask_at: Place | None  # where its caller makes a mask that serves no other kind of attention
    drops_triangle: bool  # the attention makes or holds a causal mask that has no effect
    spread_at: Place  # where it is repeated for the heads
    lost: Callable[[Literal["causal", "padding"]], tuple[bool, Place]]  # inside the attention or not, and where


@dataclass
class Attention:
    """One attention in one forward pass, run again on random inputs with nothing hidden by the caller."""

    place: Place
    places: dict[str, Place]  # by stage
    shapes: list[Stage]
    sizes: Sizes
    role: Role
    projections: tuple[Projection, Projection, Projection]
    inputs: tuple[Array, Array, Array]
    q: Array  # (B, h, L, d_k), without any constant factor
    k: Array
    v: Array
    score: Callable[[Array, Array], Array]  # from Q and K to what the softmax gets, less the bias
    factor: Array  # on each product q·k
    bias: Array
    visible: Array  # the cells that the code does not mask by itself
    score_ops: set[str]
    scale_is_learned: bool
    bias_is_learned: bool
    logits: Array
    softmax: Array
    softmax_ops: list[str]
    weights: Array
    heads: Array
    any_heads: Array  # random numbers of that shape
    output: Array
    run: Callable[[Array, Array, Array], Array]
    combine: Function  # from the heads, (B, h, L, d_v), to the output
    merged_from: Array  # the (sample, position) of the heads that each output is made from, (B, L, 2)
    has_w_o: bool
    takes_three: bool  # its module is handed three sequences, and has no matrix left over for them
    recover: Callable[[], Weights]
    masking: Callable[[Scenario], Masking]
    scenarios: tuple[Scenario, ...]
    behind: Callable[[Place, str], Place]
    masks_known: bool = True
    trains: bool = True  # the call also runs in training mode
    meant_causal: bool = False
    is_causal_in_training: Callable[[], bool] = bool
    masking_in_training: Callable[[], Masking | None] = lambda: None  # None if both modes compute the same
    padded: bool = False  # the caller has some way to say which keys are padding
    from_tokens: bool = False
    partial: bool = False  # taken out of a model, so its W^O may lie outside
    peers: list["Attention"] = field(default_factory=list, repr=False)  # all of that forward pass


@dataclass
class FeedForward:
    place: Place
    last_place: Place
    input: Array
    run: Function
    activation: Function  # between the two maps, on flat arrays
    hidden_width: int
    gated: bool
    normed: bool
    ending: Function  # after the second map
    ending_width: int


@dataclass
class Norm:
    place: Place
    op: str
    input: Array
    run: Function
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


@dataclass
class Embedding:
    """The bottom of a stack: gain · E + table."""

    place: Place
    table_place: Place
    sums: list[Place]  # the lines that add something to the embeddings, or call the module that does
    gain: float | None  # None where there is no embedding to scale
    shift: tuple[Place, float] | None  # one number that is added to every feature; the table is without it
    table: Array  # (B, L, d_model)
    learned: bool
    turned: bool  # each position's embedding is rotated by its own angle
    feeds_stack: bool
    from_tokens: bool
    norm: Place | None
    dropped: bool | None  # None if the component has no dropout
    has_table: bool  # something is added to them
    loose: Place | None  # a table that is neither buffer nor parameter
    fixed_length: Callable[[], bool]
    behind: Callable[[Place, str], Place]
    behind_gain: Callable[[str], Place]
    attentions: list[Attention] = field(default_factory=list, repr=False)  # they may have positions of their own


@dataclass
class Event:
    place: Place
    text: str = ""


@dataclass
class Unused(Event):
    prototype: bool = False  # copies of it run in its place


@dataclass
class Logits:
    place: Place
    matrices: int  # how many different ones the embeddings and the pre-softmax map have
    scaled_at: Place | None
    values: Array
    last_place: Place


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
class MaskBuilder:
    place: Place
    allows: Array  # (B, L, L), read with the polarity of the attention that it is for
    keep: Array  # (B, L)
    joined_at: Place  # the last line that combines two masks
    has_triangle: bool  # one went into it
    composite: bool  # it calls other builders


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
