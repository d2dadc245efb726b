"""The fused operators that onnxruntime's optimisers write. Onnx has no function bodies for them."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from attnspec.exported.files import BadGraph
from attnspec.exported.operators import Operator

Results = Sequence[Tensor | None]


def _plus(x: Tensor, term: Tensor | None) -> Tensor:
    return x if term is None else x + term


def _heads(x: Tensor, count: int) -> Tensor:
    """(B, L, h·d) as (B, h, L, d)."""
    return x.unflatten(-1, (count, -1)).transpose(1, 2) if x.dim() == 3 else x


def _joined(heads: Tensor) -> Tensor:
    return heads.transpose(1, 2).flatten(2)


def _after(past: Tensor | None, new: Tensor) -> Tensor:
    return torch.cat([past, new], 2) if past is not None and past.shape[2] else new


def _distances(queries: int, keys: int) -> Tensor:
    """How far each key lies before each query, where the last query is at the last key."""
    return torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)


def _kept_keys(mask: Tensor, batch: int, keys: int) -> Tensor:
    """From lengths, a mask of keys or a grid, as (B, 1, L or 1, S)."""
    if mask.shape == (batch,):
        mask = torch.arange(keys) < mask[:, None]
    if mask.dim() not in (2, 3):
        raise BadGraph(f"a mask of shape {tuple(mask.shape)} is not supported")
    return (mask > 0).reshape(batch, 1, -1, keys)


def _multi_head_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    added: Tensor | None = None,
    past_k: Tensor | None = None,
    past_v: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    if bias is not None and k.dim() == 3:
        b_q, b_k, b_v = bias.split([q.shape[-1], k.shape[-1], v.shape[-1]])
        q, k, v = q + b_q, k + b_k, v + b_v
    elif bias is not None:  # keys and values that come as heads have theirs already
        q = q + bias[: q.shape[-1]]
    q, k, v = _heads(q, num_heads), _after(past_k, _heads(k, num_heads)), _after(past_v, _heads(v, num_heads))
    scores = _plus(q @ k.mT * (scale or q.shape[-1] ** -0.5), added)
    if mask is not None:
        scores = scores + torch.where(_kept_keys(mask, q.shape[0], k.shape[2]), 0.0, mask_filter_value)
    if unidirectional:
        scores = scores.masked_fill(_distances(q.shape[2], k.shape[2]) < 0, -torch.inf)
    return _joined(scores.softmax(-1) @ v), k, v


def _attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    added: Tensor | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Results:
    q, k, v = _plus(x @ weights, bias).split(list(qkv_hidden_sizes) or weights.shape[1] // 3, -1)
    past_k, past_v = (None, None) if past is None else past.unbind()
    output, k, v = _multi_head_attention(
        *(q, k, v, None, mask, added, past_k, past_v),
        num_heads=num_heads,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
    )
    return output, torch.stack([k, v]) if k.shape == v.shape else None


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """`cos` and `sin` are (B or 1, L, pairs). Any further features are left as they are."""
    cos, sin, width = cos[:, None], sin[:, None], 2 * cos.shape[-1]
    turning = heads[..., :width]
    a, b = (turning[..., 0::2], turning[..., 1::2]) if interleaved else turning.chunk(2, -1)
    pair = [a * cos - b * sin, a * sin + b * cos]
    turned = torch.stack(pair, -1).flatten(-2) if interleaved else torch.cat(pair, -1)
    return turned if width == heads.shape[-1] else torch.cat([turned, heads[..., width:]], -1)


def _rotary_embedding(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,  # onnxruntime ignores it
) -> Tensor:
    heads = _heads(x, num_heads or x.shape[-1] // (2 * cos.shape[-1]))
    if positions.dim() < 2:  # the first position
        positions = (positions + torch.arange(heads.shape[2]))[None]
    pairs = (rotary_embedding_dim or heads.shape[-1]) // 2
    turned = _rotated(heads, cos[positions, :pairs], sin[positions, :pairs], interleaved)
    return _joined(turned) if x.dim() == 3 else turned


def _group_query_attention(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    past_k: Tensor | None,
    past_v: Tensor | None,
    last_keys: Tensor,
    total_length: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    positions: Tensor | None = None,
    added: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    softcap: float = 0.0,
) -> Results:
    if k is None or v is None:
        q, k, v = _heads(q, num_heads + 2 * kv_num_heads).split([num_heads, kv_num_heads, kv_num_heads], 1)
    q, k, v = _heads(q, num_heads), _heads(k, kv_num_heads), _heads(v, kv_num_heads)
    if do_rotary and cos is not None and sin is not None:
        first = 0 if past_k is None else past_k.shape[2]
        positions = first + torch.arange(q.shape[2])[None] if positions is None else positions
        q, k = (_rotated(heads, cos[positions], sin[positions], rotary_interleaved) for heads in (q, k))
    k, v = _after(past_k, k), _after(past_v, v)
    keys, values = (heads.repeat_interleave(num_heads // kv_num_heads, 1) for heads in (k, v))
    scores = q @ keys.mT * (scale or q.shape[-1] ** -0.5)
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    distances = _distances(q.shape[2], k.shape[2])
    sees = (distances >= 0) & _kept_keys(last_keys.flatten() + 1, q.shape[0], k.shape[2])
    if local_window_size > 0:
        sees = sees & (distances < local_window_size)
    return _joined(_plus(scores, added).masked_fill(~sees, -torch.inf).softmax(-1) @ values), k, v


def _rms_norm(x: Tensor, gain: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Tensor:
    return functional.rms_norm(x, x.shape[axis:], gain, epsilon)


def _skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    gain: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> Results:
    total = _plus(x, bias) + skip
    return functional.layer_norm(total, gain.shape, gain, shift, epsilon), None, None, total


def _skip_rms_norm(
    x: Tensor, skip: Tensor, gain: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> Results:
    total = _plus(x, bias) + skip
    return _rms_norm(total, gain, epsilon=epsilon), None, None, total


def _embed_layer_norm(
    ids: Tensor,
    segments: Tensor | None,
    of_words: Tensor,
    of_positions: Tensor,
    of_segments: Tensor | None,
    gain: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> Results:
    total = of_words[ids] + of_positions[torch.arange(ids.shape[1]) if positions is None else positions]
    if segments is not None and of_segments is not None:
        total = total + of_segments[segments]
    lengths = torch.zeros(ids.shape[0], dtype=torch.int32) if mask is None else mask.sum(1, dtype=torch.int32)
    return functional.layer_norm(total, gain.shape, gain, shift, epsilon), lengths, total


def _fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    a, b = a.movedim(0, -2) if transBatchA else a, b.movedim(0, -2) if transBatchB else b
    product = (a.mT if transA else a) @ (b.mT if transB else b)
    return product if alpha == 1 else product * alpha


DOMAIN = "com.microsoft"
IN_THE_STANDARD_DOMAIN: dict[str, Operator] = {"SimplifiedLayerNormalization": _rms_norm}
OPERATORS: dict[str, Operator] = {
    "Attention": _attention,
    "BiasGelu": lambda x, bias: functional.gelu(x + bias),
    "EmbedLayerNormalization": _embed_layer_norm,
    "FastGelu": lambda x, bias=None: functional.gelu(_plus(x, bias), approximate="tanh"),
    "FusedMatMul": _fused_matmul,
    "Gelu": lambda x: functional.gelu(x),
    "GroupQueryAttention": _group_query_attention,
    "MultiHeadAttention": _multi_head_attention,
    "QuickGelu": lambda x, *, alpha=1.702: x * torch.sigmoid(alpha * x),
    "RotaryEmbedding": _rotary_embedding,
    "SkipLayerNormalization": _skip_layer_norm,
    "SkipSimplifiedLayerNormalization": _skip_rms_norm,
}
