"""§3.2.2: multi-head attention."""

import numpy as np

from attnspec.diagnose import attention as why
from attnspec.diagnose.common import echo
from attnspec.paper import oracle
from attnspec.paper.tolerance import close, is_affine
from attnspec.rules import NotApplicable, Unchecked, clause


@clause("heads.projections", paper="3.2.2", why=why.projections)
def test_q_k_and_v_are_linear_projections(attention):
    """Q, K and V are each a linear projection, with or without a bias."""
    if why.may_be_handed_projections(attention):
        raise Unchecked("It takes K and V as they come. Its caller may project them: check the model that calls it.")
    for projection in attention.projections:
        assert projection.projected or not why.needs_projections(attention)
        assert why.is_plain(projection)


@clause("heads.inputs", paper="3.2.2", why=why.inputs)
def test_each_has_its_own_input_and_weights(attention):
    """Q comes from the queries, K from the keys and V from the values, each through weights of its own."""
    assert [p.reads for p in attention.projections] == [p.should_read for p in attention.projections]
    assert not why.twins(attention)


@clause("heads.split", paper="3.2.2", why=why.split)
def test_the_split_keeps_positions_apart(attention):
    """Row i of every head comes from position i of its own sample."""
    assert all(why.is_split(attention, projection) for projection in attention.projections)


@clause("heads.own-matrices", paper="3.2.2", why=why.own_matrices)
def test_each_head_projects_the_whole_input(attention):
    """Each head has its own d_model × d_k matrices, and so reads the whole width of the input."""
    if not all(projection.projected for projection in attention.projections):
        raise NotApplicable
    for projection in attention.projections:
        assert projection.whole
        assert why.distinct_heads(projection) == attention.sizes.h or not why.is_split(attention, projection)


@clause("heads.concat", paper="3.2.2", why=why.merge)
def test_the_heads_are_joined_position_by_position(attention):
    """Output i is made of row i of every head, in the same way at every position."""
    s = attention.sizes
    assert attention.merged_from.tolist() == [[[b, i] for i in range(s.L)] for b in range(s.B)]
    output = attention.combine(np.broadcast_to(attention.any_heads[:1, :, :1], attention.heads.shape))
    assert close(output, np.broadcast_to(output[:1, :1], output.shape))


@clause("heads.output", paper="3.2.2", why=why.output)
def test_w_o_combines_the_heads(attention):
    """The concatenated heads are multiplied by W^O, which has rows of its own for each head."""
    if not why.needs_projections(attention) or (attention.partial and not attention.has_w_o):
        raise NotApplicable
    heads = attention.any_heads
    assert is_affine(lambda flat: attention.combine(flat.reshape(heads.shape)), heads.size)
    assert attention.has_w_o or attention.sizes.h == 1
    alone = [
        attention.combine(heads[:, :1] * (np.arange(attention.sizes.h) == i)[:, None, None])
        for i in (-1, 0, attention.sizes.h - 1)
    ]
    assert attention.sizes.h == 1 or not any(close(alone[i], alone[j]) for i, j in ((0, 1), (0, 2), (1, 2)))


@clause("heads.value", paper="3.2.2", why=echo("does not compute Concat(head_1 … head_h)W^O."))
def test_multi_head_attention_equals_the_oracle(attention):
    """MultiHead(Q, K, V) = Concat(head_1 … head_h)W^O, where head_i = Attention(QW_i^Q, KW_i^K, VW_i^V)."""
    plain = all(p.projected and why.is_plain(p) and why.is_split(attention, p) for p in attention.projections)
    if not plain or not why.has_papers_scores(attention):
        raise NotApplicable
    x_q, x_k, x_v = attention.inputs
    expected = oracle.multi_head(x_q, x_k, x_v, attention.visible, attention.recover(), attention.sizes.h)
    rows = attention.visible.any(-1).all(1)
    assert close(attention.output[rows], expected[rows], 1e-3)
