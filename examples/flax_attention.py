"""Flax's attention and norm, held out to be checked: attnspec check examples/flax_attention.py"""

import flax.linen as nn
import jax

import attnspec

jax.config.update("jax_default_matmul_precision", "highest")  # an accelerator would round float32 products further


@jax.jit
def attention(q, k, v, mask):
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))  # Flax puts the length before the heads
    return nn.dot_product_attention(q, k, v, mask=mask).swapaxes(1, 2)


def multi_head(q, k, v, mask, w, h):
    def into_heads(kernel, bias):
        return {"kernel": kernel.reshape(len(kernel), h, -1), "bias": bias.reshape(h, -1)}

    params = {
        "query": into_heads(w.w_q, w.b_q),
        "key": into_heads(w.w_k, w.b_k),
        "value": into_heads(w.w_v, w.b_v),
        "out": {"kernel": w.w_o.reshape(h, -1, len(w.b_o)), "bias": w.b_o},
    }
    return jax.jit(nn.MultiHeadDotProductAttention(num_heads=h).apply)({"params": params}, q, k, v, mask=mask)


@jax.jit
def layer_norm(x, gain, bias):
    return nn.LayerNorm().apply({"params": {"scale": gain, "bias": bias}}, x)


port = attnspec.functions(attention=attention, multi_head=multi_head, layer_norm=layer_norm)
