"""A record of one forward pass as a graph of values, any stretch of which can be run again on other values."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from attnspec.paper.cases import TOKENS, VECTORS
from attnspec.subject import Place
from attnspec.trace.frames import Call
from attnspec.trace.remedies import Lenient

RESHAPES = frozenset({"view", "reshape", "view_as", "reshape_as", "flatten", "unflatten"})
REARRANGEMENTS = RESHAPES | frozenset(
    "transpose permute swapaxes swapdims movedim moveaxis T mT t squeeze unsqueeze expand expand_as broadcast_to "
    "repeat repeat_interleave tile split split_with_sizes tensor_split chunk unbind cat stack hstack dstack vstack "
    "getitem setitem narrow select index_select copy overwrite pad flip roll".split()
)
# Operations that keep every number as it is.
MOVES = REARRANGEMENTS | frozenset(
    "contiguous clone to cpu cuda float double half bfloat16 long int type type_as detach data requires_grad tensor "
    "as_tensor dropout".split()
)
# These read only the shape or type of their later arguments; `*_like` and `new_*` do so of the first.
_TEMPLATED = frozenset({"to", "type_as", "view_as", "reshape_as", "expand_as"})
_THRESHOLDS = frozenset({"gt", "ge", "lt", "le"})
_NESTS = (tuple, list, dict)
_LOOKUPS = frozenset({"embedding", "getitem", "index_select", "gather", "matmul", "linear"})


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
        self.learned = isinstance(tensor, nn.Parameter) or (
            tensor.requires_grad and not any(p.tracked for p in parents) and not any(p.roots for p in parents)
        )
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
    return type(value)(
        [
            change(item) if isinstance(item, kind) else _mapped(item, kind, change) if type(item) in _NESTS else item
            for item in value
        ]
    )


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


def _einsum_is(equation: object) -> str:
    """A mere product if it sums over no axis and lines its factors up at one end; a sum if both have the same axes."""
    terms, _, result = str(equation).replace(" ", "").partition("->")
    factors = terms.split(",")
    if len(factors) > 1 and all(result.endswith(f) or (result in factors and result.startswith(f)) for f in factors):
        return "mul"
    return "sum" if len(factors) == 2 and factors[0] == factors[1] != result and "->" in str(equation) else "einsum"


def _is_one_hot(node: Node) -> bool:
    if node.op == "eq" and len(node.parents) == 2:
        ids, every = node.parents
        return ids.shape[-1:] == (1,) and not every.ids and every.value.numel() == node.shape[-1] > 1
    return node.op in ("one_hot", "scatter")


def _on_a_copy(func: Callable[..., Any]) -> Callable[..., Tensor]:
    def pure(first: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        first = first.clone()
        func(first, *args, **kwargs)
        return first

    return pure


def _addresses(tensor: Tensor) -> Tensor:
    cells = torch.arange(tensor.untyped_storage().nbytes() // tensor.element_size())
    return cells.as_strided(tensor.shape, tensor.stride(), int(tensor.storage_offset()))


def _overwrite(old: Tensor, new: Tensor, where: tuple[Any, Any]) -> Tensor:
    """`old`, after `new` was written to another view of the same memory."""
    mine, theirs = map(torch.as_tensor, where)
    memory = old.new_zeros(int(max(mine.max(), theirs.max())) + 1)
    memory[mine], memory[theirs] = old, new.to(old.dtype)
    return memory[mine]


class Tape(Lenient):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.nodes: list[Node] = []
        self.inputs: dict[str, Node] = {}
        self.lookups: list[Node] = []  # the embeddings of tokens
        self.exits: list[Place] = []  # where the numbers of a live value leave torch
        self._latest: dict[int, tuple[Node, int]] = {}  # by the tensor's id; with the writes that it has seen
        self._writes: list[tuple[int, Node]] = []  # by storage
        self._plans: dict[tuple[int, int, bool], list[Node]] = {}

    def add_input(self, name: str, tensor: Tensor) -> None:
        node = self.inputs[name] = self._add("input", tensor, [])
        node.value, node.learned = node.value.clone(), False
        node.roots = frozenset({name} if name in VECTORS else ())
        node.ids = name if name in TOKENS else None

    @property
    def written(self) -> list[Node]:
        """The results of operations in place."""
        return [node for _, node in self._writes]

    def known(self, tensor: object) -> list[Node]:
        """Every value that this tensor has had."""
        return [node for node in self.nodes if node.tensor is tensor]

    def node(self, tensor: Tensor) -> Node:
        """The tensor's present value, which a write through another view may have changed."""
        if id(tensor) not in self._latest:
            return self._newcomer(tensor)
        node, seen = self._latest[id(tensor)]
        for storage, written in self._writes[seen:]:
            if storage == tensor.untyped_storage().data_ptr() and tensor.numel() and written.value.numel():
                old, node = node, self._add("overwrite", tensor, [node, written])
                where = (_addresses(tensor).numpy(), _addresses(written.tensor).numpy())
                node.func, node.args, node.place = _overwrite, (old, written, where), written.place
                node.value = _overwrite(old.value, written.value, where)
        self._latest[id(tensor)] = node, len(self._writes)
        return node

    def _newcomer(self, tensor: Tensor) -> Node:
        """A parameter or constant; or a known value that left torch's sight, as it does in `Variable(x)`."""
        if not isinstance(tensor, nn.Parameter):
            for other in reversed(self.nodes):
                if other.shape == tensor.shape and other.tensor.data_ptr() == tensor.data_ptr():
                    node = self._add("detach", tensor, [other])
                    node.func, node.args, node.ids = torch.clone, (other,), other.ids
                    return node
        return self._add("leaf", tensor, [])

    def _add(self, op: str, tensor: Tensor, parents: list[Node]) -> Node:
        node = Node(len(self.nodes), op, tensor, parents, *self.stack.here())
        self.nodes.append(node)
        self._latest[id(tensor)] = node, len(self._writes)
        return node

    def run(self, op: str, func: Any, args: Any, kwargs: Any) -> Any:
        if op in ("size", "shape", "dim", "ndim", "dtype", "device", "is_nested"):
            return func(*args, **kwargs)
        parents: list[Node] = []

        def traced(tensor: Tensor) -> Node:
            if op == "einsum" and self.node(tensor) in parents:  # each factor must be a value of its own
                tensor = self.run("clone", torch.clone, (tensor,), {})
            parents.append(self.node(tensor))
            return parents[-1]

        node_args, node_kwargs = _mapped((tuple(args), kwargs), Tensor, traced)
        first = args[0] if args and isinstance(args[0], Tensor) else None
        version = first._version if first is not None else 0
        result = func(*args, **kwargs)

        if op in ("numpy", "array", "tolist") and any(parent.roots for parent in parents):
            self.exits.append(self.stack.here()[1])
        outputs = result
        op = _einsum_is(args[0]) if op == "einsum" else op
        if first is not None and first._version != version:
            func, outputs = _on_a_copy(func), first
        if op in _TEMPLATED:
            parents = parents[:1]
        elif op.endswith("_like") or op.startswith("new") or op in ("zero", "fill"):
            parents = parents[1:]
        many = isinstance(outputs, tuple | list)
        for item, tensor in enumerate(outputs if many else [outputs]):
            if isinstance(tensor, Tensor):
                node = self._add(op, tensor, parents)
                node.args, node.kwargs, node.item = node_args, node_kwargs, item if many else None
                node.func = torch.Tensor.reshape if op == "view" else torch.clone if op in _CUTS else func
                self._describe(node)
                if outputs is first and first._version != version:
                    self._writes.append((tensor.untyped_storage().data_ptr(), node))
                    self._latest[id(tensor)] = node, len(self._writes)
        return result

    def _describe(self, node: Node) -> None:
        ids = next((parent.ids for parent in node.parents if parent.ids), None)
        table = any(parent.real and not parent.ids and len(parent.shape) == 2 for parent in node.constants)
        if ids and node.op in _LOOKUPS and table:
            node.roots = frozenset({ids})
            self.lookups.append(node)
        elif node.op in MOVES or _is_one_hot(node):
            node.ids = ids
        if node.op == "dropout":
            node.rate = self.dropouts[-1].rate
        if node.roots or node.value.numel() < 100_000:  # a later write must not change the record
            node.value = node.value.clone()

    def between(self, starts: Iterable[Node], ends: Iterable[Node], thresholds: bool = False) -> list[Node]:
        """The floating-point values after `starts` that `ends` are computed from, `ends` among them, in order.

        With `thresholds`, also the results of comparisons such as `x > 0`.
        """
        ends = list(ends)
        given, wanted = (sum({1 << node.number for node in nodes}) for nodes in (starts, ends))
        if (key := (given, wanted, thresholds)) not in self._plans:
            found: set[Node] = set()
            while ends:
                node = ends.pop()
                counts = node.real or (thresholds and node.op in _THRESHOLDS)
                if node not in found and counts and node.ancestry & given and not given >> node.number & 1:
                    found.add(node)
                    ends += node.parents
            self._plans[key] = sorted(found, key=lambda node: node.number)
        return self._plans[key]

    def form(self, starts: list[Node], ends: list[Node]) -> str:
        """The same text for two stretches that do the same steps, whatever their floating-point numbers."""
        steps = self.between(starts, ends)
        numbers = {node: number for number, node in enumerate([*starts, *steps])}

        def name(node: Node) -> object:
            return f"#{numbers[node]}" if node in numbers else node.shape if node.real else node.value.tolist()

        described = [(node.op, node.item, _mapped((node.args, node.kwargs), Node, name)) for node in steps]
        return repr(([node.shape for node in starts], described, [name(node) for node in ends]))

    def replay(self, given: Mapping[Node, Tensor], wanted: list[Node]) -> list[Tensor]:
        """What `wanted` would have been had `given` held those values.

        Masks and indices stay as they were, but for thresholds such as `x > 0`.
        """
        values = dict(given)

        def read(node: Node) -> Tensor:
            return values.get(node, node.value)

        for node in self.between(given, wanted, thresholds=True):
            values[node] = node.again(read)
        return [read(node) for node in wanted]


_CUTS = frozenset({"detach", "data", "tensor", "requires_grad"})  # replayed as copies, which gradients pass through
