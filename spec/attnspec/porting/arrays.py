"""Hand arrays of the right kind to a user's function, and take back its answer or what stopped it."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from attnspec.callables import Failure, failure_of
from attnspec.errors import describe
from attnspec.paper.oracle import Array
from attnspec.subject import Place

Library = Literal["numpy", "torch"]
Answer = Array | Failure


@dataclass(frozen=True)
class Arrays:
    """The kind of array that a function takes."""

    library: Library = "numpy"
    dtype: str = "float64"
    device: str = "cpu"

    def __post_init__(self) -> None:
        if self.library not in ("numpy", "torch"):
            raise ValueError(f'arrays is {self.library!r}, but should be "numpy" or "torch"')

    def __str__(self) -> str:
        return f"{self.dtype} NumPy arrays" if self.library == "numpy" else f"{self.dtype} tensors on {self.device}"

    def obstacle(self) -> str | None:
        """Why such arrays cannot be made here."""
        if self.library == "numpy" and self.device != "cpu":
            return f'NumPy arrays cannot be on {self.device}: take tensors, and pass arrays="torch"'
        try:
            self.given(np.zeros(1))
        except Exception as error:  # each device's back end has errors of its own
            remedy = ': import ml_dtypes, or take tensors and pass arrays="torch"' if self.library == "numpy" else ""
            return f"cannot make {self} ({describe(error)}){remedy}"
        return None

    def given(self, value: Any) -> Any:
        """A copy of this kind, which the function is free to overwrite."""
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(map(self.given, value))
        if not isinstance(value, np.ndarray):
            return value
        real = value.dtype.kind == "f"
        if self.library == "numpy":
            return np.array(value, self.dtype if real else None, order="C")
        import torch

        return torch.from_numpy(value.copy()).to(self.device, getattr(torch, self.dtype) if real else None)

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...], place: Place) -> Answer:
        if self.library == "torch":
            import torch
        try:
            with np.errstate(all="ignore"), torch.no_grad() if self.library == "torch" else nullcontext():
                output = function(*self.given(arguments))
                if hasattr(output, "detach"):
                    output = output.detach().cpu().double()
                if not hasattr(output, "__array__"):
                    return Failure(f"returns {type(output).__name__}, but should return one array", place)
                return np.asarray(output).astype(np.float64)
        except (Exception, SystemExit) as error:
            return failure_of(error, place)
