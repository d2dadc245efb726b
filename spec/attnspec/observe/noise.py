"""Random weights, quickly. Drawing them is most of what it costs to build a large model."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

_STOCK = 262_139  # how many numbers are drawn. It is a prime, so that a matrix does not repeat its rows
_LARGE = 16_384  # a tensor with fewer numbers is drawn in the usual way
_normal, _uniform = Tensor.normal_, Tensor.uniform_


def normal_(tensor: Tensor, mean: float = 0, std: float = 1, **options: Any) -> Tensor:
    if not _can_be_filled(tensor, options):
        return _normal(tensor, mean, std, **options)
    return _filled(tensor, torch.randn, mean, std)


def uniform_(tensor: Tensor, *bounds: float, **options: Any) -> Tensor:
    if len(bounds) != 2 or bounds[0] > bounds[1] or not _can_be_filled(tensor, options):
        return _uniform(tensor, *bounds, **options)
    return _filled(tensor, torch.rand, bounds[0], bounds[1] - bounds[0])


QUICK_DRAWS = [(Tensor, "normal_", normal_), (Tensor, "uniform_", uniform_)]


def _can_be_filled(tensor: Tensor, options: dict[str, Any]) -> bool:
    """Any call that torch might refuse, or that brings its own generator, is left to torch."""
    is_plain = tensor.dtype == torch.float32 and tensor.is_cpu and tensor.layout == torch.strided
    is_refused = tensor.requires_grad and torch.is_grad_enabled()
    has_options = any(value is not None for value in options.values())
    return is_plain and tensor.numel() >= _LARGE and tensor.is_contiguous() and not (is_refused or has_options)


def _filled(tensor: Tensor, draw: Callable[..., Tensor], shift: float, scale: float) -> Tensor:
    """Fill a tensor by repeating the stock of numbers, from a random place in it."""
    start = int(torch.randint(_STOCK, (), device="cpu"))
    numbers = _stock(draw)[start : start + min(_STOCK, tensor.numel())] * scale + shift
    for piece in tensor.detach().view(-1).split(_STOCK):
        piece.copy_(numbers[: len(piece)])
    return tensor


@cache
def _stock(draw: Callable[..., Tensor]) -> Tensor:
    """The numbers that are drawn once, repeated so that a whole stock can be read from any place."""
    return draw(_STOCK, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu").repeat(2)
