"""Shrink a config and keep its design. What a field is follows from its name, and from how it compares with others."""

import re
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from attnspec.paper.cases import Sizes

# A head is wide enough for a quarter of it to be rotated at several frequencies.
SMALL = Sizes(d_model=96, d_k=24, d_v=24, d_ff=140)
_NARROW = 56  # any other width below d_model, such as a latent's
_EXPERTS, _CHOSEN = 6, 2
_SOURCE_POSITIONS = 16  # an encoder of audio may insist on filling them all
_WINDOW = 4  # shorter than the inputs, so that it hides something

_ROLES = {  # the first that matches decides
    "id": r"_token_(id|index)$",
    "vocabulary": r"vocab_size$",
    "layers": r"layers?$|^depth$",
    "shared heads": r"(kv|key_value)_heads$",
    "heads": r"(^|_)heads$|^(n|num)_head$",
    "chosen": r"per_tok|top_?k|^n_groups?$",
    "experts": r"experts$",
    "window": r"window(_size)?$|^local_attention$",
    "source positions": r"^max_source_positions$",
    "positions": r"^(max|n)_\w*(positions?|position_embeddings|seq_len|ctx)$|^max_length$",
    "image": r"^image_size$",
    "patch": r"^patch_size$",
    "of a head": r"head_(dim|size)$|^d_(kv|head)$|rotary_dim$|^kv_channels$|attn_scalar$",
    "feed-forward": r"(intermediate|ffn|inner)\w*_(size|dim)$|d_ff$|^n_inner$",
    "width": r"(hidden|embedding|embed|proj|output|bottleneck)_size$|(^|_)(dim|rank)$|^(d_model|d_embed|n_embd)$",
}


def configs_in(config: Any) -> list[Any]:
    """It, and those of its parts."""
    parts = (getattr(config, name, None) for name in config.sub_configs)
    return [config, *(inner for part in parts if part is not None for inner in configs_in(part))]


def shrunk(config: Any, sizes: Sizes, depth: int | None) -> Any:
    """A copy with these sizes, and with at most `depth` layers in a stack."""
    config = deepcopy(config)
    for part in configs_in(config):
        scale = _Scale(part, sizes, depth)
        vars(part).update({name: scale.field(name, value) for name, value in vars(part).items()})
    return config


def depths(config: Any) -> set[int]:
    """The numbers of layers that it states."""
    return {value for name, value in vars(config).items() if type(value) is int and _role(name) == "layers"}


def _role(name: str) -> str | None:
    return next((role for role, pattern in _ROLES.items() if re.search(pattern, name)), None)


@dataclass
class _Scale:
    """The small value of each field of one config."""

    config: Any
    sizes: Sizes
    depth: int | None

    def field(self, name: str, value: object) -> object:
        if type(value) is int and value > 0:
            return self._number(_role(name), value)
        if value is None:  # some classes need a number for these, and have no default
            needed = {"num_key_value_heads": self.sizes.h, "head_dim": self.sizes.d_k, "vocab_size": self.sizes.vocab}
            return needed.get(name)
        if isinstance(value, list) and _role(name) == "id":
            return [self.field(name, each) for each in value]
        if isinstance(value, list) and len(value) in depths(self.config):  # an entry for each layer
            return [self.field(name, each) for each in value[: self.depth]]
        return value

    def _number(self, role: str | None, value: int) -> int:
        has_rotations = bool(getattr(self.config, "rope_parameters", None))  # which may be scaled by the length
        limits = {
            "id": self.sizes.vocab - 1,
            "vocabulary": self.sizes.vocab,
            "layers": self.depth,
            "chosen": _CHOSEN,
            "experts": _EXPERTS,
            "window": _WINDOW,
            "source positions": _SOURCE_POSITIONS,
            "positions": None if has_rotations else self.sizes.max_len,
        }
        if role in limits:
            return min(value, limits[role] or value)
        return self._of_the_width(role, value)

    def _of_the_width(self, role: str | None, value: int) -> int:
        """What was equal to the model's width or to its number of heads stays so, and what differed still differs."""
        sizes, width, heads = self.sizes, self._stated("hidden_size"), self._stated("num_attention_heads")
        if not width or not heads:  # it has stages of several widths, or no attention
            return min(value, _NARROW) if role == "width" and self.config.sub_configs else value
        match role:
            case "heads":
                return sizes.h
            case "shared heads":
                return sizes.h if value == heads else min(value, sizes.h // 2)
            case "of a head":
                head = self._stated("head_dim") or width // heads
                small_head = sizes.d_k if head * heads == width else sizes.d_k + 16
                return round(value * small_head / head)
            case "image" if self._stated("patch_size"):
                return sizes.H
            case "patch" if self._stated("image_size"):
                return sizes.P
            case "feed-forward":
                return sizes.d_ff
            case "width" if value == width:
                return sizes.d_model
            case "width":
                return sizes.d_ff if value > width else min(value, _NARROW)
        return value

    def _stated(self, name: str) -> int | None:
        """By the library's common name, which each config maps to its own."""
        value = getattr(self.config, name, None)
        return value if isinstance(value, int) else None
