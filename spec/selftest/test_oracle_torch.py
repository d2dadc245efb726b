"""The oracle against torch.nn, in float64."""

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from attnspec.paper import oracle

sizes = st.integers(1, 5)
quick = settings(max_examples=15)


def same(ours, theirs):
    np.testing.assert_allclose(ours, theirs.detach().numpy(), rtol=1e-9, atol=1e-10)


def draw(*shape):
    return torch.randn(shape, dtype=torch.float64)


def some_mask(batch, l_q, l_k):
    mask = torch.rand(batch, 1, l_q, l_k) < 0.6
    mask[..., 0] = True
    return mask


def hidden(mask, h):
    """nn.MultiheadAttention takes (B·h, L_q, L_k), and True hides."""
    return ~mask.expand(-1, h, -1, -1).flatten(0, 1)


def scrambled(module):
    for parameter in module.double().eval().requires_grad_(False).parameters():
        parameter.normal_(std=0.5)
    return module


def weights_of(attention):
    matrices = [*attention.in_proj_weight.chunk(3), attention.out_proj.weight]
    biases = [*attention.in_proj_bias.chunk(3), attention.out_proj.bias]
    return oracle.Weights(*(matrix.T.numpy() for matrix in matrices), *(bias.numpy() for bias in biases))


def layer_of(layer):
    maps = (array for linear in (layer.linear1, layer.linear2) for array in (linear.weight.T, linear.bias))
    norms = [oracle.Norm(m.weight.numpy(), m.bias.numpy()) for m in layer.children() if isinstance(m, nn.LayerNorm)]
    cross = weights_of(layer.multihead_attn) if hasattr(layer, "multihead_attn") else None
    return oracle.Layer(weights_of(layer.self_attn), oracle.FeedForward(*map(torch.Tensor.numpy, maps)), norms, cross)


@quick
@given(sizes, sizes, sizes, sizes, sizes, sizes)
def test_attention(batch, h, l_q, l_k, d_k, d_v):
    torch.manual_seed(0)
    inputs = draw(batch, h, l_q, d_k), draw(batch, h, l_k, d_k), draw(batch, h, l_k, d_v), some_mask(batch, l_q, l_k)
    same(oracle.attention(*(x.numpy() for x in inputs)), F.scaled_dot_product_attention(*inputs))


@quick
@given(sizes, sizes, sizes, sizes, sizes)
def test_multi_head(batch, h, l_q, l_k, d_k):
    torch.manual_seed(0)
    module = scrambled(nn.MultiheadAttention(h * d_k, h, batch_first=True))
    q, k, v = (draw(batch, length, h * d_k) for length in (l_q, l_k, l_k))
    mask = some_mask(batch, l_q, l_k)
    ours = oracle.multi_head(q.numpy(), k.numpy(), v.numpy(), mask.numpy(), weights_of(module), h)
    same(ours, module(q, k, v, attn_mask=hidden(mask, h))[0])


@quick
@given(sizes, sizes, sizes, sizes, sizes, sizes)
def test_layers(batch, h, length, source, d_k, d_ff):
    torch.manual_seed(0)
    x, memory = draw(batch, length, h * d_k), draw(batch, source, h * d_k)
    encoder, decoder = (
        scrambled(kind(h * d_k, h, d_ff, layer_norm_eps=1e-6, batch_first=True))
        for kind in (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
    )
    mask = some_mask(batch, length, length)
    same(oracle.encoder_layer(x.numpy(), mask.numpy(), layer_of(encoder), h), encoder(x, hidden(mask, h)))
    mask = some_mask(batch, length, source)
    future = nn.Transformer.generate_square_subsequent_mask(length, dtype=torch.float64)
    ours = oracle.decoder_layer(x.numpy(), memory.numpy(), mask.numpy(), layer_of(decoder), h)
    same(ours, decoder(x, memory, future, hidden(mask, h)))


def test_sinusoids_by_hand():
    """At d_model=4 the frequencies are 1 and 1/100. torch.nn has no sinusoids to compare with."""
    by_hand = [[0, 1, 0, 1], [0.841471, 0.540302, 0.010000, 0.999950], [0.909297, -0.416147, 0.019999, 0.999800]]
    np.testing.assert_allclose(oracle.sinusoids(3, 4), by_hand, atol=1e-6)
