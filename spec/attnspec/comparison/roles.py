"""What each weight is for, in terms that no naming, fusing, transposing or order of heads changes."""

from collections import Counter, defaultdict
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from attnspec.comparison.features import HEAD, Features, Map, Where
from attnspec.comparison.steps import leaves, weights_of
from attnspec.paper.cases import Sizes
from attnspec.trace.errors import Unreadable
from attnspec.trace.graph import with_bias
from attnspec.trace.tape import Node, Tape
from attnspec.trace.vocabulary import CASTS, MOVES, NORMS, SCALINGS

_FEW_ROWS = 4  # a table with no more is not one of positions
_OF_HEADS = ("queries", "keys", "values")


class Key(NamedTuple):
    what: str
    where: Where
    number: int = 0  # among those that are alike in the rest
    of: "Key | None" = None  # the map whose results a bias or a gain is for


@dataclass
class Role:
    node: Node  # the step that uses it
    shape: tuple[int, ...]
    cells: Callable[[], Tensor]  # in that shape, the address of each number


class Roles:
    """An address counts through the weights one after another."""

    def __init__(self, tape: Tape, weights: list[Tensor]) -> None:
        self.weights, self.features = weights, Features(tape)
        ends = torch.tensor([weight.numel() for weight in weights], dtype=torch.long).cumsum(0).tolist()
        self.starts = dict(zip(map(id, weights), [0, *ends], strict=False))
        self.found: dict[Key, Role] = {}
        self._counts: Counter[Key] = Counter()
        self._columns: dict[Key, list[int]] = {}
        self._of_column: dict[int, Key] = {}
        self._by_column: dict[Key, tuple[Node, dict[int, int]]] = {}  # the address of a bias or gain for each column
        self._add_projections()
        for each in self.features.maps:
            self._add_other_maps(each)
        matrices = {(each.node, each.weight) for each in self.features.maps}
        for node in (node for node in tape.nodes if node.roots and node.value.numel()):  # an expert may get no rows
            for number, weight in enumerate(weights_of(node)):
                if (node, weight) not in matrices and any(id(leaf.tensor) in self.starts for leaf in leaves(weight)):
                    self._add_other_weight(node, weight, number, node in tape.lookups)
        for key, (node, addresses) in self._by_column.items():
            assert key.of
            cells = torch.tensor([addresses[column] for column in self._columns[key.of] if column in addresses])
            self.found[key] = Role(node, (len(cells),), cells.clone)

    def sizes(self, built: Sizes) -> Sizes:
        """The sizes that it turns out to have. Those that it has no use for stay as they were built."""
        first = {key.what: role.shape for key, role in reversed(self.found.items())}
        heads = [head for head in self.features.heads.values() if head.where]
        sizes: dict[str, int] = {}
        if "queries" in first:
            h = len({head.queries[0] for head in heads if head.where == heads[0].where})
            places = {head.where for head in heads}
            attentions_in_a_layer = 3 if len({where[0] for where in places if where}) > 2 else 1
            sizes |= {"d_model": first["queries"][0], "h": h, "d_k": first["queries"][1] // h}
            sizes |= {"d_v": len(heads[0].values), "N": -(-len(places) // attentions_in_a_layer)}
        if widths := [role.shape[1] for key, role in self.found.items() if key.what == "activated"]:
            sizes["d_ff"] = max(widths)
        for what, size in (("embedding", "vocab"), ("table", "max_len")):
            if what in first:
                sizes[size] = first[what][0]
        return replace(built, **sizes)

    def named_like(self, other: "Roles") -> "Roles":
        """Where only one of them has an activation, maps of the same shapes are paired in their order."""
        names: dict[Key | None, Key] = {}
        for where in {key.where for key in self.found}:
            ours, theirs = self._maps_at(where), other._maps_at(where)
            if ours != theirs and list(ours.values()) == list(theirs.values()):
                names.update(zip(ours, theirs, strict=True))
        twin = copy(self)
        twin.found = {names.get(k, k._replace(of=names.get(k.of, k.of))): role for k, role in self.found.items()}
        return twin

    def _maps_at(self, where: Where) -> dict[Key, tuple[int, ...]]:
        return {k: role.shape for k, role in self.found.items() if k.where == where and k.what in ("activated", "map")}

    def weights_at(self, addresses: Tensor) -> list[Tensor]:
        starts = torch.tensor(list(self.starts.values()))
        numbers = (torch.bucketize(addresses.flatten(), starts, right=True) - 1).unique_consecutive()
        return [self.weights[number] for number in dict.fromkeys(numbers.tolist())]

    def _numbered(self, key: Key) -> Key:
        self._counts[key] += 1
        return key._replace(number=self._counts[key] - 1)

    def _add_projections(self) -> None:
        """Head by head, and in a head each column beside the one that it is rotated with."""
        followers = defaultdict(list)
        for later, earlier in sorted(self.features.partners.items()):
            followers[earlier].append(later)
        ordered: dict[Key, dict[int, None]] = defaultdict(dict)
        for head in sorted(self.features.heads.values(), key=lambda head: head.rank):
            for what in _OF_HEADS if head.where else ():
                own = sorted(column for column in getattr(head, what) if 0 < column < HEAD)
                columns = (each for column in own for each in (column, *followers[column]))
                ordered[Key(what, head.where or ((), 0))].update(dict.fromkeys(columns))
        for key in sorted((key for key in ordered if ordered[key]), key=lambda key: key.where[1]):
            self._add_map(key, list(ordered[key]))

    def _add_other_maps(self, each: Map) -> None:
        left = [c for c in range(each.first, each.first + each.shape[1]) if c not in self._of_column]
        reads_heads = int(self.features.of(each.node.live_parents[0]).max()) > HEAD
        kinds = {
            "activated": [column for column in left if column in self.features.bent],
            "output" if reads_heads else "map": [column for column in left if column not in self.features.bent],
        }
        for what, columns in kinds.items():
            if columns:
                self._add_map(self._numbered(Key(what, self.features.where(each.node))), columns)

    def _add_map(self, key: Key, columns: list[int]) -> None:
        self._columns[key] = columns
        self._of_column = dict.fromkeys(columns, key) | self._of_column
        labels = torch.tensor(columns)
        maps = [m for m in self.features.maps if ((labels >= m.first) & (labels < m.first + m.shape[1])).any()]
        if len({each.shape[0] for each in maps}) != 1:
            raise Unreadable("the heads of an attention are not made by linear maps of one width")
        self.found[key] = Role(maps[0].node, (maps[0].shape[0], len(columns)), partial(self._matrix, maps, labels))

    def _matrix(self, maps: list[Map], columns: Tensor) -> Tensor:
        labels = torch.cat([torch.arange(each.shape[1]) + each.first for each in maps])
        whole = torch.cat([each.as_matrix(self._addresses(each.weight))[self._row_order(each)] for each in maps], 1)
        return whole[:, torch.searchsorted(labels, columns)]

    def _row_order(self, each: Map) -> list[int]:
        """The heads that a map reads are put in the order of their projections."""
        heads, labels = self.features.heads, each.by_row(self.features.of(each.node.live_parents[0])).tolist()
        rows = list(range(len(labels)))
        if min(labels) < HEAD:
            return rows
        return sorted(rows, key=lambda row: (heads[labels[row] // HEAD].rank, labels[row] % HEAD))

    def _add_other_weight(self, node: Node, weight: Node, number: int, is_lookup: bool) -> None:
        is_gain = node.op in SCALINGS or (node.op in NORMS and not number)
        what = "gain" if is_gain else "bias"
        addresses = self._for_each_column(node, weight, what)
        for column, address in addresses.items():
            owner = self._of_column[column]
            keys = (Key(what, owner.where, number, owner) for number in count())
            free = next(key for key in keys if key not in self._by_column or column not in self._by_column[key][1])
            self._by_column.setdefault(free, (node, {}))[1][column] = address
        for leaf in () if addresses else leaves(weight):
            shape = tuple(size for size in leaf.shape if size > 1)
            if is_lookup:
                what = "embedding"
            elif len(shape) > 1:
                what = "table" if shape[0] > _FEW_ROWS else "segments"
            key = self._numbered(Key(what, self.features.where(node)))
            self.found[key] = Role(node, shape, partial(self._whole, leaf, shape))

    def _whole(self, leaf: Node, shape: tuple[int, ...]) -> Tensor:
        return self._addresses(leaf).reshape(shape)

    def _for_each_column(self, node: Node, weight: Node, what: str) -> dict[int, int]:
        """A map's bias, or what is applied to queries, keys or values: its address for each of their columns."""
        labels = self.features.of(node)
        owners = [self._of_column.get(label) for label in labels.unique().tolist()]
        is_own_bias = what == "bias" and any(node is with_bias(each.node) for each in self.features.maps)
        if not all(owner and (is_own_bias or owner.what in _OF_HEADS) for owner in owners):
            return {}
        addresses = self._addresses(weight)
        if node.op == "conv1d":
            addresses = addresses[:, None]
        return dict(zip(labels.flatten().tolist(), addresses.expand(node.shape).flatten().tolist(), strict=True))

    def _addresses(self, node: Node) -> Tensor:
        """Where each number of a learned constant is kept. A step such as `1 + gain` keeps them in their places."""
        if id(node.tensor) in self.starts:
            return torch.arange(node.value.numel()).view(node.shape) + self.starts[id(node.tensor)]
        learned = [parent for parent in node.parents if parent.learned]
        if len(learned) == 1 and learned[0].shape == node.shape and (node.op in CASTS or node.op not in MOVES):
            return self._addresses(learned[0])
        if node.op in MOVES and learned == [parent for parent in node.parents if parent.real]:
            return node.again(lambda parent: self._addresses(parent) if parent.learned else parent.value)
        raise Unreadable(f"the weights that are used at {node.place.cited} are computed, or made anew in each call")
