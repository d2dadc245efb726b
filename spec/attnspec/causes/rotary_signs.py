"""What the causes in a rotation share: the rotations of Q and K, and the experiment on their scores."""

import numpy as np

from attnspec.causes.attention_witnesses import Experiment
from attnspec.parts.attention import Attention
from attnspec.parts.rotary import Turn
from attnspec.result import Witness


def turns_of_q_and_k(attention: Attention) -> list[Turn]:
    return [p.turn for p in attention.projections[:2] if p.turn]


def moving_query_and_key(attention: Attention) -> Experiment:
    scores = attention.scores_by_position
    moved = float(np.abs(scores[..., 1:, 1:] - scores[..., :-1, :-1]).max() / np.abs(scores).max())
    text = f"Moving a query and a key on by one position changes their score by {moved:.2g} of the largest."
    return lambda: Witness(text, moved)
