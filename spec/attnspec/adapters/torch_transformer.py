"""PyTorch's own Transformer. It is time-first, and its masks are True where a key is hidden."""

from torch import Tensor, nn

import attnspec


@attnspec.component(lambda s: nn.Transformer(s.d_model, s.h, s.N, s.N, s.d_ff, s.dropout), name="Transformer")
def transformer(model: nn.Module, memory: Tensor, x: Tensor, causal: Tensor, source_keep: Tensor) -> object:
    padding = {"src_key_padding_mask": ~source_keep, "memory_key_padding_mask": ~source_keep}
    return model(memory.transpose(0, 1), x.transpose(0, 1), tgt_mask=~causal, **padding)
