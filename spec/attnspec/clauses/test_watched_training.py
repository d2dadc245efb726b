"""§3 and §5, on a real run: what its masks hide, what its loss scores, and how it updates."""

from math import isfinite

from attnspec.rules import NotApplicable, clause


@clause("script.runs", source="follows from its being a program")
def test_the_script_runs_to_its_end(script):
    """The script raises no error of its own."""
    assert script.error is None, f"It {script.error}."


@clause("batch.finite", source="follows from §3.2.3")
def test_the_first_loss_is_a_number(batch):
    """The loss of the first batch is finite."""
    assert isfinite(batch.loss), f"loss={batch.loss}."


@clause("batch.samples", paper="3.2")
def test_a_sample_of_a_real_batch_sees_no_other(batch):
    """With the true layout of the data, a position's logits are computed from no other sample of the batch."""
    if batch.sight is None:
        raise NotApplicable
    assert not batch.sight.other_samples, f"Position {batch.sight.position} sees {batch.sight.other_samples} others."


@clause("batch.future", paper="3.2.3")
def test_the_true_masks_hide_the_future(batch):
    """With the masks that training passes, a position's logits are computed from no later token."""
    if batch.sight is None or batch.sight.other_samples:
        raise NotApplicable
    assert not batch.sight.later, f"Position {batch.sight.position} sees {batch.sight.later}."


@clause("batch.padding", source="the authors' code")
def test_the_true_masks_hide_the_padding(batch):
    """With the masks that training passes, no scored position is computed from padding."""
    if not batch.padding:
        raise NotApplicable
    for padding in batch.padding:
        assert not padding.seen, f"{padding.seen} of {padding.cells} padded positions are seen."


@clause("labels.rows", paper="3.4")
def test_each_position_is_normalised_over_its_own_classes(labels):
    """The loss takes the softmax of each position's logits over the vocabulary, and over nothing else."""
    assert labels.mixes_rows_at is None, "The gradient on one position's logits does not sum to 0."


@clause("labels.logarithm", paper="3.4")
def test_the_loss_takes_one_softmax_and_one_logarithm(labels):
    """No probabilities go to a loss that takes logits, and no raw scores to one that takes log-probabilities."""
    if labels.mixes_rows_at:
        raise NotApplicable
    assert not labels.is_linear, "The loss is linear in the logits."
    assert labels.pull > 0.01 or not labels.softmax_at, f"A sure mistake gets {labels.pull:.1g} of the usual gradient."


@clause("labels.shift", paper="3.1")
def test_position_t_is_scored_on_the_token_after_it(labels):
    """The logits at position t are scored against input token t+1, wherever the shift is made."""
    if labels.shift is None:
        raise NotApplicable
    assert labels.shift == 1, f"Each of {labels.scored} labels is the input token {labels.shift} places on."


@clause("labels.order", source="follows from §3.1")
def test_labels_and_logits_are_flattened_alike(labels):
    """Labels and logits are flattened in the same order of batch and time."""
    if labels.shift is None:
        raise NotApplicable
    assert not labels.is_transposed, f"All {labels.scored} labels fit once batch and time are swapped."


@clause("labels.padding", source="the authors' code")
def test_no_padding_is_scored(labels):
    """No position whose input and label are both padding is scored."""
    if labels.padding_id is None or labels.shift != 1:
        raise NotApplicable
    assert not labels.scored_padding, f"{labels.scored_padding} of {labels.scored} scored labels are padding."


@clause("labels.end", source="the authors' code")
def test_the_end_token_is_scored(labels):
    """The token that ends each sentence is scored, or the model never learns to stop."""
    if not labels.ends:
        raise NotApplicable
    assert labels.scored_ends, f"None of {labels.ends} end tokens is scored."


@clause("update.gradients", paper="5.3")
def test_an_update_has_gradients(updates):
    """When the optimiser steps, its weights have gradients."""
    if updates.count < 2:  # a loop may begin with its step
        raise NotApplicable
    assert updates.with_gradients, f"They had none at each of {updates.count} steps."


@clause("update.cleared", paper="5.3")
def test_gradients_are_cleared_between_updates(updates):
    """One update's gradients are cleared before the next one's are computed. Several batches may make one update."""
    if not updates.cleared:
        raise NotApplicable
    assert any(updates.cleared), f"They were kept after each of {len(updates.cleared)} updates."


@clause("update.every-batch", paper="5.3")
def test_an_update_uses_every_batch_since_the_last(updates):
    """Where several batches make one update, their gradients add up: none is cleared before the step."""
    if updates.count < 2:
        raise NotApplicable
    assert not all(updates.discarded), f"A batch's were cleared unused, before each of {updates.count} updates."


@clause("update.every-weight", paper="5.3")
def test_the_optimiser_holds_every_weight_that_gets_a_gradient(updates):
    """Every weight of the model that gets a gradient is in an optimiser. A frozen weight gets none."""
    assert not updates.left_out, f"{len(updates.left_out)} are in none, and did not change."


@clause("update.mode", paper="5.4")
def test_training_is_in_training_mode(updates):
    """A model that has dropout is trained in training mode."""
    assert updates.evaluating_at is None, "No dropout was at work in a pass that was trained on."


@clause("update.schedule", paper="5.3")
def test_the_schedule_is_stepped(updates):
    """A scheduler is stepped; one that warms up and then falls as the root of the step, after every update."""
    if not updates.rates or updates.count < 3:
        raise NotApplicable
    for rate in updates.rates:
        counts = f"It was stepped {rate.steps} times in {rate.updates} updates."
        assert rate.steps or rate.may_step_later, counts
        assert not (rate.is_equation_3 and 0 < 2 * rate.steps < rate.updates), counts


@clause("update.rate", paper="5.3 Eq. 3")
def test_equation_3_is_not_multiplied_by_a_small_base_rate(updates):
    """Eq. 3 gives the rate itself. Where it multiplies the optimiser's own rate, that is about 1."""
    rates = [rate for rate in updates.rates if rate.is_equation_3]
    if not rates:
        raise NotApplicable
    for rate in rates:
        assert rate.base > 0.02 or rate.peak > 5e-5, f"The rate peaks at {rate.peak:.2g}."
