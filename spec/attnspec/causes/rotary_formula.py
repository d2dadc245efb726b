"""Causes in the formula that turns a pair of features."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from attnspec.causes.cause import Cause, Sign
from attnspec.causes.rotary_code import do_as_for_the_queries, negated
from attnspec.causes.rotary_signs import moving_query_and_key, turns_of_q_and_k
from attnspec.paper import oracle
from attnspec.paper.oracle import Array
from attnspec.paper.tolerance import close
from attnspec.parts.attention import Attention
from attnspec.parts.rotary import Turn

if TYPE_CHECKING:
    from attnspec.mending.code import Code, Edit

ROTATION_CLAUSES = ("rotary.distance", "rotary.lengths")

Rotate = Callable[[Array, Array], Array]
TURNS: dict[str, Rotate] = {"neighbours": oracle.turn_neighbours, "halves": oracle.turn_halves}
# For each pairing, the angle of each column.
_SPREAD_OVER_COLUMNS = {"neighbours": partial(np.repeat, repeats=2, axis=-1), "halves": partial(np.tile, reps=2)}


def _partners(turn: Rotate, x: Array) -> Array:
    """The features that the sines multiply. They are x after a quarter turn, which takes (a, b) to (−b, a)."""
    return turn(x, np.array(np.pi / 2))


def _with_table(turn: Rotate, table: Callable[[Array], Array], x: Array, angles: Array) -> Array:
    turned: Array = x * np.cos(table(angles)) + _partners(turn, x) * np.sin(table(angles))
    return turned


rope_pairs = Cause(
    "rope-pairs",
    "fault",
    summary="The table of angles and the rotation disagree on which two features form a pair.",
    help="give a pair one angle: `cat([a, a])` goes with halves, `repeat_interleave(2)` with neighbours.",
    wrong="angles = angles.repeat_interleave(2, dim=-1)\nq = q * angles.cos() + rotate_half(q) * angles.sin()\n",
    right="angles = torch.cat([angles, angles], dim=-1)\nq = q * angles.cos() + rotate_half(q) * angles.sin()\n",
    defect=True,
)


@rope_pairs.recogniser(*ROTATION_CLAUSES)
def _pairs_features_wrongly(attention: Attention) -> Sign | None:
    turn = next((turn for turn in turns_of_q_and_k(attention) if not turn.keeps_lengths), None)
    sign = _wrong_pair_sign(turn) if turn else None
    return replace(sign, experiment=moving_query_and_key(attention)) if sign else None


def _wrong_pair_sign(turn: Turn) -> Sign | None:
    if not turn.stays_in_its_head:
        return Sign(turn.places.call, "pairs features that the split puts in different heads.")
    for i, j in turn.partners.items():
        if turn.partners.get(j, i) != i:
            says = f"turns feature {i} towards feature {j}, and that one towards feature {turn.partners[j]}."
            return Sign(turn.places.swap or turn.places.sum, says)
    return _two_angles_sign(turn) if turn.gives_each_feature_an_angle else None


def _two_angles_sign(turn: Turn) -> Sign | None:
    """The sign for the first pair whose two features are turned by different angles."""
    places, cosines = turn.places, turn.matrices.diagonal(axis1=1, axis2=2)
    for i, j in turn.partners.items():
        if not close(cosines[:, i], cosines[:, j], 1e-2):
            first, second = np.arccos(cosines[1, [i, j]].clip(-1, 1))
            says = f"pairs features {i} and {j}, and turns one by {first:.3g} and the other by {second:.3g} a position."
            place = turn.table().places().doubling or places.swap or places.sum
            if places.swap and places.swap != place:
                says += f" They are paired at {places.swap.cited}."
            return Sign(place, says)
    return None


for pairing, other in (("neighbours", "halves"), ("halves", "neighbours")):
    says = f"turns {pairing} by a table that is laid out for {other}"
    rope_pairs.deviation("rotary", says, turn=partial(_with_table, TURNS[pairing], _SPREAD_OVER_COLUMNS[other]))


@rope_pairs.mend
def _double_the_table_the_other_way(code: Code) -> Iterator[Edit]:
    halves = code.arguments[0].elements if code.is_call("cat", "concat") else []
    if code.is_call("repeat_interleave"):
        table = code.arguments[0]
        in_halves = f"({table}, {table})" if table.is_variable else f"[{table}] * 2"
        yield code.becomes(f"{code.spelt('torch.cat')}({in_halves}, dim=-1)")
    elif code.is_call("repeat"):
        yield code.called_as("repeat_interleave(2, dim=-1)")
    elif len(halves) == 2 and str(halves[0]) == str(halves[1]):
        yield code.becomes(f"{halves[0].operand}.repeat_interleave(2, dim=-1)")


rope_sign = Cause(
    "rope-sign",
    "fault",
    summary="The rotation has lost a sign, so it stretches a pair of features and does not turn it.",
    help="exactly one of a pair's two sines takes a minus: (a, b) becomes (a·cos − b·sin, a·sin + b·cos).",
    wrong="partner = torch.cat([second, first], dim=-1)",
    right="partner = torch.cat([-second, first], dim=-1)",
    defect=True,
)


@rope_sign.recogniser(*ROTATION_CLAUSES)
def _has_lost_a_sign(attention: Attention) -> Iterator[Sign]:
    for turn in turns_of_q_and_k(attention):
        if turn.has_lost_a_sign:
            says = "gives both sines of its rotation the same sign."
            yield Sign(turn.places.swap or turn.places.sum, says, experiment=moving_query_and_key(attention))


def _with_one_sign(turn: Rotate, table: Callable[[Array], Array], sign: int, x: Array, angles: Array) -> Array:
    """A rotation in which both features of a pair take their partner's term with this sign."""
    unsigned = _partners(turn, x) * _partners(turn, np.ones_like(x))
    stretched: Array = x * np.cos(table(angles)) + sign * unsigned * np.sin(table(angles))
    return stretched


for pairing in TURNS:
    for sign, verb in ((1, "adds"), (-1, "subtracts")):
        says = f"{verb} the sine's term in both {pairing}"
        rope_sign.deviation(
            "rotary", says, turn=partial(_with_one_sign, TURNS[pairing], _SPREAD_OVER_COLUMNS[pairing], sign)
        )


@rope_sign.mend
def _subtract_one_partner(code: Code) -> Iterator[Edit]:
    if code.is_operation(ast.Add, ast.Sub):
        yield code.with_operator("+", "-") if code.is_operation(ast.Add) else code.with_operator("-", "+")
    elif code.is_call("cat", "concat", "stack") and len(partners := code.arguments[0].elements) == 2:
        yield negated(partners[1] if partners[0].is_negation else partners[0])


rope_formula = Cause(
    "rope-formula",
    "fault",
    summary="What positions do to Q or K is no rotation, as when a cosine stands for a sine, or a feature is "
    "overwritten before its partner has read it.",
    help="compute both new features from both old ones: (a, b) becomes (a·cos − b·sin, a·sin + b·cos).",
    wrong="a = a * cos - b * sin\nb = a * sin + b * cos\n",
    right="a, b = a * cos - b * sin, a * sin + b * cos",
    defect=True,
)


@rope_formula.recogniser(*ROTATION_CLAUSES)
def _changes_lengths(attention: Attention) -> Iterator[Sign]:
    for turn in [turn for turn in turns_of_q_and_k(attention) if not turn.keeps_lengths][:1]:
        lengths = f"{turn.lengths.min():.2g} and {turn.lengths.max():.2g}"
        says = f"does not rotate: its position makes a vector between {lengths} times as long."
        yield Sign(turn.places.sum, says, experiment=moving_query_and_key(attention))


@rope_formula.mend
def _take_sines_too(code: Code) -> Iterator[Edit]:
    waves = [part for part in code.in_file() if part.is_call("sin", "cos")]
    if len(waves) == 2 and waves[1].is_call(waves[0].name):
        yield waves[1].renamed("sin") if waves[1].is_call("cos") else waves[0].renamed("cos")


rope_qk_differ = Cause(
    "rope-qk-differ",
    "fault",
    summary="Q and K are turned by different angles, in different directions or in different pairs.",
    help="turn the queries and the keys with the same function and the same table.",
    wrong="q, k = rotate(q, cos, sin), rotate(k, sin, cos)",
    right="q, k = rotate(q, cos, sin), rotate(k, cos, sin)",
    defect=True,
)


@rope_qk_differ.recogniser("rotary.distance")
def _turns_them_differently(attention: Attention) -> Iterator[Sign]:
    q, k, _ = (projection.turn for projection in attention.projections)
    if q and k and not attention.turns_q_and_k_alike:
        place = k.places.sum if k.places.call == q.places.call and k.places.sum != q.places.sum else k.places.call
        yield Sign(place, "turns K in another way than Q.", experiment=moving_query_and_key(attention))


rope_qk_differ.mend(do_as_for_the_queries)
