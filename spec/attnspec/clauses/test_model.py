"""The whole, end to end: what reaches an output, and what it takes to get one."""

import numpy as np

from attnspec.parts.model import NOTHING, OTHER_SEED, SAME_SEED
from attnspec.rules import NotApplicable, clause


@clause("model.runs", source="PyTorch")
def test_it_runs(run):
    """Valid input gives an output, and raises no exception."""
    if run.misfit:
        raise NotApplicable
    assert run.crash is None
    assert run.returns_nothing_at is None


@clause("model.trains", source="PyTorch")
def test_it_runs_in_training_mode(model):
    """A call that runs in evaluation mode runs in training mode too."""
    if not model.trains and not model.training_crash:
        raise NotApplicable  # it wants labels, say
    assert model.trains


@clause("model.products", paper="3.2.1 Eq. 1")
def test_the_products_are_matrix_products(run):
    """QKᵀ and weights · V are matrix products: each sums over an axis that both its factors have."""
    if not (run.has_attention or run.misfit):
        raise NotApplicable
    assert run.misfit is None


@clause("model.view", source="the tutorials")
def test_view_gets_a_contiguous_tensor(run):
    """`view` is never called on a tensor whose layout it cannot express, such as one just transposed."""
    if not run.views:
        raise NotApplicable
    assert all(is_allowed for is_allowed in run.views.values())


@clause("model.device", source="PyTorch")
def test_no_device_is_written_in(run):
    """The code runs on the device of its input."""
    if run.gpus is None:
        raise NotApplicable
    assert not run.gpus  # the input is on the CPU


@clause("model.any-length", paper="3.5")
def test_no_length_is_written_in(resizable):
    """The same weights serve sequences of another length."""
    other = resizable.sizes.other_length()
    if resizable.is_refused(other):
        raise NotApplicable
    assert resizable.takes(other)


@clause("model.any-batch", source="PyTorch")
def test_no_batch_size_is_written_in(resizable):
    """The same weights serve a batch of another size."""
    other = resizable.sizes.other_batch()
    if resizable.is_refused(other):
        raise NotApplicable
    assert resizable.takes(other)


@clause("model.one-sample", source="PyTorch")
def test_a_batch_may_hold_one_sample(resizable):
    """What takes batches of several sizes takes a batch of one, as the last of an epoch may be."""
    one = resizable.at(B=1)
    if not resizable.takes(resizable.sizes.other_batch()) or resizable.is_refused(one):
        raise NotApplicable
    assert resizable.takes(one)


@clause("model.one-position", paper="3")
def test_a_sequence_may_hold_one_position(resizable):
    """What takes sequences of two positions takes one of a single position, which is where decoding starts."""
    one, two = resizable.at(L=1, S=1), resizable.at(L=2, S=2)
    if resizable.is_refused(one):
        raise NotApplicable
    if not resizable.takes(one) and (not resizable.takes(two) or resizable.shortens()):
        raise NotApplicable  # it has a reason to need more positions
    assert resizable.takes(one)


@clause("model.longest", source="the code's own limit")
def test_the_longest_stated_length_runs(resizable):
    """A sequence may be as long as the code says that it may be."""
    longest = resizable.longest
    if not longest or not resizable.takes(resizable.sizes.other_length()) or resizable.is_refused(longest):
        raise NotApplicable
    if not resizable.takes(resizable.at(B=longest.B)):
        raise NotApplicable
    assert resizable.takes(longest)


@clause("model.finite", source="PyTorch", overall=True)
def test_real_outputs_are_finite(dependence):
    """Every real position gets a finite output, with padding and without."""
    for scenario in ("open", "masked"):
        finite = np.isfinite(dependence.real_outputs(scenario))
        assert finite.all(), f"{(~finite).sum()} of {finite.size} numbers are not finite."


@clause("model.causal", paper="3.1", overall=True)
def test_no_future_token_reaches_an_output(dependence):
    """Changing token j leaves every output before j as it was, in training mode too, and moves output j."""
    if not dependence.causal_modes():
        raise NotApplicable
    for mode in dependence.causal_modes():
        reach = dependence.reach("target", mode)  # [i, j]: how far output i moves with token j
        ahead = np.triu(reach, 1).max()
        assert ahead <= NOTHING, f"A later token moves an earlier output by {ahead:.2g} of its size."
        if mode == "evaluation":  # training may drop a token
            assert np.diag(reach).min() > 0, f"Token {np.diag(reach).argmin()} does not move its own output."


@clause("model.source", paper="3.2.3", overall=True)
def test_every_source_token_counts(dependence):
    """Every real source token moves the output."""
    reach = dependence.reach("source", "evaluation")  # [i, j]: how far output i moves with source token j
    if not reach.size:
        raise NotApplicable
    moved = reach.max(axis=0)
    assert moved.min() > 0, f"Source token {moved.argmin()} moves no output."


@clause("model.padding", source="the authors' code", overall=True)
def test_no_padding_reaches_a_real_output(dependence):
    """What stands at padded positions moves no real output."""
    moved = dependence.by_padding()
    if moved is None:
        raise NotApplicable
    assert moved <= NOTHING, f"Padding moves a real output by {moved:.2g} of its size."


@clause("model.samples", paper="3.1", overall=True)
def test_samples_are_independent(dependence):
    """A sample's output does not depend on the other samples of its batch."""
    moved = dependence.by_other_samples()
    assert moved <= NOTHING, f"The others move the first sample's output by {moved:.2g} of its size."


@clause("model.order", paper="3.5", overall=True)
def test_order_matters(dependence):
    """Reordering the tokens changes the outputs, and does not just reorder them."""
    if not dependence.from_tokens:
        raise NotApplicable
    moved = dependence.by_order()
    assert moved > 10 * NOTHING, f"They move by only {moved:.2g} of their size."


@clause("model.stateless", source="PyTorch")
def test_one_call_does_not_change_the_next(model):
    """A call changes neither its inputs nor the result of the next call."""
    assert not model.input_writes(), f"After the call, {len(model.input_writes())} of its inputs hold other numbers."
    assert model.repeats(OTHER_SEED) or model.repeats(SAME_SEED)  # randomness is the concern of dropout.evaluation
