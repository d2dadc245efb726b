"""§5.3 and §5.4 in float64 NumPy: the learning rate, and the loss with the choices that the paper leaves open."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from attnspec.paper.oracle import Array, Map
from attnspec.paper.tolerance import close

V = 11  # the vocabulary on which a loss is tried


def learning_rate(step: Array, d_model: Array | float, warmup: Array | float) -> Array:
    """Eq. 3"""
    with np.errstate(divide="ignore"):
        rates: Array = d_model**-0.5 * np.minimum(step**-0.5, step * warmup**-1.5)
    return rates


def same_rates(observed: Array, expected: Array) -> bool:
    """Rates span many powers of ten, so each is held to its own size."""
    return close(observed, expected, 1e-5, scale=expected)


def same_loss(observed: float, expected: float) -> bool:
    return close(observed, expected, 2e-5, scale=expected)


class Batch(NamedTuple):
    target: Array  # (B, T)
    pad_id: int
    offset: int  # the decoder's input at position i was target[:, i + offset]
    logits: Array  # (B, L, V)


class Masses(NamedTuple):
    """What the smoothed target gives the right class, each wrong one, and the padding class."""

    label: float
    other: float
    pad: float


@dataclass(frozen=True)
class Spread:
    """ε is taken from the label, and each wrong class gets ε/divisor. The label and padding may get that too."""

    divisor: float
    to_label: bool
    to_pad: bool

    def __call__(self, epsilon: float) -> Masses:
        share = epsilon / self.divisor
        return Masses(1 - epsilon + (share if self.to_label else 0), share, share if self.to_pad else 0)


# Those that share out just ε.
SPREADS = (Spread(V, True, True), Spread(V - 1, True, False), Spread(V - 1, False, True), Spread(V - 2, False, False))


def log_softmax(logits: Array) -> Array:
    log_p: Array = logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
    return log_p


class Recipe(NamedTuple):
    """The steps of the loss. A deviation is these steps with one replaced."""

    spread: Callable[[float], Masses]
    is_divergence: bool  # Kullback–Leibler: cross-entropy less the target's entropy, with the same gradient
    reduce: Callable[[Array, Array], float]  # from the positions' losses, and which positions count
    epsilon: float
    shift: int = 1  # how far the label is ahead of the decoder's input
    log_p: Map = log_softmax
    counts: Callable[[Array, Array], Array] = lambda real_labels, real_inputs: real_labels


OPEN_CHOICES: dict[str, tuple[Any, ...]] = {
    "spread": SPREADS,
    "is_divergence": (False, True),
    "reduce": (
        lambda losses, counts: losses.sum() / counts.sum(),
        lambda losses, counts: losses.sum(),
        lambda losses, counts: losses.sum() / len(losses),
        lambda losses, counts: (losses.sum(1) / counts.sum(1)).mean(),
    ),
}


def recipes(**fixed: Any) -> Iterator[Recipe]:
    """With these steps, under every choice that is still open. The first gives the mean for a token."""
    choices = {step: ways for step, ways in OPEN_CHOICES.items() if step not in fixed}
    for chosen in product(*choices.values()):
        yield Recipe(**dict(zip(choices, chosen, strict=True)), **fixed)


def cross_entropy(batch: Batch, recipe: Recipe) -> float:
    """§5.4: −Σ q·log p, where q is the smoothed label and p is the softmax of the logits."""
    target, pad_id, offset, logits = batch
    ahead = offset + recipe.shift  # position i is scored on target[:, i + ahead], where there is such a column
    first, end = max(0, -ahead), min(logits.shape[1], target.shape[1] - ahead)
    labels = target[:, first + ahead : end + ahead]
    inputs = target.take(range(first + offset, end + offset), axis=1, mode="clip")

    masses = recipe.spread(recipe.epsilon)
    q = np.where(np.arange(V) == labels[..., None], masses.label, masses.other)
    if not masses.pad and masses.other:
        q[..., pad_id] = 0
    losses = -(q * recipe.log_p(logits[:, first:end])).sum(-1)
    if recipe.is_divergence:
        losses += (q * np.log(np.where(q > 0, q, 1))).sum(-1)
    counts = recipe.counts(labels != pad_id, inputs != pad_id)
    return float(recipe.reduce(losses * counts, counts))
