"""§3.1: layer normalisation."""

import numpy as np

from attnspec.paper.tolerance import assert_close, close
from attnspec.parts.norms import fit_gain_and_bias, root_mean_square
from attnspec.rules import NotApplicable, clause


@clause("norm.value", paper="3.1")
def test_each_position_is_normalised_over_its_features(norm):
    """LayerNorm(x) = gain · (x − mean) / √(variance + ε) + bias, over the features of one position."""
    x, y = norm.large_input, norm.large_output  # beside this variance, ε is negligible
    normalised = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True))
    gain, bias = fit_gain_and_bias(normalised, y)
    assert_close(y, gain * normalised + bias, "LayerNorm(x)")
    assert any(close(gain / own, 1) for own in norm.possible_gains), (
        f"Its gain, about {np.median(gain):.3g}, is none of its parameters."
    )
    assert not norm.has_epsilon_outside_root, "It divides by √variance + ε."


@clause("norm.rms", source="Zhang and Sennrich 2019, Eq. 4", overall=True)
def test_a_norm_without_a_mean_is_rms_norm(norm):
    """A norm that takes no mean off is RMSNorm(x) = gain · x / √(mean(x²) + ε), over the features of one position."""
    if norm.centres or norm.op == "tanh":
        raise NotApplicable
    x, y = norm.large_input, norm.large_output
    normalised = x / root_mean_square(x)
    gain, bias = fit_gain_and_bias(normalised, y)
    assert_close(y, gain * normalised + bias, "RMSNorm(x)")
    assert not norm.divides_by_length, f"Its output is {x.shape[-1] ** -0.5:.3g} times that."


@clause("norm.epsilon", source="the authors' code")
def test_a_constant_vector_stays_finite(norm):
    """A small ε keeps a position of variance 0 finite."""
    if not np.isfinite(norm.run(norm.input)).all():
        raise NotApplicable
    assert np.isfinite(norm.run(np.zeros_like(norm.input))).all()
