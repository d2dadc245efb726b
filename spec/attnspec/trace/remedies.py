"""Keeps a run going past the errors that have a known remedy, and notes where each was."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import torch
from torch._ops import HigherOrderOperator
from torch.overrides import TorchFunctionMode

from attnspec.subject import Place
from attnspec.trace.errors import Opaque
from attnspec.trace.frames import Stack

_ALIASES = {"truediv": "div", "true_divide": "div", "divide": "div", "multiply": "mul", "subtract": "sub"}
_ALIASES |= {"concat": "cat", "concatenate": "cat", "safe_softmax": "softmax", "rmatmul": "matmul"}
_ALIASES |= {prefix + op: op for prefix in "ir" for op in ("add", "sub", "mul", "div")} | {"itruediv": "div"}
_DEVICE_TAKERS = ("to", "type", "cuda")
_CASTS = ("to", "type", "half", "bfloat16")
HALVES = (torch.float16, torch.bfloat16)


def _widened(value: object) -> object:
    return torch.float32 if isinstance(value, torch.dtype) and value in HALVES else value


@cache
def op_name(func: Any) -> str:
    """`add` for torch.add, Tensor.add_ and `+` alike; a property such as `.T` goes by its own name."""
    name: str = getattr(func, "__name__", "")
    name = (func.__self__.__name__ if name == "__get__" else name).strip("_")
    return "dropout" if "dropout" in name else _ALIASES.get(name, name)


@dataclass(frozen=True)
class Dropout:
    place: Place
    rate: float
    active: bool


class Lenient(TorchFunctionMode):
    """Runs CUDA code on the CPU, half precision in float32, and `view` as `reshape` where it would fail.

    Dropout is noted and drops nothing, and a batch norm keeps its running statistics.
    """

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self.devices: list[Place] = []
        self.views: list[Place] = []
        self.dropouts: list[Dropout] = []

    def start(self, adapter: object) -> Self:
        """`adapter` is the function about to be called, which is no part of the user's model."""
        self.stack = Stack(sys._getframe(1), self.name, adapter)
        return self

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, kwargs = op_name(func), kwargs or {}
        if isinstance(func, HigherOrderOperator):
            raise Opaque(f"it calls `{op}` at {self.stack.here()[1].cited}, whose inside cannot be watched")
        if op == "batch_norm" and "momentum" in kwargs:
            kwargs = kwargs | {"momentum": 0.0}
        if op in _DEVICE_TAKERS or "device" in kwargs:
            func, args, kwargs = self._on_cpu(op, func, args, kwargs)
        if op in _CASTS or "dtype" in kwargs:
            func = torch.Tensor.float if op in ("half", "bfloat16") else func
            args, kwargs = tuple(map(_widened, args)), {key: _widened(value) for key, value in kwargs.items()}
        if op == "dropout":
            return self._dropout(func, args, kwargs)
        if op == "view" and not isinstance(args[-1], torch.dtype) and not args[0].is_contiguous():
            try:
                func(*args, **kwargs)
            except RuntimeError as error:
                if "view size is not compatible" not in str(error):
                    raise
                self.views.append(self.stack.here()[1])
                func = torch.Tensor.reshape
        if op in _OPENED:
            return _OPENED[op](self, func, args, kwargs)
        return self.run(op, func, args, kwargs)

    def _dropout(self, func: Any, args: Any, kwargs: Any) -> Any:
        given = dict(zip(("input", "p", "training"), args, strict=False)) | kwargs
        if not isinstance(given["input"], torch.Tensor):
            return func(*args, **kwargs)  # for the error that the user would see
        rate, active = float(given.get("p", 0.5)), bool(given.get("training", given.get("train", True)))
        self.dropouts.append(Dropout(self.stack.here()[1], rate, active))
        if rate and active and (given.get("inplace") or func.__name__.endswith("_")):
            return self.run("dropout", torch.Tensor.mul_, (given["input"], 1), {})  # autograd must see the write
        return self.run("dropout", torch.clone, (given["input"],), {})

    def run(self, op: str, func: Any, args: Any, kwargs: Any) -> Any:
        return func(*args, **kwargs)

    def _on_cpu(self, op: str, func: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
        def moved(value: object) -> object:
            if not isinstance(value, str | torch.device) or not str(value).startswith(("cuda", "mps")):
                return value
            self.devices.append(self.stack.here()[1])
            return "cpu"

        if op == "cuda":
            return torch.Tensor.to, (args[0], moved("cuda")), {}
        if op == "to" and len(args) > 1 and type(args[1]) is int:
            args = (args[0], "cpu", *args[2:])
        if type(kwargs.get("device")) is int:
            kwargs = kwargs | {"device": "cpu"}
        return func, tuple(map(moved, args)), {key: moved(value) for key, value in kwargs.items()}

    def _multi_head(self, func: Any, args: Any, kwargs: Any) -> Any:
        with self:
            return _undispatched(func)(*args, **kwargs)

    def _fused(self, func: Any, args: Any, kwargs: Any) -> Any:
        """The real kernel checks the arguments and gives the memory layout; its documented steps give the stages."""
        with torch.no_grad():
            real = func(*args, **kwargs)
        with self:
            return real.copy_(_fused_steps(*args, **kwargs))


_OPENED: dict[str, Callable[[Lenient, Any, Any, Any], Any]] = {
    "multi_head_attention_forward": Lenient._multi_head,
    "scaled_dot_product_attention": Lenient._fused,
}


@cache
def _undispatched(func: Any) -> Any:
    """One of torch's Python functions that does not hand itself to the mode, so that the mode sees its inside."""
    scope = func.__globals__ | {"has_torch_function": lambda _: False}
    return type(func)(func.__code__, scope, func.__name__, func.__defaults__, func.__closure__)


def _fused_steps(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    if enable_gqa:
        key, value = (t.repeat_interleave(query.size(-3) // t.size(-3), -3) for t in (key, value))
    scores = query @ key.transpose(-2, -1) * (query.size(-1) ** -0.5 if scale is None else scale)
    if is_causal:
        scores = scores.masked_fill(~torch.ones(scores.shape[-2:], dtype=torch.bool).tril(), -torch.inf)
    if attn_mask is not None:
        scores = scores.masked_fill(~attn_mask, -torch.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    return torch.dropout(torch._safe_softmax(scores, -1), dropout_p, True) @ value
