"""Rotary positions. The part is an attention in which positions turn Q, K or V.

Every position is given the same query, key and value, so what differs is the position's doing.
"""

from attnspec.paper.tolerance import assert_close
from attnspec.parts.rotary import TABLE_ROUNDING
from attnspec.rules import NotApplicable, Unchecked, clause


def require_a_rotation(rotary):
    """After a wrong split, which `heads.split` reports, a row is turned by another position than its own."""
    q, k, _ = rotary.projections
    if not (q.turn or k.turn) or not (q.rows_are_in_place and k.rows_are_in_place):
        raise NotApplicable
    return [p.turn for p in (q, k) if p.turn]


def require_a_rotation_by_position(rotary):
    turns = require_a_rotation(rotary)
    if any(turn.along != "positions" for turn in turns):
        raise NotApplicable
    return turns


@clause("rotary.position", source="Su et al. 2021")
def test_the_position_sets_the_angle(rotary):
    """A query or a key is turned by an angle that its position sets."""
    for turn in require_a_rotation(rotary):
        assert turn.along == "positions", f"The angle changes along the {turn.along}, and not along the positions."


@clause("rotary.distance", source="Su et al. 2021")
def test_a_score_depends_on_the_distance_alone(rotary):
    """Moving a query and a key on by one position leaves their score as it was.

    On a grid, as of an image's patches, it is enough that Q and K are turned alike and keep their lengths.
    """
    turns = require_a_rotation_by_position(rotary)
    scores = rotary.scores_by_position
    if not rotary.scores_depend_on_distance and rotary.turns_q_and_k_alike:
        if turns[0].is_on_a_grid and not rotary.from_tokens:
            return
        if turns[0].is_on_a_grid or (not rotary.from_tokens and rotary.visible.all()):
            raise Unchecked("It turns Q and K alike, by positions that are not evenly spaced. Those were not checked.")
    assert_close(scores[..., 1:, 1:], scores[..., :-1, :-1], "one position on, score", TABLE_ROUNDING)


@clause("rotary.lengths", source="Su et al. 2021")
def test_a_rotation_keeps_lengths(rotary):
    """A query or a key is equally long at every position.

    In xPos the keys grow as the queries shrink, which `rotary.distance` judges.
    """
    turns = require_a_rotation_by_position(rotary)
    if not rotary.scores_depend_on_distance:
        for turn in turns:
            assert_close(turn.lengths, 1, "over that at position 0, length", TABLE_ROUNDING)


@clause("rotary.values", source="Su et al. 2021")
def test_the_values_are_not_turned(rotary):
    """Positions turn Q and K, and leave V as it is."""
    assert not rotary.projections[2].turn, "The same value comes out differently at each position."


@clause("rotary.frequencies", source="Su et al. 2021")
def test_the_frequencies_fall(rotary):
    """Each pair of features turns at a frequency of its own, and these fall from about one radian for each position.

    The base, the order of the pairs and any slowing for long contexts are choices.
    """
    turn = require_a_rotation_by_position(rotary)[0]
    if not turn.keeps_lengths or len(turn.pairs) < 2 or turn.is_learned or turn.is_on_a_grid:
        raise NotApplicable
    if turn.frequencies[0] > 1 + TABLE_ROUNDING and not rotary.from_tokens:  # its positions are in other units
        raise NotApplicable
    listed = f"They are {turn.listed_frequencies}."
    assert not turn.has_equal_frequencies, listed
    assert not turn.has_growing_frequencies, listed


@clause("rotary.precision", source="PyTorch")
def test_the_angles_are_in_full_precision(rotary):
    """Positions and angles are never held in half precision, even if the model is. Their sines and cosines may be."""
    table = require_a_rotation(rotary)[0].table()
    if not table.is_seen:
        raise NotApplicable
    rounded = table.rounded or table.rounded_in_a_half_model()
    assert not rounded, f"They are held in {rounded.dtype}."
