"""The masks of a watched pass: where they come from, and which change to one of them ends a trouble."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import numpy as np
import torch
from torch import Tensor

from attnspec.paper.oracle import Array
from attnspec.parts.watched import Mend, MendKind
from attnspec.subject import Place
from attnspec.trace.errors import Unreadable
from attnspec.trace.vocabulary import EQUALITIES, TRIANGLES
from attnspec.watch.replay import Changes
from attnspec.watch.values import Value, ancestors, masks_of

_MOST_TRIED = 10  # of the expressions that make masks


def has_two_values(tensor: Tensor) -> bool:
    if tensor.dtype == torch.bool or not tensor.numel():
        return True
    return bool(((tensor == tensor.min()) | (tensor == tensor.max())).all())


def makings(attentions: list[Value]) -> list[Value]:
    """Their masks, and the constants that those are made from."""
    return ancestors(mask for attention in attentions for mask in masks_of(attention))


def compared_id(value: Value) -> int | None:
    """The one id that whole numbers are compared with."""
    if value.op not in EQUALITIES or len(value.args) != 2 or not value.is_constant:
        return None
    ids, other = value.args
    if isinstance(other, Value):
        other = other.tensor.item() if other.tensor.numel() == 1 else None
    return int(other) if isinstance(other, int) and not has_two_values(ids.tensor) else None


def is_made_from(value: Value, ids: Array, padding: Array) -> bool:
    """Whether it compares these ids with some id, or marks their padding in either polarity."""
    if compared_id(value) is not None:
        compared = value.parents[0].tensor.cpu().numpy()
        return any(np.array_equal(compared.squeeze(), each.squeeze()) for each in (ids, ids.T))
    if value.tensor.numel() != ids.size or not has_two_values(value.tensor):
        return False
    marks = (value.tensor == value.tensor.max()).cpu().numpy().ravel()
    return any(np.array_equal(marks, each.ravel()) for each in (padding, ~padding, padding.T, ~padding.T))


def origin(attention: Value) -> Place:
    """Where its mask gets its triangle, or else begins; with no mask, where none is passed."""
    made = makings([attention])
    if not made:
        return attention.none_passed_at or attention.place
    beginnings = [value for value in made if value.op in TRIANGLES] or [value for value in made if value.op != "leaf"]
    return (beginnings or made)[0].place


def find_mend(attentions: list[Value], cures: Callable[[Changes], bool], padding_id: int | None = None) -> Mend | None:
    """The first change that cures, from the earliest expression on."""
    for kind, values, change in _candidates(makings(attentions), padding_id):
        with suppress(Unreadable):  # the code cannot take a mask of that form
            if cures({value: partial(change, value) for value in values}):
                return Mend(kind, values[0].place)
    return None


Change = Callable[[Value, Tensor], Tensor]


def _candidates(made: list[Value], padding_id: int | None) -> Iterator[tuple[MendKind, list[Value], Change]]:
    comparisons = [value for value in made if compared_id(value) is not None]
    if padding_id is not None and (others := [value for value in comparisons if compared_id(value) != padding_id]):
        yield "other id", others, partial(_compared_with, padding_id)

    by_expression = defaultdict(list)
    for value in made:
        if value.tensor.numel() > 1 and has_two_values(value.tensor) and _varies(value):
            by_expression[value.place, value.op, value.shape].append(value)
    groups = list(by_expression.values())[:_MOST_TRIED]
    for values in filter(None, [*groups, comparisons]):
        yield "inverted", values, _inverted
    for values in groups:
        if values[0].tensor.min() == 0 and values[0].tensor.max() == 1:
            yield "added", values, partial(_hiding, 0)
            yield "added", values, partial(_hiding, 1)


def _varies(value: Value) -> bool:
    return bool(value.tensor.min() != value.tensor.max()) or compared_id(value) is not None


def _compared_with(id_: int, comparison: Value, _: Tensor) -> Tensor:
    ids = comparison.parents[0].tensor
    return ids == id_ if comparison.op == "eq" else ids != id_


def _inverted(_: Value, mask: Tensor) -> Tensor:
    return ~mask if mask.dtype == torch.bool else torch.where(mask == mask.min(), mask.max(), mask.min())


def _hiding(hidden: int, _: Value, mask: Tensor) -> Tensor:
    return torch.zeros(mask.shape, device=mask.device).masked_fill(mask == hidden, -1e9)
