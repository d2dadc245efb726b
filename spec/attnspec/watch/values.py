"""The values of a watched run, and what can be read off the way in which they were made."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from torch import Tensor

from attnspec.subject import Place
from attnspec.trace.vocabulary import PRODUCTS, SOFTMAXES
from attnspec.watch.places import ModelCall

FUSED_ATTENTION = frozenset({"scaled_dot_product_attention", "multi_head_attention_forward"})
# For each operation that may drop: the position and the name of its rate.
RATES = {
    "dropout": (1, "p"),
    "scaled_dot_product_attention": (4, "dropout_p"),
    "multi_head_attention_forward": (10, "dropout_p"),
}
next_number = count().__next__


@dataclass(eq=False, slots=True, repr=False)
class Value:
    """A tensor. Only weights and constants are held; the rest is computed again when it is needed."""

    op: str
    shape: tuple[int, ...]
    place: Place
    held: Tensor | None = None
    func: Callable[..., Any] | None = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    item: int | None = None  # which of the operation's results it is
    parents: list["Value"] = field(default_factory=list)
    number: int = field(default_factory=next_number)
    depth: int = 0  # of a constant: how many steps have made it
    is_live: bool = False  # computed from the embedding of a token
    is_decided: bool = False  # a constant that live values chose, as an `argmax` is
    is_copy: bool = False  # `held` is safe from later writes
    call: ModelCall | None = None  # of a lookup
    none_passed_at: Place | None = None  # of an attention

    @property
    def live_parents(self) -> list["Value"]:
        return [parent for parent in self.parents if parent.is_live]

    @property
    def is_constant(self) -> bool:
        return self.held is not None and self.op != "weight"

    @property
    def tensor(self) -> Tensor:
        assert self.held is not None
        return self.held

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)


def ancestors(ends: Iterable[Value], stop: Callable[[Value], bool] = lambda _: False) -> list[Value]:
    """In the order in which they were made, with `ends` and with those at which the search stops."""
    pending, found = list(ends), set()
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            if not stop(value):
                pending += value.parents
    return sorted(found, key=lambda value: value.number)


def descendants(start: Value, among: list[Value]) -> list[Value]:
    """`among` is in order."""
    found = {start: None}
    for value in among:
        if any(parent in found for parent in value.parents):
            found[value] = None
    return list(found)[1:]


def ids_of(lookup: Value) -> Value:
    return next(parent for parent in lookup.parents if parent.is_constant and not parent.tensor.is_floating_point())


def table_of(lookup: Value) -> Value:
    return next(parent for parent in lookup.parents if parent is not ids_of(lookup))


def token_lookups(values: Iterable[Value]) -> list[Value]:
    """Without those of positions, whose ids are counted out."""
    lookups = [value for value in values if value.op == "lookup" and len(ids_of(value).shape) in (1, 2)]
    return [lookup for lookup in lookups if not _is_counted(ids_of(lookup))]


def _is_counted(ids: Value) -> bool:
    roots = [value for value in ancestors([ids]) if not value.parents]
    return all(root.op == "arange" for root in roots)


def mixes_positions(value: Value) -> bool:
    return value.op in FUSED_ATTENTION or (value.op in PRODUCTS and len(value.live_parents) > 1)


def is_dense(value: Value) -> bool:
    """A live value times a matrix."""
    has_matrix = any(len(parent.shape) == 2 and not parent.is_live for parent in value.parents)
    return value.op in PRODUCTS and len(value.live_parents) == 1 and has_matrix


def _scores_of(value: Value) -> list[Value] | None:
    """The steps from a product of queries and keys to this softmax, or to the `exp` of one that is written out."""
    if value.op not in SOFTMAXES:
        return None
    steps = ancestors([value], lambda step: step.op in PRODUCTS or step.op == "lookup" or step.held is not None)
    return steps if any(step.op in PRODUCTS and _is_of_two_sequences(step) for step in steps) else None


def _is_of_two_sequences(product: Value) -> bool:
    """Those that are not made from tokens are not live, and are told from a matrix of weights by their axes."""
    return sum(parent.is_live or (parent.held is None and len(parent.shape) > 2) for parent in product.parents) > 1


def is_attention(value: Value) -> bool:
    return value.op in FUSED_ATTENTION or _scores_of(value) is not None


def masks_of(attention: Value) -> list[Value]:
    """The constants that go into its scores."""
    return [value for value in _scores_of(attention) or attention.parents if value.is_constant and value.shape]


def key_count(attention: Value) -> int:
    if attention.op in SOFTMAXES:
        return attention.shape[-1]
    keys: Value = attention.argument(1, "key")
    return keys.shape[0 if attention.op == "multi_head_attention_forward" else -2]


def dropout_of(value: Value) -> tuple[float, bool]:
    """Its rate, and whether it was dropping."""
    if value.op not in RATES:
        return 0.0, False
    rate = float(value.argument(*RATES[value.op], 0.0))
    is_on = value.argument(2, "training", value.kwargs.get("train", True)) if value.op == "dropout" else True
    return rate, bool(rate and is_on and value.kwargs.get("training", True))
