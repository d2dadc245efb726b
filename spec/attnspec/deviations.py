"""Known ways to differ from the paper, each as the oracle's steps that it replaces.

A replacement gives NaN where the deviation leaves the result open, as in a row that sees no key.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from attnspec import oracle
from attnspec.oracle import PAPER, Array, Map, Steps, Weights, relu


class Deviation:
    """`says` follows the component's name in a finding. With no cause, it is a choice that the paper leaves open."""

    def __init__(self, cause: str | None, says: str, **steps: Callable[..., Any]) -> None:
        self.cause, self.says, self.steps = cause, says, steps

    def __repr__(self) -> str:
        return f"{self.cause}: {self.says}"


@dataclass(frozen=True)
class Family:
    """Deviations that differ by one positive number, which is measured when no listed deviation fits."""

    member: Callable[[float], Deviation]
    low: float
    high: float


def _open_softmax(x: Array, axis: int = -1) -> Array:
    return np.where(np.isneginf(x).all(axis, keepdims=True), np.nan, oracle.softmax(x, axis))


def applied(deviations: Iterable[Deviation]) -> Steps:
    start = PAPER._replace(softmax=_open_softmax)
    return reduce(lambda steps, deviation: steps._replace(**deviation.steps), deviations, start)


def _scale(cause: str, says: str, divisor: Callable[[int, int, int], float]) -> Deviation:
    """`divisor` takes h, L_k and d_k."""

    def scores(q: Array, k: Array) -> Array:
        scaled: Array = q @ k.swapaxes(-1, -2) / divisor(*k.shape[1:])
        return scaled

    return Deviation(cause, f"{says}; the paper divides the scores by √d_k", scores=scores)


def _scale_weights(q: Array, k: Array, v: Array, mask: Array, steps: Steps) -> Array:
    heads: Array = steps.softmax(steps.hide(q @ k.swapaxes(-1, -2), mask)) @ v / np.sqrt(q.shape[-1])
    return heads


def _scale_by_values(q: Array, k: Array, v: Array, mask: Array, steps: Steps) -> Array:
    return oracle.attend(q * np.sqrt(q.shape[-1] / v.shape[-1]), k, v, mask, steps)


def _mask_weights(q: Array, k: Array, v: Array, mask: Array, steps: Steps) -> Array:
    heads: Array = (steps.softmax(steps.scores(q, k)) * mask) @ v
    return heads


def _softmax_over(name: str, axis: int) -> Deviation:
    says = f"takes the softmax over the {name}, not over the keys"
    return Deviation("softmax-axis", says, softmax=lambda x: _open_softmax(x, axis))


def _fill(value: float) -> Deviation:
    says = f"gives hidden keys a score of {value:g}, which does not hide them"
    return Deviation("mask-fill-near-zero", says, hide=lambda scores, mask: np.where(mask, scores, value))


def _tiled_mask(scores: Array, mask: Array) -> Array:
    batch, h = scores.shape[:2]
    by_sample = np.broadcast_to(mask, (batch, 1, *scores.shape[2:]))
    return oracle.hide(scores, np.tile(by_sample, (h, 1, 1, 1)).reshape(scores.shape))


def _drop_last_key(scores: Array, mask: Array) -> Array:
    return oracle.hide(scores, mask & (np.arange(scores.shape[-1]) < scores.shape[-1] - 1))


def _mixed_inputs(order: str) -> Deviation:
    def wire(q: Array, k: Array, v: Array, w: Weights) -> oracle.Wiring:
        given = {"q": q, "k": k, "v": v}
        return given[order[0]], given[order[1]], given[order[2]], w

    return Deviation("qkv-mixed-up", f"makes Q, K and V from the inputs {', '.join(order)}", wire=wire)


def _mixed_weights(order: str) -> Deviation:
    def wire(q: Array, k: Array, v: Array, w: Weights) -> oracle.Wiring:
        pairs = list(zip("qkv", order, strict=True))
        return q, k, v, w._replace(**{f"{p}_{own}": getattr(w, f"{p}_{used}") for own, used in pairs for p in "wb"})

    says = f"makes Q, K and V with the weights {', '.join(f'w_{used}' for used in order)}"
    return Deviation("qkv-mixed-up", says, wire=wire)


def _shared_projection(x: Array, w: Array, b: Array, h: int, steps: Steps) -> Array:
    sliced = steps.split(x, h)
    width = sliced.shape[-1]
    return steps.project(sliced, w[:width, :width], b[:width])


def _activations() -> dict[str, Map]:
    erf = np.vectorize(math.erf)
    return {
        "GELU": lambda x: x * (1 + erf(x / math.sqrt(2))) / 2,
        "GELU's tanh form": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
        "SiLU": lambda x: x / (1 + np.exp(-x)),
        "leaky ReLU": lambda x: np.maximum(0.01 * x, x),
        "ELU": lambda x: np.where(x > 0, x, np.expm1(x)),
        "squared ReLU": lambda x: relu(x) ** 2,
        "tanh": np.tanh,
    }


def _without(*names: str) -> Deviation:
    def biases(w: Weights) -> Weights:
        return w._replace(**{name: 0 * getattr(w, name) for name in names})

    return Deviation(None, f"has no {', '.join(names)}", biases=biases)


def _norm_over(name: str, axis: int | tuple[int, ...]) -> Deviation:
    def norm(x: Array, gain: Array, bias: Array) -> Array:
        centred = x - x.mean(axis, keepdims=True)
        normalised: Array = gain * centred / np.sqrt(x.var(axis, keepdims=True) + 1e-6) + bias
        return normalised

    return Deviation("norm-axis", f"normalises across {name}, not over one position's features", norm=norm)


def _rms(x: Array) -> Array:
    scaled: Array = x / np.sqrt(np.square(x).mean(-1, keepdims=True) + 1e-6)
    return scaled


def _unbiased(x: Array, gain: Array, bias: Array) -> Array:
    return oracle.layer_norm(x, gain * math.sqrt(1 - 1 / x.shape[-1]), bias, 1e-6)


def _sublayer_faults(where: str, *numbers: int) -> Iterator[Deviation]:
    yield Deviation(
        "residual-missing",
        f"has no skip around {where}",
        skip=lambda inputs: inputs[-1] * (len(inputs) not in numbers),
    )
    yield Deviation(
        "norm-missing",
        f"has no norm for {where}",
        norms=lambda norms: [np.asarray if n in numbers else norm for n, norm in enumerate(norms, 1)],
    )


def _exponent(says: str, exponent: Map) -> Deviation:
    """`exponent` takes the columns' numbers and gives d_model times the power of 10000."""
    says = f"{says}; the paper gives columns 2i and 2i+1 the exponent 2i/d_model"
    return Deviation("pe-exponent", says, frequencies=lambda d: 10000.0 ** (-exponent(np.arange(d)) / d))


def _halves(angles: Array) -> Array:
    return np.concatenate([np.sin(angles[:, 0::2]), np.cos(angles[:, 1::2])], axis=-1)


def _activation(name: str, activation: Map) -> Deviation:
    return Deviation("ffn-other-activation", f"uses {name} in place of ReLU", activation=activation)


ATTENTION = (
    _scale("scale-missing", "does not scale its scores", lambda h, length, d: 1),
    _scale("scale-d-model", "divides its scores by √d_model", lambda h, length, d: math.sqrt(h * d)),
    _scale("scale-wrong", "divides its scores by d_k", lambda h, length, d: d),
    _scale("scale-wrong", "divides its scores by d_model", lambda h, length, d: h * d),
    _scale("scale-wrong", "divides its scores by √h", lambda h, length, d: math.sqrt(h)),
    _scale("scale-wrong", "divides its scores by √L_k", lambda h, length, d: math.sqrt(length)),
    _scale("scale-wrong", "multiplies its scores by √d_k", lambda h, length, d: 1 / math.sqrt(d)),
    Deviation("scale-wrong", "divides its scores by √d_v; the paper divides by √d_k", attend=_scale_by_values),
    Deviation("scale-after-softmax", "divides by √d_k after the softmax, not before it", attend=_scale_weights),
    _softmax_over("queries", 2),
    _softmax_over("heads", 1),
    _softmax_over("batch", 0),
    Deviation("mask-ignored", "attends to the keys that the mask hides", hide=lambda scores, mask: scores),
    *map(_fill, (-1e-9, 1e-9, -1e-6)),
    Deviation("mask-fill-near-zero", "adds the mask's zeros and ones to the scores", hide=np.add),
    Deviation("mask-multiplied", "gives hidden keys a score of 0, which still gets weight", hide=np.multiply),
    Deviation("mask-after-softmax", "masks the weights, which then sum to less than 1", attend=_mask_weights),
    Deviation(
        "mask-inverted",
        "hides the keys where the mask is true, which are the ones to see",
        hide=lambda scores, mask: oracle.hide(scores, ~mask),
    ),
    Deviation("mask-wrong-sample", "gives some heads another sample's mask", hide=_tiled_mask),
    Deviation(
        "mask-wrong-sample",
        "gives every sample the first one's mask",
        hide=lambda scores, mask: oracle.hide(scores, mask[:1] if mask.ndim == 4 else mask),
    ),
    Deviation("key-dropped", "never attends to the last key", hide=_drop_last_key),
)

_ORDERS = ("qkk", "qvv", "qqv", "qkq", "kkv", "qqq", "qvk", "kqv")
INPUTS = tuple(map(_mixed_inputs, _ORDERS))  # in a layer, these are CROSS_ATTENTION's faults

HEADS = (
    *map(_mixed_weights, _ORDERS),
    Deviation(
        "heads-split",
        "reshapes straight to (B, h, L, d_k), which mixes positions with heads",
        split=lambda x, h: x.reshape(len(x), h, x.shape[1], -1),
    ),
    Deviation(
        "heads-merge",
        "reshapes (B, h, L, d_v) straight to (B, L, h·d_v), which mixes positions with heads",
        merge=lambda heads: heads.reshape(len(heads), heads.shape[2], -1),
    ),
    Deviation("heads-share-projection", "slices its input into heads that share one matrix", heads=_shared_projection),
    Deviation("output-projection-missing", "returns the concatenated heads without W^O", output=lambda x, w, b: x),
    Deviation("projection-nonlinear", "applies ReLU to Q, K and V", project=lambda x, w, b: relu(x @ w + b)),
    Deviation("projection-nonlinear", "applies tanh to Q, K and V", project=lambda x, w, b: np.tanh(x @ w + b)),
    Deviation("projection-nonlinear", "applies ReLU after W^O", output=lambda x, w, b: relu(x @ w + b)),
)

BIASES = (_without("b_q", "b_k", "b_v", "b_o"), _without("b_q", "b_k", "b_v"), _without("b_o"))

CAUSAL = (
    Deviation("causal-missing", "lets every position see the whole future", causal=lambda n: np.ones((n, n), bool)),
    Deviation("causal-sees-future", "lets a position see the next one", causal=lambda n: np.tri(n, k=1, dtype=bool)),
    Deviation("causal-hides-self", "hides each position from itself", causal=lambda n: np.tri(n, k=-1, dtype=bool)),
    Deviation("causal-flipped", "shows a position the future and not the past", causal=lambda n: oracle.causal(n).T),
    Deviation("mask-inverted", "marks the keys to hide, not the keys to see", causal=lambda n: ~oracle.causal(n)),
)

FEED_FORWARD = (
    Deviation("ffn-no-activation", "has no activation between its two maps", activation=np.asarray),
    Deviation("ffn-activation-last", "applies ReLU after both maps", finish=relu),
    Deviation("ffn-activation-last", "applies ReLU after the second map only", activation=np.asarray, finish=relu),
    Deviation("ffn-no-bias", "leaves out both feed-forward biases", linear=lambda x, w, b: x @ w),
    *(_activation(name, activation) for name, activation in _activations().items()),
)

NORM = (
    _norm_over("positions", 1),
    _norm_over("samples", 0),
    _norm_over("samples and positions", (0, 1)),
    _norm_over("positions and features", (1, 2)),
    _norm_over("the whole batch", (0, 1, 2)),
    Deviation("norm-missing", "applies the gain and the bias, and does not normalise", norm=lambda x, g, b: g * x + b),
    Deviation("rms-norm", "divides by the root mean square", norm=lambda x, gain, bias: gain * _rms(x)),
    Deviation("rms-norm", "does not subtract the mean", norm=lambda x, gain, bias: gain * _rms(x) + bias),
    Deviation("norm-unbiased-std", "divides by the unbiased deviation", norm=_unbiased),
)

LAYER = (
    *_sublayer_faults("any sub-layer", 1, 2, 3),
    *(deviation for n in (1, 2, 3) for deviation in _sublayer_faults(f"sub-layer {n}", n)),
    Deviation("residual-wrong-input", "adds the layer's input at every skip", skip=lambda inputs: inputs[0]),
    Deviation("residual-wrong-input", "adds the previous sub-layer's input", skip=lambda inputs: inputs[-2:][0]),
    Deviation(
        "residual-wrong-input",
        "adds the normalised input at each skip",
        add_and_norm=lambda x, skip, sublayer, norm: norm(skip) + sublayer(norm(x)),
    ),
    Deviation(
        "norm-on-branch",
        "computes x + LayerNorm(Sublayer(x))",
        add_and_norm=lambda x, skip, sublayer, norm: skip + norm(sublayer(x)),
    ),
    Deviation("norm-shared", "uses the first norm for every sub-layer", norms=lambda norms: norms[:1] * len(norms)),
    Deviation(
        "pre-norm",
        "computes x + Sublayer(LayerNorm(x))",
        add_and_norm=lambda x, skip, sublayer, norm: skip + sublayer(norm(x)),
    ),
)

CROSS_ATTENTION = (
    Deviation("cross-attention-wiring", "attends to the target, not the memory", cross=lambda x, m, _, w: (x, x, x, w)),
    Deviation("cross-attention-wiring", "takes its values from the target", cross=lambda x, m, _, w: (x, m, x, w)),
    Deviation("cross-attention-wiring", "takes Q and K from the memory", cross=lambda x, m, _, w: (m, m, x, w)),
    Deviation("cross-attention-wiring", "swaps the target and the memory", cross=lambda x, m, _, w: (m, x, x, w)),
    Deviation("attention-shared", "uses self-attention's weights twice", cross=lambda x, m, own, _: (x, m, m, own)),
    Deviation(
        "cross-attention-mask",
        "gives cross-attention the causal mask",
        cross_mask=lambda mask: oracle.causal(mask.shape[-2]),
    ),
    Deviation("cross-attention-mask", "makes cross-attention causal as well", cross_mask=np.tril),
    Deviation("padding-leaks", "does not hide the memory's padding", cross_mask=np.ones_like),
)

EMBEDDING = (
    Deviation("embedding-unscaled", "does not multiply by √d_model", embedding_scale=lambda d: 1),
    Deviation("embedding-scale-wrong", "multiplies by d_model, not by √d_model", embedding_scale=lambda d: d),
    Deviation("embedding-scale-wrong", "divides by √d_model", embedding_scale=lambda d: d**-0.5),
)

POSITIONS = (
    _exponent("uses the exponent 4i/d_model", lambda column: 4 * (column // 2)),
    _exponent("uses the exponent i/d_model", lambda column: column // 2),
    _exponent("gives column j the exponent 2j/d_model", lambda column: 2 * column),
    _exponent("gives column j the exponent j/d_model", lambda column: column),
    Deviation("pe-concatenated", "puts the sines in one half and the cosines in the other", waves=_halves),
    Deviation(
        "pe-concatenated",
        "puts the sines in one half and the cosines in the other, at tensor2tensor's frequencies",
        frequencies=lambda d: 10000.0 ** (-(np.arange(d) // 2) / (d // 2 - 1)),
        waves=_halves,
    ),
    Deviation("pe-batch-axis", "takes position along the batch", add_positions=lambda x, pe: x + pe(len(x))[:, None]),
    Deviation("pe-not-added", "returns its input with no positions added", add_positions=lambda x, pe: x),
    Deviation(None, "scales the embeddings", add_positions=lambda x, pe: x * x.shape[2] ** 0.5 + pe(x.shape[1])),
)

SCALES = (
    Family(
        lambda c: _scale("scale-wrong", f"divides its scores by {c:.3g}·√d_k", lambda h, length, d: c * math.sqrt(d)),
        low=1 / 64,
        high=64,
    ),
    Family(
        lambda c: _scale("scale-wrong", f"divides its scores by {c:.3g} at every width", lambda h, length, d: c),
        low=1 / 16,
        high=1024,
    ),
)
BASES = Family(
    lambda base: Deviation(
        "pe-base",
        f"uses the base {float(f'{base:.3g}'):.0f}, not 10000",
        frequencies=lambda d: base ** (-2 * (np.arange(d) // 2) / d),
    ),
    low=2,
    high=1e10,
)
EMBEDDING_SCALES = Family(
    lambda c: Deviation("embedding-scale-wrong", f"multiplies by {c:.3g}, not √d_model", embedding_scale=lambda d: c),
    low=1e-3,
    high=1e3,
)
