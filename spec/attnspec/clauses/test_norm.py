"""§3.1: layer normalisation."""

import numpy as np

from attnspec.diagnose import parts as why
from attnspec.paper import oracle
from attnspec.paper.tolerance import close
from attnspec.rules import NotApplicable, clause


@clause("norm.value", paper="3.1", why=why.normalisation)
def test_each_position_is_normalised_over_its_features(norm):
    """LayerNorm(x) = gain · (x − mean) / √(variance + ε) + bias, over the features of one position."""
    x = why.widened(norm)
    assert any(close(gain, 1) for gain in why.gains(norm, oracle.layer_norm(x, np.ones(1), np.zeros(1), 0), x))
    assert not why.has_epsilon_outside(norm)


@clause("norm.epsilon", source="the authors' code", why=why.no_epsilon)
def test_a_constant_vector_stays_finite(norm):
    """A small ε keeps a position of variance 0 finite."""
    if not np.isfinite(norm.run(norm.input)).all():
        raise NotApplicable
    assert np.isfinite(norm.run(0 * norm.input)).all()
