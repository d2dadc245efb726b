"""One attention, stage by stage."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from math import inf, isclose
from typing import Literal

import numpy as np

from attnspec.paper import oracle
from attnspec.paper.cases import Scenario, Sizes
from attnspec.paper.masks import Window, is_sparse, is_window, other_triangle, window_of
from attnspec.paper.oracle import Array, Map, Steps, Weights
from attnspec.paper.tolerance import close
from attnspec.parts.masks import Masking
from attnspec.parts.projections import Projection
from attnspec.parts.rotary import TABLE_ROUNDING, Turn
from attnspec.result import Stage
from attnspec.subject import Place

# alone: the component is just this attention. stack: self-attention in a component with one sequence.
Role = Literal["alone", "encoder", "decoder", "cross", "stack"]
# What an experiment can put right. With "order", it shuffles the positions instead.
Step = Literal["inputs", "Q", "K", "V", "scores", "bias", "softmax", "weights", "order"]
AdditionKind = Literal[
    "top-k", "talking heads", "sink", "positions", "own maps", "latent", "qk-norm", "v-norm", "gate", "output norm"
]


@dataclass
class Addition:
    """A step that Eq. 1 does not have. Every measurement of the attention leaves it out."""

    kind: AdditionKind
    place: Place
    tells_positions_apart: bool = False
    mixes_positions: bool = False  # of a norm or a gate
    keeps_variance: bool = False  # a norm's numbers have a variance of 1, and not its vectors a length of 1


@dataclass
class AttentionPlaces:
    call: Place  # where its module is called
    inputs_passed: Place | None  # that call, if it is what hands over the sequences that Q, K and V read
    layout: Place  # the product, or the call of the torch layer that holds it
    data: Place  # where the sequence that it reads is made
    built: Callable[[], Place]  # where its module is made
    top: Place  # the line of the outermost module that leads to it
    product: Place
    scale: Place  # the last constant factor, or the product if there is none
    scale_set: Callable[[], Place]  # where that factor is computed, if it is the only one
    scores: Place  # the last step that does something else to the scores
    nan_made: Callable[[], Place | None]  # where a mask that is added to them is multiplied into NaN
    softmax: Place
    weights: Place  # the first step that changes them after the softmax
    mix: Place  # weights · V
    merge: Place
    output: Place


@dataclass
class Scoring:
    """The way from Q and K to the softmax."""

    run: Callable[[Array, Array], Array]  # gives what the softmax gets, less the bias
    factor: float  # on a small product q·k
    factor_is_learned: bool
    bias_is_learned: bool
    has_tanh: bool
    softmax_steps: list[str]  # the operations that raise e to the scores: none, a softmax, or an exp

    @property
    def is_unscaled(self) -> bool:
        return isclose(self.factor, 1, rel_tol=1e-4)


@dataclass
class Joining:
    """The way from the heads to the output."""

    run: Map  # takes (B, h, L, d_v)
    any_heads: Array  # random numbers of that shape
    sources: Array  # the (sample, position) of the heads that each output is made from, (B, L, 2)
    has_w_o: bool


@dataclass(eq=False)
class Attention:
    """One attention in one forward pass, run again on random inputs with nothing hidden by the caller."""

    place: Place
    places: AttentionPlaces
    shapes: list[Stage]
    sizes: Sizes
    role: Role
    # The stages, as functions.
    projections: tuple[Projection, Projection, Projection]
    scoring: Scoring
    joining: Joining
    run: Callable[[Array, Array, Array], Array]
    recover: Callable[[], Weights]
    additions: list[Addition]
    # The values between them.
    inputs: tuple[Array, Array, Array]
    q: Array  # (B, h, L, d_k), without any constant factor
    k: Array
    v: Array
    bias: Array  # what is added to the scores
    visible: Array  # the cells that the code does not mask by itself
    logits: Array
    softmax: Array
    weights: Array
    heads: Array
    output: Array
    # How it is called.
    masking: Callable[[Scenario], Masking]
    scenarios: tuple[Scenario, ...]
    takes_three: bool  # its module is handed three sequences, and has no matrix left over for them
    norms_only_queries: bool  # Q reads a norm of what K and V read
    masks_known: bool = True
    trains: bool = True  # the call also runs in training mode
    meant_causal: bool = False
    is_causal_in_training: Callable[[], bool] = bool
    masking_in_training: Callable[[], Masking | None] = lambda: None  # None if both modes compute the same
    padded: bool = False  # the caller has some way to say which keys are padding
    from_tokens: bool = False
    predicts_tokens: bool = False  # its model's output is as wide as a vocabulary
    partial: bool = False  # taken out of a model, so its projections may lie outside
    needs_w_o: bool = True  # no unseen layer around it can have W^O
    peers: list["Attention"] = field(default_factory=list, repr=False)  # all of that forward pass
    # For findings, and so never called on a correct attention.
    moved_by: Callable[[Step], float] = lambda _: inf  # how far the output moves with the paper's step; inf if unknown
    why_scaled_so: Callable[[], str | None] = lambda: None  # the evidence that its scale is meant
    why_twins: Callable[[], str | None] = lambda: None  # that Q and K share their weights
    why_weights_are_scaled: Callable[[], str | None] = lambda: None

    @property
    def needs_projections(self) -> bool:
        """Eq. 1 alone has none. A model may project for its attention, so that is judged when the model is run."""
        return self.role != "alone" or (not self.partial and any(p.projected for p in self.projections))

    @property
    def twins(self) -> tuple[Projection, Projection] | None:
        """Two of Q, K and V that are the same function of their input."""
        return next(((a, b) for a, b in combinations(self.projections, 2) if a.shares_weights_with(b)), None)

    def adds(self, *kinds: AdditionKind) -> bool:
        return any(addition.kind in kinds for addition in self.additions)

    @property
    def has_every_key(self) -> bool:
        """Whether each query has a score for each key. After a wrong split it may not."""
        return bool(self.k.shape[2] == self.visible.shape[3])

    @cached_property
    def uneven_bias(self) -> Array:
        """The bias on the visible keys, less each row's greatest. A constant in a row changes no weight."""
        bias = np.where(self.visible, self.bias, -np.inf)
        top = bias.max(-1, keepdims=True)
        return np.where(self.visible, bias - np.where(np.isfinite(top), top, 0), 0)

    @property
    def is_unbiased(self) -> bool:
        return bool((np.abs(self.uneven_bias) < 1e-5).all())

    @property
    def has_positions(self) -> bool:
        is_handed_positions = any(addition.tells_positions_apart for addition in self.additions)
        keys = self.projections[1]
        are_added_to_keys = keys.is_split and keys.has_a_bias_by_position  # a wrong split scatters a plain bias
        are_in_projections = any(p.turn for p in self.projections) or are_added_to_keys
        return are_in_projections or not self.is_unbiased or is_handed_positions

    @property
    def rotary(self) -> Turn | None:
        """What positions do to its queries."""
        return self.projections[0].turn

    @cached_property
    def scores_by_position(self) -> Array:
        """Of one query and one key, put at every position, as (count, B, h, queries, keys)."""
        q, k = (p.turn.vectors if p.turn else p.uniform[None] for p in self.projections[:2])
        scores: Array = q @ k.swapaxes(-1, -2)
        return scores

    @property
    def scores_depend_on_distance(self) -> bool:
        scores = self.scores_by_position
        return close(scores[..., 1:, 1:], scores[..., :-1, :-1], TABLE_ROUNDING)

    @property
    def turns_q_and_k_alike(self) -> bool:
        """By the same rotation at each position."""
        q, k, _ = (projection.turn for projection in self.projections)
        if not (q and k and q.keeps_lengths and k.keeps_lengths):
            return False
        length = min(len(q.matrices), len(k.matrices))
        return close(q.matrices[:length], k.matrices[:length], TABLE_ROUNDING)

    @property
    def grouping(self) -> tuple[int, ...]:
        """For each query head, the number of the head of keys that it reads."""
        return self.projections[1].groups

    @property
    def has_papers_scores(self) -> bool:
        """No variant is at work between Q and K and the softmax."""
        if self.scoring.factor_is_learned or self.scoring.has_tanh:
            return False
        return self.is_unbiased

    def _scores_are_a_multiple(self, size: float, tolerance: float = 1e-4) -> bool:
        """Whether they are the factor times QKᵀ, with queries of this size."""
        q, seen = size * self.q, self.visible
        expected = self.scoring.factor * q @ self.k.swapaxes(-1, -2)
        return close(self.scoring.run(q, self.k)[seen], expected[seen], tolerance)

    @cached_property
    def score_form(self) -> Literal["learned multiple", "multiple", "capped", "other"]:
        """What the scores are, as a function of QKᵀ."""
        if self.scoring.factor_is_learned:
            return "learned multiple"
        if self._scores_are_a_multiple(1) and self._scores_are_a_multiple(4):
            return "multiple"
        return "capped" if self.scoring.has_tanh and self._scores_are_a_multiple(0.1, 1e-2) else "other"

    @property
    def other_factor(self) -> float | None:
        """The constant factor on the scores, if there is one and it is not 1/√d_k."""
        tolerance = {"multiple": 1e-4, "capped": 2e-3}.get(self.score_form)
        if tolerance is None or isclose(self.scoring.factor, self.sizes.d_k**-0.5, rel_tol=tolerance):
            return None
        return self.scoring.factor

    @cached_property
    def weights_factor(self) -> float | None:
        """The constant factor on the weights after the softmax, if there is one and it is not 1."""
        seen = self.visible & (self.softmax > 1e-6)
        ratios = self.weights[seen] / self.softmax[seen]
        if not ratios.size or close(ratios, 1) or not close(ratios, float(ratios.mean())):
            return None
        return float(ratios.mean())

    @property
    def steps(self) -> Steps:
        """The oracle's, with this attention's own constant factors. Those have clauses of their own."""
        before = 1 if self.other_factor is None else self.other_factor * self.sizes.d_k**0.5
        after = self.weights_factor or 1
        return oracle.PAPER._replace(
            scores=lambda q, k: before * oracle.scores(q, k), softmax=lambda scores: after * oracle.softmax(scores)
        )

    @property
    def is_equation_1(self) -> bool:
        """It has no variant between Q, K and V and the heads, and no factor of its own."""
        has_own_factor = self.other_factor is not None or self.weights_factor is not None
        return self.has_papers_scores and not has_own_factor and not self.additions

    @property
    def own_mask(self) -> Array:
        """What it lets a query see when the caller hides nothing."""
        return self.masking("open").sees

    @property
    def reads_source(self) -> bool:
        return self.role in ("encoder", "cross")

    @property
    def window(self) -> Window | None:
        """None too if it is no shorter than the sequence that was run."""
        return window_of(self.own_mask)

    @property
    def has_window(self) -> bool:
        """Whether of itself it shows a position only its neighbours: in an encoder, those on both sides."""
        if self.role == "cross" or not is_window(self.own_mask):
            return False
        return self.role != "encoder" or bool(self.own_mask[..., 0, 1].all())

    @property
    def has_sparse_mask(self) -> bool:
        """Whether of itself it shows a regular pattern: in an encoder, one that looks both ways."""
        if self.role == "cross" or not is_sparse(self.own_mask):
            return False
        return self.role != "encoder" or self.looks_both_ways

    @property
    def may_be_aligned(self) -> bool:
        """Whether source and target may be two series over the same steps, so that neither may be seen ahead.

        They are equally long, every attention is handed a causal mask, and the model is no translator.
        """
        if not self.from_tokens or self.predicts_tokens or not any(peer.role == "cross" for peer in self.peers):
            return False
        maskings = [peer.masking("open") for peer in self.peers]
        return all(m.is_handed_over and np.array_equal(m.sees[0, 0], oracle.causal(self.sizes.L)) for m in maskings)

    @property
    def own_mask_is_broken(self) -> bool:
        """Whether it is a wrong triangle, or hides source positions in another way than by an encoder's pattern."""
        own = self.own_mask
        hides_source = self.reads_source and not own.all() and not self.has_window and not self.has_sparse_mask
        return hides_source or other_triangle(own) is not None

    @property
    def looks_both_ways(self) -> bool:
        """Whether any two positions see each other, or neither does."""
        return np.array_equal(self.own_mask, self.own_mask.swapaxes(-1, -2))

    @cached_property
    def must_be_causal(self) -> bool:
        """A decoder under an encoder must; so must a stack that is declared to be, or some of whose layers are."""
        if self.reads_source:
            return False
        if self.meant_causal or (self.role == "decoder" and self.from_tokens):
            return True
        masks = (peer.own_mask for peer in self.peers if peer.role == self.role and not peer.looks_both_ways)
        has_causal_peer = any(not mask.all() and mask[0, 0, -1].all() for mask in masks)
        return has_causal_peer or self.masking("open").drops_triangle

    @cached_property
    def given_maskings(self) -> list[Masking]:
        """The scenarios in which the caller hides something, and every query may see some key."""
        return [self.masking(scenario) for scenario in self.scenarios if scenario not in ("open", "empty")]

    def should_see(self, masking: Masking) -> Array:
        """What both the caller and its own mask allow. A padded query may see whatever it does."""
        return np.where(masking.real[:, None, :, None], masking.given & self.own_mask, masking.sees)
