"""Causes in a window of keys around each query."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from attnspec.causes.causality import causal_sees_future
from attnspec.causes.cause import Cause, Sign
from attnspec.causes.grids import mask_sign
from attnspec.parts.attention import Attention

if TYPE_CHECKING:
    from attnspec.mending.code import Code, Edit


def _looking_ahead(attention: Attention, says: str) -> Sign:
    masking = attention.masking("open")
    return mask_sign(masking, np.tril(masking.sees), masking.places.built(), says)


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
        yield _looking_ahead(attention, f"has a window on both sides, so position i sees position i+{window.ahead}.")


@causal_sees_future.recogniser("mask.built-in")
def _has_a_window_that_ends_late(attention: Attention) -> Iterator[Sign]:
    window = attention.window
    if window and 0 < window.ahead < window.behind:
        yield _looking_ahead(attention, f"has a window that lets position i see position i+{window.ahead}.")


@window_two_sided.mend
def _look_back_only(code: Code) -> Iterator[Edit]:
    if code.comparison in ("<", "<=") and code.sides[0].is_call("abs"):
        distance = code.sides[0].arguments[0].term
        yield code.becomes(f"({distance} >= 0) & ({distance} {code.comparison} {code.sides[1]})")
