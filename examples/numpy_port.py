"""The Transformer's parts in NumPy, held out to be checked: attnspec check examples/numpy_port.py"""

import numpy as np

import attnspec


def attention(q, k, v, mask):
    scores = q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1])
    scores = np.where(mask, scores, -np.inf)
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    weights = powers / powers.sum(-1, keepdims=True)
    return weights @ v


def multi_head(q, k, v, mask, w, h):
    def split(x):
        return x.reshape(len(x), x.shape[1], h, -1).swapaxes(1, 2)

    heads = attention(split(q @ w.w_q + w.b_q), split(k @ w.w_k + w.b_k), split(v @ w.w_v + w.b_v), mask)
    joined = heads.swapaxes(1, 2).reshape(len(q), q.shape[1], -1)
    return joined @ w.w_o + w.b_o


def causal_mask(length):
    return np.tril(np.ones((length, length), bool))


def feed_forward(x, w_1, b_1, w_2, b_2):
    return np.maximum(0, x @ w_1 + b_1) @ w_2 + b_2


def layer_norm(x, gain, bias):
    return gain * (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) + bias


def embedding(tokens, table):
    return table[tokens] * np.sqrt(table.shape[1])


def positions(x):
    _, length, d_model = x.shape
    angles = np.arange(length)[:, None] / 10000 ** (np.arange(0, d_model, 2) / d_model)
    table = np.stack([np.sin(angles), np.cos(angles)], axis=-1).reshape(length, -1)
    return x + table[:, :d_model]


def encoder_layer(x, mask, w, h):
    y = layer_norm(x + multi_head(x, x, x, mask, w.attention, h), *w.norms[0])
    return layer_norm(y + feed_forward(y, *w.feed_forward), *w.norms[1])


def decoder_layer(x, memory, memory_mask, w, h):
    y = layer_norm(x + multi_head(x, x, x, causal_mask(x.shape[1]), w.attention, h), *w.norms[0])
    z = layer_norm(y + multi_head(y, memory, memory, memory_mask, w.cross_attention, h), *w.norms[1])
    return layer_norm(z + feed_forward(z, *w.feed_forward), *w.norms[2])


port = attnspec.functions(
    attention=attention,
    multi_head=multi_head,
    causal_mask=causal_mask,
    feed_forward=feed_forward,
    layer_norm=layer_norm,
    embedding=embedding,
    positions=positions,
    encoder_layer=encoder_layer,
    decoder_layer=decoder_layer,
)
