"""Follow each column of each linear map to where it is used, which tells what its weights are for.

Every number of a live value gets a label. Its low bits are the column that the number comes from, and its high bits the
head, once an attention's scores have been made.
"""

from dataclasses import dataclass, field
from math import prod

import numpy as np
import torch
from torch import Tensor

from attnspec.comparison.steps import depths
from attnspec.trace.errors import Unreadable
from attnspec.trace.graph import is_dense, is_product
from attnspec.trace.products import Contraction, contraction, subscripts
from attnspec.trace.tape import Node, Tape
from attnspec.trace.vocabulary import ACTIVATIONS, REARRANGEMENTS, SUMS

HEAD = 1 << 24
_EVEN, _ODD = 1, 2  # in place of a column, for a score: the row of the product's left factor that it comes from
_BENDS = ACTIVATIONS | {"erf", "exp", "softmax", "topk"}
Where = tuple[tuple[str, ...], int]  # the inputs that a value is computed from, and its depth


@dataclass
class Map:
    """A linear map. Its axes are in einsum's notation."""

    node: Node
    weight: Node
    of_input: str
    of_weight: str
    of_result: str
    first: int  # the label of its first column

    @property
    def _sizes(self) -> dict[str, int]:
        return {axis: size for axis, size in zip(self.of_weight, self.weight.shape, strict=True) if size > 1}

    @property
    def _rows(self) -> str:
        return "".join(axis for axis in self._sizes if axis not in self.of_result)

    @property
    def _columns(self) -> str:
        return "".join(axis for axis in self._sizes if axis in self.of_result)

    @property
    def shape(self) -> tuple[int, int]:
        return prod(self._sizes[axis] for axis in self._rows), prod(self._sizes[axis] for axis in self._columns)

    def as_matrix(self, like_weight: Tensor) -> Tensor:
        """With a row for each feature that goes in, and a column for each that comes out."""
        ordered = torch.einsum(f"{''.join(self._sizes)}->{self._rows}{self._columns}", like_weight.squeeze())
        return ordered.reshape(self.shape)

    def by_row(self, like_input: Tensor) -> Tensor:
        """One number for each feature that goes in."""
        others = "".join(axis for axis in self.of_input if axis not in self._rows)
        ordered = torch.einsum(f"{self.of_input}->{self._rows}{others}", like_input)
        return ordered.reshape(self.shape[0], -1)[:, 0]

    def labels(self) -> Tensor:
        columns = torch.arange(self.shape[1]).view([self._sizes[axis] for axis in self._columns]) + self.first
        in_order = "".join(axis for axis in self.of_result if axis in self._columns)
        shape = [self._sizes[axis] if axis in in_order else 1 for axis in self.of_result]
        return torch.einsum(f"{self._columns}->{in_order}", columns).reshape(shape).expand(self.node.shape)


@dataclass
class Head:
    left: list[int]  # the columns in each factor of its scores
    right: list[int]
    queries: list[int] = field(default_factory=list)  # which is which shows only where the values are weighed
    keys: list[int] = field(default_factory=list)
    values: set[int] = field(default_factory=set)
    where: Where | None = None

    @property
    def rank(self) -> list[int]:
        """Heads that share their keys stand together."""
        return [*self.keys[:1], *self.queries[:1]]


class Features:
    def __init__(self, tape: Tape) -> None:
        self.maps: list[Map] = []
        self.heads: dict[int, Head] = {}  # by their labels' high bits
        self.labels: dict[Node, Tensor] = {}
        self.bent: set[int] = set()  # the columns that go straight into an activation or a choice
        self.partners: dict[int, int] = {}  # a rotation mixes two columns: the later of them, and the earlier
        self._depths, self._next = depths(tape), _ODD + 1
        for node in tape.nodes:
            if node.live_parents and node.value.numel() and (labels := self._labels_of(node)) is not None:
                self.labels[node] = labels

    def where(self, node: Node) -> Where:
        return tuple(sorted(node.roots)), self._depths[node]

    def of(self, node: Node) -> Tensor:
        return self.labels[node] if node in self.labels else torch.zeros(node.shape, dtype=torch.long)

    def _labels_of(self, node: Node) -> Tensor | None:
        if is_dense(node):
            self.maps.append(_map_of(node, self._next))
            self._next += self.maps[-1].shape[1]
            return self.maps[-1].labels()
        if is_product(node):
            return self._of_product(node, contraction(node))
        if node.op in REARRANGEMENTS and not node.value.is_complex():
            return node.again(self._read).nan_to_num(0, 0, 0).clamp(min=0).long()
        first = self.of(node.live_parents[0])
        if node.op == "view_as_complex":
            return self._merged(first[..., 0], first[..., 1], is_sum=True)
        if node.op == "view_as_real":
            return torch.stack([first, first], -1)
        if node.op in _BENDS:
            self.bent.update(first.unique().tolist())
        fitting = [p for p in node.live_parents if p in self.labels and p.value.numel() == node.value.numel()]
        labels = [self.labels[parent].reshape(node.shape) for parent in fitting]
        return self._merged(labels[0], labels[-1], node.op in SUMS) if labels else None

    def _read(self, node: Node) -> Tensor:
        return self.of(node).double() if node.real else node.value

    def _merged(self, one: Tensor, other: Tensor, is_sum: bool) -> Tensor:
        """Of two columns of one map the earlier stands for both. Otherwise the later does."""
        low, high = torch.minimum(one, other), torch.maximum(one, other)
        firsts = torch.tensor([*(each.first for each in self.maps), HEAD])
        in_one_map = torch.bucketize(low, firsts, right=True) == torch.bucketize(high, firsts, right=True)
        mixed = in_one_map & (low < high) & (high < HEAD)
        if is_sum:
            self.partners.update(zip(high[mixed].tolist(), low[mixed].tolist(), strict=True))
        return torch.where(mixed, low, high)

    def _of_product(self, node: Node, form: Contraction) -> Tensor:
        if _are_scores(self.of(form.right)):
            form = form.swapped()
        left, right = self.of(form.left).flatten()[form.in_left], self.of(form.right).flatten()[form.in_right]
        cells = self._of_mix(node, left, right) if _are_scores(left) else self._of_scores(left, right)
        labels = torch.zeros(node.value.numel(), dtype=torch.long)
        labels[form.in_result] = cells
        return labels.view(node.shape)

    def _of_scores(self, left: Tensor, right: Tensor) -> Tensor:
        """The factors are (groups, vectors, width)."""
        cells = torch.zeros(*left.shape[:2], right.shape[1], dtype=torch.long)
        numbers: dict[tuple[int, int], int] = {}
        names_left, names_right = left.amin(-1).numpy(), right.amin(-1).numpy()
        for group, (lefts, rights) in enumerate(zip(names_left, names_right, strict=True)):
            for row in np.unique(lefts, return_index=True)[1]:
                for column in np.unique(rights, return_index=True)[1]:
                    if (pair := (lefts[row], rights[column])) not in numbers:
                        numbers[pair] = len(self.heads) + 1
                        columns = left[group, row].unique().tolist(), right[group, column].unique().tolist()
                        self.heads[numbers[pair]] = Head(*columns)
                    cells[group, np.outer(lefts == pair[0], rights == pair[1])] = numbers[pair] * HEAD
        return cells + _EVEN + torch.arange(left.shape[1])[:, None] % 2

    def _of_mix(self, node: Node, weights: Tensor, values: Tensor) -> Tensor:
        """The weights are (groups, queries, keys), and the values (groups, width, keys)."""
        numbers, columns = weights.amax(-1) // HEAD, values.amax(-1) % HEAD
        queries_are_left = bool((weights[0, 0] == weights[0, 0, 0]).all())
        for in_group, its_columns in zip(numbers, columns, strict=True):
            for head in (self.heads[number] for number in in_group.unique().tolist() if number):
                head.queries, head.keys = (head.left, head.right) if queries_are_left else (head.right, head.left)
                head.values.update(its_columns.tolist())
                head.where = self.where(node)
        return numbers[:, :, None] * HEAD + columns[:, None]


def _are_scores(labels: Tensor) -> bool:
    top = int(labels.max())
    return top > HEAD and top % HEAD in (_EVEN, _ODD)


def _map_of(node: Node, first: int) -> Map:
    x = node.live_parents[0]
    leading = "abcdefgh"[: len(x.shape) - 1]
    if node.op == "linear" and node.parents[0] is x and len(node.parents[1].shape) == 2:
        return Map(node, node.parents[1], f"{leading}i", "oi", f"{leading}o", first)
    if node.op == "conv1d" and node.parents[0] is x and node.parents[1].shape[-1] == 1:
        return Map(node, node.parents[1], f"{leading[1:]}il", "oik", f"{leading[1:]}ol", first)
    left, right = node.parents[-2:]
    if x not in (left, right):
        raise Unreadable(f"the product at {node.place.cited} is no plain linear map")
    as_letters = str.maketrans("012345", "UVWXYZ")
    axes = [term.translate(as_letters) for term in subscripts(node, len(left.shape), len(right.shape))]
    if left is x:
        return Map(node, right, axes[0], axes[1], axes[2], first)
    return Map(node, left, axes[1], axes[0], axes[2], first)
