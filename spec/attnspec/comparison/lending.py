"""Run a trained model without changing it, and without a second copy of its weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from attnspec.adapter import copied_with
from attnspec.paper.tolerance import BITS
from attnspec.trace.errors import Opaque
from attnspec.trace.writes import may_write, memory_of

_LARGE = 100_000  # numbers


def _is_lent(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and tensor.numel() >= _LARGE


def borrowed(module: nn.Module) -> nn.Module:
    """A float32 copy on the CPU, whose large weights stay in the original's memory. It is frozen, so they are kept."""

    def twin(tensor: Tensor) -> Tensor:
        dtype = torch.float32 if tensor.is_floating_point() else None
        data = tensor.detach().to("cpu", dtype, copy=not _is_lent(tensor) or tensor.is_inference())
        is_a_weight = isinstance(tensor, nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)
        return nn.Parameter(data, requires_grad=False) if is_a_weight else data

    return copied_with(twin, module)


def precision_of(module: nn.Module) -> str:
    """The least precise type that it keeps weights in. A model that has widened them says so in `precision`."""
    names = [getattr(module, "precision", None), *(str(w.dtype).removeprefix("torch.") for w in module.parameters())]
    known = (name for name in names if isinstance(name, str) and name in BITS)
    return min(["float32", *known], key=BITS.__getitem__)


def rounded_to(module: nn.Module) -> str:
    """The least precise type that holds the numbers of most of its matrices, whichever type they have now."""
    rows = [weight.detach()[0].float() for weight in module.parameters() if weight.dim() > 1 and weight.numel()]
    for name in ("bfloat16", "float16"):
        if 2 * sum(row.equal(row.to(getattr(torch, name)).float()) for row in rows) > len(rows):
            return name
    return "float32"


@contextmanager
def unwritten(originals: list[nn.Module]) -> Iterator[None]:
    """Stops any operation that would write to the weights that these have lent."""
    lent = {memory_of(weight) for module in originals for weight in module.parameters() if _is_lent(weight)}
    if not lent:
        yield
        return
    with _Guard(lent):
        yield


class _Guard(TorchFunctionMode):
    def __init__(self, lent: set[int]) -> None:
        super().__init__()
        self.lent = lent

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        targets = [kwargs.get("out")]
        if may_write(func, kwargs) and func is not Tensor.requires_grad_:
            targets += [*args[:1], kwargs.get("tensor")]
        elif kwargs.get("max_norm") is not None:  # an embedding shortens the rows that it reads
            targets += args[1:2]
        if any(isinstance(target, Tensor) and memory_of(target) in self.lent for target in targets):
            raise Opaque("it changes its own weights when it is called")
        return func(*args, **kwargs)
