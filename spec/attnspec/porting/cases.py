"""The functions that a port may offer, and the fixed cases on which the clauses and the vectors try them.

Stored vectors and results refer to these cases: add new ones freely, but never change the inputs behind an id.
"""

import hashlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from attnspec.paper import oracle
from attnspec.paper.oracle import PAPER, Array, FeedForward, Layer, Norm, Steps, Weights

B, H, L, S, D_K, D_FF = 2, 3, 5, 7, 4, 10
D_MODEL = H * D_K
BASE, TURNED_WIDTH = 10000, 8  # of rotations


# Each takes a case's inputs, and then the oracle's steps.
FORMULAS: dict[str, Callable[..., Array]] = {
    "attention": oracle.attention,
    "multi_head": oracle.multi_head,
    "causal_mask": lambda length, steps: steps.causal(length).astype(np.float64),
    "feed_forward": oracle.feed_forward,
    "layer_norm": lambda x, gain, bias, steps: steps.norm(x, gain, bias),
    "embedding": oracle.embedding,
    "positions": oracle.positions,
    "encoder_layer": oracle.encoder_layer,
    "decoder_layer": oracle.decoder_layer,
    "rotary": oracle.rotary,
    "rotary_attention": oracle.rotary_attention,
    "grouped_attention": oracle.grouped_attention,
    "rms_norm": oracle.rms_norm,
    "gated_feed_forward": oracle.gated_feed_forward,
}
# Those of later models, which a port of the paper's does not have.
LATER = ("rotary", "rotary_attention", "grouped_attention", "rms_norm", "gated_feed_forward")
BUILT_FROM = {
    "multi_head": ("attention",),
    "encoder_layer": ("attention", "multi_head", "feed_forward", "layer_norm"),
    "decoder_layer": ("attention", "multi_head", "feed_forward", "layer_norm", "causal_mask"),
    "rotary_attention": ("attention", "rotary"),
    "grouped_attention": ("attention",),
}


@dataclass(frozen=True, eq=False)
class Case:
    id: str  # function/name
    clause: str | None  # the one that judges the numbers
    comment: str
    inputs: dict[str, Any]  # in the order of the function's parameters
    hazard: str | None = None  # what it means when there is no finite answer
    optional: bool = False  # correct code may decline it

    @property
    def function(self) -> str:
        return self.id.partition("/")[0]

    def predict(self, steps: Steps = PAPER) -> Array:
        return FORMULAS[self.function](*self.inputs.values(), steps)


class Draw:
    """Numbers that are the same on every machine and NumPy, and exact in every type down to bfloat16."""

    def __init__(self, seed: str) -> None:
        self.seed = seed

    def __call__(self, *shape: int, within: float = 2) -> Array:
        """Uniform on ±`within`, which is a power of two."""
        self.seed += "+"
        octets = np.frombuffer(hashlib.shake_128(self.seed.encode()).digest(math.prod(shape)), np.uint8)
        return (octets.reshape(shape) // 2 - 63.5) * within / 64

    def qkv(self, l_q: int, l_k: int, d_v: int = D_K, within: float = 2) -> dict[str, Array]:
        q, k = self(B, H, l_q, D_K, within=within), self(B, H, l_k, D_K, within=within)
        return {"q": q, "k": k, "v": self(B, H, l_k, d_v)}

    def weights(self, biased: bool = False, key_scale: float = 1) -> Weights:
        matrices = [self(D_MODEL, D_MODEL, within=scale / 2) for scale in (key_scale, key_scale, 1, 1)]
        return Weights(*matrices, *(self(D_MODEL, within=0.5) if biased else np.zeros(D_MODEL) for _ in range(4)))

    def feed_forward(self, scale: float = 1) -> FeedForward:
        w_1, w_2 = self(D_MODEL, D_FF, within=0.5 / scale), self(D_FF, D_MODEL, within=0.5 * scale)
        return FeedForward(w_1, self(D_FF, within=1), w_2, self(D_MODEL, within=scale))

    def norm(self, scale: float = 1) -> Norm:
        return Norm(scale * (1 + np.round(self(D_MODEL, within=32)) / 64), self(D_MODEL, within=scale / 2))

    def layer(self, cross: bool) -> Layer:
        """For inputs of size 8, and outputs as large, so that no norm's epsilon shows."""
        own, other = self.weights(key_scale=1 / 8), self.weights(key_scale=1 / 8)
        return Layer(own, self.feed_forward(8), tuple(self.norm(8) for _ in range(2 + cross)), other if cross else None)


def padded(l_q: int, l_k: int, *lengths: int) -> Array:
    """(B, 1, L_q, L_k): sample b has lengths[b] real keys."""
    real = np.arange(l_k) < np.array(lengths)[:, None, None, None]
    return np.repeat(real, l_q, axis=2)


def _open(l_q: int, l_k: int) -> Array:
    return padded(l_q, l_k, l_k, l_k)


def _attention() -> Iterator[Case]:
    draw = Draw("attention")

    def case(name: str, clause: str, comment: str, qkv: dict[str, Array], mask: Array, **more: Any) -> Case:
        return Case(f"attention/{name}", f"function.{clause}", comment, {**qkv, "mask": mask}, **more)

    yield case("plain", "attention", "Nothing is hidden.", draw.qkv(L, L), _open(L, L))
    yield case("cross", "attention", "There are more keys than queries.", draw.qkv(L, S), _open(L, S))
    yield case("one-query", "attention", "One step of decoding.", draw.qkv(1, S), _open(1, S))
    yield case("wide-values", "attention", "d_v is not d_k.", draw.qkv(L, L, 6), _open(L, L), optional=True)
    large = draw.qkv(L, L, within=64)
    yield case("large-scores", "attention", "exp(score) overflows.", large, _open(L, L), hazard="softmax-unstable")
    yield case("causal", "mask", "A query sees up to itself.", draw.qkv(L, L), _open(L, L) & oracle.causal(L))
    yield case("padding", "mask", "The samples are padded differently.", draw.qkv(L, S), padded(L, S, 6, 3))
    pattern = (draw(B, 1, L, L) > 0) | np.eye(L, dtype=bool)
    yield case("pattern", "mask", "Every row hides other keys.", draw.qkv(L, L), pattern)


def _multi_head() -> Iterator[Case]:
    draw = Draw("multi_head")
    for name, comment, mask in (
        ("plain", "q, k and v differ, and are of one length.", _open(L, L)),
        ("causal", "A causal mask and padding at once.", padded(L, L, 5, 3) & oracle.causal(L)),
        ("cross", "A padded source that is longer than the target.", padded(L, S, 6, 3)),
        ("biases", "The only case with biases. Leaving them out is accepted.", _open(L, L)),
    ):
        l_q, l_k = mask.shape[2:]
        inputs = {"q": draw(B, l_q, D_MODEL), "k": draw(B, l_k, D_MODEL), "v": draw(B, l_k, D_MODEL), "mask": mask}
        inputs_and_weights = {**inputs, "weights": draw.weights(biased=name == "biases"), "h": H}
        yield Case(f"multi_head/{name}", "function.multi-head", comment, inputs_and_weights)


def _position_wise() -> Iterator[Case]:
    for length in (L, 2, 1):
        yield Case(f"causal_mask/{length}", "function.causal", "1 where the row sees the column.", {"length": length})

    draw = Draw("feed_forward")
    for name, shape in (("plain", (B, L)), ("one-position", (1, 1))):
        inputs = {"x": draw(*shape, D_MODEL), **draw.feed_forward()._asdict()}
        yield Case(f"feed_forward/{name}", "function.feed-forward", f"(B, L) is {shape}.", inputs)

    draw = Draw("layer_norm")
    inputs = {"x": draw(B, L, D_MODEL, within=16), **draw.norm()._asdict()}
    yield Case("layer_norm/plain", "function.norm", "x is large, so any small epsilon gives this result.", inputs)
    inputs = {**inputs, "x": np.where(np.arange(L)[:, None] == 2, 0.0, inputs["x"])}
    yield Case("layer_norm/zeros", "function.norm", "Position 2 has no variance.", inputs, hazard="norm-no-epsilon")

    draw = Draw("embedding")
    for name, width in (("plain", D_MODEL), ("narrow", 6)):
        inputs = {"tokens": np.array([[3, 1, 8, 1, 5], [2, 7, 4, 6, 8]]), "table": draw(9, width)}
        yield Case(f"embedding/{name}", "function.embedding", f"d_model is {width}.", inputs)

    draw = Draw("positions")
    for name, length, width in (("plain", S, D_MODEL), ("long", 40, 8)):
        inputs = {"x": draw(B, length, width, within=0.25)}
        yield Case(f"positions/{name}", "function.positions", f"L is {length} and d_model is {width}.", inputs)
    yield Case("positions/odd-width", None, "d_model is 7.", {"x": draw(B, L, 7)}, hazard="pe-odd-width")


def _layers() -> Iterator[Case]:
    draw = Draw("encoder_layer")
    for name, comment, mask in (("plain", "No padding.", _open(L, L)), ("padding", "Padding.", padded(L, L, 4, 2))):
        inputs = {"x": draw(B, L, D_MODEL, within=16), "mask": mask, "weights": draw.layer(cross=False), "h": H}
        yield Case(f"encoder_layer/{name}", "function.encoder-layer", comment, inputs)
    draw = Draw("decoder_layer")
    for name, comment, mask in (
        ("plain", "A padded source as long as the target.", padded(L, L, 5, 3)),
        ("cross", "A padded source that is longer than the target.", padded(L, S, 6, 3)),
    ):
        x, memory = draw(B, L, D_MODEL, within=16), draw(B, mask.shape[-1], D_MODEL, within=16)
        inputs = {"x": x, "memory": memory, "memory_mask": mask, "weights": draw.layer(cross=True), "h": H}
        yield Case(f"decoder_layer/{name}", "function.decoder-layer", comment, inputs)


def _rotary() -> Iterator[Case]:
    draw = Draw("rotary")
    for name, comment, positions in (
        ("plain", "Positions from 0.", np.arange(S)),
        ("offset", "Positions that go on from a cache's.", np.arange(60, 60 + L)),
        ("one-position", "One step of decoding.", np.array([9])),
    ):
        inputs = {"x": draw(B, H, len(positions), TURNED_WIDTH), "positions": positions, "base": BASE}
        yield Case(f"rotary/{name}", "function.rotary", comment, inputs)

    draw = Draw("rotary_attention")
    for name, comment, mask in (
        ("plain", "Nothing is hidden.", _open(S, S)),
        ("causal", "A causal mask and padding at once.", padded(L, L, 5, 3) & oracle.causal(L)),
        ("cached", "The queries are the last two of the keys.", _open(2, S) & oracle.causal(S)[-2:]),
    ):
        l_q, l_k = mask.shape[2:]
        qkv = {"q": draw(B, H, l_q, TURNED_WIDTH), **{key: draw(B, H, l_k, TURNED_WIDTH) for key in "kv"}}
        inputs = {**qkv, "mask": mask, "base": BASE}
        yield Case(f"rotary_attention/{name}", "function.rotary-attention", comment, inputs, optional=l_q != l_k)


def _grouped() -> Iterator[Case]:
    draw = Draw("grouped_attention")
    for name, groups, mask in (
        ("plain", 2, _open(L, L)),
        ("causal", 3, padded(L, L, 5, 3) & oracle.causal(L)),
        ("one-group", 1, padded(L, S, 6, 3)),
    ):
        l_q, l_k = mask.shape[2:]
        inputs = {"q": draw(B, 6, l_q, D_K), **{key: draw(B, groups, l_k, D_K) for key in "kv"}, "mask": mask}
        yield Case(f"grouped_attention/{name}", "function.grouped-attention", f"h is 6 and g is {groups}.", inputs)


def _later_position_wise() -> Iterator[Case]:
    draw = Draw("rms_norm")
    inputs = {"x": draw(B, L, D_MODEL, within=16), "gain": draw.norm().gain}
    yield Case("rms_norm/plain", "function.rms-norm", "x is large, so any small epsilon gives this result.", inputs)
    inputs = {**inputs, "x": np.where(np.arange(L)[:, None] == 2, 0.0, inputs["x"])}
    yield Case("rms_norm/zeros", "function.rms-norm", "Position 2 is all zeros.", inputs, hazard="norm-no-epsilon")

    draw = Draw("gated_feed_forward")
    for name, shape in (("plain", (B, L)), ("one-position", (1, 1))):
        inputs = {"x": draw(*shape, D_MODEL), **{key: draw(D_MODEL, D_FF, within=0.5) for key in ("w_gate", "w_up")}}
        inputs["w_down"] = draw(D_FF, D_MODEL, within=0.5)
        yield Case(f"gated_feed_forward/{name}", "function.gated-feed-forward", f"(B, L) is {shape}.", inputs)


@cache
def all_cases() -> tuple[Case, ...]:
    return (
        *_attention(),
        *_multi_head(),
        *_position_wise(),
        *_layers(),
        *_rotary(),
        *_grouped(),
        *_later_position_wise(),
    )


def cases_of(function: str) -> list[Case]:
    return [case for case in all_cases() if case.function == function]
