"""Keeps a run going past the errors that have a known remedy, and notes where each was."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch._ops import HigherOrderOperator
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from attnspec.subject import Place, Span
from attnspec.trace.composites import steps_of
from attnspec.trace.errors import Opaque
from attnspec.trace.frames import Call, Stack
from attnspec.trace.vocabulary import CASTS, op_name, spelling

HALVES = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Dropout:
    place: Place
    rate: float
    active: bool


class Portable(TorchFunctionMode):
    """Runs code for a GPU on the CPU, half precision in float32, and `view` as `reshape` where it would fail."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name, self.stack = name, Stack(name)
        self.devices: list[Place] = []
        self.views: list[Place] = []

    def start(self, adapter: object) -> Self:
        """`adapter` is the function about to be called, which is no part of the user's model."""
        self.stack.start(sys._getframe(1), adapter)
        return self

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, kwargs = op_name(func), kwargs or {}
        if op in CASTS or "device" in kwargs or "dtype" in kwargs:
            func, args, kwargs = self._on_cpu_in_float32(func, args, kwargs)
        if op == "view":
            return self._view(func, (*args, *kwargs.values()))
        if op == "scaled_dot_product_attention":
            with _kernels_for_the_cpu():
                return self._dispatch(op, func, args, kwargs)
        return self._dispatch(op, func, args, kwargs)

    def _dispatch(self, op: str, func: Any, args: Any, kwargs: Any) -> Any:
        return self.run(op, func, args, kwargs)

    def run(self, op: str, func: Any, args: Any, kwargs: Any) -> Any:
        return func(*args, **kwargs)

    def _on_cpu_in_float32(self, func: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
        name = spelling(func)
        if name == "cuda":
            func, args, kwargs = Tensor.to, (args[0], "cuda"), {}
        elif name in ("half", "bfloat16"):
            func = Tensor.float
        elif name == "to" and len(args) > 1 and type(args[1]) is int:  # the number of a device
            args = (args[0], "cpu", *args[2:])
        if type(kwargs.get("device")) is int:
            kwargs = kwargs | {"device": "cpu"}
        return func, tuple(map(self._usable, args)), {key: self._usable(value) for key, value in kwargs.items()}

    def _usable(self, argument: object) -> object:
        """The CPU for a GPU, and float32 for half precision. Any other argument stays as it is."""
        if isinstance(argument, torch.dtype) and argument in HALVES:
            return torch.float32
        if isinstance(argument, str | torch.device) and str(argument).startswith(("cuda", "mps", "torch.cuda.")):
            self.devices.append(self.stack.here()[1])
            names_a_type = str(argument).endswith("Tensor")
            return str(argument).replace(".cuda", "").replace("Half", "Float") if names_a_type else "cpu"
        return argument

    def _view(self, func: Any, args: Any) -> Any:
        """Only the layout in memory is at fault if `view` fails and `reshape` does not."""
        if not args[0].is_contiguous() and _fails(func, args) and not _fails(Tensor.reshape, args):
            self.views.append(self.stack.here()[1])
            func = Tensor.reshape
        return self.run("view", func, args, {})


class Lenient(Portable):
    """Also does composite operations step by step. Dropout drops nothing, and a batch norm keeps its statistics."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.dropouts: list[Dropout] = []
        self.composites: dict[tuple[Call, Place, Span | None], str] = {}  # by the expression that called each

    def _dispatch(self, op: str, func: Any, args: Any, kwargs: Any) -> Any:
        if isinstance(func, HigherOrderOperator):
            raise Opaque(f"it calls `{op}` at {self.stack.here()[1].cited}, whose inside cannot be watched")
        if op == "batch_norm" and "momentum" in kwargs:
            kwargs = kwargs | {"momentum": 0.0}
        if op == "dropout":
            return self._dropout(func, args, kwargs)
        if steps := steps_of(op, func):
            return self._in_steps(op, func, steps, args, kwargs)
        return self.run(op, func, args, kwargs)

    def _dropout(self, func: Any, args: Any, kwargs: Any) -> Any:
        given = dict(zip(("input", "p", "training"), args, strict=False)) | kwargs
        if not isinstance(given["input"], Tensor):
            return func(*args, **kwargs)  # for the error that the user would see
        rate, active = float(given.get("p", 0.5)), bool(given.get("training", given.get("train", True)))
        self.dropouts.append(Dropout(self.stack.here()[1], rate, active))
        if rate and active and (given.get("inplace") or func.__name__.endswith("_")):
            return self.run("dropout", Tensor.mul_, (given["input"], 1), {})  # autograd must see the write
        return self.run("dropout", torch.clone, (given["input"],), {})

    def _in_steps(self, op: str, func: Any, steps: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        call, place = self.stack.here()
        self.composites[call, place, place.span] = op
        if op != "scaled_dot_product_attention":
            with self:
                return steps(*args, **kwargs)
        with torch.no_grad():  # the real kernel checks the arguments, and gives the layout in memory
            real = func(*args, **kwargs)
        with self:
            return real.copy_(steps(*args, **kwargs))


def _kernels_for_the_cpu() -> AbstractContextManager[object]:
    """For code that has switched off the one back end that takes any input."""
    if torch.backends.cuda.math_sdp_enabled():
        return nullcontext()
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH])


def _fails(func: Any, args: Any) -> bool:
    try:
        func(*args)
    except (RuntimeError, TypeError):
        return True
    return False
