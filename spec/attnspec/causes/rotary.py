"""Rotary positions (Su et al. 2021)."""

from collections.abc import Iterator
from itertools import permutations

import numpy as np

from attnspec.causes.attention_witnesses import Experiment, with_papers_step
from attnspec.causes.cause import Cause, Sign
from attnspec.causes.general import unexplained
from attnspec.causes.positions import TABLE_CLAUSES, pictured
from attnspec.paper.tolerance import close, rounded
from attnspec.parts.attention import Attention
from attnspec.parts.embeddings import Embedding
from attnspec.parts.rotary import HalfPrecision, Turn
from attnspec.result import Witness

ROTATION_CLAUSES = ("rotary.distance", "rotary.lengths")
_LONG = 4096  # positions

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
        return pictured(embedding, embedding.place, "turns its embeddings, not its queries and keys, by position.")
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
    return Sign(turn.places.call, says)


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
            says = f"turns {turned.name} by position, and not {other.name}."
            yield Sign(turned.turn.places.beside(), says, experiment=_moving_both(attention))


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
        yield Sign(turn.places.call, "turns V by position.", experiment=with_papers_step(attention, "V"))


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
        table, says = (
            turn.table().places(),
            f"turns several pairs equally fast: by {turn.listed_frequencies} a position.",
        )
        are_all_equal = close(turn.frequencies, turn.frequencies[0])
        yield Sign(table.floor or (None if are_all_equal else table.doubling) or table.power, says)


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
