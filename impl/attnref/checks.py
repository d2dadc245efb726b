"""Refuse bad sizes, inputs and masks in words that name them, before torch broadcasts them into a wrong answer."""

from collections.abc import Sequence

import torch
from torch import Tensor


def check_sizes(**sizes: int | None) -> None:
    for name, size in sizes.items():
        if size is not None and (not isinstance(size, int) or size < 1):
            raise ValueError(f"{name}={size!r}, but should be a positive integer")


def check_tokens(name: str, tokens: Tensor) -> None:
    if tokens.dim() != 2 or tokens.is_floating_point():
        raise ValueError(f"{name} is {tokens.dtype} of shape {tuple(tokens.shape)}, but should be (B, L) token ids")


def check_inputs(query: Tensor, key: Tensor, value: Tensor, d_model: int) -> None:
    for name, x in ("query", query), ("key", key), ("value", value):
        if x.dim() != 3 or x.size(2) != d_model:
            raise ValueError(f"{name}.shape={tuple(x.shape)}, but should be (B, L, d_model={d_model})")
    if query.size(0) != key.size(0) or key.shape != value.shape:
        shapes = ", ".join(str(tuple(x.shape)) for x in (query, key, value))
        raise ValueError(f"query, key and value have shapes {shapes}, but should share B, and the last two L_k")


def check_mask(mask: Tensor, scores: Sequence[int]) -> None:
    """A mask has the scores' last two axes or all of them. With three of four, the first could be B or h."""
    if mask.dtype != torch.bool:
        raise ValueError(f"mask.dtype={mask.dtype}, but should be torch.bool, True where a query may see a key")
    fits = all(size in (1, full) for size, full in zip(reversed(mask.shape), reversed(scores), strict=False))
    if mask.dim() not in (2, len(scores)) or not fits:
        raise ValueError(
            f"mask.shape={tuple(mask.shape)}, but should be (L_q, L_k)={tuple(scores[-2:])} "
            f"or the scores' whole shape {tuple(scores)}, where any size may be 1"
        )
