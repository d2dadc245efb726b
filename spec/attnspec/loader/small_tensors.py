"""The part of the work guard that watches torch. Imported only once torch is."""

import math
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from attnspec.loader.errors import Refused

MAX_ELEMENTS = 20_000_000  # for one statement: a 4096 × 4096 mask fits
_TAKE_LOOSE_SIZES = {torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn}  # zeros(2, 3) or zeros((2, 3))
_TAKE_A_SHAPE = {torch.full, torch.randint, torch.normal}


class SmallTensors(TorchFunctionMode):
    """Refuses data-sized tensors, and keeps on the CPU those that are sent to a GPU that is not there."""

    elements = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.elements += _elements_made(func, args, kwargs)
        if self.elements > MAX_ELEMENTS:
            raise Refused("it makes large tensors")
        if not torch.cuda.is_available():
            if func is torch.Tensor.cuda:
                return args[0]
            args = [_on_cpu(value) for value in args] if func is torch.Tensor.to else args
            kwargs = {key: _on_cpu(value) for key, value in kwargs.items()}
        return func(*args, **kwargs)


def _elements_made(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    shapes = [value for value in (*args, kwargs.get("size")) if isinstance(value, tuple | list)]
    if func in _TAKE_LOOSE_SIZES:
        return math.prod(shapes[0] if shapes else args)
    return math.prod(shapes[0]) if func in _TAKE_A_SHAPE and shapes else 0


def _on_cpu(value: object) -> object:
    return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value
