"""What the ids of a batch show by their values: how labels relate to inputs, and which ids pad and end a sentence.

Every array here is (batch, time), and a label of −1 is not scored.
"""

from collections.abc import Collection

import numpy as np

from attnspec.paper.oracle import Array

_FEWEST = 4  # labels that must agree, of at least two kinds, before that is taken for more than chance
_MOSTLY = 0.7  # word dropout and noise replace some of the inputs


def agreement(ids: Array, labels: Array, shift: int) -> float:
    """The share of labels that are the input `shift` places on. Runs of one id, which fit any shift, are left out."""
    length = ids.shape[1]
    times = np.arange(max(-shift, 0), min(length - shift, length))
    wanted, given = ids[:, times + shift], labels[:, times]
    is_telling = (given >= 0) & ((given != ids[:, times]) | (given != ids[:, np.minimum(times + 1, length - 1)]))
    if is_telling.sum() < _FEWEST or len(np.unique(given[is_telling])) < 2:
        return 0.0
    return float((wanted == given)[is_telling].mean())


def shift_of(ids: Array, labels: Array) -> int | None:
    """A wrong shift must fit every label. The right one need only fit most, and better than any other."""
    shares = {shift: agreement(ids, labels, shift) for shift in (1, 0, 2, -1)}
    best = max(shares, key=shares.__getitem__)
    is_plain = shares[best] == 1 or (best == 1 and shares[best] >= _MOSTLY and (labels >= 0).sum() >= 10 * _FEWEST)
    return best if is_plain else None


def is_transposed(ids: Array, labels: Array) -> bool:
    """Whether the labels are the next tokens, flattened in the other order of the axes."""
    others = (labels.reshape(labels.shape[::-1]).T, labels.T.reshape(labels.shape))
    return min(ids.shape) > 1 and any(agreement(ids, other, 1) == 1 for other in others)


def padding_cells(ids: Array, id_: int) -> Array:
    """The run of this id at the end of each row, or the one at its start if that makes more cells."""
    is_it = ids == id_
    trailing: Array = np.logical_and.accumulate(is_it[:, ::-1], axis=1)[:, ::-1]
    leading: Array = np.logical_and.accumulate(is_it, axis=1)
    is_on_the_left = not leading[:, 0].all() and leading.sum() > trailing.sum()
    return leading if is_on_the_left else trailing


def padding_id(ids: Array, stated: Collection[int]) -> int | None:
    """An id that stands only in runs at one edge, and that the code singles out or that always follows an end token."""
    for id_ in map(int, np.unique(ids[:, [0, -1]])):
        cells = padding_cells(ids, id_)
        lengths = cells.sum(1)
        is_only_there = np.array_equal(cells[:, 1:], ids[:, 1:] == id_)  # some models start from the padding id
        if is_only_there and lengths.max() > 1 and (id_ in stated or end_id(ids, cells) is not None):
            return id_
    return None


def end_id(ids: Array, padding: Array) -> int | None:
    """The id that comes just before the padding in every padded row, and nowhere else."""
    is_last = ~padding[:, :-1] & padding[:, 1:]
    lasts = ids[:, :-1][is_last]
    if len(lasts) < 3 or len(set(lasts)) > 1 or not np.array_equal(ids[:, 1:-1] == lasts[0], is_last[:, 1:]):
        return None
    return int(lasts[0])
