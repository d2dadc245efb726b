"""A norm, as a function that can be run on any input."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from math import isclose

import numpy as np

from attnspec.paper.oracle import Array, Map
from attnspec.paper.tolerance import close
from attnspec.parts.replaceable import Replaceable
from attnspec.subject import Place


def standardised(x: Array) -> Array:
    """(x − mean) / σ, over the features of each position."""
    result: Array = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
    return result


def root_mean_square(x: Array) -> Array:
    result: Array = np.sqrt(np.square(x).mean(-1, keepdims=True))
    return result


def fit_gain_and_bias(x: Array, y: Array) -> tuple[Array, Array]:
    """For each feature, the gain and bias that bring gain · x + bias closest to y. NaN if the shapes differ."""
    if x.shape != y.shape:
        return np.array(np.nan), np.array(np.nan)
    rows = (0, 1)
    gain = ((x - x.mean(rows)) * (y - y.mean(rows))).mean(rows) / x.var(rows)
    return gain, (y - gain * x).mean(rows)


@dataclass
class Norm:
    place: Place
    op: str  # its key operation, such as "layer_norm" or "div"
    centres: bool  # it takes a mean off
    why_across: Callable[[], str | None]  # the evidence that statistics across positions or samples are meant
    input: Array  # random, and of the shape that `run` takes: (B, L, d_model)
    run: Map
    parameters: list[Array]
    statistics_at: Place  # the line that chooses the axes of its mean and variance
    root_at: Place  # the line that takes the square root, or should
    built_at: Callable[[], Place]
    setting: Callable[[], str | None]  # the argument that chooses to build this kind of norm
    recorded_input: Array
    recorded_output: Replaceable

    @cached_property
    def large_input(self) -> Array:
        """So large that no usual ε matters, and with a mean to remove."""
        large: Array = 30 * self.input + 10
        return large

    @cached_property
    def large_output(self) -> Array:
        return self.run(self.large_input)

    @cached_property
    def possible_gains(self) -> list[Array]:
        """What its parameters allow the gain to be: one of them, 1 plus one of them, or 1."""
        vectors = [parameter for parameter in self.parameters if parameter.size in (1, self.input.shape[-1])]
        return [gain for gain in (*vectors, *(1 + vector for vector in vectors), np.ones(1)) if gain.all()]

    def factors(self, normalised: Array, output: Array) -> list[float]:
        """Each c for which the output is c · gain · normalised + bias, with a gain that its parameters allow."""
        gain, bias = fit_gain_and_bias(normalised, output)
        if not close(output, gain * normalised + bias):
            return []
        ratios = (gain / own for own in self.possible_gains)
        return [factor for ratio in ratios if close(ratio, factor := float(np.median(ratio)))]

    @cached_property
    def divides_by_length(self) -> bool:
        """Whether it has a gain for each feature, and divides by √Σx², which is √d_model times the RMS."""
        x, width = self.large_input, self.input.shape[-1]
        has_gains = any(parameter.size == width for parameter in self.parameters)
        return has_gains and any(
            close(c, width**-0.5) for c in self.factors(x / root_mean_square(x), self.large_output)
        )

    def output_size(self, sigma: float) -> float:
        """The length of its output without the bias, for an input of this standard deviation."""
        x = sigma * standardised(self.input)
        return float(np.linalg.norm(self.run(x) - self.run(-x)))

    @cached_property
    def has_epsilon_outside_root(self) -> bool:
        """Dividing by σ + ε shrinks the output by 1 + ε/σ, whose excess over 1 doubles when σ is halved."""
        full = self.output_size(100)
        for sigma in 10.0 ** -np.arange(1, 13):
            if 0.02 < (share := self.output_size(sigma) / full) < 0.9:
                return isclose(2 * (1 / share - 1), full / self.output_size(sigma / 2) - 1, rel_tol=0.02)
        return False
