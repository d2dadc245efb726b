"""§3.2.2: multi-head attention."""

from itertools import combinations

import numpy as np

from attnspec.paper import oracle
from attnspec.paper.tolerance import assert_close, close, is_affine
from attnspec.rules import NotApplicable, Unchecked, clause


def may_be_handed_projections(attention):
    """By itself, it projects its queries, and takes keys and values that are two more inputs as they come."""
    q, k, v = attention.projections
    as_given = attention.takes_three and not any(p.projected or p.places.dropped_map for p in (k, v))
    return attention.role == "alone" and not attention.partial and q.projected and as_given


@clause("heads.projections", paper="3.2.2")
def test_q_k_and_v_are_linear_projections(attention):
    """Q, K and V are each a linear projection, with or without a bias."""
    if may_be_handed_projections(attention):
        raise Unchecked("It takes K and V as they come. Its caller may project them: check the model that calls it.")
    for p in attention.projections:
        if attention.needs_projections:
            assert p.projected, f"No matrix is on the way to {p.name}."
        ones, zeros = p.after_map(np.ones(p.width)), p.after_map(np.zeros(p.width))
        assert p.is_linear, f"{p.name} is no linear function of its input."
        assert_close(ones - zeros, (ones - zeros).mean(), f"with ones for the map's result, {p.name}")


@clause("heads.inputs", paper="3.2.2")
def test_each_has_its_own_input_and_weights(attention):
    """Q comes from the queries, K from the keys and V from the values, each through weights of its own."""
    assert [p.reads for p in attention.projections] == [p.should_read for p in attention.projections]
    for first, second in combinations(attention.projections, 2):
        assert not first.shares_weights_with(second)


@clause("heads.split", paper="3.2.2")
def test_the_split_keeps_positions_apart(attention):
    """Row i of every head comes from position i of its own sample."""
    for projection in attention.projections:
        assert projection.rows_are_in_place
        assert projection.heads_keep_their_weights


@clause("heads.own-matrices", paper="3.2.2")
def test_each_head_projects_the_whole_input(attention):
    """Each head has its own d_model × d_k matrices, and so reads the whole width of the input."""
    if not all(projection.projected for projection in attention.projections):
        raise NotApplicable
    for projection in attention.projections:
        assert projection.reads_whole_width
        if projection.is_split:
            assert projection.distinct_heads == attention.sizes.h


@clause("heads.concat", paper="3.2.2")
def test_the_heads_are_joined_position_by_position(attention):
    """Output i is made of row i of every head, in the same way at every position."""
    s, joining = attention.sizes, attention.joining
    assert joining.sources.tolist() == [[[sample, i] for i in range(s.L)] for sample in range(s.B)]
    same_everywhere = np.broadcast_to(joining.any_heads[:1, :, :1], attention.heads.shape)
    output = joining.run(same_everywhere)
    assert_close(output, np.broadcast_to(output[:1, :1], output.shape), "out")


@clause("heads.output", paper="3.2.2")
def test_w_o_combines_the_heads(attention):
    """The concatenated heads are multiplied by W^O, which has rows of its own for each head."""
    h, joining = attention.sizes.h, attention.joining
    if not attention.needs_projections or (attention.partial and not joining.has_w_o):
        raise NotApplicable
    heads = joining.any_heads
    assert is_affine(lambda flat: joining.run(flat.reshape(heads.shape)), heads.size)
    if h > 1:
        assert joining.has_w_o
        # The same numbers, put in the first head, in the last and in none, give three different outputs.
        outputs = [joining.run(heads[:, :1] * (np.arange(h) == head)[:, None, None]) for head in (None, 0, h - 1)]
        assert not any(close(a, b) for a, b in combinations(outputs, 2))


@clause("heads.value", paper="3.2.2", overall=True)
def test_multi_head_attention_equals_the_oracle(attention):
    """MultiHead(Q, K, V) = Concat(head_1 … head_h)W^O, where head_i = Attention(QW_i^Q, KW_i^K, VW_i^V)."""
    is_plain = all(p.projected and p.is_plain and p.is_split for p in attention.projections)
    if not is_plain or not attention.has_papers_scores:
        raise NotApplicable
    x_q, x_k, x_v = attention.inputs
    expected = oracle.multi_head(x_q, x_k, x_v, attention.visible, attention.recover(), attention.sizes.h)
    rows = attention.visible.any(-1).all(1)
    assert_close(attention.output[rows], expected[rows], "out", tolerance=1e-3)
