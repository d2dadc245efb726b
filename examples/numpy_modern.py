"""The parts of a Llama in NumPy, held out to be checked: attnspec check examples/numpy_modern.py"""

import numpy as np

import attnspec


def attend(q, k, v, mask):
    scores = np.where(mask, q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1]), -np.inf)
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True) @ v


def rotary(x, positions, base):
    d_k = x.shape[-1]
    angles = positions[:, None] * float(base) ** (-np.arange(0, d_k, 2) / d_k)
    angles = np.concatenate([angles, angles], axis=-1)
    first, second = np.split(x, 2, axis=-1)
    return x * np.cos(angles) + np.concatenate([-second, first], axis=-1) * np.sin(angles)


def rotary_attention(q, k, v, mask, base):
    positions = np.arange(k.shape[2])
    return attend(rotary(q, positions[-q.shape[2] :], base), rotary(k, positions, base), v, mask)


def grouped_attention(q, k, v, mask):
    repeats = q.shape[1] // k.shape[1]
    return attend(q, k.repeat(repeats, axis=1), v.repeat(repeats, axis=1), mask)


def rms_norm(x, gain):
    return gain * x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)


def silu(x):
    return x / (1 + np.exp(-x))


def gated_feed_forward(x, w_gate, w_up, w_down):
    return (silu(x @ w_gate) * (x @ w_up)) @ w_down


port = attnspec.functions(
    rotary=rotary,
    rotary_attention=rotary_attention,
    grouped_attention=grouped_attention,
    rms_norm=rms_norm,
    gated_feed_forward=gated_feed_forward,
)
