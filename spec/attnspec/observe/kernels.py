"""Run a bound attention in another type or on another device, at the lengths where kernels go wrong."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from attnspec.observe.observation import Observation
from attnspec.observe.specimen import UnrecordedCall
from attnspec.paper.cases import Sizes
from attnspec.paper.oracle import Weights
from attnspec.paper.tolerance import rounded
from attnspec.porting import Support, attention_kernel, multi_head_kernel
from attnspec.porting.kernel_cases import LONGEST, MASKS
from attnspec.result import Options
from attnspec.subject import Part
from attnspec.trace.tape import tensors_in


def observe_kernel(usual: Observation, options: Options) -> Iterator[Part]:
    observation = Observation(usual.recipe, replace(usual.sizes, max_len=LONGEST))
    if not _oracle_can_follow(observation):
        return
    (attention,), sizes, support = observation.attentions, observation.sizes, _support(observation)
    dtype = options.dtype or "float32"
    converted = _Converted(observation, getattr(torch, dtype), options.device)
    if "q" in observation.open.tensors:
        if isinstance(observation.specimen.module, nn.Module):  # it was built for these sizes
            support = replace(support, heads=sizes.h, widths=(sizes.d_k,))
        yield attention_kernel(attention.place, converted.attention, support, options, defer=True)
    elif attention.projections[0].projected:
        weights, h = Weights(*(rounded(matrix, dtype) for matrix in attention.recover())), attention.sizes.h
        yield multi_head_kernel(attention.place, converted.multi_head, weights, h, support, options, defer=True)


def _oracle_can_follow(observation: Observation) -> bool:
    """Whether the attention takes a batch, is no variant, and has no residual or norm folded in."""
    (attention,) = observation.attentions
    is_plain = all(p.is_plain and p.distinct_heads == attention.sizes.h for p in attention.projections)
    has_more = observation.wiring.stacks or observation.wiring.norms
    return is_plain and attention.is_equation_1 and not has_more and observation.sizes.B > 1


def _support(observation: Observation) -> Support:
    """The masks and lengths that can be given through the inputs that its adapter asks for."""
    names, sizes = set(observation.open.tensors), observation.sizes
    masks = ["none"]
    if names & {"keep", "source_keep", "lengths", "source_lengths"}:
        masks.append("padding")
    if "causal" in names:
        masks.append("causal")
    return Support(
        masks=MASKS if names & {"mask", "memory_mask"} else masks,
        max_length=_longest(observation),
        cross=bool(names & {"memory", "k"}) and sizes.L != sizes.S,
        causal=not observation.attentions[0].visible.all(),
    )


def _longest(observation: Observation) -> int:
    """The longest of a few lengths at which it runs, since a stored mask may set a limit."""
    for length in (LONGEST, 512, 256, 128, 64, 32, 16, 8):
        specimen = observation.specimen.resized(replace(observation.sizes, B=2, L=length, S=length))
        if not UnrecordedCall(specimen, observation.recipe.call).error:
            return length
    return Sizes.L


@dataclass
class _Converted:
    """The component in this type and on this device, called through its adapter as a kernel is called."""

    observation: Observation
    dtype: torch.dtype
    device: str

    def __post_init__(self) -> None:
        usual = self.observation.open
        self._is_time_first = usual.graph.axes(usual.output) == (1, 0, 2)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        return self._run({"q": q, "k": k, "v": v} | _mask_inputs(q, k, mask))

    def multi_head(self, x: Tensor, memory: Tensor, mask: Tensor | None) -> Tensor:
        return self._run({"x": x, "memory": memory, "values": memory} | _mask_inputs(x, memory, mask))

    def _run(self, inputs: dict[str, Tensor]) -> Tensor:
        usual, recipe = self.observation.open, self.observation.recipe
        with self.observation.specimen.conditions(), torch.no_grad():
            results = list(tensors_in(recipe.call(self._forward, **{name: inputs[name] for name in usual.tensors})))
        result = results[usual.results.index(usual.output)]
        return result.transpose(0, 1) if self._is_time_first else result

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._module(*map(self._cast, args), **{name: self._cast(value) for name, value in kwargs.items()})

    def _cast(self, value: Any) -> Any:
        """An adapter makes its additive masks in float32."""
        return value.to(self.dtype) if isinstance(value, Tensor) and value.is_floating_point() else value

    @cached_property
    def _module(self) -> Any:
        module = self.observation.specimen.module
        return module.to(self.device, self.dtype) if isinstance(module, nn.Module) else module


def _mask_inputs(queries: Tensor, keys: Tensor, mask: Tensor | None) -> dict[str, Tensor]:
    """A kernel's mask, in every form that an adapter can ask for."""
    sees = torch.ones(len(queries), queries.shape[-2], keys.shape[-2], dtype=torch.bool, device=queries.device)
    if mask is not None:
        sees &= mask[:, 0]
    keep = sees[:, -1]
    padding = {"keep": keep, "source_keep": keep, "lengths": keep.sum(1), "source_lengths": keep.sum(1)}
    return {"mask": sees, "memory_mask": sees, "causal": sees[0], **padding}
