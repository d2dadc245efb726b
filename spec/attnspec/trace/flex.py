"""`flex_attention` in plain steps that a tape can see. The real one is compiled, and has no backward pass on a CPU."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnspec.trace.errors import Opaque

MODULE = "torch.nn.attention.flex_attention"


def block_mask(
    mask_mod: Callable[..., Tensor],
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: object = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    *_: object,
    **__: object,
) -> Any:
    """One that skips no block, and so leaves every cell to `mask_mod`."""
    tall, wide = (BLOCK_SIZE, BLOCK_SIZE) if isinstance(BLOCK_SIZE, int) else BLOCK_SIZE
    shape, columns = (B or 1, H or 1, -(-Q_LEN // tall)), -(-KV_LEN // wide)
    with torch._C.DisableTorchFunction():
        counts, indices = torch.full(shape, columns).int(), torch.arange(columns).int().repeat(*shape, 1)
        return sys.modules[MODULE].BlockMask.from_kv_blocks(
            counts, indices, BLOCK_SIZE=BLOCK_SIZE, mask_mod=mask_mod, seq_lengths=(Q_LEN, KV_LEN)
        )


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: object = None,
    *,
    return_aux: Any = None,
) -> Any:
    if not query.dim() == key.dim() == value.dim() == 4 or (query.size(1) != key.size(1) and not enable_gqa):
        raise ValueError("flex_attention takes (B, h, L, d) tensors, with equally many heads unless enable_gqa is set")
    if enable_gqa:
        key, value = (t.repeat_interleave(query.size(1) // t.size(1), 1) for t in (key, value))
    scores = query @ key.transpose(-2, -1) * (query.size(-1) ** -0.5 if scale is None else scale)
    if score_mod:
        scores = _at_every_cell(score_mod, scores.shape, scores)
    if block_mask is not None:
        scores = scores.masked_fill(~_may_see(block_mask, scores.shape), -torch.inf)
    heads = torch._safe_softmax(scores, -1) @ value
    if return_aux is not None:
        lse = scores.logsumexp(-1) if return_aux.lse else None
        return heads, sys.modules[MODULE].AuxOutput(lse, scores.amax(-1) if return_aux.max_scores else None)
    return (heads, scores.logsumexp(-1)) if return_lse else heads


def _at_every_cell(modify: Callable[..., Tensor], shape: torch.Size, *scores: Tensor) -> Tensor:
    """The function is written for one cell. It is given all at once, and a few single cells must bear that out."""
    indices = [torch.arange(size).reshape(-1, *[1] * (3 - axis)) for axis, size in enumerate(shape)]
    with torch._C.DisableTorchFunction():
        cells = [tuple(torch.tensor(n * (axis + 1) % size) for axis, size in enumerate(shape)) for n in range(1, 7)]
        alone = [modify(*(score[cell] for score in scores), *cell) for cell in cells]
    refusal = Opaque("a function that it gives `flex_attention` cannot be run on all cells at once")
    try:
        every = modify(*scores, *indices)
        every = every if every.shape == shape else every.expand(shape)
    except (RuntimeError, IndexError) as error:
        raise refusal from error
    with torch._C.DisableTorchFunction():
        for cell, value in zip(cells, alone, strict=True):
            if not torch.allclose(every[cell].float(), value.float(), atol=1e-5, equal_nan=True):
                raise refusal
    return every


def _may_see(mask: Any, shape: torch.Size) -> Tensor:
    """The whole of each full block, and what `mask_mod` allows of each partial one."""
    may_see = _at_every_cell(mask.mask_mod, shape)
    with torch._C.DisableTorchFunction():
        partial = _cells(mask.kv_num_blocks, mask.kv_indices, mask.BLOCK_SIZE, shape)
        if mask.full_kv_num_blocks is None:
            full = torch.zeros_like(partial)
        else:
            full = _cells(mask.full_kv_num_blocks, mask.full_kv_indices, mask.BLOCK_SIZE, shape)
        if partial.all():
            return may_see
    return may_see & partial | full


def _cells(counts: Tensor, indices: Tensor, block: tuple[int, int], shape: torch.Size) -> Tensor:
    """Whether each cell lies in a block that its row of blocks lists."""
    rows, columns = torch.arange(shape[2]) // block[0], torch.arange(shape[3]) // block[1]
    listed = torch.where(torch.arange(indices.size(-1)) < counts[..., None], indices, -1)
    return (listed[..., rows, None, :] == columns[:, None]).any(-1)
