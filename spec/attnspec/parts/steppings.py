"""A model that is run a few tokens at a time, beside its whole pass."""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from typing import Literal

from attnspec.rules import NotApplicable
from attnspec.subject import Place

SAME = 1e-3  # two passes of different shapes through a whole model, relative to the size of the result

# steps: a prompt, then single tokens. chunks: several tokens in every call. generate: the code's own loop.
# again: a second sequence on the same instance. padded, generate padded: with padding on the left.
Way = Literal["steps", "chunks", "generate", "again", "padded", "generate padded"]

Symptom = Literal[
    "shared",  # it reads the values of another attention
    "stale",  # it reads values from before the sequence began
    "fed twice",  # it has been given a token again that it had kept
    "not kept",  # it lacks earlier tokens, and the code has nothing that would keep them
    "dropped",  # it lacks earlier tokens, since the code stores something else in their place
    "cut",  # it lacks earlier tokens, since a write or a slice takes them out
    "changed",  # keys or values are not those that were computed for their tokens
    "position",
    "future",
    "unmasked",  # it sees the future, since its caller passes no mask
    "top-left",
    "empty",  # it sees slots that hold no token yet
    "padding",
    "mask",  # it sees other tokens in any other way
    "nan",
]


@dataclass
class Departure:
    """How the first attention that computes something else than in the whole pass does so."""

    symptom: Symptom
    place: Place  # the line to edit
    position: int  # of the token for which it does
    sees: list[int]  # the positions of the keys that this token sees
    should_see: list[int]


@dataclass
class Stepping:
    place: Place
    way: Way
    how: str  # it was run, as the start of a sentence
    error: float  # of the first output that differs from the whole pass's, relative to its size; else 0
    departure: Callable[[], Departure | None] = lambda: None  # None if it cannot be read

    def only(self, *ways: Way) -> None:
        if self.way not in ways:
            raise NotApplicable

    @property
    def is_right(self) -> bool:
        return self.error < SAME

    @property
    def measured(self) -> str:
        if self.error == inf:
            return f"{self.how}, it raises or gives NaN."
        return f"{self.how}, its output differs from the whole pass's by {self.error:.2g} of its size."
