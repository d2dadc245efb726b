from collections.abc import Callable, Iterator
from functools import wraps
from typing import TypeVar
from weakref import WeakKeyDictionary

from attnspec.rules import ANY_FAULT, Diagnosis
from attnspec.subject import Part, Place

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


def said(cause: str, place: Place, text: str, *unless: str) -> Diagnosis:
    """A diagnosis whose message begins with the component's name."""
    return Diagnosis(cause, f"{place.component} {text}", place, unless=frozenset(unless))


def echo(text: str) -> Callable[[Part], Iterator[Diagnosis]]:
    """For a clause on a whole, whose failure a fault in one of its stages would explain."""

    def why(part: Part) -> Iterator[Diagnosis]:
        yield said("unexplained", part.place, text, *ANY_FAULT)

    return why
