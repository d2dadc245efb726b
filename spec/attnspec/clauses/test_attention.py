"""§3.2.1: scaled dot-product attention. Each stage is judged against the subject's own previous stage."""

import numpy as np

from attnspec.diagnose import attention as why
from attnspec.diagnose.common import echo
from attnspec.paper import oracle
from attnspec.paper.tolerance import close
from attnspec.rules import NotApplicable, clause


def lined_up(attention):
    """Q and K can be compared by value only if each row is where it belongs, which `heads.split` judges."""
    if not attention.softmax_ops or attention.k.shape[2] != attention.visible.shape[3] or not attention.visible.any():
        raise NotApplicable


def expected_weights(attention):
    return oracle.softmax(oracle.hide(attention.logits, attention.visible))


@clause("attention.scale", paper="3.2.1 Eq. 1", why=why.scale)
def test_the_scores_are_divided_by_root_d_k(attention):
    """The scores are QKᵀ/√d_k, where d_k is the width of one head's keys."""
    lined_up(attention)
    seen = attention.visible
    for size in (1, 4):
        q, k = size * attention.q, attention.k
        assert close(attention.score(q, k)[seen], oracle.scores(q, k)[seen])


@clause("attention.variance", paper="3.2.1 note 4", why=why.scale)
def test_the_scale_keeps_the_variance_at_one(attention):
    """For components of variance 1, q·k has variance d_k, so the scaled scores have variance 1."""
    lined_up(attention)
    random, seen = np.random.default_rng(4), attention.visible
    draws = [[random.normal(size=x.shape) for x in (attention.q, attention.k)] for _ in range(1 + 800 // seen.sum())]
    assert 0.5 < np.var([attention.score(q, k)[seen] for q, k in draws]) < 2


@clause("attention.no-bias", paper="3.2.1 Eq. 1", why=why.bias)
def test_nothing_is_added_to_the_scores(attention):
    """Apart from the mask, nothing is added to the scores."""
    lined_up(attention)
    assert why.is_unbiased(attention)


@clause("attention.softmax", paper="3.2.1 Eq. 1", why=why.softmax)
def test_the_softmax_runs_over_the_keys(attention):
    """The weights are the softmax of the scores over the keys, so each query's weights sum to 1."""
    rows = attention.visible.any(-1)
    either = (oracle.softmax(attention.logits), expected_weights(attention))  # it may apply the mask itself
    assert any(close(attention.softmax[rows], expected[rows]) for expected in either)
    assert close(attention.softmax[rows].sum(-1), 1)


@clause("attention.weights", paper="3.2.1 Eq. 1", why=why.weights)
def test_the_weights_reach_v_unchanged(attention):
    """In evaluation, the weights that multiply V are those that the softmax gave."""
    seen = attention.visible
    assert close(attention.weights[seen], attention.softmax[seen])


@clause("attention.value", paper="3.2.1 Eq. 1", why=echo("does not compute softmax(QKᵀ/√d_k)V."))
def test_each_head_is_equation_1(attention):
    """Attention(Q, K, V) = softmax(QKᵀ/√d_k)V."""
    if not why.has_papers_scores(attention) or attention.k.shape[2] != attention.visible.shape[3]:
        raise NotApplicable
    rows = attention.visible.any(-1)
    assert close(
        attention.heads[rows], oracle.attention(attention.q, attention.k, attention.v, attention.visible)[rows]
    )


@clause("attention.permutation", paper="3.2.1", why=echo("depends on where its inputs stand, with nothing masked."))
def test_attention_knows_no_order(attention):
    """Reordering the queries reorders the outputs; reordering keys and values together changes nothing."""
    if not attention.visible.all() or why.has_positions(attention):
        raise NotApplicable
    assert close(
        attention.run(*(np.roll(x, 1, axis=1) for x in attention.inputs)), np.roll(attention.output, 1, axis=1)
    )


@clause("attention.samples", paper="3.2.1", why=echo("lets one sample of a batch move another."))
def test_samples_are_independent(attention):
    """A sample's output does not depend on the other samples of its batch."""
    others = (np.arange(attention.sizes.B) > 0)[:, None, None]
    rows = attention.visible.any(-1).all(1)[0]
    assert close(
        attention.run(*(np.where(others, 1 - 2 * x, x) for x in attention.inputs))[0, rows], attention.output[0, rows]
    )


@clause("attention.stable", source="PyTorch", why=why.unstable)
def test_large_scores_do_not_overflow(attention):
    """Large scores give finite weights."""
    if not np.isfinite(attention.output).all():
        raise NotApplicable
    assert np.isfinite(attention.run(*(100 * x for x in attention.inputs))).all()
