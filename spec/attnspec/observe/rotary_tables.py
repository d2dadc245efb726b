"""How a table of sines and cosines is made. No tape shows a constructor, so the model is built and called once more."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from itertools import takewhile
from traceback import walk_tb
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
    """Ends the run at the step that was sought. It is no `Exception`, so the user's code does not catch it."""


class _Historian(Portable):
    """Keeps the history of each tensor that needs no gradient, until the run reaches one step of the tape."""

    def __init__(self, name: str, step: Node, keeps_halves: bool = False) -> None:
        super().__init__(name)
        self.step, self.keeps_halves = step, keeps_halves
        self.histories: dict[int, tuple[Tensor, _History]] = {}  # by id; keeping the tensor stops its id being reused
        self.found = _History()
        self.sines = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, kwargs = op_name(func), kwargs or {}
        if self.keeps_halves and spelling(func) in _HALF_CASTS:
            result = func(*args, **kwargs)
        else:
            result = super().__torch_function__(func, types, args, kwargs)
        outputs = [args[0]] if op == "setitem" else result if isinstance(result, tuple | list) else [result]
        if made := [tensor for tensor in outputs if isinstance(tensor, Tensor) and not tensor.is_meta]:
            given = [*args, *(value for name, value in kwargs.items() if name != "out")]
            self.note(op, given, made, cast_to=_HALF_CASTS.get(spelling(func)))
        return result

    def note(self, op: str, given: list[object], made: list[Tensor], cast_to: torch.dtype | None) -> None:
        """Give each tensor that a step has made its history. `cast_to` is the type of a `half()` or `bfloat16()`."""
        read = given[:1] if op == "to" else [each for each in given if isinstance(each, Tensor | list | tuple)]
        operands = list(tensors_in(read))
        histories = [self.histories[id(tensor)][1] for tensor in operands if id(tensor) in self.histories]
        if op == self.step.op and made[0].shape == self.step.shape and self.stack.here()[1] == self.step.place:
            self.found = _joined([history for history in histories if history.has_sine])
            raise _Reached
        for tensor in (tensor for tensor in made if not tensor.requires_grad):
            dtypes = (each for each in (cast_to, *given, tensor.dtype) if isinstance(each, torch.dtype))
            half = next((dtype for dtype in dtypes if dtype in HALVES), None)
            self.histories[id(tensor)] = tensor, self._with_step(op, _joined(histories), operands, tensor, half)

    def _usable(self, argument: object) -> object:
        return argument if self.keeps_halves and isinstance(argument, torch.dtype) else super()._usable(argument)

    def _with_step(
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
        if op in _POWERS:  # this makes the frequencies, and rounding those does no harm
            history.rounded = None
        elif (
            half and not history.rounded and result.numel() > 1 and result.abs().max() >= 2
        ):  # too large for frequencies
            history.rounded = HalfPrecision(place, str(half).removeprefix("torch."))
        return history


@contextmanager
def _until_the_code_stops() -> Iterator[None]:
    """Run the user's code as far as it gets. An error in the historian's own notes is ours, and is raised."""
    try:
        yield
    except _Reached:
        pass
    except Exception as error:  # a constructor may work only once, and a model may not run in half precision
        if any(frame.f_code is _Historian.note.__code__ for frame, _ in walk_tb(error.__traceback__)):
            raise


def _grows(angles: Tensor) -> bool:
    """Whether the first frequency is at most 1 and a later one is higher.

    A frequency is how much an angle rises from one position to the next. The positions' axis is one on which the angles
    rise evenly.
    """
    if angles.dim() < 2 or not angles.numel():
        return False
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
        with self.specimen.conditions(), _until_the_code_stops(), historian.start(recipe.build):
            module = recipe.build(self.specimen.sizes)
        sines_when_built = historian.sines
        history = self._history_in_a_call(module, historian) if module is not None else _History()

        def rounded_in_a_half_model() -> HalfPrecision | None:
            if historian.sines == sines_when_built:  # casting a finished table does no harm
                return None
            return self._history_in_a_call(module, _Historian(self.specimen.name, step, keeps_halves=True)).rounded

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
        before_sine = _History(dict.fromkeys(takewhile(lambda each: each[0] != "sine", history.steps)))
        power, doubling = before_sine.last(_POWERS), history.last(_DOUBLINGS)
        angles = before_sine.last(_PRODUCTS) or history.last(("sine",))
        if not power:
            stored = (node for node in self.run.tape.nodes if node.op == "leaf" and not node.learned)
            read_at = next((n.place for n in stored if any(c.follows(n) for c in step.constants)), step.place)
            formula = Formula(read_at, self.specimen.module, self.run.tape.stack.calls)
            power, angles = formula.exponent, angles or formula.sines
            doubling = doubling or nearest(read_at, call_of(*_DOUBLINGS))
        return TablePlaces(power, before_sine.last(_FLOORS), doubling, angles or power)

    def _history_in_a_call(self, module: Any, historian: _Historian) -> _History:
        call, modes = self.specimen.recipe.call, Modes(module)
        with self.specimen.conditions():
            tensors = as_tensors(self.run.inputs, wanted_by(call))
            if historian.keeps_halves:
                tensors = {name: t.bfloat16() if t.is_floating_point() else t for name, t in tensors.items()}
            with _until_the_code_stops():
                if historian.keeps_halves and isinstance(module, nn.Module):
                    module.bfloat16()
                modes.set(False)
                with historian.start(call):
                    call(module, **tensors)
        return historian.found
