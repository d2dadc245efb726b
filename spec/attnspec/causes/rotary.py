"""Causes in what rotary positions turn, and along which axis (Su et al. 2021)."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from itertools import permutations
from typing import TYPE_CHECKING

import numpy as np

from attnspec.causes.attention_witnesses import with_papers_step
from attnspec.causes.cause import Cause, Sign
from attnspec.causes.positions import TABLE_CLAUSES, table_sign
from attnspec.causes.rotary_code import with_q_and_k_swapped
from attnspec.causes.rotary_signs import moving_query_and_key, turns_of_q_and_k
from attnspec.parts.attention import Attention
from attnspec.parts.embeddings import Embedding
from attnspec.result import Witness

if TYPE_CHECKING:
    from attnspec.mending.code import Code, Edit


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
    turn = next(turn for turn in turns_of_q_and_k(attention) if turn.along != "positions")
    says = f"takes the angle of its rotation along the {turn.along}, so all positions of a sequence get the same one."
    moved = np.abs(np.diff(turn.vectors, axis=3)).max() / np.abs(turn.vectors).max()
    witness = Witness(f"From one position to the next, the same vector is turned by {moved:.2g} of its size.")
    return Sign(turn.places.call, says, experiment=lambda: witness)


rope_axis.deviation(
    "rotary_attention", "scores as if nothing were turned, as when an angle follows the head's number", turned=""
)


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
            yield Sign(turned.turn.places.beside(), says, experiment=moving_query_and_key(attention))


rope_one_sided.deviation("rotary_attention", "turns its queries and not its keys", turned="q")
rope_one_sided.deviation("rotary_attention", "turns its keys and not its queries", turned="k")


@rope_one_sided.mend
def _turn_the_other_too(code: Code) -> Iterator[Edit]:
    if code.is_call() and code.arguments and code.parent != code.statement:
        uses = code.uses_of(with_q_and_k_swapped(str(code.arguments[0])))
        yield from [use.becomes(with_q_and_k_swapped(str(code))) for use in uses if code.statement.span <= use.span][:1]
    if isinstance(code.statement.node, ast.Assign):
        yield code.with_line_after(with_q_and_k_swapped(str(code.statement)))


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


rope_on_values.deviation("rotary_attention", "turns its values too", turned="qkv")


@rope_on_values.mend
def _leave_the_values_alone(code: Code) -> Iterator[Edit]:
    if code.is_call() and code.arguments:
        has_no_other_effect = str(code.statement) == f"{code.arguments[0]} = {code}"
        yield code.removed() if has_no_other_effect else code.becomes(code.arguments[0])
