"""The two ends of a stack."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from attnspec.paper import oracle
from attnspec.paper.oracle import Array
from attnspec.paper.tolerance import close
from attnspec.parts.attention import Attention
from attnspec.parts.replaceable import Replaceable
from attnspec.result import Witness
from attnspec.subject import Place

if TYPE_CHECKING:
    from attnspec.trace.origins import Formula

LATEST_FIRST_POSITION = 8  # some count positions from 1, or from just after the padding id


@dataclass
class Embedding:
    """The bottom of a stack, which gives gain · embeddings + shift + table."""

    place: Place  # where the embeddings are scaled
    gain: float | None  # None if it is learned, or if there are no embeddings to scale
    gain_at: Callable[[], Place]  # where the gain is computed
    gain_setting: Callable[[], str | None]  # the argument or config field that is taken for the gain
    shift: float
    table: Array  # (B, L, d_model)
    table_place: Place  # where the table is added, or should be
    sums: list[Place]  # each line that adds a table, or calls the module that does
    formula: "Formula"  # where each piece of a table of sinusoids is written
    has_table: bool
    learned: bool  # the table is
    rotated: bool  # the embeddings are, each by an angle that depends on its position
    plain_attribute: Place | None  # where the table is stored as neither buffer nor parameter
    norm: Place | None  # between the embeddings and the first layer
    dropped: bool | None  # whether dropout follows the sum; None if the component has no dropout
    feeds_stack: bool
    from_tokens: bool
    has_fixed_length: Callable[[], bool]  # the component runs at one length only
    attention_at: Callable[[], Place | None]  # the line that tells its stack's first attention which axis is the batch
    embedded: Array  # before the gain
    total: Replaceable  # all that it gives
    attentions: list[Attention] = field(default_factory=list, repr=False)

    @property
    def d_model(self) -> int:
        return int(self.table.shape[-1])

    @cached_property
    def table_varies(self) -> bool:
        return not close(self.table, np.broadcast_to(self.table[:1, :1], self.table.shape))

    @cached_property
    def papers_table(self) -> Array:
        """The paper's sinusoids, for every position that the table could hold."""
        return oracle.sinusoids(self.table.shape[1] + LATEST_FIRST_POSITION, self.d_model)

    def positions_in(self, encoding: Array) -> Array:
        """The rows of an encoding that the table stands for: 0, 1, 2 and so on, unless it starts later.

        Code for one fixed length may list its positions by hand, so there any distinct rows will do.
        """
        table = self.table[0]
        nearest: Array = np.abs(table[:, None] - encoding).max(-1).argmin(1)
        if (np.diff(nearest) == 1).all():
            return nearest
        are_distinct_rows = close(table, encoding[nearest]) and len(set(nearest)) == len(nearest)
        return nearest if are_distinct_rows and self.has_fixed_length() else np.arange(len(table))

    def with_papers_table(self) -> Witness | None:
        papers = self.papers_table[: self.table.shape[1]]
        return self.total.tried_as(self.total.value - self.table + papers, "the paper's sinusoids")

    def adds(self, encoding: Array) -> bool:
        """Whether every sample gets its positions from this encoding."""
        return close(self.table, np.broadcast_to(encoding[self.positions_in(encoding)], self.table.shape))


@dataclass
class Logits:
    place: Place  # of the map to the vocabulary
    matrices: int  # how many different ones the embeddings and that map have
    scaled_at: Place | None  # a multiplication by a constant, after the last layer
    values: Array  # what the model returns
    last_place: Place  # of a softmax, or else of the last step
