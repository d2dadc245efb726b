"""The two ends of a stack."""

from collections.abc import Callable
from dataclasses import dataclass, field

from attnspec.paper.oracle import Array
from attnspec.parts.attention import Attention
from attnspec.subject import Place


@dataclass
class Embedding:
    """The bottom of a stack: gain · E + table."""

    place: Place
    table_place: Place
    sums: list[Place]  # the lines that add something to the embeddings, or call the module that does
    gain: float | None  # None where there is no embedding to scale
    shift: tuple[Place, float] | None  # one number that is added to every feature; the table is without it
    table: Array  # (B, L, d_model)
    learned: bool
    turned: bool  # each position's embedding is rotated by its own angle
    feeds_stack: bool
    from_tokens: bool
    norm: Place | None
    dropped: bool | None  # None if the component has no dropout
    has_table: bool  # something is added to them
    loose: Place | None  # a table that is neither buffer nor parameter
    fixed_length: Callable[[], bool]
    behind: Callable[[Place, str], Place]
    behind_gain: Callable[[str], Place]
    attentions: list[Attention] = field(default_factory=list, repr=False)  # they may have positions of their own


@dataclass
class Logits:
    place: Place
    matrices: int  # how many different ones the embeddings and the pre-softmax map have
    scaled_at: Place | None
    values: Array
    last_place: Place
