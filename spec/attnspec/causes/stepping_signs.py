"""The signs of a cached call, or a decoding loop, that departs from the whole pass."""

from attnspec.causes.cause import Sign
from attnspec.parts.steppings import Stepping, Symptom
from attnspec.result import Witness
from attnspec.subject import Place

CACHE_CLAUSES = ("cache.steps", "decoding.whole-pass")
LEFT_PADDING_CLAUSES = ("decoding.left-padding",)
# For `symptom_sign`, which fills in the fields.
WHAT_IT_SEES = "position {position} sees {sees}, and should see {should_see}"


def stepping_sign(stepping: Stepping, place: Place, says: str) -> Sign:
    moved = stepping.error if stepping.error < float("inf") else None
    return Sign(place, says, experiment=lambda: Witness(stepping.measured, moved))


def symptom_sign(stepping: Stepping, symptom: Symptom, says: str) -> Sign | None:
    """A sign, if the first attention that departs has this symptom. `says` may name the fields of a Departure."""
    departure = stepping.departure()
    if not departure or departure.symptom != symptom:
        return None
    return stepping_sign(stepping, departure.place, says.format(**vars(departure)))
