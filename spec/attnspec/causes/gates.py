"""Causes in the gate of a feed-forward network."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from attnspec.causes.cause import Cause, Sign
from attnspec.causes.feed_forward import ACTIVATIONS, ffn_other_activation
from attnspec.causes.module_code import applies_an_activation
from attnspec.paper import oracle
from attnspec.paper.tolerance import close
from attnspec.parts.feed_forwards import FeedForward

if TYPE_CHECKING:
    from attnspec.mending.code import Code, Edit

_BEFORE_THE_VARIANT = (ffn_other_activation.name,)

gate_one_branch = Cause(
    "gate-one-branch",
    "fault",
    summary="Both factors of the gate come from the same linear map.",
    help="give the activation one map's result, and multiply by the other's.",
    wrong="hidden = F.silu(self.gate(x)) * self.gate(x)",
    right="hidden = F.silu(self.gate(x)) * self.up(x)",
    defect=True,
    explains=("parameters-unused",),
)


@gate_one_branch.recogniser("ffn.gate", before=_BEFORE_THE_VARIANT)
def _gates_a_branch_by_itself(network: FeedForward) -> Sign | None:
    if (gate := network.gate()) and not gate.has_two_branches:
        return Sign(gate.second_branch_at, "takes both factors of its gate from one linear map.")
    return None


gate_one_branch.deviation("gate", "multiplies the gate by itself", gate=lambda gate, up, f: f(gate) * gate)


@gate_one_branch.mend
def _use_the_other_branch(code: Code) -> Iterator[Edit]:
    return code.with_unused_names()


gate_added = Cause(
    "gate-added",
    "fault",
    summary="The two branches are added, so nothing is gated.",
    help="multiply the activated branch by the other.",
    wrong="hidden = F.silu(self.gate(x)) + self.up(x)",
    right="hidden = F.silu(self.gate(x)) * self.up(x)",
)


@gate_added.recogniser("ffn.gate", before=_BEFORE_THE_VARIANT)
def _adds_its_branches(network: FeedForward) -> Sign | None:
    if (gate := network.gate()) and gate.is_a_sum and gate.linear_branches == 1:
        return Sign(gate.place, "adds the two branches of its gate, where it should multiply them.")
    return None


gate_added.deviation("gate", "adds the gate to the other branch", gate=lambda gate, up, f: f(gate) + up)


@gate_added.mend
def _multiply_the_branches(code: Code) -> Iterator[Edit]:
    if code.is_operation(ast.Add):
        yield code.with_operator("+", "*")


gate_activation_misplaced = Cause(
    "gate-activation-misplaced",
    "fault",
    summary="The gate's activation is applied to the product, or to both branches.",
    help="apply the activation to one branch, and multiply after that.",
    wrong="hidden = F.silu(self.gate(x) * self.up(x))",
    right="hidden = F.silu(self.gate(x)) * self.up(x)",
)


@gate_activation_misplaced.recogniser("ffn.gate", before=_BEFORE_THE_VARIANT)
def _activates_more_than_a_branch(network: FeedForward) -> Sign | None:
    """Both mistakes treat the two branches alike. Two different activations are a design, as in WaveNet."""
    gate = network.gate()
    if not gate or not close(gate.table, gate.table.T):
        return None
    if close(gate.table[0, 0], gate.table[1, 2]):  # these inputs, (−1, −1) and (½, 2), have the same product
        return Sign(gate.activation_at, "applies its activation to the product of the two branches, and not to one.")
    if close(gate.table * gate.table[2, 2], np.outer(gate.table[2], gate.table[2])):  # the table is f(a) · f(b)
        return Sign(gate.activation_at, "applies its activation to both branches of its gate, and not to one.")
    return None


gate_activation_misplaced.deviation(
    "gate", "applies the activation to the product", gate=lambda gate, up, f: f(gate * up)
)


@gate_activation_misplaced.mend
def _activate_the_gate_alone(code: Code) -> Iterator[Edit]:
    if applies_an_activation(code) and (inner := code.arguments[0]).is_operation(ast.Mult):
        yield code.becomes(f"{code.callee}({inner.sides[0]}) * {inner.sides[1].operand}")
    elif applies_an_activation(code):
        yield code.becomes(code.arguments[0])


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
_OTHER_GATES = {"ReLU": oracle.relu, "a sigmoid": lambda x: 1 / (1 + np.exp(-x)), "no activation": np.asarray}
for name, activation in (ACTIVATIONS | _OTHER_GATES).items():
    if name != "SiLU":
        gate_other_activation.deviation("gate", f"has {name} on its gate", gate_activation=activation)
