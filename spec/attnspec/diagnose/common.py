from collections.abc import Callable, Iterator
from functools import wraps
from typing import TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from attnspec.oracle import Array
from attnspec.rules import ANY_FAULT, Diagnosis
from attnspec.subject import Part, Place

# Parts run in their own float32, one stage at a time; rounding stays under 1e-5 and the least fault is over 1e-3.
TOLERANCE = 1e-4
P = TypeVar("P")


def remembered(question: Callable[[P], bool]) -> Callable[[P], bool]:
    """Several clauses ask the same of a part. The answers go when the part does."""
    answers: WeakKeyDictionary[P, bool] = WeakKeyDictionary()

    @wraps(question)
    def ask(part: P) -> bool:
        if part not in answers:
            answers[part] = question(part)
        return answers[part]

    return ask


def close(observed: Array | float, expected: Array | float, tolerance: float = TOLERANCE) -> bool:
    """Equal, relative to the largest expected number. NaN equals nothing."""
    observed, expected = np.asarray(observed), np.asarray(expected)
    if expected.ndim and observed.shape != expected.shape:
        return False
    return bool((np.abs(observed - expected) <= tolerance * np.abs(expected).max(initial=1e-3)).all())


def is_affine(function: Callable[[Array], Array], width: int) -> bool:
    a, b = np.random.default_rng(0).normal(scale=2, size=(2, width))
    return close(function(a) + function(b), function(a + b) + function(0 * a))


def said(cause: str, place: Place, text: str, *unless: str) -> Diagnosis:
    """A diagnosis whose message begins with the component's name."""
    return Diagnosis(cause, f"{place.component} {text}", place, unless=frozenset(unless))


def echo(text: str) -> Callable[[Part], Iterator[Diagnosis]]:
    """For a clause on a whole, whose failure a fault in one of its stages would explain."""

    def why(part: Part) -> Iterator[Diagnosis]:
        yield said("unexplained", part.place, text, *ANY_FAULT)

    return why
