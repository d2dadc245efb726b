"""Causes on the way from the inputs to Q, K and V."""

from collections.abc import Callable
from functools import partial

import numpy as np

from attnspec.causes.cause import Cause
from attnspec.paper import oracle
from attnspec.paper.oracle import Array, Weights, relu

projection_missing = Cause(
    "projection-missing",
    "fault",
    summary="An attention uses its inputs as Q, K and V, without projecting them.",
    help="pass each of the three through a linear map of its own, and attend with the results.",
    wrong="out = attention(x, x, x)",
    right="out = attention(self.w_q(x), self.w_k(x), self.w_v(x))",
)

qk_norm = Cause(
    "qk-norm",
    "variant",
    summary="Queries and keys are normalised before their product.",
    help="to match the paper, use the projected queries and keys as they are.",
    wrong="scores = self.q_norm(q) @ self.k_norm(k).transpose(-2, -1) / math.sqrt(d_k)",
    right="scores = q @ k.transpose(-2, -1) / math.sqrt(d_k)",
)

projection_nonlinear = Cause(
    "projection-nonlinear",
    "fault",
    summary="An activation follows one of the attention's projections.",
    help="remove the activation: the four projections are linear.",
    wrong="q = F.relu(self.w_q(x))",
    right="q = self.w_q(x)",
)
projection_nonlinear.deviation("heads", "applies ReLU to Q, K and V", project=lambda x, w, b: relu(x @ w + b))
projection_nonlinear.deviation("heads", "applies tanh to Q, K and V", project=lambda x, w, b: np.tanh(x @ w + b))
projection_nonlinear.deviation("heads", "applies ReLU after W^O", output=lambda x, w, b: relu(x @ w + b))

pe_rotary = Cause(
    "pe-rotary",
    "variant",
    summary="Positions rotate the queries and the keys.",
    help="to match the paper, add sinusoids to the embeddings instead.",
    wrong="q, k = rotate(q, angles), rotate(k, angles)",
    right="x = embedded + self.pe[:L]",
)

pe_relative = Cause(
    "pe-relative",
    "variant",
    summary="Positions enter as a bias on the scores, as in T5, ALiBi and Shaw et al.",
    help="to match the paper, add sinusoids to the embeddings instead.",
    wrong="scores = scores + self.bias(key_position - query_position)",
    right="x = embedded + self.pe[:L]",
)

cross_attention_wiring = Cause(
    "cross-attention-wiring",
    "fault",
    summary="Cross-attention gets the wrong tensors, or is never called.",
    help="take the queries from the decoder, and the keys and values from the encoder's output.",
    wrong="out = self.cross_attention(query=memory, key=memory, value=x)",
    right="out = self.cross_attention(query=x, key=memory, value=memory)",
)
WRONG_WIRINGS: dict[str, Callable[[Array, Array, Weights, Weights], oracle.Wiring]] = {
    "attends to the target, not the memory": lambda x, memory, _, w: (x, x, x, w),
    "takes its values from the target": lambda x, memory, _, w: (x, memory, x, w),
    "takes Q and K from the memory": lambda x, memory, _, w: (memory, memory, x, w),
    "swaps the target and the memory": lambda x, memory, _, w: (memory, x, x, w),
}
for says, wiring in WRONG_WIRINGS.items():
    cross_attention_wiring.deviation("cross_attention", says, cross=wiring)

qkv_mixed_up = Cause(
    "qkv-mixed-up",
    "fault",
    summary="Q, K or V uses another's input or weights.",
    help="give each of Q, K and V its own input and its own projection.",
    wrong="q, k, v = self.w_q(query), self.w_k(key), self.w_k(value)",
    right="q, k, v = self.w_q(query), self.w_k(key), self.w_v(value)",
)


def _with_inputs(order: str, q: Array, k: Array, v: Array, w: Weights) -> oracle.Wiring:
    given = {"q": q, "k": k, "v": v}
    return given[order[0]], given[order[1]], given[order[2]], w


def _with_weights(order: str, q: Array, k: Array, v: Array, w: Weights) -> oracle.Wiring:
    pairs = list(zip("qkv", order, strict=True))
    return q, k, v, w._replace(**{f"{p}_{own}": getattr(w, f"{p}_{used}") for own, used in pairs for p in "wb"})


for order in ("qkk", "qvv", "qqv", "qkq", "kkv", "qqq", "qvk", "kqv"):
    inputs, weights = ", ".join(order), ", ".join(f"w_{used}" for used in order)
    qkv_mixed_up.deviation("inputs", f"makes Q, K and V from the inputs {inputs}", wire=partial(_with_inputs, order))
    qkv_mixed_up.deviation("heads", f"makes Q, K and V with the weights {weights}", wire=partial(_with_weights, order))
