"""How numbers are compared, and how far a correct result may lie from the float64 oracle's."""

import numpy as np
from numpy.typing import ArrayLike

from attnspec.paper.oracle import Array, Map

BITS = {"float64": 53, "float32": 24, "float16": 11, "bfloat16": 8}  # of the significand
# For the worst row, in units of the type's epsilon. docs/functions.md has the errors that these stand between.
EPSILONS = {"float32": 128, "float16": 8, "bfloat16": 8}
# Parts run in their own float32, one stage at a time; rounding stays under 1e-5 and the least fault is over 1e-3.
ROUNDING = 1e-5
TOLERANCE = 1e-4
PORTABLE = 1e-4  # lets a port compute in float32 and print six digits


def epsilon(dtype: str) -> float:
    return 2.0 ** (1 - BITS[dtype])


def bound(dtype: str) -> float:
    """Code that is handed float64 may keep float32 constants, so it gets float32's bound."""
    return bound("float32") if dtype == "float64" else EPSILONS[dtype] * epsilon(dtype)


def rounded(x: Array, dtype: str) -> Array:
    """The nearest float64 values that have the type's precision. NumPy has no bfloat16 to cast to."""
    fraction, exponent = np.frexp(x)
    nearest: Array = np.ldexp(np.round(fraction * 2.0 ** BITS[dtype]), exponent - BITS[dtype])
    return nearest


def row_errors(observed: Array, expected: Array) -> Array:
    """Each row's RMS error, over the RMS of the expected row or of the whole array, whichever is greater.

    One wrong row hides in the RMS of a whole array, and a row that happens to be small has no fair error of its own.
    A row that is not finite has an infinite error. A row with no expected value, marked by NaN, has none.
    """
    with np.errstate(all="ignore"):
        power = np.square(expected).mean(-1)
        known = np.isfinite(power)
        floor = power[known].mean() if known.any() else 0.0
        errors = np.sqrt(np.square(observed - expected).mean(-1) / np.maximum(power, floor or 1.0))
    return np.where(known, np.where(np.isfinite(errors), errors, np.inf), 0.0)


def error(observed: Array, expected: Array) -> float:
    """The worst row's error."""
    return float(row_errors(observed, expected).max()) if observed.shape == expected.shape else np.inf


def close(
    observed: ArrayLike,
    expected: ArrayLike,
    tolerance: float = TOLERANCE,
    *,
    scale: Array | float | None = None,
    equal_nan: bool = False,
) -> bool:
    """Equal to within tolerance · scale. The scale is the largest finite expected number, unless one is given."""
    observed, expected = np.asarray(observed), np.asarray(expected)
    if expected.ndim and observed.shape != expected.shape:
        return False
    if scale is None:
        scale = np.abs(expected).max(initial=1e-3, where=np.isfinite(expected))
    with np.errstate(invalid="ignore"):
        is_near = (np.abs(observed - expected) <= tolerance * np.abs(scale)) | (observed == expected)
    if equal_nan:
        is_near |= np.isnan(observed) & np.isnan(expected)
    return bool(is_near.all())


def same(a: Array, b: Array) -> bool:
    """Two computations of one value: equal but for rounding, with any NaN in the same places."""
    return a.shape == b.shape and close(b, a, ROUNDING, equal_nan=True)


def assert_close(observed: Array | float, expected: Array | float, name: str, tolerance: float = TOLERANCE) -> None:
    """For a clause. The error gives the worst number, under this name."""
    __tracebackhide__ = True
    if not close(observed, expected, tolerance):
        raise AssertionError(f"{difference(observed, expected, name)}.")


def difference(observed: Array | float, expected: Array | float, name: str) -> str:
    """The shapes if they differ, else the numbers that lie furthest apart."""
    if np.ndim(expected) and np.shape(observed) != np.shape(expected):
        return f"{name}.shape={np.shape(observed)}, but should be {np.shape(expected)}"
    observed, expected = np.broadcast_arrays(observed, expected)
    cell = np.unravel_index(np.abs(observed - expected).argmax(), observed.shape)
    index = f"[{', '.join(map(str, cell))}]" if cell else ""
    return f"{name}{index}={observed[cell]:.6g}, but should be {expected[cell]:.6g}"


def is_affine(function: Map, width: int) -> bool:
    a, b = np.random.default_rng(0).normal(scale=2, size=(2, width))
    return close(function(a) + function(b), function(a + b) + function(0 * a))
