"""The minimal reference Transformer: the least code that passes attnspec."""

from attnref.model import (
    Cache,
    Decoder,
    DecoderLayer,
    Embedding,
    Encoder,
    EncoderLayer,
    FeedForward,
    MultiHeadAttention,
    PositionalEncoding,
    Transformer,
    attention,
    causal_mask,
    padding_mask,
)

__all__ = [
    "Cache",
    "Decoder",
    "DecoderLayer",
    "Embedding",
    "Encoder",
    "EncoderLayer",
    "FeedForward",
    "MultiHeadAttention",
    "PositionalEncoding",
    "Transformer",
    "attention",
    "causal_mask",
    "padding_mask",
]
