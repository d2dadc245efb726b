"""The parts of loading that need torch. Imported only once the user's code calls for them."""

import argparse
import inspect
import math
import sys
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from attnspec.loader.absent import Absent, AbsentError
from attnspec.loader.guard import Refused

MAX_ELEMENTS = 20_000_000  # for one statement: a 4096 × 4096 mask fits
_BY_SHAPE = {torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn}
_BY_SIZE = {torch.full, torch.randint, torch.normal}


class SmallTensors(TorchFunctionMode):
    """Refuses data-sized tensors, and keeps on the CPU those that are sent to a GPU that is not there."""

    elements = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _BY_SHAPE or func in _BY_SIZE:
            shapes = [value for value in (*args, kwargs.get("size")) if isinstance(value, tuple | list)]
            self.elements += math.prod(shapes[0] if shapes else args if func in _BY_SHAPE else ())
            if self.elements > MAX_ELEMENTS:
                raise Refused("it makes large tensors")
        if not torch.cuda.is_available():
            if func is torch.Tensor.cuda:
                return args[0]
            args = [_here(value) for value in args] if func is torch.Tensor.to else args
            kwargs = {key: _here(value) for key, value in kwargs.items()}
        return func(*args, **kwargs)


def _here(value: object) -> object:
    return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value


class Hyperparameters(argparse.Namespace):
    def __getitem__(self, name: str) -> object:
        return getattr(self, name)


def stand_in(absent: Absent) -> type:
    """A base class for one whose package is missing: a plain module, with what Lightning's users call on theirs."""

    class StandIn(torch.nn.Module):
        def __init__(self, *args: object, **kwargs: object) -> None:
            if args or kwargs:  # the real base would have built something from them
                raise AbsentError(absent)
            super().__init__()

        def forward(self, *args: object, **kwargs: object) -> None:
            raise AbsentError(absent)

        def __getattr__(self, name: str) -> Any:
            try:
                return super().__getattr__(name)
            except AttributeError as error:
                raise AttributeError(f"{error}; its base class is missing, as {absent.reason}") from None

        def save_hyperparameters(self, *args: object, **kwargs: object) -> None:
            given = inspect.getargvalues(sys._getframe(1))
            named = {name: given.locals[name] for name in given.args[1:]}
            self.hparams = Hyperparameters(**named, **given.locals.get(given.keywords or "", {}))

        def log(self, *args: object, **kwargs: object) -> None:
            pass

        @property
        def device(self) -> torch.device:
            return next(self.parameters(), torch.empty(0)).device

    return StandIn
