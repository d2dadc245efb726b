"""What stands in for a module's base class when its package is missing. Imported only then, since it needs torch."""

import argparse
import inspect
import sys
from typing import Any

import torch

from attnspec.loader.absent import Absent, AbsentError


class Hyperparameters(argparse.Namespace):
    def __getitem__(self, name: str) -> object:
        return getattr(self, name)


def stand_in(absent: Absent) -> type:
    """A plain module, with the few methods that subclasses of LightningModule call."""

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
