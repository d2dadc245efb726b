"""Run a bound attention in another type or on another device, at the lengths where kernels go wrong."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from attnspec.observe.observation import Observation
from attnspec.observe.specimen import Rehearsal
from attnspec.paper.cases import Sizes
from attnspec.paper.oracle import Weights
from attnspec.paper.tolerance import rounded
from attnspec.porting import Support, attention_kernel, multi_head_kernel
from attnspec.porting.kernel_cases import LONGEST, MASKS
from attnspec.result import Options
from attnspec.subject import Part
from attnspec.trace.tape import tensors_in


def observe_kernel(usual: Observation, options: Options) -> Iterator[Part]:
    """Nothing, if the attention is a variant or has a residual folded in: the oracle could not follow it."""
    observation = Observation(usual.recipe, replace(usual.sizes, max_len=LONGEST))
    (attention,), names, sizes = observation.attentions, set(observation.open.tensors), observation.sizes
    plain = all(p.is_plain and p.distinct_heads == attention.sizes.h for p in attention.projections)
    folded = observation.wiring.stacks or observation.wiring.norms
    if not plain or not attention.has_papers_scores or folded or sizes.B == 1:
        return
    masks = ["none"] + ["padding"] * bool(names & {"keep", "source_keep", "lengths", "source_lengths"})
    support = Support(
        masks=MASKS if names & {"mask", "memory_mask"} else masks + ["causal"] * ("causal" in names),
        max_length=_longest(observation),
        cross=bool(names & {"memory", "k"}) and sizes.L != sizes.S,
        causal=not attention.visible.all(),
    )
    dtype = getattr(torch, options.dtype or "float32")
    time_first = observation.open.graph.axes(observation.open.output) == (1, 0, 2)

    @cache
    def moved() -> Any:
        module = observation.specimen.module
        return module.to(options.device, dtype) if isinstance(module, nn.Module) else module

    def typed(*args: Any, **kwargs: Any) -> Any:
        """An adapter makes its additive masks in float32."""

        def cast(value: Any) -> Any:
            return value.to(dtype) if isinstance(value, Tensor) and value.is_floating_point() else value

        return moved()(*map(cast, args), **{name: cast(value) for name, value in kwargs.items()})

    def run(vectors: dict[str, Tensor], mask: Tensor | None) -> Tensor:
        queries, keys = list(vectors.values())[:2]
        whole = torch.ones(len(queries), queries.shape[-2], keys.shape[-2], dtype=torch.bool, device=queries.device)
        sees = whole if mask is None else whole & mask[:, 0]
        keep = sees[:, -1]
        inputs = vectors | {"mask": sees, "memory_mask": sees, "causal": sees[0], "keep": keep, "source_keep": keep}
        inputs |= {"lengths": keep.sum(1), "source_lengths": keep.sum(1)}
        with observation.specimen.conditions(), torch.no_grad():
            results = list(tensors_in(observation.recipe.call(typed, **{name: inputs[name] for name in names})))
        result = results[observation.open.results.index(observation.open.output)]
        return result.transpose(0, 1) if time_first else result

    if "q" in names:
        free = {"heads": sizes.h, "widths": (sizes.d_k,)} if isinstance(observation.specimen.module, nn.Module) else {}
        yield attention_kernel(
            attention.place,
            lambda q, k, v, mask: run({"q": q, "k": k, "v": v}, mask),
            replace(support, **free),  # type: ignore[arg-type]
            options,
            defer=True,
        )
    elif attention.projections[0].projected:
        weights = Weights(*(rounded(matrix, options.dtype or "float32") for matrix in attention.recover()))
        yield multi_head_kernel(
            attention.place,
            lambda x, memory, mask: run({"x": x, "memory": memory, "values": memory}, mask),
            weights,
            attention.sizes.h,
            support,
            options,
            defer=True,
        )


def _longest(observation: Observation) -> int:
    """A stored mask may set a limit."""
    for length in (LONGEST, 512, 256, 128, 64, 32, 16, 8):
        specimen = observation.specimen.resized(replace(observation.sizes, B=2, L=length, S=length))
        if not Rehearsal(specimen, observation.recipe.call).error:
            return length
    return Sizes.L
