"""§3.4 and §3.5: embeddings, positions and logits."""

from dataclasses import replace

import numpy as np

from attnspec.paper import oracle
from attnspec.paper.tolerance import assert_close, close
from attnspec.rules import NotApplicable, clause


@clause("embedding.scale", paper="3.4")
def test_embeddings_are_multiplied_by_root_d_model(embedding):
    """The embeddings are multiplied by √d_model."""
    if embedding.gain is None:
        raise NotApplicable
    assert embedding.shift == 0, f"{embedding.shift:.4g} is added to them."
    assert_close(embedding.gain, np.sqrt(embedding.d_model), "gain")


@clause("embedding.no-norm", paper="3.5")
def test_the_sum_goes_straight_into_the_stack(embedding):
    """The first layer gets the sum of embeddings and positions as it is."""
    assert embedding.norm is None


@clause("embedding.tied", paper="3.4")
def test_one_matrix_serves_all_three(logits):
    """Both embeddings and the pre-softmax map share one matrix."""
    assert logits.matrices == 1


@clause("embedding.logits", paper="3.4")
def test_the_logits_are_a_linear_map(logits):
    """The logits are a linear map of the decoder's output, with no further factor."""
    assert logits.scaled_at is None


@clause("embedding.no-softmax", source="PyTorch")
def test_the_softmax_is_left_to_the_loss(logits):
    """The model returns logits or log-probabilities, which is what torch's losses take."""
    are_probabilities = logits.values.min() >= 0 and close(logits.values.sum(-1), 1)
    assert not are_probabilities


@clause("positions.added", paper="3.5")
def test_each_stack_gets_positions(embedding):
    """Positions are added at the bottom of each stack."""
    if not (embedding.feeds_stack and embedding.from_tokens):
        raise NotApplicable
    in_attention = (attention.has_positions for attention in embedding.attentions)
    assert embedding.table_varies or embedding.rotated or any(in_attention)


@clause("positions.sinusoids", paper="3.5")
def test_the_positions_are_the_papers_sinusoids(embedding):
    """PE(pos, 2i) = sin(pos/10000^(2i/d_model)), and PE(pos, 2i+1) is the cosine of that angle."""
    assert not embedding.rotated, "The embeddings are rotated."
    if not embedding.table_varies:
        raise NotApplicable
    pos, column = embedding.positions_in(embedding.papers_table)[:, None], np.arange(embedding.d_model)
    angle = pos / 10000 ** (2 * (column // 2) / embedding.d_model)
    for table in embedding.table:
        assert_close(table, np.where(column % 2 == 0, np.sin(angle), np.cos(angle)), "PE")


@clause("positions.linear", paper="3.5")
def test_a_shift_is_a_rotation(embedding):
    """For a fixed k, PE(pos + k) is a linear function of PE(pos): each pair of columns turns by its own angle."""
    _, length, width = embedding.table.shape
    if not embedding.table_varies or embedding.has_fixed_length():
        raise NotApplicable
    pairs = embedding.table[..., 1::2] + 1j * embedding.table[..., 0 : width - 1 : 2]  # cosine + i · sine
    for k in (1, length - 1):
        turn = np.exp(1j * k * oracle.frequencies(width)[1::2])
        assert_close(pairs[:, k:], turn * pairs[:, :-k], f"PE(pos + {k})", 1e-3)


@clause("positions.buffer", source="PyTorch")
def test_the_table_moves_with_the_model(embedding):
    """A stored table is a buffer, so that it follows the model to its device."""
    if not embedding.has_table:
        raise NotApplicable
    assert embedding.plain_attribute is None


@clause("positions.odd-width", paper="3.5")
def test_d_model_may_be_odd(resizable):
    """The formula holds for an odd d_model too, where the last column is a sine."""
    if not (resizable.is_table and "d_model" in resizable.free):
        raise NotApplicable
    odd = replace(resizable.sizes, d_model=resizable.sizes.d_model + 1)
    if resizable.is_refused(odd):
        raise NotApplicable
    assert resizable.failure(odd) is None
