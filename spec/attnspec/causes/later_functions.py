"""What the mistakes of later models do to a plain function's outputs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from attnspec.causes.cause import Cause
from attnspec.causes.decoding import cache_position_offset
from attnspec.causes.feed_forward import ACTIVATIONS
from attnspec.causes.gates import gate_activation_misplaced, gate_added, gate_one_branch
from attnspec.causes.heads import groups_differ, groups_mix_positions
from attnspec.causes.norms import norm_axis, rms_wrong
from attnspec.causes.rotary import (
    rope_axis,
    rope_frequencies_equal,
    rope_frequencies_grow,
    rope_on_values,
    rope_one_sided,
    rope_pairs,
    rope_sign,
)
from attnspec.paper import oracle
from attnspec.paper.oracle import Array

# Rotations

Turn = Callable[[Array, Array], Array]
TURNS: dict[str, Turn] = {"neighbours": oracle.turn_neighbours, "halves": oracle.turn_halves}
# For each pairing, the angle of each column.
TABLES = {"neighbours": partial(np.repeat, repeats=2, axis=-1), "halves": partial(np.tile, reps=2)}


def _partners(turn: Turn, x: Array) -> Array:
    """What a column's sine multiplies: a quarter turn takes (a, b) to (−b, a)."""
    return turn(x, np.array(np.pi / 2))


def _with_table(turn: Turn, table: Callable[[Array], Array], x: Array, angles: Array) -> Array:
    turned: Array = x * np.cos(table(angles)) + _partners(turn, x) * np.sin(table(angles))
    return turned


def _with_one_sign(turn: Turn, table: Callable[[Array], Array], sign: int, x: Array, angles: Array) -> Array:
    unsigned = _partners(turn, x) * _partners(turn, np.ones_like(x))
    stretched: Array = x * np.cos(table(angles)) + sign * unsigned * np.sin(table(angles))
    return stretched


for pairing, other in (("neighbours", "halves"), ("halves", "neighbours")):
    says = f"turns {pairing} by a table that is laid out for {other}"
    rope_pairs.deviation("rotary", says, turn=partial(_with_table, TURNS[pairing], TABLES[other]))
    for sign, verb in ((1, "adds"), (-1, "subtracts")):
        says = f"{verb} the sine's term in both {pairing}"
        rope_sign.deviation("rotary", says, turn=partial(_with_one_sign, TURNS[pairing], TABLES[pairing], sign))

rope_frequencies_equal.deviation(
    "rotary", "turns every pair at the frequency 1", rotary_frequencies=lambda d_k, base: np.ones(d_k // 2)
)
rope_frequencies_grow.deviation(
    "rotary",
    "turns pair i at the frequency base^(+2i/d_k)",
    rotary_frequencies=lambda d_k, base: 1 / oracle.rotary_frequencies(d_k, base),
)

rope_other_base = Cause(
    "rope-other-base",
    "variant",
    summary="A rotary function's frequencies fall as those of another base do than the one that it is handed.",
    help="to match the model that you port, give pair i the frequency base ** (-2 * i / d_k).",
    wrong="frequencies = base ** (-np.arange(d_k // 2) / d_k)",
    right="frequencies = base ** (-np.arange(0, d_k, 2) / d_k)",
)


def _with_base(pairing: str, base: float) -> tuple[str, dict[str, Any]]:
    steps = {"turn": TURNS[pairing], "rotary_frequencies": lambda d_k, _: oracle.rotary_frequencies(d_k, base)}
    return f"turns {pairing} with the base {float(f'{base:.3g}'):.0f}", steps


for pairing in TURNS:
    rope_other_base.family("rotary", partial(_with_base, pairing), low=2, high=1e10)

rope_one_sided.deviation("rotary_attention", "turns its queries and not its keys", turned="q")
rope_one_sided.deviation("rotary_attention", "turns its keys and not its queries", turned="k")
rope_on_values.deviation("rotary_attention", "turns its values too", turned="qkv")
rope_axis.deviation(
    "rotary_attention", "scores as if nothing were turned, as when an angle follows the head's number", turned=""
)
cache_position_offset.deviation(
    "rotary_attention",
    "turns its queries as if they began the sequence",
    query_positions=lambda of_keys, count: of_keys[:count],
)

# Groups


def _repeat_after_positions(groups: Array, h: int) -> Array:
    batch, count, length, width = groups.shape
    return np.repeat(groups[:, :, :, None], h // count, axis=3).reshape(batch, h, length, width)


groups_differ.deviation("groups", "tiles its keys and repeats its values", share_keys=oracle.tile_groups)
groups_differ.deviation("groups", "repeats its keys and tiles its values", share_values=oracle.tile_groups)
groups_mix_positions.deviation(
    "groups",
    "repeats each position, and reshapes that into heads",
    share_keys=_repeat_after_positions,
    share_values=_repeat_after_positions,
)

# RMSNorm


def _mean_square(x: Array, axis: int = -1) -> Array:
    mean: Array = np.square(x).mean(axis, keepdims=True) + 1e-6
    return mean


rms_wrong.deviation("rms_norm", "multiplies by the root mean square", over_rms=lambda x: x * _mean_square(x) ** 0.5)
rms_wrong.deviation("rms_norm", "divides by the mean square, with no root", over_rms=lambda x: x / _mean_square(x))
rms_wrong.deviation(
    "rms_norm", "sums the squares in place of their mean", over_rms=lambda x: oracle.over_rms(x) / x.shape[-1] ** 0.5
)
rms_wrong.deviation(
    "rms_norm", "subtracts the mean first", over_rms=lambda x: oracle.over_rms(x - x.mean(-1, keepdims=True))
)
norm_axis.deviation(
    "rms_norm", "takes its mean square across positions", over_rms=lambda x: x / _mean_square(x, axis=1) ** 0.5
)

# Gates

gate_added.deviation("gate", "adds the gate to the other branch", gate=lambda gate, up, f: f(gate) + up)
gate_one_branch.deviation("gate", "multiplies the gate by itself", gate=lambda gate, up, f: f(gate) * gate)
gate_activation_misplaced.deviation(
    "gate", "applies the activation to the product", gate=lambda gate, up, f: f(gate * up)
)

gate_swapped = Cause(
    "gate-swapped",
    "fault",
    summary="A gated function applies the activation to the branch of W_up, so trained weights give other outputs.",
    help="apply the activation to the branch of W_gate.",
    wrong="hidden = (x @ w_gate) * silu(x @ w_up)",
    right="hidden = silu(x @ w_gate) * (x @ w_up)",
)
gate_swapped.deviation("gate", "applies the activation to the branch of w_up", gate=lambda gate, up, f: gate * f(up))

gate_other_activation = Cause(
    "gate-other-activation",
    "variant",
    summary="A gated function has another activation than SiLU, as GEGLU and ReGLU do.",
    help="to match SwiGLU, use SiLU.",
    wrong="hidden = gelu(x @ w_gate) * (x @ w_up)",
    right="hidden = silu(x @ w_gate) * (x @ w_up)",
)
_OTHERS = {"ReLU": oracle.relu, "a sigmoid": lambda x: 1 / (1 + np.exp(-x)), "no activation": np.asarray}
for name, activation in (ACTIVATIONS | _OTHERS).items():
    if name != "SiLU":
        gate_other_activation.deviation("gate", f"has {name} on its gate", gate_activation=activation)
