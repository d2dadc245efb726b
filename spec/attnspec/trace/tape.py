"""A record of torch code as a graph of values, any stretch of which can be run again on other values."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from attnspec.errors import describe
from attnspec.paper.cases import TOKENS, VECTORS
from attnspec.subject import Place
from attnspec.trace.errors import Opaque, Unreadable
from attnspec.trace.frames import Call
from attnspec.trace.remedies import Lenient
from attnspec.trace.vocabulary import MOVES, ORDERINGS, PICKS, einsum_name, spelling
from attnspec.trace.writes import addresses, may_write, memory_of, on_a_copy, overwrite

_SUBTRACTIONS = (torch.sub, Tensor.sub, Tensor.__sub__)
_QUERIES = frozenset({"size", "shape", "dim", "ndim", "dtype", "device", "is_nested", "grad"})  # never recorded
_EXITS = frozenset({"numpy", "array", "tolist"})
_LOOKUPS = PICKS | {"embedding", "matmul", "linear"}
_SEVERAL = (tuple, list)
_NESTS = (tuple, list, dict)
_SLIPS = (RuntimeError, TypeError, ValueError, LookupError, AttributeError)
MOST_NUMBERS = 60_000_000  # that one pass may compute, apart from those made of weights alone
_LARGE = 100_000  # a constant with this many numbers is copied only when something is about to write to it


class Node:
    """One value. It is live if it is computed, in floating point, from an input vector or a token's embedding."""

    def __init__(self, number: int, op: str, tensor: Tensor, parents: list["Node"], call: Call, place: Place) -> None:
        self.number, self.op, self.parents, self.call, self.place = number, op, parents, call, place
        self.tensor, self.value, self.tracked = tensor, tensor.detach(), tensor.requires_grad
        self.shape = tuple(tensor.shape)
        self.real = tensor.is_floating_point() or tensor.is_complex()
        self.func: Callable[..., Any] | None = None
        self.args: tuple[Any, ...] = ()
        self.kwargs: dict[str, Any] = {}
        self.item: int | None = None  # which of the operation's results this is
        self.rate = 0.0  # of a dropout
        self.ids: str | None = None  # the token input that this is a rearrangement of
        self.live_parents = [parent for parent in parents if parent.roots] if self.real else []
        self.children: list[Node] = []  # live ones
        self.roots: frozenset[str] = frozenset()
        self.ancestry = 1 << number
        is_a_weight = self.tracked and not any(parent.tracked or parent.roots for parent in parents)
        self.learned = is_a_weight or issubclass(type(tensor), nn.Parameter)  # a weight, or computed from one
        for parent in parents:
            self.ancestry |= parent.ancestry
            self.learned |= parent.learned and self.real
        for parent in self.live_parents:
            self.roots |= parent.roots
            parent.children.append(self)

    def follows(self, other: "Node") -> bool:
        """Whether this is `other` or is computed from it."""
        return bool(self.ancestry >> other.number & 1)

    @property
    def constants(self) -> list["Node"]:
        return [parent for parent in self.parents if not parent.roots]

    @property
    def is_torchs(self) -> bool:
        """Whether the operation is one of torch's own, and not a kernel that another package has registered."""
        return not (getattr(self.func, "__module__", None) or "").startswith("torch._ops")

    def __repr__(self) -> str:
        return f"<{self.number} {self.op} {self.shape} line {self.place.line}>"

    def again(self, read: Callable[["Node"], Tensor]) -> Tensor:
        """Run the operation on other operands."""
        assert self.func
        result = self.func(*_mapped(self.args, Node, read), **_mapped(self.kwargs, Node, read))
        again: Tensor = result if self.item is None else result[self.item]
        return again


def _mapped(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """A tuple, list or dict, with its items of one kind changed at any depth."""
    if type(value) is dict:
        return value and dict(zip(value, _mapped(list(value.values()), kind, change), strict=True))
    items = list(value)
    for index, item in enumerate(items):
        if isinstance(item, kind):
            items[index] = change(item)
        elif type(item) in _NESTS:
            items[index] = _mapped(item, kind, change)
    return type(value)(items)


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
    elif hasattr(value, "__dataclass_fields__"):
        yield from tensors_in(vars(value))
    elif not callable(value):
        yield from (item for item in getattr(value, "__dict__", {}).values() if isinstance(item, Tensor))


def _is_one_hot(node: Node) -> bool:
    if node.op == "eq" and len(node.parents) == 2:
        ids, every = node.parents
        return ids.shape[-1:] == (1,) and not every.ids and every.value.numel() == node.shape[-1] > 1
    return node.op in ("one_hot", "scatter")


def _read_operands(op: str, operands: list[Node]) -> list[Node]:
    """Without those that only lend their shape or type, as `y` does in `x.type_as(y)` and `zeros_like(y)`."""
    if op in ("to", "reshape", "expand"):
        return operands[:1]
    if op.endswith("_like") or op.startswith("new") or op in ("zero", "fill"):
        return operands[1:]
    return operands


def _for_replay(op: str, func: Any, args: Any) -> Any:
    """A replay must not depend on a layout in memory, and lets gradients through where the code cuts them."""
    if op == "view" and not isinstance(args[-1], torch.dtype):
        return Tensor.reshape
    if op in ("detach", "tensor", "requires_grad"):
        return torch.clone
    return func


def _bits(nodes: Iterable[Node]) -> int:
    return sum({1 << node.number for node in nodes})


class _Traced(NamedTuple):
    """An operation's arguments, with nodes in place of the tensors."""

    operands: list[Node]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass
class Turn:
    """One of the calls that a tape spans."""

    inputs: dict[str, Node]
    returned: Any
    results: list[Node]  # of the tensors in what it returned


class Tape(Lenient):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.nodes: list[Node] = []
        self.inputs: dict[str, Node] = {}  # the latest of each name
        self.size = 0  # how many numbers count towards MOST_NUMBERS
        self.lookups: list[Node] = []  # the embeddings of tokens
        self.exits: list[Place] = []  # where the numbers of a live value leave torch
        self.written: list[Node] = []  # the results of operations in place
        self._latest: dict[int, tuple[Node, int]] = {}  # by the tensor's id; with the count of writes it has seen
        self._by_shape: dict[tuple[int, ...], list[Node]] = defaultdict(list)
        self._uncopied: dict[int, list[Node]] = defaultdict(list)  # by the memory that their values still share
        self._versions: list[tuple[Node, int]] = []  # as the last turn left them
        self._plans: dict[tuple[int, int, bool], list[Node]] = {}

    def record(self, function: Callable[..., Any], /, *arguments: object, **inputs: object) -> Turn:
        """Record a call, after any that the tape holds. Each new tensor among the keywords is an input of that name.

        State is followed from call to call, whether it is passed, kept in an attribute or written to a buffer. Whatever
        changes it between two calls, such as an optimiser's step, must be recorded as a call too.
        """
        if changed := [node for node, version in self._versions if node.tensor._version != version]:
            raise Unreadable(f"the value at {changed[0].place.cited} was changed between two recorded calls")
        self.start(function)
        new = {name: t for name, t in inputs.items() if isinstance(t, Tensor) and id(t) not in self._latest}
        nodes = {name: self.add_input(name, tensor) for name, tensor in new.items()}
        self._versions = []
        with self:
            returned = function(*arguments, **inputs)
        results = [self.node(tensor) for tensor in tensors_in(returned)]
        self._versions = [(node, node.tensor._version) for node in self.nodes if not node.tensor.is_inference()]
        return Turn(nodes, returned, results)

    def add_input(self, name: str, tensor: Tensor) -> Node:
        node = self.inputs[name] = self._add("input", tensor, [])
        node.value, node.learned = node.value.clone(), False
        node.roots = frozenset({name} if name in VECTORS else ())
        node.ids = name if name in TOKENS else None
        return node

    def known(self, tensor: object) -> list[Node]:
        """Every value that this tensor has had."""
        return [node for node in self.nodes if node.tensor is tensor]

    def node(self, tensor: Tensor) -> Node:
        """The tensor's present value, which a write through another view may have changed."""
        if id(tensor) not in self._latest:
            return self._newcomer(tensor)
        node, seen = self._latest[id(tensor)]
        for written in self.written[seen:]:
            if memory_of(written.tensor) == memory_of(tensor) and tensor.numel() and written.value.numel():
                old, node = node, self._add("overwrite", tensor, [node, written])
                where = (addresses(tensor), addresses(written.tensor))
                node.func, node.args, node.place = overwrite, (old, written, where), written.place
                node.value = overwrite(old.value, written.value, where)
        self._latest[id(tensor)] = node, len(self.written)
        return node

    def _newcomer(self, tensor: Tensor) -> Node:
        """A parameter or constant; or a known value that left torch's sight, as it does in `Variable(x)`."""
        earlier = () if isinstance(tensor, nn.Parameter) else reversed(self._by_shape[tuple(tensor.shape)])
        same = next((node for node in earlier if node.tensor.data_ptr() == tensor.data_ptr()), None)
        node = self._add("detach", tensor, [same]) if same else self._add("leaf", tensor, [])
        if same:
            node.func, node.args, node.ids = torch.clone, (same,), same.ids
        is_mapped = torch._C._are_functorch_transforms_active()  # then it has no memory, which stops the recording
        if not (node.learned or is_mapped) and tensor.numel() < _LARGE:  # a later call may write to it, off this tape
            node.value = node.value.clone()
        else:
            self._copy_later(node)
        return node

    def _copy_later(self, node: Node) -> None:
        if node.tensor.layout == torch.strided:  # a sparse tensor has no one memory
            self._uncopied[memory_of(node.tensor)].append(node)

    def _add(self, op: str, tensor: Tensor, parents: list[Node]) -> Node:
        node = Node(len(self.nodes), op, tensor, parents, *self.stack.here())
        self.nodes.append(node)
        self._by_shape[node.shape].append(node)
        self._latest[id(tensor)] = node, len(self.written)
        return node

    def run(self, op: str, func: Any, args: Any, kwargs: Any) -> Any:
        if op in _QUERIES:
            return func(*args, **kwargs)
        if op == "sub" and func in _SUBTRACTIONS and len(args) == 2:  # a − (−b) is a sum
            term = self._negated(args[1])
            if term is not None:
                return self.run("add", torch.add, (args[0], term), kwargs)
        first = args[0] if args and isinstance(args[0], Tensor) else None
        try:
            traced = self._trace(op, args, kwargs)
            version = 0 if first is None else first._version
            if first is not None and may_write(func, kwargs):
                for node in self._uncopied.pop(memory_of(first), ()):
                    node.value = node.value.clone()
        except _SLIPS as error:
            raise self._own_failure(error) from error

        result = func(*args, **kwargs)

        try:
            if first is not None and first._version != version:
                self.written += self._note(op, on_a_copy(func), traced, first)
                self._latest[id(first)] = self.written[-1], len(self.written)
            else:
                self._note(op, _for_replay(op, func, args), traced, result)
        except _SLIPS as error:
            raise self._own_failure(error) from error
        return result

    def _negated(self, value: object) -> Tensor | None:
        """The tensor of which this value is the negative, if that still holds what it did."""
        node = self.node(value) if isinstance(value, Tensor) and id(value) in self._latest else None
        if not node or node.op != "neg" or self.node(node.parents[0].tensor) is not node.parents[0]:
            return None
        return node.parents[0].tensor

    def _own_failure(self, error: Exception) -> Exception:
        """An error in the recorder must not be taken for one in the user's code."""
        if isinstance(error, RecursionError):  # the user's code used up the stack
            return error
        where = self.stack.here()[1].cited
        if torch._C._are_functorch_transforms_active():
            return Opaque(f"it runs under `vmap` or the like at {where}, whose inside cannot be watched")
        return Unreadable(f"attnspec's recorder failed at {where} ({describe(error)})")

    def _trace(self, op: str, args: Any, kwargs: Any) -> _Traced:
        operands: list[Node] = []

        def traced(tensor: Tensor) -> Node:
            if op == "einsum" and self.node(tensor) in operands:  # each factor must be a value of its own
                tensor = self.run("clone", torch.clone, (tensor,), {})
            operands.append(self.node(tensor))
            return operands[-1]

        return _Traced(operands, _mapped(tuple(args), Tensor, traced), _mapped(kwargs, Tensor, traced))

    def _note(self, op: str, func: Any, traced: _Traced, outputs: object) -> list[Node]:
        """Add a node for each tensor that an operation gave."""
        if op == "einsum":
            op = einsum_name(str(traced.args[0]))
        elif op in _EXITS and any(operand.roots for operand in traced.operands):
            self.exits.append(self.stack.here()[1])
        parents, nodes = _read_operands(op, traced.operands), []
        for item, tensor in enumerate(outputs) if isinstance(outputs, _SEVERAL) else [(None, outputs)]:
            if isinstance(tensor, Tensor):
                node = self._add(op, tensor, parents)
                node.func, node.args, node.kwargs, node.item = func, traced.args, traced.kwargs, item
                node.rate = self.dropouts[-1].rate if op == "dropout" else 0.0
                self._follow_tokens(node)
                self._count(node)
                if node.roots or node.value.numel() < _LARGE:  # a later write must not change the record
                    node.value = node.value.clone()
                else:
                    self._copy_later(node)
                nodes.append(node)
        return nodes

    def _count(self, node: Node) -> None:
        """A wrong guess can make a value grow without end, and that must not cost the whole check."""
        if node.roots or not node.learned:
            self.size += node.value.numel()
        if self.size > MOST_NUMBERS:
            raise Unreadable(f"it has computed over {MOST_NUMBERS:,} numbers by {node.place.cited}, too many to record")

    def _follow_tokens(self, node: Node) -> None:
        """Token ids stay ids through rearrangements, and come alive where they pick rows of a table."""
        if not (ids := [parent.ids for parent in node.parents if parent.ids]):
            return
        has_table = any(parent.real and not parent.ids and len(parent.shape) == 2 for parent in node.constants)
        if node.op in _LOOKUPS and has_table:
            node.roots = frozenset(ids[:1])
            self.lookups.append(node)
        elif node.op in MOVES or _is_one_hot(node):
            node.ids = ids[0]

    def ancestors(self, nodes: Iterable[Node]) -> list[Node]:
        """These values and all that they are computed from, in order."""
        ancestry = reduce(or_, (node.ancestry for node in nodes), 0)
        return [node for node in self.nodes if ancestry >> node.number & 1]

    def between(self, starts: Iterable[Node], ends: Iterable[Node]) -> list[Node]:
        """The floating-point values after `starts` that `ends` are computed from, `ends` among them, in order."""
        return self._plan(list(starts), list(ends), replaying=False)

    def _plan(self, starts: list[Node], ends: list[Node], replaying: bool) -> list[Node]:
        given = _bits(starts)
        if (key := (given, _bits(ends), replaying)) not in self._plans:
            remade = self._constants_made_of(starts) if replaying else set()
            pending, found = list(ends), set()
            while pending:
                node = pending.pop()
                counts = node.real or node in remade or (replaying and node.op in ORDERINGS)
                if node not in found and counts and node.ancestry & given and not given >> node.number & 1:
                    found.add(node)
                    pending += node.parents
            self._plans[key] = sorted(found, key=lambda node: node.number)
        return self._plans[key]

    def _constants_made_of(self, given: list[Node]) -> set[Node]:
        """The given masks, ids and other constants, and all that is made of them with no live value."""
        made = {node for node in given if not node.roots}
        for node in self.nodes if made else ():
            if not made.isdisjoint(node.parents) and not node.roots and node.constants == node.parents:
                made.add(node)
        return made

    def form(self, starts: list[Node], ends: list[Node]) -> str:
        """The same text for two stretches that do the same steps, whatever their floating-point numbers."""
        steps = self.between(starts, ends)
        numbers = {node: number for number, node in enumerate([*starts, *steps])}

        def name(node: Node) -> object:
            if node in numbers:
                return f"#{numbers[node]}"
            return node.shape if node.real else node.value.tolist()

        described = [
            (node.op, spelling(node.func), node.item, _mapped((node.args, node.kwargs), Node, name)) for node in steps
        ]
        return repr(([node.shape for node in starts], described, [name(node) for node in ends]))

    def replay(
        self, given: Mapping[Node, Tensor], wanted: list[Node], bypassed: Mapping[Node, Node] | None = None
    ) -> list[Tensor]:
        """What `wanted` would have been had `given` held those values, and each `bypassed` one an earlier one's.

        A mask or ids may be given too. What Python decided, as in `if mask.any()`, stays as it was. So do choices that
        were made from live values, such as an `argmax`, but for thresholds such as `x > 0`.
        """
        values = dict(given)

        def read(node: Node) -> Tensor:
            return values.get(node, node.value)

        for node in self._plan(list(given), wanted, replaying=True):
            values[node] = read(bypassed[node]) if bypassed and node in bypassed else node.again(read)
        return [read(node) for node in wanted]
