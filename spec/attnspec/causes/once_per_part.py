"""Work out a thing about a part once, however many recognisers ask for it."""

from collections.abc import Callable
from functools import wraps
from typing import TypeVar
from weakref import WeakKeyDictionary

P = TypeVar("P")
T = TypeVar("T")


def once_per_part(question: Callable[[P], T]) -> Callable[[P], T]:
    """Remember the answer for each part, until the part is freed.

    An answer must not refer to its part, or the part would never be freed.
    """
    answers: WeakKeyDictionary[P, T] = WeakKeyDictionary()

    @wraps(question)
    def ask(part: P) -> T:
        if part not in answers:
            answers[part] = question(part)
        return answers[part]

    return ask
