"""Hold a library with the tutorials' interface to the clauses on that interface."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from attnspec.callables import Parts, offered_at
from attnspec.rules import NotApplicable
from attnspec.subject import Offer, Place


@dataclass
class Library:
    place: Place
    namespace: Any
    same_messages: bool

    def attention(self, *sizes: int, **options: Any) -> nn.Module:
        return _seeded(lambda: self.namespace.MultiHeadAttention(*sizes, **options))

    def transformer(self, **sizes: Any) -> nn.Module:
        if not hasattr(self.namespace, "Transformer"):
            raise NotApplicable
        return _seeded(lambda: self.namespace.Transformer(**sizes))


def library(namespace: object, *, same_messages: bool = False) -> Offer:
    """Offer a module, or any namespace, whose classes are built and called like attnref's.

    It needs MultiHeadAttention, and may have Transformer. `same_messages` holds its errors to attnref's very words.
    """
    if not hasattr(namespace, "MultiHeadAttention"):
        raise ValueError(f"{namespace!r} has no MultiHeadAttention")
    place = offered_at(namespace.MultiHeadAttention, "MultiHeadAttention")
    return Parts([("library", Library(place, namespace, same_messages))])


def _seeded(build: Callable[[], nn.Module]) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        module: nn.Module = works(build)
    return module


def works(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Call with valid arguments. The interface is fixed, so an error breaks the clause."""
    try:
        return function(*args, **options)
    except Exception as error:
        raise AssertionError(f"It raises {type(error).__name__}: {error}") from error


def refusal(function: Callable[..., Any], *args: Any, **options: Any) -> str:
    """Call with arguments that should be refused, and give the error's text."""
    try:
        function(*args, **options)
    except Exception as error:
        return str(error)
    raise AssertionError("No error is raised.")


def noise(*shape: int) -> Tensor:
    """Standard normal numbers, the same for the same shape."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
