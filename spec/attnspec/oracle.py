"""The paper's formulas in float64 NumPy. It shares nothing with attnref, so each checks the other.

A mask is True where a query may see a key.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class Weights(NamedTuple):
    """The heads' matrices stand side by side: head i has columns i·d_k to (i+1)·d_k."""

    w_q: Array  # (d_model, h·d_k)
    w_k: Array  # (d_model, h·d_k)
    w_v: Array  # (d_model, h·d_v)
    w_o: Array  # (h·d_v, d_model)
    b_q: Array
    b_k: Array
    b_v: Array
    b_o: Array


def project(x: Array, w: Array, b: Array) -> Array:
    projected: Array = x @ w + b
    return projected


def split(x: Array, h: int) -> Array:
    """(B, L, h·d) → (B, h, L, d)"""
    return np.stack(np.split(x, h, axis=-1), axis=1)


def scores(q: Array, k: Array) -> Array:
    """QKᵀ/√d_k"""
    scaled: Array = q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1])
    return scaled


def hide(scores: Array, mask: Array) -> Array:
    return np.where(mask, scores, -np.inf)


def softmax(x: Array, axis: int = -1) -> Array:
    """A row that is all −∞ has no softmax. It gives zeros here, and no clause judges it."""
    top = x.max(axis, keepdims=True)
    powers = np.exp(x - np.where(np.isfinite(top), top, 0))
    weights: Array = powers / np.maximum(powers.sum(axis, keepdims=True), np.finfo(np.float64).tiny)
    return weights


def merge(heads: Array) -> Array:
    """Concat(head_1 … head_h): (B, h, L, d) → (B, L, h·d)"""
    return np.concatenate(list(heads.swapaxes(0, 1)), axis=-1)


class Steps(NamedTuple):
    """The steps of multi-head attention. A deviation is these steps with one replaced."""

    project: Callable[[Array, Array, Array], Array] = project
    split: Callable[[Array, int], Array] = split
    scores: Callable[[Array, Array], Array] = scores
    hide: Callable[[Array, Array], Array] = hide
    softmax: Callable[[Array], Array] = softmax
    merge: Callable[[Array], Array] = merge
    output: Callable[[Array, Array, Array], Array] = project


PAPER = Steps()


def attention(q: Array, k: Array, v: Array, mask: Array, steps: Steps = PAPER) -> Array:
    """Eq. 1, on (B, h, L, d) arrays and a mask that broadcasts to (B, h, L_q, L_k)."""
    heads: Array = steps.softmax(steps.hide(steps.scores(q, k), mask)) @ v
    return heads


def multi_head(q: Array, k: Array, v: Array, mask: Array, w: Weights, h: int, steps: Steps = PAPER) -> Array:
    """§3.2.2, on (B, L, d_model) arrays."""
    q = steps.split(steps.project(q, w.w_q, w.b_q), h)
    k = steps.split(steps.project(k, w.w_k, w.b_k), h)
    v = steps.split(steps.project(v, w.w_v, w.b_v), h)
    return steps.output(steps.merge(attention(q, k, v, mask, steps)), w.w_o, w.b_o)


def causal(length: int) -> Array:
    """§3.2.3: a position sees up to and including itself."""
    return np.tri(length, dtype=bool)


def relu(x: Array) -> Array:
    rectified: Array = np.maximum(0, x)
    return rectified


def feed_forward(x: Array, w_1: Array, b_1: Array, w_2: Array, b_2: Array) -> Array:
    """Eq. 2"""
    return project(relu(project(x, w_1, b_1)), w_2, b_2)


def layer_norm(x: Array, gain: Array, bias: Array, epsilon: float) -> Array:
    normalised: Array = gain * (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon) + bias
    return normalised


def frequencies(d_model: int) -> Array:
    """§3.5: columns 2i and 2i+1 share the frequency 1/10000^(2i/d_model)."""
    rates: Array = 10000.0 ** (-2 * (np.arange(d_model) // 2) / d_model)
    return rates


def sinusoids(length: int, d_model: int) -> Array:
    angles = np.arange(length)[:, None] * frequencies(d_model)
    return np.where(np.arange(d_model) % 2 == 0, np.sin(angles), np.cos(angles))
