"""§3.2.3: who sees whom. A grid is (B, h, queries, keys), and True where the query may see the key."""

import numpy as np

from attnspec.parts.masks import NO_WEIGHT
from attnspec.rules import NotApplicable, Unchecked, clause


def require_a_grid_of_its_own(attention):
    """After a wrong split, which `heads.split` reports, there may be no grid of queries by keys."""
    if attention.visible.shape[-1] != attention.sizes.S or not attention.scoring.softmax_steps:
        raise NotApplicable


def require_a_grid(attention):
    """With the caller's masks in it, which takes a call that passes them."""
    require_a_grid_of_its_own(attention)
    if not attention.masks_known:
        raise NotApplicable


def lower_triangle(grid):
    return np.tril(np.ones_like(grid))


def assert_same_grid(observed, expected):
    shown, hidden = (observed & ~expected).sum(), (expected & ~observed).sum()
    assert shown == hidden == 0, f"Of {observed.size} cells, {shown} are wrongly seen and {hidden} wrongly hidden."


@clause("mask.built-in", paper="3.2.3")
def test_of_itself_attention_hides_the_future_or_nothing(attention):
    """Unless told otherwise, a query sees every key; or, in a decoder, those up to and including its own position."""
    require_a_grid(attention)
    if attention.reads_source:
        raise NotApplicable
    sees = attention.own_mask
    if not sees.all():
        assert_same_grid(sees, lower_triangle(sees))


@clause("mask.whole-source", paper="3.2.3")
def test_the_source_is_seen_whole(attention):
    """In the encoder and in cross-attention, every position sees the whole source."""
    require_a_grid(attention)
    if not attention.reads_source:
        raise NotApplicable
    if not attention.own_mask.all() and attention.may_be_aligned:
        raise Unchecked(
            "Every attention is given a causal mask. That is right if source and target are aligned step by step; "
            "otherwise give it to the decoder's self-attention alone."
        )
    assert_same_grid(attention.own_mask, np.ones_like(attention.own_mask))


@clause("mask.causal", paper="3.2.3")
def test_a_decoder_does_not_see_the_future(attention):
    """A decoder's self-attention is masked, so that a position cannot see the later ones."""
    require_a_grid(attention)
    if not attention.must_be_causal:
        raise NotApplicable
    unpadded_sample = attention.masking("masked").sees[0]
    assert_same_grid(unpadded_sample, np.tril(unpadded_sample))


@clause("mask.training", paper="3.2.3")
def test_training_hides_what_evaluation_hides(attention):
    """A key that is hidden from a real query in evaluation mode is hidden in training mode too."""
    require_a_grid(attention)
    usual = attention.masking("masked")
    if usual.sees.all() or not attention.trains:
        raise NotApplicable
    training = attention.masking_in_training() or usual
    uncovered = (training.sees & ~usual.sees).swapaxes(1, 2)[usual.real].sum()
    assert not uncovered, f"{uncovered} cells are seen in training mode alone."


@clause("mask.given", paper="3.2.3")
def test_a_query_sees_what_its_mask_allows(attention):
    """Each head of each sample sees exactly what the caller's mask and padding allow.

    Tried with a causal mask and padding together, padding on either side, and an arbitrary pattern.
    """
    require_a_grid(attention)
    if attention.masking("masked").given.all() or attention.own_mask_is_broken:
        raise NotApplicable
    for masking in attention.given_maskings:
        expected = attention.should_see(masking)
        if (masking.sees != expected).any() and masking.only_blanks_inputs():
            raise Unchecked(
                "The mask blanks the input, and reaches no attention. That is right if the model is to fill the gaps; "
                "if they are padding, hide them from the attentions too."
            )
        assert_same_grid(masking.sees, expected)


@clause("mask.zero-weight", paper="3.2.3")
def test_a_hidden_key_has_no_weight(attention):
    """Hidden scores become −∞ before the softmax, so their weight is exactly zero and the rest sum to 1."""
    require_a_grid_of_its_own(attention)
    scenarios = attention.scenarios if attention.masks_known else ["open"]
    maskings = [attention.masking(scenario) for scenario in scenarios]
    if all(masking.sees.all() for masking in maskings):
        raise NotApplicable
    for masking in maskings:
        assert masking.hidden_weight <= NO_WEIGHT, f"A hidden key has weight {masking.hidden_weight:.2g}."
        assert masking.lost_weight <= 1e-4, f"A query's weights miss 1 by {masking.lost_weight:.2g}."


@clause("mask.padding", source="the authors' code")
def test_a_model_can_be_told_of_padding(attention):
    """Where real positions could see padding, a model that takes tokens has a padding mask."""
    require_a_grid(attention)
    if not attention.from_tokens or attention.role == "decoder" or attention.must_be_causal:
        raise NotApplicable
    sees = attention.masking("masked").sees
    if (sees & ~lower_triangle(sees)).any():  # padding comes after the real positions
        assert attention.padded


@clause("mask.padded-keys", source="the authors' code")
def test_padding_is_hidden_as_keys(attention):
    """A padding mask hides keys, not queries."""
    require_a_grid(attention)
    masking = attention.masking("masked")
    if not attention.padded or masking.sees[0].all():
        raise NotApplicable
    assert masking.padding_axis == "keys"


@clause("mask.empty-row", source="PyTorch")
def test_a_query_that_sees_nothing_stays_finite(attention):
    """A query with every key hidden gets finite weights, so that NaN cannot spread from it."""
    require_a_grid(attention)
    maskings = [attention.masking(scenario) for scenario in attention.scenarios if scenario != "open"]
    empty_rows = np.concatenate([masking.weights[~masking.sees.any(-1)] for masking in maskings])
    if not empty_rows.size or not attention.visible.any(-1).all():
        raise NotApplicable
    assert np.isfinite(empty_rows).all()


@clause("mask.half", source="PyTorch")
def test_the_fill_fits_in_float16(attention):
    """The number that stands for −∞ can be written in float16."""
    require_a_grid(attention)
    masking = attention.masking("masked")
    fill = masking.fill
    follows_the_type = fill <= np.finfo(np.float32).min  # it is −∞, or the lowest number of whatever type is used
    fits = follows_the_type or fill >= float(np.finfo(np.float16).min)
    if not fill or (not fits and masking.places.fill_goes_by_type()):
        raise NotApplicable
    assert fits


@clause("mask.builder", paper="3.2.3")
def test_a_mask_builder_agrees_with_its_attention(mask_builder):
    """Read as the attention reads it, a built mask is the causal one, a padding mask, or both together."""
    allows, real = mask_builder.allows, mask_builder.keep
    causal, real_keys = lower_triangle(allows), real[:, None, :]
    wrong = min((allows != mask)[real].sum() for mask in (causal, real_keys, causal & real_keys))
    assert not wrong, f"{wrong} of its {allows[real].size} cells differ from the nearest of those."
    if mask_builder.has_triangle:
        assert not allows[0].all(), f"All {allows[0].size} cells of an unpadded sample may be seen."
