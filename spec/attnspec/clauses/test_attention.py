"""§3.2.1: scaled dot-product attention. Each stage is judged against the subject's own previous stage."""

import numpy as np

from attnspec.paper import oracle
from attnspec.paper.tolerance import assert_close, close
from attnspec.rules import NotApplicable, clause


def require_scores(attention):
    """Scores can be compared by value only if each row is where it belongs, which `heads.split` judges."""
    if not attention.scoring.softmax_steps or not attention.has_every_key or not attention.visible.any():
        raise NotApplicable


def require_a_factor(attention):
    """A factor cannot be told from another linear change to Q or K, which `heads.projections` judges."""
    require_scores(attention)
    # A model may set its attention's scale, or make up for it. So a part of one is judged only at widths that differ.
    if attention.partial and attention.sizes.d_k == attention.sizes.d_v:
        raise NotApplicable
    if any(p.is_linear and not p.is_plain and not p.turn for p in attention.projections[:2]):
        raise NotApplicable


@clause("attention.scale", paper="3.2.1 Eq. 1")
def test_the_scores_are_divided_by_root_d_k(attention):
    """The scores are QKᵀ/√d_k, where d_k is the width of one head's keys."""
    require_a_factor(attention)
    k, seen = attention.k, attention.visible
    for q in (attention.q, 4 * attention.q):
        expected = q @ k.swapaxes(-1, -2) / np.sqrt(attention.sizes.d_k)
        assert_close(attention.scoring.run(q, k)[seen], expected[seen], "scores")


@clause("attention.variance", paper="3.2.1 note 4")
def test_the_scale_keeps_the_variance_at_one(attention):
    """For components of variance 1, q·k has variance d_k, so the scaled scores have variance 1."""
    require_a_factor(attention)
    random, seen = np.random.default_rng(4), attention.visible
    draws = [[random.normal(size=x.shape) for x in (attention.q, attention.k)] for _ in range(1 + 800 // seen.sum())]
    variance = np.var([attention.scoring.run(q, k)[seen] for q, k in draws])
    assert 0.5 < variance < 2, f"The variance is {variance:.3g}."


@clause("attention.no-bias", paper="3.2.1 Eq. 1")
def test_nothing_is_added_to_the_scores(attention):
    """Apart from the mask, nothing is added to the scores."""
    require_scores(attention)
    spread = np.abs(attention.uneven_bias).max()
    assert spread < 1e-5, f"What is added to one query's scores varies by {spread:.3g}."


@clause("attention.softmax", paper="3.2.1 Eq. 1")
def test_the_softmax_runs_over_the_keys(attention):
    """The weights are the softmax of the scores over the keys, so each query's weights sum to 1."""
    rows = attention.visible.any(-1)
    weights, expected = attention.softmax[rows], oracle.softmax(attention.logits, axis=-1)[rows]
    if not close(weights, expected):  # the softmax may apply the mask itself
        expected = oracle.softmax(oracle.hide(attention.logits, attention.visible), axis=-1)[rows]
    assert_close(weights, expected, "weights")
    assert_close(weights.sum(-1), 1, "the sum of weights")


@clause("attention.weights", paper="3.2.1 Eq. 1")
def test_the_weights_reach_v_unchanged(attention):
    """In evaluation, the weights that multiply V are those that the softmax gave."""
    seen = attention.visible
    assert_close(attention.weights[seen], attention.softmax[seen], "weights")
    assert not attention.adds("top-k", "talking heads", "sink"), (
        "A further step lies between the scores and the weights."
    )


@clause("attention.value", paper="3.2.1 Eq. 1", overall=True)
def test_each_head_is_equation_1(attention):
    """Attention(Q, K, V) = softmax(QKᵀ/√d_k)V.

    A constant factor of its own is taken as given, since `attention.scale` and `attention.weights` judge that.
    """
    if not attention.has_papers_scores or not attention.has_every_key:
        raise NotApplicable
    rows = attention.visible.any(-1)
    expected = oracle.attention(attention.q, attention.k, attention.v, attention.visible, attention.steps)
    assert_close(attention.heads[rows], expected[rows], "heads")


@clause("attention.permutation", paper="3.2.1", overall=True)
def test_attention_knows_no_order(attention):
    """Reordering the queries reorders the outputs; reordering keys and values together changes nothing."""
    if not attention.visible.all() or attention.has_positions:
        raise NotApplicable
    reordered = [np.roll(x, 1, axis=1) for x in attention.inputs]
    assert_close(attention.run(*reordered), np.roll(attention.output, 1, axis=1), "out")


@clause("attention.samples", paper="3.2.1", overall=True)
def test_samples_are_independent(attention):
    """A sample's output does not depend on the other samples of its batch."""
    others = (np.arange(attention.sizes.B) > 0)[:, None, None]
    changed = [np.where(others, 1 - 2 * x, x) for x in attention.inputs]
    rows = attention.visible[0].any(-1).all(0)
    assert_close(attention.run(*changed)[0, rows], attention.output[0, rows], "out")


@clause("attention.stable", source="PyTorch")
def test_large_scores_do_not_overflow(attention):
    """Large scores give finite weights."""
    if not np.isfinite(attention.output).all():
        raise NotApplicable
    is_finite = np.isfinite(attention.run(*(100 * x for x in attention.inputs)))
    assert is_finite.all(), f"With inputs 100 times as large, {(~is_finite).sum()} outputs are not finite."
