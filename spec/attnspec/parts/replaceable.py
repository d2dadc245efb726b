"""Trying a fault: the paper's value is put in the place of the code's, and the rest of the pass is run again."""

from collections.abc import Callable
from dataclasses import dataclass
from math import isfinite

from attnspec.paper.oracle import Array
from attnspec.result import Witness


def witness(change: str, moved: float) -> Witness | None:
    """`change` completes "With ...". There is no witness if the output is not finite, with the change or without."""
    if not isfinite(moved):
        return None
    return Witness(f"With {change}, the output moves by {moved:.2g} of its size.", moved)


@dataclass
class Replaceable:
    """A sequence in the recorded pass, as (B, L, d_model)."""

    value: Array
    moves_output: Callable[[Array], float]  # if this other value stands in its place

    def tried_as(self, other: Array, change: str) -> Witness | None:
        return witness(change, self.moves_output(other)) if other.shape == self.value.shape else None
