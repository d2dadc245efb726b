"""The fixed sizes and inputs on which a component is run."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

import numpy as np

from attnspec.paper.oracle import Array, causal

SIGNAL_SIZES = ("C", "H", "W", "P", "F")


@dataclass(frozen=True)
class Sizes:
    """They all differ, so that a shape says which axis is which and no wrong scale equals the right one."""

    B: int = 3
    L: int = 5  # the length of x and tokens
    S: int = 7  # the length of memory and source
    d_model: int = 24
    h: int = 4
    d_k: int = 6
    d_v: int = 6
    d_ff: int = 44
    N: int = 2
    vocab: int = 37
    max_len: int = 64
    dropout: float = 0.125
    C: int = 3  # an image's channels, height and width, and the side of a patch
    H: int = 20
    W: int = 20
    P: int = 4
    F: int = 80  # the features of a frame

    @property
    def of_sequences(self) -> set[float]:
        """The numbers that a model of tokens or vectors is given."""
        return {value for name, value in vars(self).items() if name not in SIGNAL_SIZES}

    def other_length(self) -> "Sizes":
        step = -1 if self.L > Sizes.L else 1
        return replace(self, L=self.L + step, S=self.S + step)

    def other_batch(self) -> "Sizes":
        return replace(self, B=self.B - 1 or Sizes.B)

    def unequal_widths(self) -> list["Sizes"]:
        """With d_k ≠ d_v. The later ones suit code that needs h·d_v or h·d_k to be d_model."""
        wider = (self.d_k + 4, self.d_v + 2)
        return [replace(self, d_k=k, d_v=v) for k, v in (wider, (wider[0], self.d_v), (self.d_k, wider[1]))]


# open: nothing is hidden. masked: causal, padded on the right. left: padded on the left.
# pattern: any mask at all. empty: one query sees nothing.
Scenario = Literal["open", "masked", "left", "pattern", "empty"]

IMAGES = ("images", "source_images")
FRAMES = ("frames", "source_frames")  # of a spectrogram, or any other features that have a width of their own
SIGNALS = (*IMAGES, *FRAMES)
VECTORS = ("x", "memory", "values", "q", "k", "v", *SIGNALS)
TOKENS = ("tokens", "source")
REAL_IDS = frozenset({1, 2, 3})  # the real tokens have those of these ids that are not the padding's
MASKS = ("mask", "causal", "keep", "lengths", "memory_mask", "source_keep", "source_lengths")
INPUTS = (*VECTORS, *TOKENS, *MASKS)
SOURCES = frozenset({"memory", "source", "source_images", "source_frames"})  # what a decoder attends to
SOURCE_SIDE = SOURCES | {"values", "k", "v"}
_LONG = 32  # from this length on, padding comes in eighths, so that it is still there when frames are merged


def case(sizes: Sizes, scenario: Scenario, padding: dict[str, int]) -> dict[str, Array]:
    """Every input that an adapter can ask for, by name. A mask is True where a query may see a key.

    `padding` has the padding id of each token input that has one. The other ids are low enough for any vocabulary.
    """
    return dict(_case(sizes, scenario, tuple(padding.items())))


@lru_cache(maxsize=16)
def _case(s: Sizes, scenario: Scenario, padding_ids: tuple[tuple[str, int], ...]) -> dict[str, Array]:
    padding, random = dict(padding_ids), np.random.default_rng(1706)
    shapes = {
        "x": (s.B, s.L, s.d_model),
        "memory": (s.B, s.S, s.d_model),
        "values": (s.B, s.S, s.d_model),
        "q": (s.B, s.h, s.L, s.d_k),
        "k": (s.B, s.h, s.S, s.d_k),
        "v": (s.B, s.h, s.S, s.d_v),
    }
    inputs: dict[str, Array] = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}

    # Sample 0 is never padded. The two sequences differ in padding, so one's mask cannot pass for the other's.
    keep, source_keep = _keep(s.L, np.resize([0, 1, 3], s.B), scenario), _keep(s.S, np.resize([0, 3, 1], s.B), scenario)
    for name, real in (("tokens", keep), ("source", source_keep)):
        ids = sorted(REAL_IDS.difference(padding.values()))
        inputs[name] = random.choice(ids, real.shape)
        if name in padding:
            inputs[name][~real] = padding[name]

    order = causal(s.L) if scenario == "masked" else np.ones((s.L, s.L), bool)
    mask, memory_mask = order & keep[:, None], np.repeat(source_keep[:, None], s.L, axis=1)
    if scenario in ("pattern", "empty"):
        mask, memory_mask = (_pattern(m.shape, scenario) for m in (mask, memory_mask))
    images = random.standard_normal((s.B, s.C, s.H, s.W), np.float32)
    return inputs | {
        **dict.fromkeys(IMAGES, images),
        "frames": random.standard_normal((s.B, s.L, s.F), np.float32),
        "source_frames": random.standard_normal((s.B, s.S, s.F), np.float32),
        "mask": mask,
        "causal": order,
        "keep": keep,
        "lengths": keep.sum(1),
        "memory_mask": memory_mask,
        "source_keep": source_keep,
        "source_lengths": source_keep.sum(1),
    }


def _keep(length: int, pads: Array, scenario: Scenario) -> Array:
    pads = pads * (length // 8 if length >= _LONG else 1)
    keep: Array = np.arange(length) < np.maximum(length - pads * (scenario in ("masked", "left")), 1)[:, None]
    return keep[:, ::-1].copy() if scenario == "left" else keep


def _pattern(shape: tuple[int, ...], scenario: Scenario) -> Array:
    mask: Array = np.random.default_rng(3762).random(shape) < 0.6
    mask[..., 0] = True
    mask[-1, -1] &= scenario != "empty"
    return mask
