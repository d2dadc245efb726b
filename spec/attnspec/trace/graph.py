"""Questions about a tape's graph: which values are sequences, what is a matrix product, where each number went."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from math import prod

import numpy as np
import torch
from torch import Tensor, nn

from attnspec.paper.cases import SIGNALS, SOURCE_SIDE, VECTORS, Sizes
from attnspec.paper.oracle import Array
from attnspec.paper.tolerance import same
from attnspec.trace.errors import Mismatch, Unreadable
from attnspec.trace.frames import Call
from attnspec.trace.tape import Node, Tape
from attnspec.trace.vocabulary import ACTIVATIONS, CONVOLUTIONS, MOVES, PRODUCTS, REARRANGEMENTS, RESAMPLINGS, RESHAPES

TOTALS = ("sum", "mean")
_RANKINGS = ("topk", "argmax", "max", "sort", "argsort")
# The steps after a front's last map that still belong to the front.
_FINISHING = (MOVES - {"cat", "pad", "setitem", "getitem", "split"}) | ACTIVATIONS | {"batch_norm", "glu"}


def array(tensor: Tensor) -> Array:
    return tensor.detach().double().numpy()


def is_product(node: Node) -> bool:
    """A sum of products of two live values, as QKᵀ is."""
    if node.op in TOTALS and node.live_parents:
        inner = node.live_parents[0]
        return inner.op == "mul" and len({parent.shape for parent in inner.live_parents}) == 2
    return node.op in PRODUCTS and len(node.live_parents) >= 2


def is_shift(node: Node) -> bool:
    """One live value less another, as when a mean or a maximum is taken off."""
    return node.op == "sub" and len(node.live_parents) == 2


def is_dense(node: Node) -> bool:
    """A live value times a matrix of weights."""
    weights = (c.learned or (c.op == "leaf" and len(c.shape) == 2) for c in node.constants)
    is_a_product = node.op in PRODUCTS or (node.op == "conv2d" and not is_spatial(node))
    return is_a_product and len(node.live_parents) == 1 and any(weights)


def is_spatial(node: Node) -> bool:
    """A convolution or pooling that is more than one linear map of each cell."""
    if node.op not in CONVOLUTIONS:
        return node.op in RESAMPLINGS
    given, weight = node.parents[:2]
    axes = len(weight.shape) - 2
    is_grouped, is_strided = weight.shape[1] != given.shape[-axes - 1], node.shape[-axes:] != given.shape[-axes:]
    return prod(weight.shape[2:]) > 1 or is_grouped or is_strided


def with_bias(dense: Node) -> Node:
    """A dense map's result, with its bias if that is added in a step of its own."""
    result = dense
    while len(result.children) == 1 and result.children[0].op == "squeeze":  # a product with column vectors
        result = result.children[0]
    match result.children:
        case [child] if child.op == "add" and len(child.live_parents) == 1 and child.constants:
            bias = child.constants[0]
            bias = bias.parents[0] if bias.op == "expand" else bias
            return child if bias.learned and bias.value.numel() < child.value.numel() // 2 else dense
    return dense


def upstream(nodes: Iterable[Node], stop: Callable[[Node], bool]) -> list[Node]:
    """The nearest live ancestors, these nodes included, at which `stop` holds or the graph begins."""
    pending, seen, found = list(nodes), set(), []
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            if stop(node) or not node.live_parents:
                found.append(node)
            else:
                pending += node.live_parents
    return sorted(found, key=lambda node: node.number)


def dominator(nodes: Iterable[Node]) -> Node | None:
    """The last live value that every path to these nodes passes through."""
    frontier = set(nodes)
    while len(frontier) > 1:
        last = max(frontier, key=lambda node: node.number)
        if not last.live_parents:
            return None
        frontier = frontier - {last} | set(last.live_parents)
    return frontier.pop() if frontier else None


def dominators(nodes: Iterable[Node]) -> Iterator[Node]:
    """All the live values that every path to these nodes passes through, the nearest first."""
    while node := dominator(nodes):
        yield node
        nodes = node.live_parents


def on_source_side(node: Node) -> bool:
    return node.roots <= SOURCE_SIDE


def is_of_vectors(node: Node) -> bool:
    """Whether it is made of vectors, images or frames that were passed in, and of no tokens."""
    return node.roots <= set(VECTORS)


def _holds_several(module: nn.Module) -> bool:
    stacked = any(parameter.dim() == 3 for parameter in module.parameters())
    return stacked or any(isinstance(inner, nn.ModuleList | nn.ModuleDict) for inner in module.modules())


class Graph:
    """A tape, with the sizes that tell its axes apart."""

    def __init__(self, tape: Tape, sizes: Sizes, located: dict[object, list[Array]]) -> None:
        self.tape, self.sizes, self.located = tape, sizes, located
        self.random = np.random.default_rng(3762)
        self.between, self.replay = tape.between, tape.replay

    @cached_property
    def live(self) -> list[Node]:
        return [node for node in self.tape.nodes if node.roots]

    @cached_property
    def starts(self) -> list[Node]:
        """The input vectors, and the embeddings of the tokens, patches and frames, as sequences."""
        firsts = (self.signal_starts.get(node, node) for node in self.live if not node.live_parents)
        return [start for node in firsts if (start := self.as_sequence(node))]

    @cached_property
    def _signals(self) -> list[Node]:
        return [node for name, node in self.tape.inputs.items() if name in SIGNALS]

    @cached_property
    def signal_starts(self) -> dict[Node, Node]:
        """For each input of images or frames that is attended to, the sequence that its front makes of it."""
        return {signal: start for signal in self._signals if (start := self._end_of_front(signal))}

    @cached_property
    def fronts(self) -> set[Node]:
        """All that leads from images or frames to their starts. None of it counts as a sequence."""
        steps = {
            node for signal, start in self.signal_starts.items() for node in (signal, *self.between([signal], [start]))
        }
        return steps - set(self.signal_starts.values())

    def _way_to_first_attention(self, signal: Node) -> list[Node]:
        """The values, in order, that every path from an image or its frames to the first projections goes through."""
        scores = next((node for node in self.live if is_product(node) and signal.roots <= node.roots), None)
        reached = upstream(scores.live_parents if scores else (), is_dense)
        maps = [node for node in reached if node.roots == signal.roots]
        return list(dominators(parent for node in maps for parent in node.live_parents or [node]))[::-1]

    def _end_of_front(self, signal: Node) -> Node | None:
        """The sequence after the last convolution or linear map that all ways to the first attention go through."""
        way = self._way_to_first_attention(signal)
        steps = self.between([signal], way[-1:])
        done = [*filter(is_spatial, steps), *(with_bias(node) for node in way if is_dense(node))]
        if not done and self._layout(signal):
            return signal
        start = None
        for node in (node for node in way if all(map(node.follows, done))):
            start = node if self._layout(node) else start
            if start and (len(node.children) != 1 or node.children[0].op not in _FINISHING):
                break
        return start

    @cached_property
    def lengths(self) -> set[int]:
        """Those that a sequence may have. For images and frames, the run decides them."""
        lengths = {self.sizes.L, self.sizes.S}
        for node in self.live if self._signals else ():
            if node.op == "softmax" and len(node.shape) > 2:
                lengths.update(node.shape[-2:])
            elif node.op in CONVOLUTIONS | RESAMPLINGS:
                lengths.add(prod(node.shape[2:]))
        return lengths

    @cached_property
    def _grid(self) -> tuple[int, ...] | None:
        """The rows and columns of the feature maps whose cells are an attention's positions."""
        steps = self.live if self._signals else []
        keys = {node.shape[-1] for node in steps if node.op == "softmax"}
        maps = (node for node in steps if len(node.shape) == 4 and (node.op == "conv2d" or node in self._signals))
        return next((n.shape[2:] for n in maps if prod(n.shape[2:]) in keys and not is_spatial(n)), None)

    @cached_property
    def choices(self) -> list[Node]:
        """The indices of the greatest numbers in a live value, where the code goes on to use them."""
        indices = (node for node in self.tape.nodes if node.op in _RANKINGS and not node.real and node.parents[0].roots)
        return [node for node in indices if any(node in other.parents for other in self.tape.nodes[node.number :])]

    @cached_property
    def routers(self) -> list[Call]:
        """The calls of modules that pick experts for each position."""
        found = []
        for node in self.choices:
            holders = takewhile(self._is_one_sublayer, node.call.chain())
            found += [call for call in holders if call.module is not None and _holds_several(call.module)][-1:]
        return list(dict.fromkeys(found))

    def _is_one_sublayer(self, call: Call) -> bool:
        """Whether a call holds no start, no attention and no residual sum."""
        nodes = [node for node in self.live if call in node.call.chain()]
        entered = {self.origin(parent) for node in nodes for parent in node.live_parents if parent not in nodes}
        sums = (node for node in nodes if node.op == "add" and len(node.live_parents) > 1)
        residual = any(self.origin(parent) in entered - {None} for node in sums for parent in node.live_parents)
        attends = any(node.op == "softmax" and node.shape[-2:] == (self.sizes.L,) * 2 for node in nodes)
        return all(node.live_parents for node in nodes) and not attends and not residual

    def is_routed(self, node: Node) -> bool:
        return bool(self.routers) and any(call in self.routers for call in node.call.chain())

    def as_sequence(self, node: Node) -> Node | None:
        """The value, or what it is next rearranged into if it is flattened."""
        while not self.axes(node):
            if len(node.children) != 1 or node.children[0].op not in MOVES:
                return None
            node = node.children[0]
        return node

    def axes(self, node: Node) -> tuple[int, ...] | None:
        """The order of axes that makes a value (B, length, width), if it is a batch of sequences."""
        if node in self._flattened:
            return (0, 1, 2)
        return None if node in self.fronts else self._layout(node)

    @cached_property
    def _flattened(self) -> set[Node]:
        """The steps of the sub-layers that run, residual sum and all, on (B·length, width) rows."""
        found: set[Node] = set()
        for node in (node for node in self.live if len(node.shape) == 2 and self.sizes.B > 1):
            has_skip = any(child.op == "add" and len(child.live_parents) > 1 for child in node.children)
            goes_on = bool(node.live_parents) and found.issuperset(node.live_parents)
            if (goes_on and node.shape[0] == node.live_parents[0].shape[0]) or (has_skip and self._flattens(node)):
                found.add(node)
        return found

    def _flattens(self, node: Node) -> bool:
        if node.op not in RESHAPES or self.choices:  # experts, which also work on rows, are read as one block
            return False
        whole = node.live_parents[0]
        return self._layout(whole) == (0, 1, 2) and whole.shape[-1] == node.shape[-1]

    def _is_a_feature_map(self, node: Node) -> bool:
        return (
            len(node.shape) == 4 and node.shape[0] == self.sizes.B and self._grid in (node.shape[2:], node.shape[1:3])
        )

    def _layout(self, node: Node) -> tuple[int, ...] | None:
        shape, s = node.shape, self.sizes
        if self._is_a_feature_map(node):
            return (0, 2, 3, 1) if shape[2:] == self._grid else (0, 1, 2, 3)
        if node.op == "input" and node not in self._signals:
            return (0, 2, 1, 3) if len(shape) == 4 else (0, 1, 2)
        if len(shape) == 2 and s.B == 1:
            shape = (1, *shape)
        if len(shape) != 3 or s.B not in shape[:2]:
            return None
        batch = shape.index(s.B)
        first, second = (axis for axis in range(3) if axis != batch)
        has_a_class_token = shape[first] == s.d_model and shape[second] - 1 in self.lengths
        is_last = shape[second] in self.lengths or has_a_class_token
        if is_last and shape[first] not in self.lengths and node.op != "input":
            first, second = second, first
        is_one_vector = s.S == 1 and node.roots == {"source_frames"}
        return (batch, first, second) if shape[first] > 1 or is_one_vector else None

    def sequence(self, node: Node, value: Tensor | None = None) -> Array:
        """A value as (B, length, width)."""
        axes = self.axes(node)
        if axes is None:
            raise Unreadable(f"the value at {node.place.cited} is not laid out as a batch of sequences")
        data = array(node.value if value is None else value)
        data = data.reshape(self._unflattened(node)).transpose(axes)
        if self._is_a_feature_map(node):
            return data.reshape(len(data), -1, data.shape[-1])
        return data.reshape(*data.shape[:2], -1)

    def _unflattened(self, node: Node) -> tuple[int, ...]:
        batch = self.sizes.B
        return (batch, node.shape[0] // batch, node.shape[1]) if len(node.shape) == 2 else node.shape

    def equal(self, a: Node, b: Node) -> bool:
        """Whether two values are the same sequence, in whatever layout."""
        return a is b or bool(self.axes(a) and self.axes(b) and same(self.sequence(a), self.sequence(b)))

    def native(self, node: Node, sequence: Array) -> Tensor:
        """The inverse of `sequence`."""
        axes = self.axes(node) or ()
        order = [axes.index(axis) for axis in range(len(axes))]
        shape = self._unflattened(node)
        data = sequence.reshape([shape[axis] for axis in axes]).transpose(order).reshape(node.shape)
        return torch.from_numpy(data.copy()).to(node.value.dtype)

    def noise(self, node: Node) -> Tensor:
        return torch.tensor(self.random.standard_normal(node.shape), dtype=node.value.dtype)

    def function(self, start: Node, end: Node) -> Callable[[Array], Array]:
        """What lies between two sequences, as a function on (B, length, width) arrays."""
        return lambda x: self.sequence(end, self.replay({start: self.native(start, x)}, [end])[0])

    def origin(self, node: Node) -> Node | None:
        """The earliest sequence of which this value is only a rearrangement."""
        found = node if self.axes(node) else None
        while node.op in MOVES and len(set(node.live_parents)) == 1 and node.op not in ("cat", "pad", "setitem"):
            node = node.live_parents[0]
            found = node if self.axes(node) else found
        return found

    def last_sequence(self, node: Node) -> Node | None:
        """This value or, if it is flattened, pooled or cut to one position, the sequence that it was made from."""
        return next((n for n in reversed(self.live) if node.follows(n) and self.axes(n)), None)

    def carry(self, labels: Mapping[Node, Array], ends: list[Node]) -> dict[Node, Array]:
        """Follow labels, one on each number, through rearrangements and elementwise steps. −1 is no label."""
        held = {node: torch.tensor(label).reshape(node.shape).double() for node, label in labels.items()}

        def read(node: Node) -> Tensor:
            if node in held:
                return held[node]
            return torch.full(node.shape, -1.0).double() if node.real else node.value

        for node in self.between(labels, ends):
            if node.op in REARRANGEMENTS and (node.op != "setitem" or node.args[-1] in node.live_parents):
                held[node] = node.again(read).clamp(min=-1)
            elif fitting := [p for p in node.live_parents if p in held and p.value.numel() == node.value.numel()]:
                held[node] = held[fitting[0]].reshape(node.shape)
        return {node: label.long().numpy() for node, label in held.items()}


@dataclass
class Gather:
    """Numbers picked from several values, as one array. `index` counts through the values one after another."""

    nodes: list[Node]
    index: Array

    def __call__(self, values: Iterable[Tensor]) -> Array:
        flat = [value.detach().reshape(-1) for value in values]
        picked: Array = (flat[0] if len(flat) == 1 else torch.cat(flat)).double().numpy()[self.index]
        return picked

    def __getitem__(self, key: object) -> "Gather":
        return Gather(self.nodes, self.index[key])  # type: ignore[call-overload]

    def scatter(self, numbers: Array | float) -> dict[Node, Tensor]:
        """The values that would give these numbers."""
        counts = [node.value.numel() for node in self.nodes]
        flat = np.zeros(sum(counts))
        flat[self.index] = numbers
        pieces = zip(self.nodes, torch.from_numpy(flat).split_with_sizes(counts), strict=True)
        return {node: piece.reshape(node.shape).to(node.value.dtype) for node, piece in pieces}

    @staticmethod
    def of(pieces: Iterable[tuple[Node, Array]]) -> "Gather":
        """Join, along the first axis, arrays of flat positions in each value."""
        pieces = list(pieces)
        nodes = list(dict.fromkeys(node for node, _ in pieces))
        offsets = dict(zip(nodes, np.cumsum([0] + [node.value.numel() for node in nodes]), strict=False))
        are_rows = all(index.ndim == 2 for _, index in pieces)
        if are_rows and len({index.shape[1] for _, index in pieces}) > 1 and nodes[0].op not in PRODUCTS:
            raise Unreadable(f"the attention at {nodes[0].place.cited} is computed in pieces of different sizes")
        if len({index.shape[1:] for _, index in pieces}) != 1:
            raise Mismatch(nodes[0].place, "its heads differ in width")
        return Gather(nodes, np.concatenate([index + offsets[node] for node, index in pieces]))
