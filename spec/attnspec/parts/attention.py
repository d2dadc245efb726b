"""One attention."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from attnspec.paper.cases import Scenario, Sizes
from attnspec.paper.oracle import Array, Map, Weights
from attnspec.result import Stage
from attnspec.subject import Place

# alone: the component is just this attention. stack: self-attention in a component with one sequence.
Role = Literal["alone", "encoder", "decoder", "cross", "stack"]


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
    after: Map  # all that happens between the linear map and the product, on flat arrays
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
    combine: Map  # from the heads, (B, h, L, d_v), to the output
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
class MaskBuilder:
    place: Place
    allows: Array  # (B, L, L), read with the polarity of the attention that it is for
    keep: Array  # (B, L)
    joined_at: Place  # the last line that combines two masks
    has_triangle: bool  # one went into it
    composite: bool  # it calls other builders
