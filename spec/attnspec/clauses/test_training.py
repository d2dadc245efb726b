"""§5.3 and §5.4: the learning rate and the loss, and that a model trained with them learns."""

import random

import numpy as np
import torch

from attnspec.paper.training import cross_entropy, learning_rate, recipes, same_loss, same_rates
from attnspec.rules import Unchecked, clause


@clause("schedule.rate", source="§5.3 Eq. 3; the first step from the authors' code")
def test_the_rate_rises_linearly_and_then_falls_as_the_root(schedule):
    """The rate is d_model^−0.5 · min(step^−0.5, step · warmup^−1.5), and the first update is step 1.

    A schedule that turns LambdaLR's step 0 into step 1 starts right, and then stays one step behind. That is accepted.
    """
    step, d_model, warmup = schedule.points
    expected = d_model**-0.5 * np.minimum(step**-0.5, step * warmup**-1.5)
    one_behind = learning_rate(np.maximum(step - 1, 1), d_model, warmup)
    is_right = same_rates(schedule.rates, expected) or same_rates(schedule.rates, one_behind)
    assert is_right, schedule.first_difference(expected)


@clause("schedule.base-model", paper="5.3 Eq. 3")
def test_the_base_model_peaks_at_step_4000():
    """For the base model, Eq. 3 gives 1.7469e-7 at step 1 and peaks at step 4000, with 6.9877e-4."""
    rates = learning_rate(np.arange(1.0, 100_001), d_model=512, warmup=4000)
    assert (f"{rates[0]:.4e}", int(rates.argmax()) + 1, f"{rates.max():.4e}") == ("1.7469e-07", 4000, "6.9877e-04")


@clause("loss.shift", paper="3.1")
def test_each_position_is_scored_on_the_next_token(loss):
    """The decoder reads the target from its first token, and does best by predicting the token after each one."""
    copying, predicting, skipping = (loss.run(ahead=ahead) for ahead in (0, 1, 2))
    assert predicting.batch.offset <= 0, "The decoder's input lacks the start token."
    assert predicting.value < copying.value, "A model that copies its input does at least as well."
    assert predicting.value < skipping.value, "A model that predicts the token after next does at least as well."


@clause("loss.padding", source="the authors' code")
def test_padding_is_neither_scored_nor_counted(loss):
    """More padding leaves the loss as it was."""
    less, more = loss.with_more_padding
    assert same_loss(more, less), f"Three more columns of padding take it from {less:.5g} to {more:.5g}."


@clause("loss.smoothed-cross-entropy", paper="5.4")
def test_the_loss_is_cross_entropy_against_smoothed_labels(loss):
    """The loss is the cross-entropy of softmax(logits) with a target that moves ε from the label to the other classes.

    ε may go to all classes or to the wrong ones, with or without the padding class. The target's entropy may be
    subtracted. The real tokens' losses may be summed, or averaged by token or by sentence.
    """

    def gives_its_values(recipe):
        return all(same_loss(run.value, cross_entropy(run.batch, recipe)) for run in loss.runs)

    accepted = list(recipes(epsilon=loss.smoothing))
    is_right = any(map(gives_its_values, accepted))
    if not is_right and any(gives_its_values(recipe._replace(log_p=np.asarray)) for recipe in accepted):
        raise Unchecked("it takes log-probabilities. If your model ends in log_softmax, apply that in the adapter.")
    batch, value = loss.runs[0]
    assert is_right, f"loss={value:.5g}, but its mean per token should be {cross_entropy(batch, accepted[0]):.5g}."


@clause("training.learns", source="a test of the whole; not in the paper")
def test_a_tiny_model_learns_to_reverse(learner, record_property):
    """Within 1000 updates, a tiny model reverses nine in ten sequences that it has never seen."""
    pad, start, end, vocab_size, longest = 0, 1, 2, 11, 5
    rng = random.Random(0)

    def sentence():
        return rng.choices(range(end + 1, vocab_size), k=rng.randint(3, longest))

    def padded(rows):
        return torch.tensor([row + [pad] * (max(map(len, rows)) - len(row)) for row in rows])

    unseen = [sentence() for _ in range(40)]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        update, translate = learner.start(vocab_size)
        for updates in range(1, 1001):
            batch = [words for _ in range(32) if (words := sentence()) not in unseen]
            update(padded([[*words, end] for words in batch]), padded([[start, *words[::-1], end] for words in batch]))
            if updates % 50 == 0:
                outputs = translate(padded([[*words, end] for words in unseen]))
                right = sum(output == words[::-1] for output, words in zip(outputs, unseen, strict=False))
                if right >= 36:
                    break
    record_property("updates", updates)
    assert right >= 36, f"It reverses {right} of 40."
