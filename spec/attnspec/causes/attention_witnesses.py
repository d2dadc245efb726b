"""The experiments that an attention's faults must survive, and what each says of its result."""

from collections.abc import Callable
from math import isfinite

from attnspec.paper.oracle import Array
from attnspec.paper.tolerance import ROUNDING
from attnspec.parts.attention import Attention, Step
from attnspec.parts.masks import Masking
from attnspec.result import Witness

Experiment = Callable[[], Witness | None]  # None if nothing could be measured, and then the fault stands

_WITH_PAPERS_STEP: dict[Step, str] = {
    "inputs": "With the right sequences",
    "Q": "With Q as its map gives it",
    "K": "With K as its map gives it",
    "V": "With V as its map gives it",
    "scores": "With the paper's scores",
    "bias": "With nothing added",
    "softmax": "With a softmax over the keys",
    "weights": "With the softmax's own weights",
}


def with_papers_step(attention: Attention, step: Step) -> Experiment:
    def experiment() -> Witness | None:
        moved = attention.moved_by(step)
        return _witness(f"{_WITH_PAPERS_STEP[step]}, its output moves by {moved:.2g} of its size.", moved)

    return experiment


def in_another_order(attention: Attention) -> Experiment:
    """The experiment for rows of Q, K or V that are at the wrong position or in the wrong sample.

    That is harmless only if a later step puts them back, and no mask is applied to them in between.
    """

    def experiment() -> Witness | None:
        moved = attention.moved_by("order")
        if moved <= ROUNDING and attention.given_maskings and not attention.masking("masked").given.all():
            return None
        return _witness(
            f"Shuffling a sample and replacing the others changes its outputs by {moved:.2g} of their size.", moved
        )

    return experiment


def changing_keys(masking: Masking, may_see: Array) -> Experiment:
    """The experiment for a mask: change the keys that a query must not see, or else those that it wrongly does not."""

    def experiment() -> Witness | None:
        is_real = masking.real[:, None, :, None]
        missed = may_see & ~masking.sees & is_real
        moved = masking.moved_by(~may_see & (masking.sees | masking.hidden) & is_real)
        if moved <= ROUNDING and missed.any():
            moved = masking.moved_by(missed)
            return Witness(f"Changing a key that a real query should see moves its head by {moved:.2g} of its size.")
        return _witness(
            f"Changing a key that a real query must not see moves its head by {moved:.2g} of its size.", moved
        )

    return experiment


def _witness(text: str, moved: float) -> Witness | None:
    return Witness(text, moved) if isfinite(moved) else None
