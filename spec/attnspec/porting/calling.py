"""Hand arrays to a user's function, and take back its answer or what stopped it."""

import inspect
import sysconfig
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from attnspec.paper.oracle import Array
from attnspec.subject import Place

Library = Literal["numpy", "torch"]
_INSTALLED = [Path(__file__).parent, *(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib"))]


@dataclass(frozen=True)
class Failure:
    """Why there is no answer. In doubt, the code may be declining the input, or the adapter may be calling it amiss."""

    text: str
    place: Place
    in_doubt: bool = True

    def __str__(self) -> str:
        return f"{self.text} ({self.place.file}:{self.place.line})" if self.place.file else self.text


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
            return f"cannot make {self} ({_summary(error)}){remedy}"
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
            return _failure(error, place)


def _summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".strip().splitlines()[0].removesuffix(":")


def _failure(error: BaseException, place: Place) -> Failure:
    frames = traceback.extract_tb(error.__traceback__)
    own = [f for f in frames if f.filename == place.file or not any(map(Path(f.filename).is_relative_to, _INSTALLED))]
    own = [frame for frame in own if not frame.filename.startswith("<frozen")]
    text = f"raises {_summary(error)}"
    if not own:
        return Failure(text, place)
    deliberate = (own[-1].line or "").startswith("raise ") or isinstance(error, AssertionError | NotImplementedError)
    circumstance = isinstance(error, ImportError | MemoryError | OSError | SystemExit) or "out of memory" in text
    return Failure(text, replace(place, file=own[-1].filename, line=own[-1].lineno), deliberate or circumstance)


def place_of(function: Callable[..., Any], fallback: str) -> Place:
    """Where a function is defined, under its own name if it has one."""
    function = inspect.unwrap(function)
    if isinstance(function, partial):
        return place_of(function.func, fallback)
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    name = getattr(function, "__name__", type(function).__name__)
    name = name if name.isidentifier() else fallback
    return Place(name, code.co_filename, code.co_firstlineno) if code else Place(name)
