"""attnref's parts as plain functions, with the weights handed in, and its attention as a kernel."""

import torch
from torch import Tensor, nn

import attnref
from attnref import modern
from attnspec.paper import oracle
from attnspec.porting import Support, functions


def _load(linear: nn.Module, weight: object, bias: object) -> None:
    matrix = torch.as_tensor(weight)
    linear.load_state_dict({"weight": matrix.T if matrix.dim() == 2 else matrix, "bias": bias}, assign=True)


def _load_attention(module: attnref.MultiHeadAttention, weights: oracle.Weights) -> None:
    for name in "qkvo":
        _load(getattr(module, f"w_{name}"), getattr(weights, f"w_{name}"), getattr(weights, f"b_{name}"))


def _layer(kind: type[attnref.EncoderLayer | attnref.DecoderLayer], weights: oracle.Layer, h: int) -> nn.Module:
    w_1, b_1, w_2, b_2 = weights.feed_forward
    layer = kind(len(w_1), h, len(w_2))
    _load_attention(layer.self_attention, weights.attention)
    if isinstance(layer, attnref.DecoderLayer) and weights.cross_attention:
        _load_attention(layer.cross_attention, weights.cross_attention)
    _load(layer.feed_forward.w_1, w_1, b_1)
    _load(layer.feed_forward.w_2, w_2, b_2)
    for number, norm in enumerate(weights.norms, 1):
        _load(getattr(layer, f"norm_{number}"), *norm)
    return layer.eval()


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    return attnref.attention(q, k, v, mask)[0]


def multi_head(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, weights: oracle.Weights, h: int) -> object:
    module = attnref.MultiHeadAttention(q.size(-1), h).eval()
    _load_attention(module, weights)
    return module(q, k, v, mask)[0]


def feed_forward(x: Tensor, w_1: Tensor, b_1: Tensor, w_2: Tensor, b_2: Tensor) -> object:
    module = attnref.FeedForward(len(w_1), len(w_2))
    _load(module.w_1, w_1, b_1)
    _load(module.w_2, w_2, b_2)
    return module(x)


def layer_norm(x: Tensor, gain: Tensor, bias: Tensor) -> object:
    module = attnref.EncoderLayer(len(gain), n_heads=1, d_ff=1).norm_1
    _load(module, gain, bias)
    return module(x)


def embedding(tokens: Tensor, table: Tensor) -> object:
    module = attnref.Embedding(*table.shape)
    module.load_state_dict({"weight": table}, assign=True)
    return module(tokens)


def positions(x: Tensor) -> object:
    return attnref.PositionalEncoding(x.size(-1)).to(x).eval()(x)


def encoder_layer(x: Tensor, mask: Tensor, weights: oracle.Layer, h: int) -> object:
    return _layer(attnref.EncoderLayer, weights, h)(x, mask)


def decoder_layer(x: Tensor, memory: Tensor, memory_mask: Tensor, weights: oracle.Layer, h: int) -> object:
    return _layer(attnref.DecoderLayer, weights, h)(x, memory, memory_mask=memory_mask)


def rotary_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, base: int) -> Tensor:
    at = torch.arange(k.size(2))
    return attention(modern.rotate(q, at[-q.size(2) :], base), modern.rotate(k, at, base), v, mask)


def rms_norm(x: Tensor, gain: Tensor) -> object:
    module = modern.RMSNorm(len(gain))
    module.load_state_dict({"gain": gain}, assign=True)
    return module(x)


def gated_feed_forward(x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor) -> object:
    module = modern.GatedFeedForward(*w_up.shape)
    module.load_state_dict({"w_gate.weight": w_gate.T, "w_up.weight": w_up.T, "w_down.weight": w_down.T}, assign=True)
    return module(x)


formulas = functions(
    attention=attention,
    multi_head=multi_head,
    causal_mask=attnref.causal_mask,
    feed_forward=feed_forward,
    layer_norm=layer_norm,
    embedding=embedding,
    positions=positions,
    encoder_layer=encoder_layer,
    decoder_layer=decoder_layer,
    rotary=modern.rotate,
    rotary_attention=rotary_attention,
    grouped_attention=modern.grouped_attention,
    rms_norm=rms_norm,
    gated_feed_forward=gated_feed_forward,
    # Short, to keep the default run quick. With --dtype or --device, `attention` is tried at every length.
    kernel=attention,
    supports=Support(widths=[16], max_length=17, dtypes=["float64", "float32", "float16", "bfloat16"]),
    arrays="torch",
)
