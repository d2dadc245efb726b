"""Torch's functions that do several of the paper's steps at once, written out so that a tape sees each step."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor


def steps_of(op: str, func: Any) -> Callable[..., Any] | None:
    """A function that takes the same arguments and does the same in several steps, if this one is composite."""
    if op == "multi_head_attention_forward":
        return _undispatched(func)
    return _WRITTEN_OUT.get(op)


@cache
def _undispatched(func: Any) -> Callable[..., Any]:
    """A copy of one of torch's Python functions that does not hand itself to the mode."""
    scope = func.__globals__ | {"has_torch_function": lambda _: False}
    copy: Callable[..., Any] = type(func)(func.__code__, scope, func.__name__, func.__defaults__, func.__closure__)
    return copy


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        key, value = (t.repeat_interleave(query.size(-3) // t.size(-3), -3) for t in (key, value))
    scores = query @ key.transpose(-2, -1) * (query.size(-1) ** -0.5 if scale is None else scale)
    if is_causal:
        scores = scores.masked_fill(~torch.ones(scores.shape[-2:], dtype=torch.bool).tril(), -torch.inf)
    if attn_mask is not None and hasattr(attn_mask, "_materialize"):  # of torch.nn.attention.bias: it holds no numbers
        attn_mask = attn_mask._materialize()
    if attn_mask is not None:
        scores = scores.masked_fill(~attn_mask, -torch.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    return torch.dropout(torch._safe_softmax(scores, -1), dropout_p, True) @ value


def _softmin(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None) -> Tensor:
    return torch.nn.functional.softmax(-input, dim, dtype=dtype)


def _vecdot(x: Tensor, y: Tensor, dim: int = -1) -> Tensor:
    return (x * y).sum(dim)


_WRITTEN_OUT: dict[str, Callable[..., Tensor]] = {
    "scaled_dot_product_attention": _attention,
    "softmin": _softmin,
    "vecdot": _vecdot,
}
