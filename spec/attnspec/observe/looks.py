"""What each attention on a tape looks at, in its first head and sample, however many keys a cache has added."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from attnspec.observe.discovery import as_mix
from attnspec.observe.sites import Mix
from attnspec.paper.oracle import Array
from attnspec.trace.errors import Unreadable
from attnspec.trace.frames import Call
from attnspec.trace.graph import array, is_product
from attnspec.trace.products import contraction
from attnspec.trace.tape import Node, Tape

NO_MATCH = -1  # the index of a row that equals no other
_ALIKE = 0.03  # relative to a row's length; a cache that is kept in 8 bits stays within it


@dataclass
class Look:
    """The queries, keys, values and weights of one attention in one call. A slot is the place of one key."""

    tape: Tape
    mix: Mix
    since: int  # the number of the previous attention's result on the tape

    def __post_init__(self) -> None:
        form, scores = self.mix.form, [contraction(node) for node in self.mix.products]
        self.query_node, self.key_node, self.value_node = scores[0].left, scores[0].right, form.right
        self.queries = np.concatenate([_first_group(each.left, each.in_left) for each in scores], axis=1)
        self.keys = np.concatenate([_first_group(each.right, each.in_right) for each in scores], axis=1)
        self.weights = _first_group(form.left, form.in_left)  # (queries, slots)
        self.values = _first_group(form.right, form.in_right).T  # (slots, d_v)
        self.results = _first_group(self.mix.node, form.in_result)
        if self.weights.shape != (len(self.queries), len(self.keys)):
            raise Unreadable("its scores are not laid out as its weights are")

    @property
    def sees(self) -> Array:
        return self.weights > 0

    @cached_property
    def is_filled(self) -> Array:
        """Which slots hold a value. A buffer that is made in advance starts with zeros."""
        return np.asarray(self.values.any(axis=1))

    @cached_property
    def call(self) -> Call:
        """The call of the attention's module."""
        return self.mix.node.call.owner()

    def steps_to(self, operand: Node) -> list[Node]:
        """The live steps toward one of its operands, since the attention before it."""
        return [node for node in self.tape.nodes[self.since :] if node.roots and operand.follows(node)]

    @cached_property
    def score_steps(self) -> list[Node]:
        return self.tape.between(self.mix.products, [self.mix.form.left])


def _first_group(node: Node, index: Array) -> Array:
    """The rows of the first head of the first sample."""
    rows: Array = array(node.value).reshape(-1)[index[0]]
    return rows


def looks_on(tape: Tape) -> list[Look]:
    """The attentions on a tape, in the order in which they ran. This may raise Unreadable."""
    looks: list[Look] = []
    for node in tape.nodes:
        if node.roots and is_product(node) and (mix := as_mix(node, {look.mix.node for look in looks})):
            looks.append(Look(tape, mix, looks[-1].mix.node.number if looks else 0))
    return looks


def matches(rows: Array, others: Array, tolerance: float = _ALIKE) -> Array:
    """For each row, the index of the one among the others that it equals, or NONE. A row of zeros equals none."""
    if rows.shape[1] != others.shape[1]:
        return np.full(len(rows), NO_MATCH)
    distances = np.nan_to_num(np.linalg.norm(rows[:, None] - others, axis=2), nan=np.inf)
    is_equal = distances.min(axis=1) < tolerance * np.linalg.norm(rows, axis=1)
    return np.where(is_equal, distances.argmin(axis=1), NO_MATCH)


def are_among(rows: Array, others: Array, tolerance: float = _ALIKE) -> bool:
    return bool((matches(rows, others, tolerance) != NO_MATCH).all())
