"""Causes in the learning rate."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from attnspec.causes.cause import Cause, Sign
from attnspec.paper.oracle import Array
from attnspec.paper.training import (
    learning_rate,
    same_rates,
)
from attnspec.parts.watched import Updates

if TYPE_CHECKING:
    from attnspec.loops.schedules import Schedule

schedule_wrong = Cause(
    "schedule-wrong",
    "fault",
    summary="The learning rate is not that of Eq. 3: it starts from the wrong step, or has another constant or "
    "exponent.",
    help="use d_model**-0.5 * min(step**-0.5, step * warmup**-1.5) from step 1; under LambdaLR, give the "
    "optimiser lr=1.",
    wrong="LambdaLR(Adam(parameters, lr=1e-3), lambda n: rate(n + 1))",
    right="LambdaLR(Adam(parameters, lr=1.0), lambda n: rate(n + 1))",
)


def _wrong_rates(step: Array, d_model: Array, warmup: Array) -> dict[str, Array]:
    right = learning_rate(step, d_model, warmup)
    return {
        "makes its first update at step 0, where the rate is 0": learning_rate(step - 1, d_model, warmup),
        "makes its first update at step 2": learning_rate(step + 1, d_model, warmup),
        "advances two steps for each update": learning_rate(2 * step, d_model, warmup),
        "takes the larger of the two terms": d_model**-0.5 * np.maximum(step**-0.5, step * warmup**-1.5),
        "has no warm-up": (d_model * step) ** -0.5,
        "never stops warming up": d_model**-0.5 * step * warmup**-1.5,
        "has warmup^−0.5 for warmup^−1.5": d_model**-0.5 * np.minimum(step**-0.5, step * warmup**-0.5),
        "has (step · warmup)^−1.5 for step · warmup^−1.5": d_model**-0.5 * (step * warmup) ** -1.5,
        "multiplies by √d_model": right * d_model,
        "divides by d_model, not by its root": right * d_model**-0.5,
        "leaves out d_model^−0.5": learning_rate(step, 1, warmup),
        "uses d_model=512 whatever it is given": learning_rate(step, 512, warmup),
        "uses warmup=4000 whatever it is given": learning_rate(step, d_model, 4000),
        "uses d_model=512 and warmup=4000 whatever it is given": learning_rate(step, 512, 4000),
    }


@schedule_wrong.recogniser("schedule.rate")
def _has_a_known_mistake(schedule: Schedule) -> Sign | None:
    right = learning_rate(*schedule.points)
    factor = schedule.rates[-1] / right[-1]
    known = _wrong_rates(*schedule.points) | {
        f"gives {factor:.4g} times the rate of Eq. 3 at every step": factor * right
    }
    for says, rates in known.items():
        if same_rates(schedule.rates, rates):
            return Sign(schedule.place, f"{says}. {schedule.first_difference(right)}")
    return None


@schedule_wrong.recogniser("update.rate")
def _has_a_small_base(updates: Updates) -> Iterator[Sign]:
    for rate in updates.rates:
        says = f"multiplies Eq. 3 by the optimiser's lr={rate.base:g}, so the rate never passes {rate.peak:.2g}."
        yield Sign(rate.optimizer_at, says)
