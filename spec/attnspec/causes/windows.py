"""Causes in a window of keys around each query."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from attnspec.causes.cause import Cause, Sign
from attnspec.causes.mask_signs import looking_ahead_sign
from attnspec.parts.attention import Attention

if TYPE_CHECKING:
    from attnspec.mending.code import Code, Edit


window_two_sided = Cause(
    "window-two-sided",
    "fault",
    summary="A decoder's window reaches as far into the future as into the past.",
    help="keep the past half of the window only.",
    wrong="may_see = (query_position - key_position).abs() < window",
    right="back = query_position - key_position\nmay_see = (back >= 0) & (back < window)\n",
    defect=True,
    explains=("causal-missing",),
)


@window_two_sided.recogniser("mask.causal", before=("causal-missing",))
def _sees_both_sides(attention: Attention) -> Iterator[Sign]:
    window = attention.window
    if window and window.ahead == window.behind > 0:
        yield looking_ahead_sign(
            attention, f"has a window on both sides, so position i sees position i+{window.ahead}."
        )


@window_two_sided.mend
def _look_back_only(code: Code) -> Iterator[Edit]:
    if code.comparison in ("<", "<=") and code.sides[0].is_call("abs"):
        distance = code.sides[0].arguments[0].term
        yield code.becomes(f"({distance} >= 0) & ({distance} {code.comparison} {code.sides[1]})")
