"""Writes in place, as functions that leave their operands alone, so that a replay can repeat them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def memory_of(tensor: Tensor) -> int:
    """The same number for all views of one tensor."""
    return tensor.untyped_storage().data_ptr()


def may_write(func: Any, kwargs: dict[str, Any]) -> bool:
    """Whether an operation is spelt as one that changes its first operand."""
    name = getattr(func, "__name__", "")
    is_operator = name.endswith("__")
    return name.startswith(("__i", "__setitem")) if is_operator else name.endswith("_") or bool(kwargs.get("inplace"))


def on_a_copy(func: Callable[..., Any]) -> Callable[..., Tensor]:
    def pure(first: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        first = first.clone()
        func(first, *args, **kwargs)
        return first

    return pure


def addresses(tensor: Tensor) -> Any:
    """The place in memory of each number. It is an array, since a tape would take a tensor for an operand."""
    cells = torch.arange(tensor.untyped_storage().nbytes() // tensor.element_size())
    return cells.as_strided(tensor.shape, tensor.stride(), int(tensor.storage_offset())).numpy()


def overwrite(old: Tensor, new: Tensor, where: tuple[Any, Any]) -> Tensor:
    """`old`, after `new` was written to another view of the same memory. `where` has the addresses of both."""
    mine, theirs = map(torch.as_tensor, where)
    memory = old.new_zeros(int(max(mine.max(), theirs.max())) + 1)
    memory[mine], memory[theirs] = old, new.to(old.dtype)
    return memory[mine]
