"""Give one side the other's weights, by name or by role."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from attnspec.comparison.roles import Key, Roles
from attnspec.comparison.sides import Side

_SHOWN = 12  # entries of an order


def _put(weight: Tensor, numbers: Tensor) -> None:
    """The old numbers are left as they are, since they may be a user's, or on a tape."""
    weight.data = numbers.detach().to(weight.dtype).reshape(weight.shape).clone()


def shapes(side: Side) -> dict[str, tuple[int, ...]]:
    return {name: tuple(weight.shape) for name, weight in side.weights.items()}


def copy_by_name(source: Side, goal: Side) -> None:
    """Tables and masks that the code computes stay its own, though `load_state_dict` would overwrite some."""
    for name in reversed(goal.weights):
        if name in source.tensors and source.tensors[name].shape == goal.tensors[name].shape:
            _put(goal.tensors[name], source.tensors[name])


@dataclass
class Conversion:
    """Where each number of the goal's weights is in the source's."""

    source: Roles
    goal: Roles

    def __post_init__(self) -> None:
        self.goal = self.goal.named_like(self.source)
        self.keys = [key for key in self.goal.found if key in self.source.found]
        self.misfits = [key for key in self.keys if not self._fits(key)]

    def _fits(self, key: Key) -> bool:
        """Tables may differ in length."""
        theirs, ours = self.source.found[key].shape, self.goal.found[key].shape
        return theirs == ours or (key.what == "table" and theirs[1:] == ours[1:])

    def _cells(self, key: Key) -> tuple[Tensor, Tensor]:
        theirs, ours = (torch.atleast_1d(roles.found[key].cells()) for roles in (self.source, self.goal))
        return theirs[: len(ours)], ours[: len(theirs)]

    def apply(self) -> list[Key]:
        """Returns the roles that could not be filled, since the goal uses one weight for them and for another."""
        if not self.keys:
            return []
        theirs, ours = (torch.cat([w.detach().flatten() for w in r.weights]) for r in (self.source, self.goal))
        is_set, clashes = torch.zeros(len(ours), dtype=torch.bool), []
        for key in (key for key in self.keys if key not in self.misfits):
            there, here = self._cells(key)
            if not is_set[here].any():
                ours[here], is_set[here] = theirs[there].to(ours.dtype), True
            if not ours[here].equal(theirs[there].to(ours.dtype)):
                clashes.append(key)
        for weight in self.goal.weights:
            _put(weight, ours[self.goal.starts[id(weight)] :][: weight.numel()])
        return clashes

    def unpaired(self) -> set[int]:
        """The weights of either whose role the other does not have."""
        sides = ((self.source, self.goal), (self.goal, self.source))
        lone = ((own, role) for own, other in sides for key, role in own.found.items() if key not in other.found)
        return {id(weight) for own, role in lone for weight in own.weights_at(role.cells())}

    def changes(self, source: Side, goal: Side) -> list[str]:
        """For each weight that is no plain copy of the one with its name, or of any one, how it is made."""
        origins = torch.full((sum(weight.numel() for weight in self.goal.weights),), -1)
        for key in reversed([key for key in self.keys if key not in self.misfits]):
            there, here = self._cells(key)
            origins[here] = there
        found: dict[str, str] = {}
        for name, weight in goal.weights.items():
            if not found.get(kind := re.sub(r"\.\d+", "", name)):  # one layer stands for all
                cells = origins[self.goal.starts[id(weight)] :][: weight.numel()].view(weight.shape)
                found[kind] = self._made(name, cells, source, goal.letter) if (cells >= 0).all() else ""
        return list(filter(None, found.values()))

    def _made(self, name: str, cells: Tensor, source: Side, letter: str) -> str:
        parts = self.source.weights_at(cells)
        names = ", ".join(f"`{source.name_of(part)}`" for part in parts)
        whose = f"{letter}'s `{name}` is {source.letter}'s {names}"
        if len(parts) > 1:
            return f"{whose}, joined" if cells.dim() > 1 else ""
        if parts[0].numel() != cells.numel():
            return ""
        ways = list(_ways(cells - self.source.starts[id(parts[0])], parts[0]))
        is_another = name in source.weights and source.weights[name] is not parts[0]
        return " ".join([whose, *ways]) if ways or is_another else ""


def _ways(cells: Tensor, original: Tensor) -> Iterator[str]:
    """How a weight is made of another of its size. `cells` are flat positions in that."""
    if cells.flatten().equal(torch.arange(cells.numel())):
        return
    if cells.dim() == original.dim() == 1:
        yield _order("numbers", cells)
        return
    if cells.dim() != 2 or original.dim() != 2:
        yield "rearranged"
        return
    rows, columns = cells // original.shape[1], cells % original.shape[1]
    if not (rows == rows[:, :1]).all():
        rows, columns = columns, rows
        yield "transposed"
    yield from (_order(what, order) for what, order in (("rows", rows[:, 0]), ("columns", columns[0])) if _moves(order))


def _moves(order: Tensor) -> bool:
    return not order.equal(torch.arange(len(order)))


def _order(what: str, order: Tensor) -> str:
    """In whole blocks, such as heads, where it keeps them together."""
    sizes = (size for size in range(len(order), 0, -1) if len(order) % size == 0)
    size = next(
        size for size in sizes if order.view(-1, size).equal(order[::size, None] // size * size + torch.arange(size))
    )
    blocks = (order[::size] // size).tolist()
    listed = ", ".join(map(str, blocks[:_SHOWN])) + (", …" if len(blocks) > _SHOWN else "")
    return f"with its {what if size == 1 else f'blocks of {size} {what}'} in the order {listed}"
