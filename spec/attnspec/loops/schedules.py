"""Eq. 3, a subject's schedule, and why the two differ."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from attnspec.callbacks import call
from attnspec.paper.oracle import Array
from attnspec.rules import Diagnosis, Unchecked
from attnspec.subject import Place

# (step, d_model, warmup): before, at and after the peak, for the base model and for a small one.
POINTS = [(step, 512, 4000) for step in (1, 2, 100, 4000, 6000)] + [(step, 48, 7) for step in (1, 2, 6, 7, 8, 30)]
STEP, D_MODEL, WARMUP = np.array(POINTS, dtype=float).T


def equation_3(step: Array = STEP, d_model: Array | float = D_MODEL, warmup: Array | float = WARMUP) -> Array:
    with np.errstate(divide="ignore"):
        rates: Array = d_model**-0.5 * np.minimum(step**-0.5, step * warmup**-1.5)
    return rates


def same(a: Array, b: Array) -> bool:
    return bool(np.allclose(a, b, rtol=1e-5, atol=0))


@dataclass
class Schedule:
    place: Place
    function: Callable[[int, int, int], float]

    def rate(self, step: int, d_model: int, warmup: int) -> float:
        signature = "schedule(step, d_model, warmup) -> float"
        return float(call(signature, lambda: float(self.function(step, d_model, warmup))))

    @cached_property
    def rates(self) -> Array:
        """At POINTS. A function that counts from 0, as LambdaLR does, is asked in its own terms."""
        try:
            at_zero = self.rate(0, 48, 7)
        except Unchecked:
            at_zero = 0.0
        from_zero = at_zero > 0 and same(np.array(self.rate(1, 48, 7)), np.array(2 * at_zero))
        return np.array([self.rate(step - from_zero, d_model, warmup) for step, d_model, warmup in POINTS])


# A schedule that turns LambdaLR's step 0 into step 1 starts right, and then stays one step behind.
ACCEPTED = (equation_3(), equation_3(np.maximum(STEP - 1, 1)))
DEVIATIONS = {
    "makes its first update at step 0, where the rate is 0": equation_3(STEP - 1),
    "makes its first update at step 2": equation_3(STEP + 1),
    "advances two steps for each update": equation_3(2 * STEP),
    "takes the larger of the two terms": D_MODEL**-0.5 * np.maximum(STEP**-0.5, STEP * WARMUP**-1.5),
    "has no warm-up": (D_MODEL * STEP) ** -0.5,
    "never stops warming up": D_MODEL**-0.5 * STEP * WARMUP**-1.5,
    "has warmup^−0.5 for warmup^−1.5": D_MODEL**-0.5 * np.minimum(STEP**-0.5, STEP * WARMUP**-0.5),
    "has (step · warmup)^−1.5 for step · warmup^−1.5": D_MODEL**-0.5 * (STEP * WARMUP) ** -1.5,
    "multiplies by √d_model": equation_3() * D_MODEL,
    "divides by d_model, not by its root": equation_3() * D_MODEL**-0.5,
    "leaves out d_model^−0.5": equation_3(d_model=1),
    "uses d_model=512 whatever it is given": equation_3(d_model=512),
    "uses warmup=4000 whatever it is given": equation_3(warmup=4000),
    "uses d_model=512 and warmup=4000 whatever it is given": equation_3(d_model=512, warmup=4000),
}


def why_schedule(schedule: Schedule) -> Iterator[Diagnosis]:
    rates = schedule.rates
    factor = rates[3] / equation_3()[3]
    deviations = {**DEVIATIONS, f"gives {factor:.4g} times the rate of Eq. 3 at every step": factor * equation_3()}
    matches = [words for words, theirs in deviations.items() if same(rates, theirs)]
    if len(matches) == 1:
        message = f"{schedule.place.component} {matches[0]}. {first_difference(rates)}"
        yield Diagnosis("schedule-wrong", message, schedule.place)


def first_difference(rates: Array) -> str:
    pairs = zip(POINTS, rates, equation_3(), strict=True)
    (step, d_model, warmup), rate, right = next(pair for pair in pairs if not same(*pair[1:]))
    return f"At step {step}, d_model={d_model}, warmup={warmup}: rate={rate:.5g}, but should be {right:.5g}."
