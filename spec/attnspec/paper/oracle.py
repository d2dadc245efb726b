"""The formulas in float64 NumPy. It shares nothing with attnref, so each checks the other.

A mask is True where a query may see a key.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Map = Callable[[Array], Array]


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


class FeedForward(NamedTuple):
    w_1: Array  # (d_model, d_ff)
    b_1: Array
    w_2: Array  # (d_ff, d_model)
    b_2: Array


class Norm(NamedTuple):
    gain: Array
    bias: Array


class Layer(NamedTuple):
    attention: Weights
    feed_forward: FeedForward
    norms: tuple[Norm, ...]  # one for each sub-layer, in order
    cross_attention: Weights | None = None


Wiring = tuple[Array, Array, Array, Weights]  # what an attention takes its queries, keys and values from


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


def causal(length: int) -> Array:
    """§3.2.3: a position sees up to and including itself."""
    return np.tri(length, dtype=bool)


def relu(x: Array) -> Array:
    rectified: Array = np.maximum(0, x)
    return rectified


def layer_norm(x: Array, gain: Array, bias: Array, epsilon: float) -> Array:
    normalised: Array = gain * (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon) + bias
    return normalised


def add_and_norm(x: Array, skip: Array, sublayer: Map, norm: Map) -> Array:
    """§3.1: LayerNorm(x + Sublayer(x)), where the skip is x."""
    return norm(skip + sublayer(x))


def frequencies(d_model: int) -> Array:
    """§3.5: columns 2i and 2i+1 share the frequency 1/10000^(2i/d_model)."""
    rates: Array = 10000.0 ** (-2 * (np.arange(d_model) // 2) / d_model)
    return rates


def interleave(angles: Array) -> Array:
    """§3.5: sines in the even columns, cosines in the odd ones."""
    return np.where(np.arange(angles.shape[-1]) % 2 == 0, np.sin(angles), np.cos(angles))


def rotary_frequencies(d_k: int, base: float) -> Array:
    """Su et al. 2021: pair i turns by base^(−2i/d_k) for each position."""
    rates: Array = float(base) ** (-2 * np.arange(d_k // 2) / d_k)
    return rates


def turn_neighbours(x: Array, angles: Array) -> Array:
    """Columns 2i and 2i+1 are a point in a plane, which turns by angle i."""
    points = (x[..., 0::2] + 1j * x[..., 1::2]) * np.exp(1j * angles)
    return np.stack([points.real, points.imag], axis=-1).reshape(x.shape)


def turn_halves(x: Array, angles: Array) -> Array:
    """The same, for the columns i and i + d_k/2."""
    first, second = np.split(x, 2, axis=-1)
    points = (first + 1j * second) * np.exp(1j * angles)
    return np.concatenate([points.real, points.imag], axis=-1)


def repeat_groups(groups: Array, h: int) -> Array:
    """Ainslie et al. 2023: (B, g, L, d) → (B, h, L, d), where each group serves h/g neighbouring heads."""
    return np.repeat(groups, h // groups.shape[1], axis=1)


def tile_groups(groups: Array, h: int) -> Array:
    """The same, where head i takes group i mod g."""
    return np.tile(groups, (1, h // groups.shape[1], 1, 1))


def over_rms(x: Array, epsilon: float = 1e-6) -> Array:
    scaled: Array = x / np.sqrt(np.square(x).mean(-1, keepdims=True) + epsilon)
    return scaled


def silu(x: Array) -> Array:
    gated: Array = x / (1 + np.exp(-x))
    return gated


def attend(q: Array, k: Array, v: Array, mask: Array, steps: "Steps") -> Array:
    """The order of Eq. 1's steps."""
    heads: Array = steps.softmax(steps.hide(steps.scores(q, k), mask)) @ v
    return heads


def heads(x: Array, w: Array, b: Array, h: int, steps: "Steps") -> Array:
    """§3.2.2: every head projects the whole of x."""
    return steps.split(steps.project(x, w, b), h)


class Steps(NamedTuple):
    """The steps of the model. A deviation is these steps with one replaced."""

    # Attention
    project: Callable[[Array, Array, Array], Array] = project
    split: Callable[[Array, int], Array] = split
    scores: Callable[[Array, Array], Array] = scores
    hide: Callable[[Array, Array], Array] = hide
    softmax: Map = softmax
    merge: Map = merge
    output: Callable[[Array, Array, Array], Array] = project
    attend: Callable[..., Array] = attend
    heads: Callable[..., Array] = heads
    wire: Callable[[Array, Array, Array, Weights], Wiring] = lambda q, k, v, w: (q, k, v, w)
    biases: Callable[[Weights], Weights] = lambda w: w
    causal: Callable[[int], Array] = causal
    # Feed-forward
    linear: Callable[[Array, Array, Array], Array] = project
    activation: Map = relu
    finish: Map = lambda x: x
    # Layers
    norm: Callable[[Array, Array, Array], Array] = partial(layer_norm, epsilon=1e-6)
    norms: Callable[[list[Map]], list[Map]] = lambda norms: norms
    skip: Callable[[list[Array]], Array] = lambda inputs: inputs[-1]  # of the sub-layers so far
    add_and_norm: Callable[[Array, Array, Map, Map], Array] = add_and_norm
    cross: Callable[[Array, Array, Weights, Weights], Wiring] = lambda x, memory, _, w: (x, memory, memory, w)
    cross_mask: Map = lambda mask: mask
    # Inputs
    embedding_scale: Callable[[int], float] = np.sqrt
    frequencies: Callable[[int], Array] = frequencies
    waves: Map = interleave
    add_positions: Callable[[Array, Callable[[int], Array]], Array] = lambda x, table: x + table(x.shape[1])
    # Later models
    rotary_frequencies: Callable[[int, int], Array] = rotary_frequencies
    turn: Callable[[Array, Array], Array] = turn_neighbours
    query_positions: Callable[[Array, int], Array] = lambda of_keys, count: of_keys[-count:]
    turned: str = "qk"  # which of q, k and v
    share_keys: Callable[[Array, int], Array] = repeat_groups
    share_values: Callable[[Array, int], Array] = repeat_groups
    over_rms: Map = over_rms
    gate_activation: Map = silu
    gate: Callable[[Array, Array, Map], Array] = lambda gate, up, activation: activation(gate) * up


PAPER = Steps()


def attention(q: Array, k: Array, v: Array, mask: Array, steps: Steps = PAPER) -> Array:
    """Eq. 1, on (B, h, L, d) arrays and a mask that broadcasts to (B, h, L_q, L_k)."""
    return steps.attend(q, k, v, mask, steps)


def multi_head(q: Array, k: Array, v: Array, mask: Array, w: Weights, h: int, steps: Steps = PAPER) -> Array:
    """§3.2.2, on (B, L, d_model) arrays."""
    q, k, v, w = steps.wire(q, k, v, steps.biases(w))
    q = steps.heads(q, w.w_q, w.b_q, h, steps)
    k = steps.heads(k, w.w_k, w.b_k, h, steps)
    v = steps.heads(v, w.w_v, w.b_v, h, steps)
    return steps.output(steps.merge(attention(q, k, v, mask, steps)), w.w_o, w.b_o)


def feed_forward(x: Array, w_1: Array, b_1: Array, w_2: Array, b_2: Array, steps: Steps = PAPER) -> Array:
    """Eq. 2"""
    return steps.finish(steps.linear(steps.activation(steps.linear(x, w_1, b_1)), w_2, b_2))


def _layer(x: Array, attentions: Sequence[Map], w: Layer, steps: Steps) -> Array:
    def norm(weights: Norm) -> Map:
        return lambda y: steps.norm(y, weights.gain, weights.bias)

    inputs = [x]
    sublayers = [*attentions, lambda y: feed_forward(y, *w.feed_forward, steps)]
    for sublayer, its_norm in zip(sublayers, steps.norms([*map(norm, w.norms)]), strict=True):
        inputs.append(steps.add_and_norm(inputs[-1], steps.skip(inputs), sublayer, its_norm))
    return inputs[-1]


def encoder_layer(x: Array, mask: Array, w: Layer, h: int, steps: Steps = PAPER) -> Array:
    """§3.1: self-attention, then feed-forward."""
    return _layer(x, [lambda y: multi_head(y, y, y, mask, w.attention, h, steps)], w, steps)


def decoder_layer(x: Array, memory: Array, memory_mask: Array, w: Layer, h: int, steps: Steps = PAPER) -> Array:
    """§3.1: causal self-attention, attention to the encoder's output, then feed-forward."""

    def to_self(y: Array) -> Array:
        return multi_head(y, y, y, steps.causal(y.shape[1]), w.attention, h, steps)

    def to_memory(y: Array) -> Array:
        assert w.cross_attention is not None
        q, k, v, weights = steps.cross(y, memory, w.attention, w.cross_attention)
        return multi_head(q, k, v, steps.cross_mask(memory_mask), weights, h, steps)

    return _layer(x, [to_self, to_memory], w, steps)


def embedding(tokens: Array, table: Array, steps: Steps = PAPER) -> Array:
    """§3.4"""
    embedded: Array = table[tokens] * steps.embedding_scale(table.shape[1])
    return embedded


def sinusoids(length: int, d_model: int, steps: Steps = PAPER) -> Array:
    return steps.waves(np.arange(length)[:, None] * steps.frequencies(d_model))


def positions(x: Array, steps: Steps = PAPER) -> Array:
    """§3.5: the sinusoids, added to (B, L, d_model) embeddings."""
    return steps.add_positions(x, lambda length: sinusoids(length, x.shape[-1], steps))


def rotary(x: Array, positions: Array, base: int, steps: Steps = PAPER) -> Array:
    """Su et al. 2021, on a (B, h, L, d_k) array and its L positions."""
    return steps.turn(x, positions[:, None] * steps.rotary_frequencies(x.shape[-1], base))


def rotary_attention(q: Array, k: Array, v: Array, mask: Array, base: int, steps: Steps = PAPER) -> Array:
    """Eq. 1 on turned queries and keys. The keys start at position 0, and the queries are the last of them."""
    of_keys = np.arange(k.shape[2])
    given = {"q": (q, steps.query_positions(of_keys, q.shape[2])), "k": (k, of_keys), "v": (v, of_keys)}
    q, k, v = (rotary(x, at, base, steps) if name in steps.turned else x for name, (x, at) in given.items())
    return attention(q, k, v, mask, steps)


def grouped_attention(q: Array, k: Array, v: Array, mask: Array, steps: Steps = PAPER) -> Array:
    """Ainslie et al. 2023: Eq. 1 with h heads of queries, and g heads of keys and values."""
    h = q.shape[1]
    return attention(q, steps.share_keys(k, h), steps.share_values(v, h), mask, steps)


def rms_norm(x: Array, gain: Array, steps: Steps = PAPER) -> Array:
    """Zhang and Sennrich 2019"""
    normalised: Array = gain * steps.over_rms(x)
    return normalised


def gated_feed_forward(x: Array, w_gate: Array, w_up: Array, w_down: Array, steps: Steps = PAPER) -> Array:
    """Shazeer 2020: SwiGLU."""
    out: Array = steps.gate(x @ w_gate, x @ w_up, steps.gate_activation) @ w_down
    return out
