"""The `kernel` part: attention in a given type and place, tried on both sides of tile edges."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from attnspec.callables import Failure
from attnspec.paper import oracle
from attnspec.paper.oracle import PAPER, Array, Steps, Weights
from attnspec.paper.tolerance import bound, epsilon, error, rounded, row_errors
from attnspec.porting.arrays import Answer, Arrays, Library
from attnspec.porting.kernel_cases import Support, Trial, trials
from attnspec.result import Options
from attnspec.rules import Unchecked
from attnspec.subject import Place

SPIKE = 32  # makes one key in 1025 show in bfloat16, and overflows no score in float16
Inputs = tuple[Array, ...]  # (q, k, v), (x, memory) or just (x,)


@dataclass(frozen=True)
class Probe:
    """What changing one key and its value did. The arrays have one truth value for each row of the output."""

    trial: Trial
    key: int
    moved_though_hidden: Array  # by more than the tolerance
    still_though_visible: Array  # to the last bit, where the oracle's row moves by enough to show in this type


@dataclass(eq=False)
class Kernel:
    """Of (q, k, v, mask) or, with weights, of (x, memory, mask). Make one with the functions below."""

    place: Place
    function: Callable[..., Any]
    support: Support
    arrays: Arrays
    weights: Weights | None = None
    defer: bool = False
    _probed: dict[tuple[Trial, int], Probe | None] = field(default_factory=dict, repr=False)

    @property
    def dtype(self) -> str:
        return self.arrays.dtype

    @cached_property
    def outputs(self) -> dict[Trial, Array]:
        return {trial: answer for trial, answer in self._answers.items() if not isinstance(answer, Failure)}

    @cached_property
    def failures(self) -> dict[Trial, Failure]:
        return {trial: answer for trial, answer in self._answers.items() if isinstance(answer, Failure)}

    @property
    def overflow(self) -> Failure | None:
        """The first time that torch refused a number as too large for the type. Only its words tell that."""
        return next((failure for failure in self.failures.values() if "without overflow" in failure.text), None)

    def answers_on_both_sides_of(self, trial: Trial) -> bool:
        """Whether it takes a shorter and a longer input that are otherwise alike, so that this one must be valid."""
        alike = [other.l_k for other in self.outputs if other == replace(trial, l_q=other.l_k, l_k=other.l_k)]
        return trial.l_q == trial.l_k and min(alike, default=np.inf) < trial.l_k < max(alike, default=0)

    def require_answers(self) -> None:
        for trial, failure in self.failures.items():
            advice = "If it is not meant for such input, say what it supports: see docs/functions.md."
            raise Unchecked(self.arrays.obstacle() or f"with {self.arrays}, at {trial}, it {failure}. {advice}")

    def qkv(self, trial: Trial) -> tuple[Array, Array, Array]:
        """Q, K and V; or, with weights, what they are projected from."""
        return self._qkv(self._inputs[trial])

    def visible(self, trial: Trial, steps: Steps = PAPER) -> Array:
        return trial.mask() & steps.causal(trial.l_q) if self.support.causal else trial.mask()

    def predict(self, trial: Trial, steps: Steps = PAPER, inputs: Inputs | None = None) -> Array:
        (q, k, v), mask = self._qkv(inputs or self._inputs[trial]), self.visible(trial, steps)
        if self.weights is None:
            return oracle.attention(q, k, v, mask, steps)
        return oracle.multi_head(q, k, v, mask, self.weights, trial.h, steps)

    @cached_property
    def is_random(self) -> bool:
        """Every trial is repeated, since a random kernel may give a tiny one the same answer twice."""
        again = ((self._run(trial, self._inputs[trial]), output) for trial, output in self.outputs.items())
        return any(isinstance(new, Failure) or error(new, old) > bound(self.dtype) for new, old in again)

    def probes(self) -> Iterator[Probe]:
        """For the keys at each trial's edges. Each is made once, and only when it is reached."""
        for trial in self.outputs:
            for key in trial.edges():
                if (trial, key) not in self._probed:
                    self._probed[trial, key] = self._probe(trial, key)
                if probe := self._probed[trial, key]:
                    yield probe

    def _probe(self, trial: Trial, key: int) -> Probe | None:
        # Scores are linear in the key, so with one of the two signs it gets at least an even share of the weight.
        pair = [self._spiked(trial, key, factor) for factor in (SPIKE, -SPIKE)]
        up, down = (self._run(trial, inputs) for inputs in pair)
        if isinstance(up, Failure) or isinstance(down, Failure):
            return None
        # A row that overflows is not judged here, and nor is the key's own position if its query has changed too.
        judged = np.asarray(np.isfinite(up).all(-1) & np.isfinite(down).all(-1))
        if len(self._inputs[trial]) == 1:
            judged[:, key] = False
        sees = self.visible(trial)[..., key]
        sees = np.broadcast_to(sees if self.weights is None else sees[:, 0], judged.shape)

        hidden, moved = judged & ~sees, np.zeros(judged.shape, bool)
        moved[hidden] = row_errors(up[hidden], down[hidden]) > bound(self.dtype)
        still = judged & sees & (up == down).all(-1)
        if still.any():  # under large biases the move may be too small for the type
            still &= row_errors(*(self.predict(trial, PAPER, inputs) for inputs in pair)) > 2 * epsilon(self.dtype)
        return Probe(trial, key, moved, still)

    def _spiked(self, trial: Trial, key: int, factor: float) -> Inputs:
        """The trial's inputs, with that position multiplied in those that keys and values come from."""
        queries, *others = self._inputs[trial]
        spike = np.where(np.arange(trial.l_k)[:, None] == key, factor, 1)
        return (queries, *(x * spike for x in others)) if others else (queries * spike,)

    def _qkv(self, inputs: Inputs) -> tuple[Array, Array, Array]:
        return inputs[0], inputs[1 if self.weights is None else -1], inputs[-1]

    @cached_property
    def _inputs(self) -> dict[Trial, Inputs]:
        """Of such a size that the scores have variance 1, as they do where the tolerances were measured."""
        size = 1.0
        if self.weights is not None:
            size = float(np.prod([np.square(w).sum(0).mean() for w in (self.weights.w_q, self.weights.w_k)]) ** -0.25)

        def draw(trial: Trial) -> Inputs:
            random = trial.random()
            return tuple(rounded(size * random.standard_normal(shape), self.dtype) for shape in self._shapes(trial))

        return {trial: draw(trial) for trial in trials(self.support)}

    def _shapes(self, trial: Trial) -> list[tuple[int, ...]]:
        if self.weights is None:
            heads, d_k, d_v = (trial.batch, trial.h), trial.width, self.support.value_width or trial.width
            return [(*heads, trial.l_q, d_k), (*heads, trial.l_k, d_k), (*heads, trial.l_k, d_v)]
        x, memory = (trial.batch, trial.l_q, len(self.weights.w_q)), (trial.batch, trial.l_k, len(self.weights.w_k))
        return [x, memory] if self.support.unequal else [x]

    def _run(self, trial: Trial, inputs: Inputs) -> Answer:
        def function(*given: Any) -> Any:
            return self.function(given[0], *given) if len(inputs) == 1 else self.function(*given)

        return self.arrays.call(function, (*inputs, None if trial.masking == "none" else trial.mask()), self.place)

    @cached_property
    def _answers(self) -> dict[Trial, Answer]:
        """One output with other axes voids them all: where two sizes are equal, another layout would look wrong."""
        answers = {trial: self._run(trial, inputs) for trial, inputs in self._inputs.items()}
        for trial, answer in answers.items():
            rows = self._inputs[trial][0].shape[:-1]
            if not isinstance(answer, Failure) and answer.shape[:-1] != rows:
                return {trial: Failure(f"returns the shape {answer.shape}, which should begin {rows}", self.place)}
        return answers


def attention_kernel(
    place: Place,
    function: Callable[[Any, Any, Any, Any], Any],
    support: Support,
    options: Options,
    *,
    defer: bool = False,
    arrays: Library = "torch",
) -> Kernel:
    """A `kernel` part for `function(q, k, v, mask)`, which takes (B, h, L, d) tensors and returns (B, h, L_q, d_v).

    The tensors have the options' type (float32 if there is none) and device. The mask is None, or boolean,
    (B, 1, L_q, L_k) and True where a query may see a key. A "causal" mask is the same for every sample, and a "padding"
    mask for every query. With `defer`, findings are left out when any other check has found a fault.
    """
    return Kernel(place, function, support, Arrays(arrays, options.dtype or "float32", options.device), defer=defer)


def multi_head_kernel(
    place: Place,
    function: Callable[[Any, Any, Any], Any],
    weights: Weights,
    h: int,
    support: Support,
    options: Options,
    *,
    defer: bool = False,
    arrays: Library = "torch",
) -> Kernel:
    """A `kernel` part for `function(x, memory, mask)`, which takes and returns (B, L, d_model) tensors.

    It must compute §3.2.2 with `weights`: float64 arrays already rounded to the type, with zeros for absent biases.
    They and `h` replace the support's heads and widths. Unless L_q may differ from L_k, `memory` is `x` itself.
    The rest is as for `attention_kernel`.
    """
    support = replace(support, heads=h, widths=(weights.w_q.shape[1] // h,))
    return Kernel(place, function, support, Arrays(arrays, options.dtype or "float32", options.device), weights, defer)
