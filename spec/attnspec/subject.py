"""What a clause sees of an implementation: its parts, each of one kind.

A clause names the kind that it judges as its parameter, and runs once for every such part.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol

from attnspec.loader.sources import place
from attnspec.result import Component, Options, Picture, ShapeTable

# Observed in torch code; see attnspec.parts.
TORCH_KINDS = (
    *("attention", "rotary", "feed_forward", "norm", "layer", "stack", "embedding", "logits"),
    *("dependence", "model", "run", "mask_builder", "resizable", "patches", "mixture", "stepping"),
)
# Measured in a real run; see attnspec.watch.
WATCHED_KINDS = ("batch", "labels", "updates", "sentence", "script")
KINDS = (
    *TORCH_KINDS,
    *WATCHED_KINDS,
    "requirement",  # see attnspec.parts.required
    # Plain functions on arrays; see attnspec.porting.
    *("function", "kernel"),
    # See attnspec.loops and attnspec.gateway.
    *("library", "schedule", "loss", "cache", "search", "learner", "config", "client"),
)


class Span(NamedTuple):
    """The extent of an expression, as `ast` counts it: lines from 1, and columns from 0 in UTF-8 bytes."""

    line: int
    column: int
    end_line: int
    end_column: int  # just past the end


@dataclass(frozen=True)
class Place:
    """Where to mend something: a class or function, and a line as Python's tracebacks would give it.

    Two places on one line are equal, whatever their spans.
    """

    component: str
    file: str | None = None
    line: int | None = None
    span: Span | None = field(default=None, compare=False, repr=False)

    @staticmethod
    def of(function: Callable[..., Any], role: str) -> "Place":
        """Where a function, class or other callable is defined. One without a name of its own goes by its role."""
        function = inspect.unwrap(function)
        if isinstance(function, partial):
            return Place.of(function.func, role)
        name = getattr(function, "__name__", type(function).__name__)
        name = name if name.isidentifier() else role
        body = function.__init__ if inspect.isclass(function) else getattr(function, "forward", function)
        code = getattr(body, "__code__", None) or getattr(type(function).__call__, "__code__", None)
        return Place(name, code.co_filename, code.co_firstlineno) if code else Place(name)

    @property
    def cited(self) -> str:
        """For a sentence: the file and line, or a notebook's cell and line."""
        return place(self.file, self.line) if self.file and self.line else self.component


class Part(Protocol):
    @property
    def place(self) -> Place:
        """Where a finding goes when nothing more exact is known."""


@dataclass
class Subject:
    components: list[Component] = field(default_factory=list)
    parts: list[tuple[str, Part]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    shapes: list[ShapeTable] = field(default_factory=list)
    pictures: list[Picture] = field(default_factory=list)
    flagged: list[tuple[Part, str]] = field(
        default_factory=list
    )  # the parts that were seen under a flag, and that flag

    def flag_of(self, part: Part) -> str | None:
        return next((flag for other, flag in self.flagged if other is part), None)

    def of(self, kind: str) -> list[Part]:
        return [part for its_kind, part in self.parts if its_kind == kind]


ChoiceKind = Literal["constructor", "argument", "inputs", "layout", "mask"]


@dataclass
class Rival:
    """An offer that differs from another in one guess at how the code is built or called."""

    offer: "Offer"
    kind: ChoiceKind
    component: str
    taken: str  # its own value for that guess, in words
    left: str  # the other's
    adopt: Callable[[], None]  # makes it the reading that counts


class Offer(ABC):
    """Something that an adapter file holds out to be checked. Any such value at its top level counts."""

    @abstractmethod
    def subject(self, options: Options) -> Subject:
        """The components to list in the report and the parts to judge."""

    def rivals(self, kinds: set[ChoiceKind]) -> Iterator[Rival]:
        """An adapter has none, since nothing in it is guessed."""
        return iter(())


def joined(subjects: Iterable[Subject]) -> Subject:
    whole = Subject()
    for subject in subjects:
        for name, items in vars(subject).items():
            getattr(whole, name).extend(items)
    return whole
