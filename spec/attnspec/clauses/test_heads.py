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
    assert not attention.adds("latent", "qk-norm", "v-norm"), "A norm lies on the way to Q, K or V."


@clause("heads.inputs", paper="3.2.2")
def test_each_has_its_own_input_and_weights(attention):
    """Q comes from the queries, K from the keys and V from the values, each through weights of its own."""
    for p in attention.projections:
        assert p.reads == p.should_read, f"{p.name} comes from {p.reads}, but should come from {p.should_read}."
    for first, second in combinations(attention.projections, 2):
        assert not first.shares_weights_with(second), f"One input gives the same {first.name} and {second.name}."
    assert not attention.adds("positions", "own maps"), "Q, K and V read different versions of their sequence."


@clause("heads.split", paper="3.2.2")
def test_the_split_keeps_positions_apart(attention):
    """Row i of every head comes from position i of its own sample."""
    for p in attention.projections:
        assert p.rows_are_in_place, f"{p.misplaced_rows:.0%} of the rows of {p.name} are not their position's alone."
        norms = f"{p.uniform_norms[:, 0].min():.3g} to {p.uniform_norms[:, 0].max():.3g}"
        assert p.heads_keep_their_weights, f"For one input everywhere, the first head's {p.name} has norms of {norms}."


@clause("heads.own-matrices", paper="3.2.2")
def test_each_head_projects_the_whole_input(attention):
    """Each head has its own d_model × d_k matrices, and so reads the whole width of the input."""
    if not all(projection.projected for projection in attention.projections):
        raise NotApplicable
    h = attention.sizes.h
    for p in attention.projections:
        assert p.reads_whole_width, f"Feature 0 of the input does not reach {p.name} in each of the {h} heads."
        if p.is_split:
            assert p.distinct_heads == h, f"{h} heads have {p.distinct_heads} different W^{p.name}."


@clause("heads.groups", source="Ainslie et al. 2023")
def test_a_query_head_reads_one_group(attention):
    """Query heads that share their keys share their values too."""
    _, k, v = attention.projections
    if not (k.is_split and v.is_split) or not k.distinct_heads == v.distinct_heads < attention.sizes.h:
        raise NotApplicable
    assert k.groups == v.groups, f"The heads read the keys {list(k.groups)} and the values {list(v.groups)}."


@clause("heads.concat", paper="3.2.2")
def test_the_heads_are_joined_position_by_position(attention):
    """Output i is made of row i of every head, in the same way at every position."""
    s, joining = attention.sizes, attention.joining
    misplaced = (joining.sources != np.indices((s.B, s.L)).transpose(1, 2, 0)).any(-1).sum()
    assert not misplaced, f"{misplaced} of {s.B * s.L} outputs are not made of their own position's heads alone."
    same_everywhere = np.broadcast_to(joining.any_heads[:1, :, :1], attention.heads.shape)
    output = joining.run(same_everywhere)
    assert_close(output, np.broadcast_to(output[:1, :1], output.shape), "out")


@clause("heads.output", paper="3.2.2")
def test_w_o_combines_the_heads(attention):
    """The concatenated heads are multiplied by W^O, which has rows of its own for each head."""
    h, joining = attention.sizes.h, attention.joining
    if not attention.needs_projections or not (attention.needs_w_o or joining.has_w_o):
        raise NotApplicable
    heads = joining.any_heads
    assert is_affine(lambda flat: joining.run(flat.reshape(heads.shape)), heads.size), (
        "The output is no linear function of the heads."
    )
    if h > 1:
        assert joining.has_w_o, f"No matrix is on the way from the {h} heads to the output."
        # The same numbers, put in the first head, in the last and in none, give three different outputs.
        outputs = [joining.run(heads[:, :1] * (np.arange(h) == head)[:, None, None]) for head in (None, 0, h - 1)]
        for a, b in combinations(outputs, 2):
            assert not close(a, b), f"Moving numbers to another head moves the output by {np.abs(a - b).max():.2g}."


@clause("heads.plain-output", paper="3.2.2")
def test_the_heads_reach_w_o_unchanged(attention):
    """Nothing but their concatenation lies between the heads and W^O."""
    if not attention.joining.has_w_o:
        raise NotApplicable
    assert not attention.adds("gate", "output norm"), "A gate or a norm lies there."


@clause("heads.position-wise", paper="3.2.2")
def test_only_the_weights_mix_positions(attention):
    """A norm or a gate inside an attention works on each position by itself."""
    if not attention.adds("latent", "qk-norm", "v-norm", "gate", "output norm"):
        raise NotApplicable
    assert not any(addition.mixes_positions for addition in attention.additions), "NaN at one position reaches others."


@clause("heads.value", paper="3.2.2", overall=True)
def test_multi_head_attention_equals_the_oracle(attention):
    """MultiHead(Q, K, V) = Concat(head_1 … head_h)W^O, where head_i = Attention(QW_i^Q, KW_i^K, VW_i^V).

    A constant factor of its own is taken as given, as in `attention.value`.
    """
    is_plain = all(p.projected and p.is_plain and p.is_split for p in attention.projections)
    if not is_plain or not attention.has_papers_scores:
        raise NotApplicable
    x_q, x_k, x_v = attention.inputs
    expected = oracle.multi_head(
        x_q, x_k, x_v, attention.visible, attention.recover(), attention.sizes.h, attention.steps
    )
    rows = attention.visible.any(-1).all(1)
    assert_close(attention.output[rows], expected[rows], "out", tolerance=1e-3)
