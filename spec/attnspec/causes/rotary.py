"""Rotary positions (Su et al. 2021)."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from itertools import permutations
from typing import TYPE_CHECKING

import numpy as np

from attnspec.causes.attention_witnesses import Experiment, with_papers_step
from attnspec.causes.cause import Cause, Sign
from attnspec.causes.general import unexplained
from attnspec.causes.positions import TABLE_CLAUSES, table_sign
from attnspec.paper.tolerance import close, rounded
from attnspec.parts.attention import Attention
from attnspec.parts.embeddings import Embedding
from attnspec.parts.rotary import HalfPrecision, Turn
from attnspec.result import Witness

if TYPE_CHECKING:
    from attnspec.mending.code import Code, Edit

ROTATION_CLAUSES = ("rotary.distance", "rotary.lengths")
_LONG = 4096  # positions


_COUNTERPARTS = {
    "q": "k",
    "k": "q",
    "xq": "xk",
    "xk": "xq",
    "query": "key",
    "key": "query",
    "queries": "keys",
    "keys": "queries",
}


def _mirrored(text: str) -> str:
    """The text with the names of Q for those of K, and the other way round: `k_rot` for `q_rot`."""

    def other(word: re.Match[str]) -> str:
        found = _COUNTERPARTS.get(word[0].lower(), word[0])
        return found.upper() if word[0].isupper() else found

    return re.sub("[A-Za-z]+", other, text)


def do_as_for_the_queries(code: Code) -> Iterator[Edit]:
    """Rewrite the step that K takes to be like the one that Q takes just before it."""
    if code.is_call():
        earlier = [part for part in code.in_function() if part.is_call(code.name) and part.precedes(code)]
    else:
        value = code.value_of(_mirrored(code.target))
        earlier = [value] if value and code.parent == code.statement and _mirrored(str(value)) != str(value) else []
    yield from (code.becomes(_mirrored(str(each))) for each in earlier[-1:])


def _negated(code: Code) -> Edit:
    return code.becomes(code.parts()[1] if code.is_negation else f"-{code.term}")


pe_rotary = Cause(
    "pe-rotary",
    "variant",
    summary="Positions rotate the queries and the keys.",
    help="to match the paper, add sinusoids to the embeddings instead.",
    wrong="q, k = rotate(q, angles), rotate(k, angles)",
    right="x = embedded + self.pe[:L]",
)


@pe_rotary.recogniser("heads.projections", before=("projection-missing",), alongside=True)
def _turns_q_and_k(attention: Attention) -> Iterator[Sign]:
    for p in [p for p in attention.projections if p.turn][:1]:
        yield Sign(p.places.change, "turns its queries and keys by their positions.")


@pe_rotary.recogniser(*TABLE_CLAUSES, before=("embedding-scale-wrong",))
def _rotates_embeddings(embedding: Embedding) -> Sign | None:
    if embedding.rotated:
        return table_sign(embedding, embedding.place, "turns its embeddings, not its queries and keys, by position.")
    return None


def _turns(attention: Attention) -> list[Turn]:
    return [p.turn for p in attention.projections[:2] if p.turn]


def _moving_both(attention: Attention) -> Experiment:
    scores = attention.scores_by_position
    moved = float(np.abs(scores[..., 1:, 1:] - scores[..., :-1, :-1]).max() / np.abs(scores).max())
    text = f"Moving a query and a key on by one position changes their score by {moved:.2g} of the largest."
    return lambda: Witness(text, moved)


rope_axis = Cause(
    "rope-axis",
    "fault",
    summary="The rotary angle is taken along the heads or the batch, not along the positions.",
    help="make the rotation and its input agree on which axis holds the positions.",
    wrong="q = rotate(q.view(B, L, h, d_k))  # rotate takes (B, h, L, d_k)",
    right="q = rotate(q.view(B, L, h, d_k).transpose(1, 2))",
    defect=True,
    explains=("pe-not-added",),
)


@rope_axis.recogniser("rotary.position")
def _turns_along_another_axis(attention: Attention) -> Sign:
    turn = next(turn for turn in _turns(attention) if turn.along != "positions")
    says = f"takes the angle of its rotation along the {turn.along}, so all positions of a sequence get the same one."
    moved = np.abs(np.diff(turn.vectors, axis=3)).max() / np.abs(turn.vectors).max()
    witness = Witness(f"From one position to the next, the same vector is turned by {moved:.2g} of its size.")
    return Sign(turn.places.call, says, experiment=lambda: witness)


@rope_axis.mend
def _turn_on_the_other_side_of_the_transposition(code: Code) -> Iterator[Edit]:
    calls = [part for part in code.in_function() if part.is_call() and str(part.callee) == str(code.callee)]
    yield code.together(map(_with_the_transposition_moved, calls))


def _with_the_transposition_moved(call: Code) -> Edit:
    inner, outer = next(iter(call.arguments), call), call.parent.parent
    if outer.is_call("transpose", "permute") and outer.arguments[0] == call:
        step = str(outer).removeprefix(str(call))
        return outer.becomes(str(call).replace(f"({inner}", f"({inner}{step}", 1))
    if inner != call and inner.is_call("transpose", "permute"):
        return inner.becomes(inner.arguments[0]) + call.followed_by(str(inner).removeprefix(inner.arguments[0].operand))
    return ()


rope_one_sided = Cause(
    "rope-one-sided",
    "fault",
    summary="Positions turn only one of Q and K, so a score depends on where a token stands and not on a distance.",
    help="turn the queries and the keys alike.",
    wrong="q = rotate(q, angles)",
    right="q, k = rotate(q, angles), rotate(k, angles)",
    defect=True,
)


@rope_one_sided.recogniser("rotary.distance", alongside=True)
def _turns_only_one(attention: Attention) -> Iterator[Sign]:
    for turned, other in permutations(attention.projections[:2]):
        if turned.turn and not other.turn:
            and_v = " and V" if attention.projections[2].turn else ""
            says = f"turns {turned.name}{and_v} by position, and not {other.name}."
            yield Sign(turned.turn.places.beside(), says, experiment=_moving_both(attention))


@rope_one_sided.mend
def _turn_the_other_too(code: Code) -> Iterator[Edit]:
    if code.is_call() and code.arguments and code.parent != code.statement:
        uses = code.uses_of(_mirrored(str(code.arguments[0])))
        yield from [use.becomes(_mirrored(str(code))) for use in uses if code.statement.span <= use.span][:1]
    if isinstance(code.statement.node, ast.Assign):
        yield code.with_line_after(_mirrored(str(code.statement)))


rope_on_values = Cause(
    "rope-on-values",
    "fault",
    summary="Positions turn V.",
    help="turn the queries and the keys, and leave the values as they are.",
    wrong="q, k, v = rotate(q, angles), rotate(k, angles), rotate(v, angles)",
    right="q, k = rotate(q, angles), rotate(k, angles)",
    published="RoFormer's `rotary_value`",
)


@rope_on_values.recogniser("rotary.values")
def _turns_v(attention: Attention) -> Iterator[Sign]:
    if turn := attention.projections[2].turn:
        experiment = with_papers_step(attention, "V")
        # If V is turned in the place of Q or K, that is one mistake.
        yield Sign(turn.places.call, "turns V by position.", unless=("rope-one-sided",), experiment=experiment)


@rope_on_values.mend
def _leave_the_values_alone(code: Code) -> Iterator[Edit]:
    if code.is_call() and code.arguments:
        has_no_other_effect = str(code.statement) == f"{code.arguments[0]} = {code}"
        yield code.removed() if has_no_other_effect else code.becomes(code.arguments[0])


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
def _pairs_features_wrongly(attention: Attention) -> Iterator[Sign]:
    turn, moving = next((t for t in _turns(attention) if not t.keeps_lengths), None), _moving_both(attention)
    if not turn:
        return
    places, matrices = turn.places, turn.matrices
    if not turn.stays_in_its_head:
        yield Sign(places.call, "pairs features that the split puts in different heads.", experiment=moving)
    elif strays := [(i, j) for i, j in turn.partners.items() if turn.partners.get(j, i) != i]:
        i, j = strays[0]
        says = f"turns feature {i} towards feature {j}, and that one towards feature {turn.partners[j]}."
        yield Sign(places.swap or places.sum, says, experiment=moving)
    elif turn.gives_each_feature_an_angle:
        cosines = matrices.diagonal(axis1=1, axis2=2)
        for i, j in [(i, j) for i, j in turn.partners.items() if not close(cosines[:, i], cosines[:, j], 1e-2)][:1]:
            first, second = np.arccos(cosines[1, [i, j]].clip(-1, 1))
            says = f"pairs features {i} and {j}, and turns one by {first:.3g} and the other by {second:.3g} a position."
            place = turn.table().places().doubling or places.swap or places.sum
            if places.swap and places.swap != place:
                says += f" They are paired at {places.swap.cited}."
            yield Sign(place, says, experiment=moving)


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
    for turn in _turns(attention):
        if turn.has_lost_a_sign:
            says = "gives both sines of its rotation the same sign."
            yield Sign(turn.places.swap or turn.places.sum, says, experiment=_moving_both(attention))


@rope_sign.mend
def _subtract_one_partner(code: Code) -> Iterator[Edit]:
    if code.is_operation(ast.Add, ast.Sub):
        yield code.with_operator("+", "-") if code.is_operation(ast.Add) else code.with_operator("-", "+")
    elif code.is_call("cat", "concat", "stack") and len(partners := code.arguments[0].elements) == 2:
        yield _negated(partners[1] if partners[0].is_negation else partners[0])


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
    for turn in [turn for turn in _turns(attention) if not turn.keeps_lengths][:1]:
        lengths = f"{turn.lengths.min():.2g} and {turn.lengths.max():.2g}"
        says = f"does not rotate: its position makes a vector between {lengths} times as long."
        yield Sign(turn.places.sum, says, experiment=_moving_both(attention))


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
        yield Sign(place, "turns K in another way than Q.", experiment=_moving_both(attention))


rope_qk_differ.mend(do_as_for_the_queries)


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
    turn = _turns(attention)[0]
    if turn.has_equal_frequencies:
        table = turn.table().places()
        says = f"turns several pairs equally fast: by {turn.listed_frequencies} a position."
        are_all_equal = close(turn.frequencies, turn.frequencies[0])
        yield Sign(table.floor or (None if are_all_equal else table.doubling) or table.power, says)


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
    """Angles of many thousands are rounded so coarsely that they break the law of distances too."""
    turn = _turns(attention)[0]
    if turn.has_growing_frequencies and (attention.scores_depend_on_distance or close(turn.frequencies[0], 1)):
        says = f"has frequencies that grow. Less whole turns, they are {turn.listed_frequencies}."
        yield Sign(turn.table().places().power, says)


@rope_frequencies_grow.mend
def _negate_the_exponent(code: Code) -> Iterator[Edit]:
    if code.is_operation(ast.Pow) or code.is_call("pow", "exp"):
        yield _negated((code.sides or code.arguments)[-1])


@unexplained.recogniser("rotary.distance")
def _has_uneven_angles(attention: Attention) -> Iterator[Sign]:
    if attention.turns_q_and_k_alike:
        says = "first differs at the rotation: its angles are no multiples of the position."
        yield Sign(_turns(attention)[0].table().places().angles, says, experiment=_moving_both(attention))


def _held_in_half(turn: Turn, half: HalfPrecision) -> str:
    angles = np.arange(_LONG)[:, None] * np.append(turn.frequencies, 1)
    error = np.abs(rounded(angles, half.dtype) - angles).max()
    return f"holds its angles in {half.dtype}, which within {_LONG} positions moves one by {error:.2g} radians."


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
    turn = _turns(attention)[0]
    if half := turn.table().rounded:
        yield Sign(half.place, _held_in_half(turn, half))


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
    turn = _turns(attention)[0]
    if half := turn.table().rounded_in_a_half_model():
        yield Sign(half.place, f"is right in float32. Cast to half precision, it {_held_in_half(turn, half)}")
