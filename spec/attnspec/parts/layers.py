"""Sub-layers, layers and stacks. Every array is (B, L, d_model), and None stands for a step that does not happen."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from attnspec.paper.oracle import Array
from attnspec.paper.tolerance import close
from attnspec.parts.replaceable import Replaceable
from attnspec.result import Witness
from attnspec.subject import Place

Kind = Literal["self-attention", "cross-attention", "feed-forward"]
# What becomes of an output on its way to the next input. Blending is adding with learned factors.
Fate = Literal[
    "passed on", "normalised", "given positions", "added to", "blended", "changed", "used elsewhere", "dropped"
]


@dataclass
class Residual:
    sum: Array
    skip: Array | None  # the term that is added to the sub-layer's output
    has_learned_factor: bool
    skip_setting: Callable[[], str | None]  # the argument that chooses which tensor that is
    has_third_term: bool
    adds_skip_twice: bool

    def skips_from(self, value: Array | None) -> bool:
        return self.skip is not None and value is not None and close(self.skip, value)


@dataclass
class SublayerPlaces:
    call: Place  # where it is given its input
    in_layer: Place  # the layer's own line that leads to it
    sum: Place  # where the residual sum is, or should be
    dropout: Place
    unused_norm: Place | None  # a norm of its input or its sum, whose result nothing reads
    shared: Callable[[Place], Place]  # the line that put its module in a second place, or else the one given
    norm_shared: Callable[[], Place]
    adapter: Place | None


@dataclass
class Sublayer:
    kind: Kind
    places: SublayerPlaces
    x: Array  # the result of the sub-layer before it, or the layer's input
    input: Array  # what it is given, before any norm
    normed_input: Array | None
    output: Array  # after any adapter
    outputs_beside: list[Array]  # of the sub-layers that read the same input and share its sum
    normed_output: Array | None
    residual: Residual | None
    has_norm_after_sum: bool
    input_depends_on_x: bool
    follows_embedding_norm: bool  # its input is normalised embeddings
    normalises_q_and_k: Callable[[], bool]
    is_mixture: bool  # of experts
    has_dropout_on_output: bool
    has_dropout_on_sum: bool
    parameters: frozenset[int]  # their addresses
    parameter_count: int
    norm_parameters: frozenset[int]
    # For trying a fault.
    as_given: Replaceable  # `input`, for this sub-layer alone
    as_summed: Replaceable  # its residual sum, or its output if it has no sum

    @property
    def reads_x(self) -> bool:
        return close(self.input, self.x)

    @property
    def has_norm(self) -> bool:
        """Before it, or after its sum."""
        return self.normed_input is not None or self.has_norm_after_sum

    def adds_to_x(self, branch: Array | None) -> bool:
        """Whether its residual sum is x + branch, with the outputs beside it."""
        if self.residual is None or branch is None or branch.shape != self.x.shape:
            return False
        return close(self.residual.sum, self.x + branch + sum(self.outputs_beside))


@dataclass
class Layer:
    place: Place  # where the stack calls it
    sublayers: list[Sublayer]
    is_whole_component: bool  # its result is what the component returns, and its input what that is given
    extra_norms: list[Place]  # beyond one for each sub-layer
    has_dropout: bool  # anywhere in the component

    @property
    def is_parallel(self) -> bool:
        return any(sublayer.outputs_beside for sublayer in self.sublayers)


@dataclass
class LayerOutput:
    place: Place
    fate: Fate
    passed_on: Callable[[], Witness | None]  # tries handing it on as it is
    stale_read: Place | None = None  # for a last output that is dropped, the line that loses it


@dataclass
class Memory:
    """What a cross-attention takes its keys and values from."""

    place: Place
    is_encoders_output: bool


@dataclass
class Stack:
    place: Place
    layers: list[Layer]
    outputs: list[LayerOutput]  # one for each layer
    final_norm: Place | None
    is_decoder: bool  # of a model that has a source
    is_written_out: bool  # one method holds the sub-layers of several layers
    memories: list[Memory]
    why_shared: Callable[[Sublayer, Sublayer], str | None]  # evidence that these are meant to have the same parameters

    def outputs_that_are(self, fate: Fate) -> list[LayerOutput]:
        return [output for output in self.outputs if output.fate == fate]
