"""Causes in a rotation's table of angles: its frequencies and its precision."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from attnspec.causes.cause import Cause, Sign
from attnspec.causes.general import unexplained
from attnspec.causes.rotary_code import negated
from attnspec.causes.rotary_formula import TURNS
from attnspec.causes.rotary_signs import moving_query_and_key, turns_of_q_and_k
from attnspec.paper import oracle
from attnspec.paper.tolerance import close, rounded
from attnspec.parts.attention import Attention
from attnspec.parts.rotary import HalfPrecision, Turn

if TYPE_CHECKING:
    from attnspec.mending.code import Code, Edit

_LONG_SEQUENCE = 4096  # positions

rope_frequencies_equal = Cause(
    "rope-frequencies-equal",
    "fault",
    summary="Several pairs of features turn at the same frequency, as after a floor division in the exponent.",
    help="give pair i the frequency base ** (-2 * i / d_k), with a true division.",
    wrong="frequencies = base ** -(torch.arange(0, d_k, 2) // d_k)",
    right="frequencies = base ** -(torch.arange(0, d_k, 2) / d_k)",
    defect=True,
)


@rope_frequencies_equal.recogniser("rotary.frequencies")
def _has_equal_frequencies(attention: Attention) -> Iterator[Sign]:
    turn = turns_of_q_and_k(attention)[0]
    if turn.has_equal_frequencies:
        table = turn.table().places()
        says = f"turns several pairs equally fast: by {turn.listed_frequencies} a position."
        are_all_equal = close(turn.frequencies, turn.frequencies[0])
        yield Sign(table.floor or (None if are_all_equal else table.doubling) or table.power, says)


rope_frequencies_equal.deviation(
    "rotary", "turns every pair at the frequency 1", rotary_frequencies=lambda d_k, base: np.ones(d_k // 2)
)


@rope_frequencies_equal.mend
def _divide_without_rounding(code: Code) -> Iterator[Edit]:
    if code.is_operation(ast.FloorDiv):
        yield code.with_operator("//", "/")


rope_frequencies_grow = Cause(
    "rope-frequencies-grow",
    "fault",
    summary="The rotary frequencies grow from pair to pair, so no pair turns slowly enough to tell long distances.",
    help="invert the frequencies: pair i gets base ** (-2 * i / d_k).",
    wrong="frequencies = base ** (torch.arange(0, d_k, 2) / d_k)",
    right="frequencies = base ** -(torch.arange(0, d_k, 2) / d_k)",
    defect=True,
)


@rope_frequencies_grow.recogniser("rotary.frequencies", "rotary.distance")
def _has_growing_frequencies(attention: Attention) -> Iterator[Sign]:
    """Angles of many thousands are rounded so coarsely that the scores no longer depend on distance alone."""
    turn = turns_of_q_and_k(attention)[0]
    if turn.has_growing_frequencies and (attention.scores_depend_on_distance or close(turn.frequencies[0], 1)):
        says = f"has frequencies that grow. Less whole turns, they are {turn.listed_frequencies}."
        yield Sign(turn.table().places().power, says)


rope_frequencies_grow.deviation(
    "rotary",
    "turns pair i at the frequency base^(+2i/d_k)",
    rotary_frequencies=lambda d_k, base: 1 / oracle.rotary_frequencies(d_k, base),
)


@rope_frequencies_grow.mend
def _negate_the_exponent(code: Code) -> Iterator[Edit]:
    if code.is_operation(ast.Pow) or code.is_call("pow", "exp"):
        yield negated((code.sides or code.arguments)[-1])


rope_other_base = Cause(
    "rope-other-base",
    "variant",
    summary="A rotary function's frequencies fall as those of another base do than the one that it is handed.",
    help="to match the model that you port, give pair i the frequency base ** (-2 * i / d_k).",
    wrong="frequencies = base ** (-np.arange(d_k // 2) / d_k)",
    right="frequencies = base ** (-np.arange(0, d_k, 2) / d_k)",
)


def _with_base(pairing: str, base: float) -> tuple[str, dict[str, Any]]:
    steps = {"turn": TURNS[pairing], "rotary_frequencies": lambda d_k, _: oracle.rotary_frequencies(d_k, base)}
    return f"turns {pairing} with the base {float(f'{base:.3g}'):.0f}", steps


for pairing in TURNS:
    rope_other_base.family("rotary", partial(_with_base, pairing), low=2, high=1e10)


@unexplained.recogniser("rotary.distance")
def _has_uneven_angles(attention: Attention) -> Iterator[Sign]:
    if attention.turns_q_and_k_alike:
        says = "first differs at the rotation: its angles are no multiples of the position."
        yield Sign(
            turns_of_q_and_k(attention)[0].table().places().angles, says, experiment=moving_query_and_key(attention)
        )


def _half_precision_words(turn: Turn, half: HalfPrecision) -> str:
    angles = np.arange(_LONG_SEQUENCE)[:, None] * np.append(turn.frequencies, 1)
    error = np.abs(rounded(angles, half.dtype) - angles).max()
    return (
        f"holds its angles in {half.dtype}, which within {_LONG_SEQUENCE} positions moves one by {error:.2g} radians."
    )


rope_angles_half = Cause(
    "rope-angles-half",
    "fault",
    summary="The rotary positions or angles are computed in half precision, in which 256 and 257 may be one number.",
    help="compute positions and angles in float32, and cast only their sines and cosines.",
    wrong="angles = torch.outer(positions, frequencies).bfloat16()\ncos, sin = angles.cos(), angles.sin()\n",
    right="angles = torch.outer(positions, frequencies)\ncos, sin = angles.cos().bfloat16(), angles.sin().bfloat16()\n",
    defect=True,
)


@rope_angles_half.recogniser("rotary.precision")
def _rounds_its_angles(attention: Attention) -> Iterator[Sign]:
    turn = turns_of_q_and_k(attention)[0]
    if half := turn.table().rounded:
        yield Sign(half.place, _half_precision_words(turn, half))


@rope_angles_half.mend
def _keep_the_angles_in_float32(code: Code) -> Iterator[Edit]:
    casts = (part.renamed("float") for part in code.statement.parts() if part.is_call("half", "bfloat16"))
    types = (part for part in code.parts() if part.name in ("float16", "bfloat16") and part.parent.is_call())
    yield code.together([*casts, *(each.renamed("float32") for each in types if not each.is_called)])


rope_angles_follow_type = Cause(
    "rope-angles-follow-type",
    "hazard",
    summary="The rotary positions or angles take the model's type, so they are wrong in half precision.",
    help="compute positions and angles in float32, and cast only their sines and cosines.",
    wrong="positions = torch.arange(L, dtype=x.dtype)",
    right="positions = torch.arange(L, dtype=torch.float32)",
)


@rope_angles_follow_type.recogniser("rotary.precision")
def _rounds_its_angles_in_a_half_model(attention: Attention) -> Iterator[Sign]:
    turn = turns_of_q_and_k(attention)[0]
    if half := turn.table().rounded_in_a_half_model():
        yield Sign(half.place, f"is right in float32. Cast to half precision, it {_half_precision_words(turn, half)}")
