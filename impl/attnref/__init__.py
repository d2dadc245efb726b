"""The minimal reference Transformer: the least code that passes attnspec."""

from attnref.decoding import beam_search, greedy, length_penalty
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
from attnref.training import adam, learning_rate, sequence_loss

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
    "adam",
    "attention",
    "beam_search",
    "causal_mask",
    "greedy",
    "learning_rate",
    "length_penalty",
    "padding_mask",
    "sequence_loss",
]
