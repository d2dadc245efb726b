"""The torch objects that are alive when a run ends. They may have been made before it was watched."""

import gc
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

_KINDS = (nn.Module, nn.Parameter, Optimizer, LRScheduler)


class Census:
    """Take it before the judging begins: a confined thread hides all older objects from the collector."""

    def __init__(self) -> None:
        self._objects: list[Any] = []

    def take(self) -> None:
        self._objects = [each for each in gc.get_objects() if issubclass(type(each), _KINDS)]

    def of(self, kind: type) -> list[Any]:
        return [each for each in self._objects if issubclass(type(each), kind)]
