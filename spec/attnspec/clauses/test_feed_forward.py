"""§3.3: the position-wise feed-forward network."""

import numpy as np

from attnspec.paper.tolerance import assert_close, is_affine
from attnspec.rules import NotApplicable, clause


@clause("ffn.relu", paper="3.3 Eq. 2")
def test_there_is_a_relu_between_two_linear_maps(feed_forward):
    """FFN(x) = max(0, xW₁ + b₁)W₂ + b₂."""
    between, after = feed_forward.between_maps, feed_forward.after_maps
    hidden = np.linspace(-8, 8, between.width)
    activated = np.sort(between.run(hidden))  # the code may lay the hidden units out in another order
    assert_close(activated, np.maximum(0, hidden), "activation")
    assert is_affine(after.run, after.width), "What follows the second map is not linear."


@clause("ffn.gate", source="Shazeer 2020, §2")
def test_a_gate_multiplies_two_branches(feed_forward):
    """A gated network's hidden units are activation(xW) ⊙ xV: a product of two branches, and linear in one."""
    if not (gate := feed_forward.gate()):
        raise NotApplicable
    units = f"For branches of −1, ½ and 2, a unit is {gate.table.round(2).tolist()}."
    assert gate.has_two_branches, "Both branches of a unit hold the same number."
    assert gate.linear_branches and not gate.is_a_sum, units


@clause("ffn.one-network", paper="3.3")
def test_all_positions_share_one_network(layer):
    """A layer has one feed-forward network for all positions."""
    assert not any(sublayer.is_mixture for sublayer in layer.sublayers), "A router chooses among several."


@clause("ffn.position-wise", paper="3.3", overall=True)
def test_it_is_the_same_at_each_position(feed_forward):
    """The network is applied to each position separately and identically."""
    if not feed_forward.run:
        raise NotApplicable
    x, expected = feed_forward.input.copy(), feed_forward.run(feed_forward.input).copy()
    # Copying one position's input to another copies its output there, and changes no other.
    x[0, 1], expected[0, 1] = x[-1, 0], expected[-1, 0]
    assert_close(feed_forward.run(x), expected, "FFN(x)")
