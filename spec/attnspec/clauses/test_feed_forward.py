"""§3.3: the position-wise feed-forward network."""

import numpy as np

from attnspec.diagnose import parts as why
from attnspec.diagnose import wiring
from attnspec.diagnose.common import echo
from attnspec.paper import oracle
from attnspec.paper.tolerance import close, is_affine
from attnspec.rules import clause


@clause("ffn.relu", paper="3.3 Eq. 2", why=why.activation)
def test_there_is_a_relu_between_two_linear_maps(feed_forward):
    """FFN(x) = max(0, xW₁ + b₁)W₂ + b₂."""
    hidden = np.linspace(-8, 8, feed_forward.hidden_width)
    assert close(np.sort(feed_forward.activation(hidden)), oracle.relu(hidden))
    assert is_affine(feed_forward.ending, feed_forward.ending_width)


@clause("ffn.one-network", paper="3.3", why=wiring.mixture)
def test_all_positions_share_one_network(layer):
    """A layer has one feed-forward network for all positions."""
    assert not any(sublayer.routed for sublayer in layer.sublayers)


@clause("ffn.position-wise", paper="3.3", why=echo("has a feed-forward that mixes positions."))
def test_it_is_the_same_at_each_position(feed_forward):
    """The network is applied to each position separately and identically."""
    assert why.is_position_wise(feed_forward.run, feed_forward.input)
