"""The deviations of a formula, and the oracle's steps under them.

A deviation gives NaN where it leaves the result open, as in a row that sees no key.
"""

from collections.abc import Iterable
from functools import partial, reduce

import numpy as np

from attnspec.causes import causes
from attnspec.causes.cause import Deviation, Family
from attnspec.paper import oracle
from attnspec.paper.oracle import PAPER, Array, Steps, Weights


def _without(names: tuple[str, ...], w: Weights) -> Weights:
    return w._replace(**{name: 0 * getattr(w, name) for name in names})


# What the paper leaves open. These have no cause, and are never reported.
CHOICES: list[tuple[str, Deviation | Family]] = [
    *(
        ("biases", Deviation(None, f"has no {', '.join(names)}", {"biases": partial(_without, names)}))
        for names in (("b_q", "b_k", "b_v", "b_o"), ("b_q", "b_k", "b_v"), ("b_o",))
    ),
    (
        "positions",
        Deviation(
            None, "scales the embeddings", {"add_positions": lambda x, pe: x * x.shape[2] ** 0.5 + pe(x.shape[1])}
        ),
    ),
    ("rotary", Deviation(None, "pairs the halves", {"turn": oracle.turn_halves})),
    ("rotary", Deviation(None, "turns neighbours backward", {"turn": lambda x, a: oracle.turn_neighbours(x, -a)})),
    ("rotary", Deviation(None, "turns the halves backward", {"turn": lambda x, a: oracle.turn_halves(x, -a)})),
    ("groups", Deviation(None, "tiles its groups", dict.fromkeys(("share_keys", "share_values"), oracle.tile_groups))),
]


def _declared(formulas: Iterable[str]) -> list[Deviation | Family]:
    everything = [pair for cause in causes().values() for pair in cause.deviations] + CHOICES
    return [found for wanted in formulas for formula, found in everything if formula == wanted]


def deviations(*formulas: str) -> tuple[Deviation, ...]:
    return tuple(found for found in _declared(formulas) if isinstance(found, Deviation))


def families(*formulas: str) -> tuple[Family, ...]:
    return tuple(found for found in _declared(formulas) if isinstance(found, Family))


def open_softmax(x: Array, axis: int = -1) -> Array:
    """A softmax that leaves the result open, as NaN, where every score is hidden."""
    return np.where(np.isneginf(x).all(axis, keepdims=True), np.nan, oracle.softmax(x, axis))


def applied(deviations: Iterable[Deviation]) -> Steps:
    """The paper's steps, with those of these deviations in their places."""
    start = PAPER._replace(softmax=open_softmax)
    return reduce(lambda steps, deviation: steps._replace(**deviation.steps), deviations, start)
