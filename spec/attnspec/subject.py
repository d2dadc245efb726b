"""What a clause sees of an implementation: its parts, each of one kind.

A clause names the kind that it judges as its parameter, and runs once for every such part.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

from attnspec.loader.sources import place
from attnspec.result import Component, Options, Picture, ShapeTable

# Observed in torch code; see attnspec.parts.
TORCH_KINDS = (
    *("attention", "feed_forward", "norm", "layer", "stack", "embedding", "logits"),
    *("dependence", "model", "run", "mask_builder", "resizable"),
)
KINDS = (
    *TORCH_KINDS,
    # Plain functions on arrays; see attnspec.porting.
    *("function", "kernel"),
    # See attnspec.loops and attnspec.gateway.
    *("library", "schedule", "loss", "cache", "search", "learner", "config", "client"),
)


@dataclass(frozen=True)
class Place:
    """Where to mend something: a class or function, and a line as Python's tracebacks would give it."""

    component: str
    file: str | None = None
    line: int | None = None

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


class Offer(ABC):
    """Something that an adapter file holds out to be checked. Any such value at its top level counts."""

    @abstractmethod
    def subject(self, options: Options) -> Subject:
        """The components to list in the report and the parts to judge."""


def joined(subjects: Iterable[Subject]) -> Subject:
    whole = Subject()
    for subject in subjects:
        for name, items in vars(subject).items():
            getattr(whole, name).extend(items)
    return whole
