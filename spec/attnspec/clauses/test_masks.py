"""§3.2.3: who sees whom."""

import numpy as np

from attnspec.diagnose import masks as why
from attnspec.paper import oracle
from attnspec.rules import NotApplicable, clause


def over_all_keys(attention):
    """After a wrong split, which `heads.split` reports, there may be no grid of queries by keys."""
    if attention.visible.shape[-1] != attention.sizes.S or not (attention.masks_known and attention.softmax_ops):
        raise NotApplicable


@clause("mask.built-in", paper="3.2.3", why=why.own_pattern)
def test_of_itself_attention_hides_the_future_or_nothing(attention):
    """Unless told otherwise, a query sees every key; or, in a decoder, those up to and including its own position."""
    over_all_keys(attention)
    if attention.role in ("encoder", "cross"):
        raise NotApplicable
    assert (attention.masking("open").sees == why.built_in(attention)).all()


@clause("mask.whole-source", paper="3.2.3", why=why.own_pattern)
def test_the_source_is_seen_whole(attention):
    """In the encoder and in cross-attention, every position sees the whole source."""
    over_all_keys(attention)
    if attention.role not in ("encoder", "cross"):
        raise NotApplicable
    assert attention.masking("open").sees.all()


@clause("mask.causal", paper="3.2.3", why=why.future)
def test_a_decoder_does_not_see_the_future(attention):
    """A decoder's self-attention is masked, so that a position cannot see the later ones."""
    over_all_keys(attention)
    if not why.must_be_causal(attention):
        raise NotApplicable
    unpadded_sample = attention.masking("masked").sees[0]
    assert not np.triu(unpadded_sample, 1).any()


@clause("mask.training", paper="3.2.3", why=why.in_training)
def test_training_hides_what_evaluation_hides(attention):
    """A key that is hidden from a real query in evaluation mode is hidden in training mode too."""
    over_all_keys(attention)
    usual = attention.masking("masked")
    if usual.sees.all() or not attention.trains:
        raise NotApplicable
    training = attention.masking_in_training() or usual
    assert not (training.sees & ~usual.sees).swapaxes(1, 2)[usual.real].any()


@clause("mask.given", paper="3.2.3", why=why.given)
def test_a_query_sees_what_its_mask_allows(attention):
    """Each head of each sample sees exactly what the caller's mask and padding allow.

    Tried with a causal mask and padding together, padding on either side, and an arbitrary pattern.
    """
    over_all_keys(attention)
    if attention.masking("masked").given.all():
        raise NotApplicable
    assert not list(why.disobeyed(attention))


@clause("mask.zero-weight", paper="3.2.3", why=why.hiding)
def test_a_hidden_key_has_no_weight(attention):
    """Hidden scores become −∞ before the softmax, so their weight is exactly zero and the rest sum to 1."""
    over_all_keys(attention)
    if all(attention.masking(scenario).sees.all() for scenario in attention.scenarios):
        raise NotApplicable
    assert not list(why.leaky(attention))


@clause("mask.padding", source="the authors' code", why=why.no_padding)
def test_a_model_can_be_told_of_padding(attention):
    """Where real positions could see padding, a model that takes tokens has a padding mask."""
    over_all_keys(attention)
    if not attention.from_tokens or attention.role == "decoder" or why.must_be_causal(attention):
        raise NotApplicable
    sees = attention.masking("masked").sees
    assert (
        attention.padded or not (sees & ~oracle.causal(max(sees.shape[-2:]))[: sees.shape[-2], : sees.shape[-1]]).any()
    )


@clause("mask.padded-keys", source="the authors' code", why=why.padded_queries)
def test_padding_is_hidden_as_keys(attention):
    """A padding mask hides keys, not queries."""
    over_all_keys(attention)
    masking = attention.masking("masked")
    if not attention.padded or masking.sees[0].all():
        raise NotApplicable
    assert not masking.hides_padded_queries


@clause("mask.empty-row", source="PyTorch", why=why.empty_row)
def test_a_query_that_sees_nothing_stays_finite(attention):
    """A query with every key hidden gets finite weights, so that NaN cannot spread from it."""
    over_all_keys(attention)
    maskings = [attention.masking(scenario) for scenario in attention.scenarios if scenario != "open"]
    empty = [m.weights[~m.sees.any(-1)] for m in maskings if (~m.sees.any(-1)).any()]
    if not empty or not attention.visible.any(-1).all():
        raise NotApplicable
    assert np.isfinite(np.concatenate(empty)).all()


@clause("mask.half", source="PyTorch", why=why.half_overflow)
def test_the_fill_fits_in_float16(attention):
    """The number that stands for −∞ can be written in float16."""
    over_all_keys(attention)
    fill = attention.masking("masked").fill
    if not fill:
        raise NotApplicable
    assert fill >= -65504 or fill <= np.finfo(np.float32).min  # the type's own lowest number follows the type


@clause("mask.builder", paper="3.2.3", why=why.built)
def test_a_mask_builder_agrees_with_its_attention(mask_builder):
    """Read as the attention reads it, a built mask is the causal one, a padding mask, or both together."""
    assert why.is_valid(mask_builder, mask_builder.allows)
    assert not (mask_builder.has_triangle and mask_builder.allows[0].all())
