"""A mixture of experts. Every measurement keeps each token with the experts that it chose in the recorded pass."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

from attnspec.subject import Place


class Share(NamedTuple):
    """What one expert gives to one token's output."""

    weight: float
    score: tuple[int, int]  # the token and the expert whose score, if raised, raises that weight most
    network: object  # equal for the shares that the same matrices compute; None if that cannot be told
    called_at: Place


class Loss(NamedTuple):
    """Outputs of experts that never reach the sum."""

    place: Place
    rows: int


@dataclass
class Mixture:
    place: Place  # where the router chooses
    chosen: int  # experts for each token
    combined_at: Place  # where an expert's output joins the sum
    weighed_at: Place | None  # where it is multiplied by its weight; None if it never is
    normalised_at: Place  # the last step that computes the weights
    by_other_tokens: Callable[[], tuple[Place, float]]  # where they first move a token's values, and how far its output
    router_gradient: Callable[[], float | None]  # relative to the output; None if the router is not meant to learn so
    shares: Callable[[], list[Share]]  # none if the weights are applied inside the experts
    losses: Callable[[], list[Loss]]

    @property
    def doubled_weights(self) -> int:
        """How many outputs get a weight that another output has too."""
        return len(self.shares()) - len({share.score for share in self.shares()})

    @property
    def strays(self) -> list[Share]:
        """Each network must go with one of the router's columns. These are the shares that show otherwise."""
        kinds = {(share.network, share.score[1]): share for share in self.shares() if share.network}.values()
        pairs = combinations(kinds, 2)
        return [b for a, b in pairs if (a.network == b.network) != (a.score[1] == b.score[1])]
