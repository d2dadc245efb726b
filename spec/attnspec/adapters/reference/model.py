"""The reference model, described as any user's would be."""

from torch import Tensor, nn

import attnref
import attnspec


@attnspec.component(
    lambda s: attnref.Transformer(s.vocab, s.d_model, s.h, s.N, s.d_ff, s.d_k, s.d_v, s.dropout, s.max_len),
    name="Transformer",
)
def transformer(model: nn.Module, source: Tensor, tokens: Tensor) -> object:
    return model(source, tokens)


@attnspec.component(
    lambda s: attnref.MultiHeadAttention(s.d_model, s.h, s.d_k, s.d_v, s.dropout), name="MultiHeadAttention"
)
def multi_head(module: nn.Module, x: Tensor, memory: Tensor, values: Tensor, memory_mask: Tensor) -> object:
    return module(x, memory, values, memory_mask[:, None])


@attnspec.component(lambda s: attnref.MultiHeadAttention(s.d_model, s.h, s.d_k, s.d_v), name="MultiHeadAttention")
def self_attention(module: nn.Module, x: Tensor, mask: Tensor) -> object:
    return module(x, mask=mask[:, None])


@attnspec.component(lambda s: attnref.PositionalEncoding(s.d_model, s.max_len, s.dropout), name="PositionalEncoding")
def positions(module: nn.Module, x: Tensor) -> object:
    return module(x)


@attnspec.mask_builder(lambda _: attnref, name="causal_mask")
def masks(_: object, tokens: Tensor) -> object:
    return attnref.causal_mask(tokens.size(1)) & attnref.padding_mask(tokens)
