"""A kind of part that the user requires, and the parts of each kind that were seen to run."""

from dataclasses import dataclass

from attnspec.result import Presence
from attnspec.subject import Place

# Each kind that can be required, with what counts as one.
REQUIRABLE = {
    "model": "a component that embeds tokens and attends to them",
    "stack": "two or more layers in a row",
    "layer": "an attention with a feed-forward network after it",
    "attention": "an attention",
    "multi-head": "an attention with projections and more than one head",
    "cross-attention": "an attention from one sequence to another",
    "feed-forward": "a feed-forward network",
    "norm": "a norm",
    "embedding": "an embedding of tokens",
    "positions": "an encoding of positions",
}


@dataclass(frozen=True)
class Loan:
    """Mathematics that ready-made code does for the user."""

    place: Place  # the user's line that calls it
    lender: str


@dataclass(frozen=True)
class Sighting:
    """One part that ran."""

    kind: str
    place: Place
    loan: Loan | None = None


@dataclass
class Requirement:
    kind: str
    by_hand: bool
    sightings: list[Sighting]  # of every kind
    unseen: list[str]  # the components that did not run to their end, and so may hold anything

    @property
    def place(self) -> Place:
        return Place("the required parts")

    @property
    def found(self) -> list[Sighting]:
        return [sighting for sighting in self.sightings if sighting.kind == self.kind]

    @property
    def loans(self) -> list[Loan]:
        """Those that the requirement forbids."""
        return list(dict.fromkeys(sighting.loan for sighting in self.found if sighting.loan and self.by_hand))

    @property
    def presence(self) -> Presence:
        if any(not (self.by_hand and sighting.loan) for sighting in self.found):
            return "present"
        if self.unseen:
            return "not checked"
        return "borrowed" if self.found else "missing"
