"""Note how each tensor is made, and leave every operation as it is.

A `Tape` keeps every value and changes how the code runs, which suits a small model that is ours to spoil. This keeps
no activation, so it suits the user's own run at its own size.
"""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from attnspec.subject import Place
from attnspec.trace.vocabulary import EQUALITIES, ORDERINGS, SOFTMAXES, TRIANGLES
from attnspec.trace.writes import may_write, on_a_copy
from attnspec.watch.places import here, model_call, where_none_is_passed
from attnspec.watch.values import FUSED_ATTENTION, Value, next_number

_BEGINNINGS = TRIANGLES | EQUALITIES | ORDERINGS | {"arange"}  # masks and positions are followed from these on
_DEEPEST = 30  # steps for which the making of a constant is cached_per_part
_LARGE = 2_000_000  # a constant with more numbers is not copied


def mapped(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """With the items of one kind changed, in tuples, lists and dicts at any depth."""
    if isinstance(value, kind):
        return change(value)
    if type(value) is dict:
        return {key: mapped(item, kind, change) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)([mapped(item, kind, change) for item in value])
    return value


def _operands(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif type(value) in (tuple, list) and value and not isinstance(value[0], float):
            yield from _operands(value)


def _version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def _is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or (tensor.requires_grad and tensor.is_leaf and not tensor._is_view())


def _is_lookup(op: str, args: Any) -> bool:
    if op == "embedding":
        return True
    if op != "getitem" or not isinstance(args[1], Tensor):
        return False
    return isinstance(args[0], nn.Parameter) and args[0].dim() == 2 and args[1].dtype in (torch.int64, torch.int32)


class Operation(NamedTuple):
    """One that is about to run."""

    value: Value  # what each of its results has in common
    is_computed: bool  # from a weight or a live value
    written: Tensor | None  # the operand that it changes


class Recorder:
    def __init__(self) -> None:
        self._known: dict[int, tuple[weakref.ref[Tensor], Value, int | None]] = {}  # by id; with the tensor's version
        self.weights: dict[int, Tensor] = {}  # by id: those that live values were computed from

    def forget(self) -> None:
        """What has been computed so far is a constant to all that follows."""
        self._known = {key: entry for key, entry in list(self._known.items()) if entry[1].is_constant}

    def find(self, tensor: object) -> Value | None:
        entry = self._known.get(id(tensor))
        return entry[1] if entry else None

    def before(self, op: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Operation | None:
        """None if the operation is not worth noting."""
        operands = list(_operands((*args, *kwargs.values())))
        known = [value for tensor in operands if (value := self.find(tensor))]
        is_lookup, writes = _is_lookup(op, args), bool(operands) and may_write(func, kwargs)
        is_learned = torch.is_grad_enabled() and not writes and any(tensor.requires_grad for tensor in operands)
        is_computed = is_lookup or is_learned or any(value.held is None for value in known)
        matters = is_computed or op in _BEGINNINGS or any(value.is_constant for value in known)
        if not matters or (writes and _is_weight(operands[0])):
            return None
        value = Value("lookup" if is_lookup else op, (), here(), func=on_a_copy(func) if writes else func)

        def traced(tensor: Tensor) -> Value:
            value.parents.append(self._value(tensor, value.place, is_computed))
            return value.parents[-1]

        value.args, value.kwargs = mapped((tuple(args), kwargs), Tensor, traced)
        return Operation(value, is_computed, operands[0] if writes else None)

    def after(self, operation: Operation, result: object) -> list[Value]:
        """The values that it made."""
        outputs = result if operation.written is None else operation.written
        made = []
        for item, tensor in enumerate(outputs) if isinstance(outputs, tuple | list) else [(None, outputs)]:
            if not isinstance(tensor, Tensor):
                break
            if tensor.layout == torch.strided and not tensor.is_nested and not _is_weight(tensor):
                value = replace(operation.value, shape=tuple(tensor.shape), item=item, number=next_number())
                if operation.is_computed and tensor.is_floating_point():
                    self._as_computed(value)
                else:
                    self._as_constant(value, tensor, operation.is_computed)
                self._remember(tensor, value)
                made.append(value)
        return made

    def _as_computed(self, value: Value) -> None:
        value.is_live = value.op == "lookup" or any(parent.is_live for parent in value.parents)
        self.weights.update((id(parent.held), parent.tensor) for parent in value.parents if parent.op == "weight")
        if value.op == "lookup":
            value.call = model_call()
        elif value.op in FUSED_ATTENTION or value.op in SOFTMAXES:
            value.none_passed_at = where_none_is_passed()

    @staticmethod
    def _as_constant(value: Value, tensor: Tensor, is_computed: bool) -> None:
        value.held = tensor.data
        value.is_decided = is_computed or any(parent.is_decided for parent in value.parents)
        value.depth = 1 + max((parent.depth for parent in value.parents), default=0)
        if is_computed or value.depth > _DEEPEST:
            value.func, value.args, value.kwargs, value.parents, value.depth = None, (), {}, [], 0

    def _value(self, tensor: Tensor, place: Place, must_last: bool) -> Value:
        value = self._current(tensor)
        if value is None:
            is_weight = _is_weight(tensor)
            value = Value("weight" if is_weight else "leaf", tuple(tensor.shape), place)
            value.held = tensor if is_weight else tensor.data
            self._remember(tensor, value)
        if must_last and value.is_constant and not value.is_copy and self._is_worth_copying(value.tensor):
            value.held, value.is_copy = value.tensor.clone(), True
        return value

    @staticmethod
    def _is_worth_copying(tensor: Tensor) -> bool:
        """Ids and masks are often written to again; a table of positions is not."""
        return tensor.numel() < _LARGE and not tensor.is_floating_point()

    def _current(self, tensor: Tensor) -> Value | None:
        """None for a tensor that is new, or a constant that has been written to through another view."""
        if (entry := self._known.get(id(tensor))) is None:
            return None
        _, value, version = entry
        if value.op == "weight":
            return value
        if version is None and value.is_copy:
            return value if torch.equal(value.tensor, tensor) else None
        if version == _version(tensor):
            return value
        if value.is_constant:
            return None
        return Value("overwritten", value.shape, here(), parents=[value], is_live=value.is_live)

    def _remember(self, tensor: Tensor, value: Value) -> None:
        key = id(tensor)
        self._known[key] = weakref.ref(tensor, lambda _: self._known.pop(key, None)), value, _version(tensor)
