"""What the causes about masks share: how the keys that a query sees differ from those that it should see."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from attnspec.causes.attention_witnesses import changing_keys
from attnspec.causes.cause import ANY_FAULT, Sign
from attnspec.paper.masks import other_triangle
from attnspec.paper.oracle import Array, causal
from attnspec.parts.attention import Attention
from attnspec.parts.masks import MaskBuilder, Masking, MaskLostAt
from attnspec.result import Picture
from attnspec.subject import Place

TRIANGLE_CLAUSES = ("mask.built-in", "mask.given", "mask.builder")
# These do less harm while another fault keeps the mask from working, so mending that fault makes them worse.
FAULTS_THAT_HIDE_WRONG_KEYS = (
    "mask-inverted",
    "masks-swapped",
    "mask-wrong-sample",
    "causal-flipped",
    "cross-attention-mask",
    "padding-id-wrong",
)


def pictured(expected: Array, observed: Array) -> Picture:
    """A picture of who sees whom, for the first head and sample in which the two differ."""
    expected, observed = (grid.reshape(-1, *grid.shape[-2:]) for grid in np.broadcast_arrays(expected, observed))
    first = int((expected != observed).any((1, 2)).argmax())
    grids = (grid[first, :12, :12].astype(float).tolist() for grid in (expected, observed))
    return Picture("who sees whom", "mask", *grids)


def mask_sign(masking: Masking, may_see: Array, place: Place, says: str, unless: tuple[str, ...] = ()) -> Sign:
    """The sign for an attention that sees other keys than it may."""
    return Sign(place, says, pictured(may_see, masking.sees), unless, changing_keys(masking, may_see))


def own_mask_sign(attention: Attention, place: Place, says: str) -> Sign:
    """The sign for what an attention hides when its caller hides nothing."""
    sees = attention.own_mask
    should_see_all = attention.reads_source or (attention.role == "alone" and not sees.any())
    expected = np.ones_like(sees) if should_see_all else np.tril(np.ones_like(sees))
    return mask_sign(attention.masking("open"), expected, place, says)


def looking_ahead_sign(attention: Attention, says: str) -> Sign:
    masking = attention.masking("open")
    return mask_sign(masking, np.tril(masking.sees), masking.places.built(), says)


def builder_sign(builder: MaskBuilder, says: str) -> Sign:
    """The sign for a mask builder. If it calls other builders the mistake may be theirs, so any fault explains it."""
    is_for_padding = (builder.allows[0] == builder.allows[0, 0, 0]).all() and not builder.has_triangle
    expected = builder.keep[:, None, :] if is_for_padding else causal(builder.keep.shape[1])
    return Sign(builder.place, says, pictured(expected, builder.allows), ANY_FAULT if builder.composite else ())


class Breach:
    """The first scenario in which a real query sees other keys than the caller allows."""

    def __init__(self, attention: Attention) -> None:
        self.attention = attention
        self.masking = next(m for m in attention.given_maskings if (m.sees != attention.should_see(m)).any())
        sees, self.expected = self.masking.sees, attention.should_see(self.masking)
        self.shows_future = bool((sees & ~self.expected)[0].any())  # sample 0 has no padding
        self.shows_too_much = bool((sees & ~self.expected).any())
        self.hides_too_much = bool((self.expected & ~sees).any())
        self.mask_has_no_effect = bool((sees == attention.own_mask).all() or (self.shows_future and sees[0].all()))

    @cached_property
    def loss(self) -> MaskLostAt:
        """Where the mask that would have hidden those keys is lost."""
        return self.masking.places.lost("causal" if self.shows_future and self.attention.role != "alone" else "padding")

    def sign(self, place: Place, says: str, unless: tuple[str, ...] = ()) -> Sign:
        return mask_sign(self.masking, self.expected, place, says, unless)


def wrong_triangle_signs(part: Attention | MaskBuilder, kind: str, says: str) -> Iterator[Sign]:
    """A sign if the grid that breaks a rule is this kind of triangle. `says` may hold `{ahead}`."""
    if isinstance(part, MaskBuilder):
        if (found := other_triangle(part.allows[0])) and found.kind == kind:
            yield builder_sign(part, says.format(ahead=found.ahead))
    elif found := other_triangle(part.own_mask):
        if found.kind == kind:
            yield own_mask_sign(part, part.masking("open").places.built(), says.format(ahead=found.ahead))
    elif any((masking.sees != part.should_see(masking)).any() for masking in part.given_maskings):
        breach = Breach(part)
        places = breach.masking.places
        if (found := other_triangle(breach.masking.sees[0, 0])) and found.kind == kind:
            place = places.applied if part.role == "alone" else places.built()
            yield breach.sign(place, says.format(ahead=found.ahead))
