"""The `schedule` part: a subject's learning rates, at fixed points."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from attnspec.callables import call
from attnspec.paper.oracle import Array
from attnspec.paper.training import same_rates
from attnspec.rules import Unchecked
from attnspec.subject import Place

# (step, d_model, warmup): before, at and after the peak, for the base model and for a small one.
POINTS = [(step, 512, 4000) for step in (1, 2, 100, 4000, 6000)] + [(step, 48, 7) for step in (1, 2, 6, 7, 8, 30)]


@dataclass
class Schedule:
    place: Place
    function: Callable[[int, int, int], float]

    @property
    def points(self) -> tuple[Array, Array, Array]:
        step, d_model, warmup = np.array(POINTS, dtype=float).T
        return step, d_model, warmup

    @cached_property
    def rates(self) -> Array:
        """At the points. A function that counts from 0, as LambdaLR does, is asked in its own terms."""
        behind = 1 if self._counts_from_zero() else 0
        return np.array([self._rate(step - behind, d_model, warmup) for step, d_model, warmup in POINTS])

    def first_difference(self, expected: Array) -> str:
        pairs = zip(POINTS, self.rates, expected, strict=True)
        (step, d_model, warmup), rate, right = next(pair for pair in pairs if not same_rates(*pair[1:]))
        return f"At step {step}, d_model={d_model}, warmup={warmup}: rate={rate:.5g}, but should be {right:.5g}."

    def _counts_from_zero(self) -> bool:
        """In the warm-up, the second update's rate is twice the first's."""
        try:
            at_zero = self._rate(0, 48, 7)
        except Unchecked:
            return False
        return at_zero > 0 and same_rates(np.array(self._rate(1, 48, 7)), np.array(2 * at_zero))

    def _rate(self, step: int, d_model: int, warmup: int) -> float:
        return call("schedule(step, d_model, warmup) -> float", lambda: float(self.function(step, d_model, warmup)))
