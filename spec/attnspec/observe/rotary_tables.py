"""How a table of sines and cosines is made. No tape shows a constructor, so the model is built and called once more."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from attnspec.observe.specimen import Modes, Pass, Specimen, as_tensors, wanted_by
from attnspec.parts.rotary import TABLE_ROUNDING, HalfPrecision, Table, TablePlaces
from attnspec.subject import Place
from attnspec.trace.flow import call_of, nearest
from attnspec.trace.origins import Formula
from attnspec.trace.remedies import HALVES, Portable
from attnspec.trace.tape import Node, tensors_in
from attnspec.trace.vocabulary import op_name, spelling

_POWERS = ("pow", "rpow", "exp", "exp2", "logspace")
_FLOORS = ("floordiv", "floor_divide", "floor")
_DOUBLINGS = ("cat", "stack", "repeat", "repeat_interleave")
_PRODUCTS = ("outer", "ger", "mul", "matmul", "einsum", "div")
_HALF_CASTS = {"half": torch.float16, "bfloat16": torch.bfloat16}


@dataclass
class _History:
    """The steps that made one tensor."""

    steps: dict[tuple[str, Place], None] = field(default_factory=dict)  # in order
    rounded: HalfPrecision | None = None  # the first step that held its positions or angles in 16 bits
    has_sine: bool = False
    grows: bool = False  # the frequencies under its sines rise from column to column

    def last(self, ops: tuple[str, ...]) -> Place | None:
        return next((place for op, place in reversed(self.steps) if op in ops), None)


class _Reached(BaseException):
    """Ends the run, past any `except Exception` of the user's."""


class _Historian(Portable):
    """Keeps the history of each tensor that needs no gradient, until the run reaches one step of the tape."""

    def __init__(self, name: str, step: Node, keeps_halves: bool = False) -> None:
        super().__init__(name)
        self.step, self.keeps_halves = step, keeps_halves
        self.histories: dict[int, tuple[Tensor, _History]] = {}  # by id, which the tensor keeps taken
        self.found = _History()
        self.sines = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, kwargs = op_name(func), kwargs or {}
        if self.keeps_halves and spelling(func) in _HALF_CASTS:
            result = func(*args, **kwargs)
        else:
            result = super().__torch_function__(func, types, args, kwargs)
        outputs = [args[0]] if op == "setitem" else result if isinstance(result, tuple | list) else [result]
        if made := [tensor for tensor in outputs if isinstance(tensor, Tensor)]:
            self._note(op, args, made, asked=[_HALF_CASTS.get(spelling(func)), *args, *kwargs.values()])
        return result

    def _note(self, op: str, args: Any, made: list[Tensor], asked: list[object]) -> None:
        """Give each tensor that a step has made its history. `asked` holds any dtype that the step was asked for."""
        given = args[:1] if op == "to" else [arg for arg in args if isinstance(arg, Tensor | list | tuple)]
        operands = list(tensors_in(given))
        histories = [self.histories[id(tensor)][1] for tensor in operands if id(tensor) in self.histories]
        if op == self.step.op and made[0].shape == self.step.shape and self.stack.here()[1] == self.step.place:
            self.found = _joined([history for history in histories if history.has_sine])
            raise _Reached
        for tensor in (tensor for tensor in made if not tensor.requires_grad):
            halves = (each for each in (*asked, tensor.dtype) if isinstance(each, torch.dtype) and each in HALVES)
            self.histories[id(tensor)] = (
                tensor,
                self._after(op, _joined(histories), operands, tensor, next(halves, None)),
            )

    def _usable(self, argument: object) -> object:
        return argument if self.keeps_halves and isinstance(argument, torch.dtype) else super()._usable(argument)

    def _after(
        self, op: str, history: _History, operands: list[Tensor], result: Tensor, half: torch.dtype | None
    ) -> _History:
        place = self.stack.here()[1]
        if op in ("sin", "cos", "polar") or (op == "exp" and result.is_complex()):
            op, history.has_sine = "sine", True
            history.grows = _grows(operands[-1].imag if operands[-1].is_complex() else operands[-1])
            self.sines += 1
        history.steps[op, place] = None
        if history.has_sine:
            return history
        if op in _POWERS:  # rounded frequencies are only other frequencies
            history.rounded = None
        elif half and not history.rounded and result.numel() > 1 and result.abs().max() >= 2:  # no frequency is so high
            history.rounded = HalfPrecision(place, str(half).removeprefix("torch."))
        return history


def _grows(angles: Tensor) -> bool:
    """Whether, along an axis on which they rise evenly, the first rises by at most 1 and a later one by more."""
    for axis in (axis for axis, size in enumerate(angles.shape) if size > 3):
        rises = angles.detach().movedim(axis, 0)[:4].double().diff(dim=0).flatten(1).abs()
        if 0 < rises[0, 0] < 1 + TABLE_ROUNDING < rises[0].max() and torch.allclose(rises, rises[0], rtol=1e-3):
            return True
    return False


def _joined(histories: list[_History]) -> _History:
    steps = {step: None for history in histories for step in history.steps}
    rounded = next((history.rounded for history in histories if history.rounded), None)
    return _History(steps, rounded, any(h.has_sine for h in histories), any(h.grows for h in histories))


class Tables:
    def __init__(self, specimen: Specimen, run: Pass) -> None:
        self.specimen, self.run = specimen, run
        self._known: dict[Place, Table] = {}

    def table_of(self, step: Node) -> Table:
        """The table that this step multiplies by. Layers that do so on one line share the answer."""
        if step.place not in self._known:
            self._known[step.place] = self._table(step)
        return self._known[step.place]

    def _table(self, step: Node) -> Table:
        historian, module, recipe = _Historian(self.specimen.name, step), None, self.specimen.recipe
        # A constructor may work only once.
        with self.specimen.conditions(), suppress(Exception, _Reached), historian.start(recipe.build):
            module = recipe.build(self.specimen.sizes)
        sines_when_built = historian.sines
        history = self._called(module, historian) if module is not None else _History()

        def rounded_in_a_half_model() -> HalfPrecision | None:
            if historian.sines == sines_when_built:  # casting a finished table does no harm
                return None
            return self._called(module, _Historian(self.specimen.name, step, keeps_halves=True)).rounded

        return Table(
            places=lambda: self._places(step, history),
            is_seen=history.has_sine,
            grows=history.grows,
            rounded=history.rounded,
            rounded_in_a_half_model=cache(rounded_in_a_half_model),
        )

    def _places(self, step: Node, history: _History) -> TablePlaces:
        """The lines that make the table.

        What ran when the file was loaded has no history, and is sought in the source.
        """
        early = _History(dict.fromkeys(takewhile(lambda each: each[0] != "sine", history.steps)))
        power, doubling = early.last(_POWERS), history.last(_DOUBLINGS)
        angles = early.last(_PRODUCTS) or history.last(("sine",))
        if not power:
            stored = (node for node in self.run.tape.nodes if node.op == "leaf" and not node.learned)
            read_at = next((n.place for n in stored if any(c.follows(n) for c in step.constants)), step.place)
            formula = Formula(read_at, self.specimen.module, self.run.tape.stack.calls)
            power, angles = formula.exponent, angles or formula.sines
            doubling = doubling or nearest(read_at, call_of(*_DOUBLINGS))
        return TablePlaces(power, early.last(_FLOORS), doubling, angles or power)

    def _called(self, module: Any, historian: _Historian) -> _History:
        call: Callable[..., Any] = self.specimen.recipe.call
        with self.specimen.conditions(), suppress(Exception, _Reached):  # it may not run in half precision
            tensors = as_tensors(self.run.inputs, wanted_by(call))
            if historian.keeps_halves:
                tensors = {name: t.bfloat16() if t.is_floating_point() else t for name, t in tensors.items()}
                module = module.bfloat16() if isinstance(module, nn.Module) else module
            Modes(module).set(False)
            with historian.start(call):
                call(module, **tensors)
        return historian.found
