"""A whole decoder in Flax. Run this file to export it, and then `attnspec check model.onnx`."""

import jax
import jax.numpy as jnp
import jax2onnx
import numpy as np
from flax import nnx

VOCABULARY, D_MODEL, HEADS, D_FF, LAYERS, LENGTH = 37, 24, 4, 44, 2, 9


def sinusoids(length):
    angles = np.arange(length)[:, None] / 10000 ** (np.arange(0, D_MODEL, 2) / D_MODEL)
    return np.stack([np.sin(angles), np.cos(angles)], axis=-1).reshape(length, D_MODEL).astype(np.float32)


class Attention(nnx.Module):
    def __init__(self, rngs):
        self.w_q, self.w_k, self.w_v, self.w_o = (nnx.Linear(D_MODEL, D_MODEL, rngs=rngs) for _ in range(4))

    def __call__(self, x):
        d_k = D_MODEL // HEADS
        q, k, v = (w(x).reshape(*x.shape[:2], HEADS, d_k) for w in (self.w_q, self.w_k, self.w_v))
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / np.sqrt(d_k)
        scores = jnp.where(np.tri(LENGTH, dtype=bool), scores, -1e9)
        heads = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores, axis=-1), v)
        return self.w_o(heads.reshape(x.shape))


class Layer(nnx.Module):
    def __init__(self, rngs):
        self.attention = Attention(rngs)
        self.up, self.down = nnx.Linear(D_MODEL, D_FF, rngs=rngs), nnx.Linear(D_FF, D_MODEL, rngs=rngs)
        self.norm_1, self.norm_2 = nnx.LayerNorm(D_MODEL, rngs=rngs), nnx.LayerNorm(D_MODEL, rngs=rngs)

    def __call__(self, x):
        x = self.norm_1(x + self.attention(x))
        return self.norm_2(x + self.down(nnx.relu(self.up(x))))


class Decoder(nnx.Module):
    def __init__(self, rngs):
        self.embedding = nnx.Embed(VOCABULARY, D_MODEL, rngs=rngs)
        self.layers = nnx.List([Layer(rngs) for _ in range(LAYERS)])
        self.to_logits = nnx.Linear(D_MODEL, VOCABULARY, rngs=rngs)

    def __call__(self, tokens):
        x = self.embedding(tokens) * np.sqrt(D_MODEL) + sinusoids(LENGTH)
        for layer in self.layers:
            x = layer(x)
        return self.to_logits(x)


if __name__ == "__main__":
    tokens = jax.ShapeDtypeStruct((3, LENGTH), jnp.int32)
    jax2onnx.to_onnx(Decoder(nnx.Rngs(0)), [tokens], return_mode="file", output_path="model.onnx")
