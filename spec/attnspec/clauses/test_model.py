"""The whole, end to end: what reaches an output, and what it takes to get one."""

from dataclasses import replace

import numpy as np

from attnspec.diagnose import model as why
from attnspec.diagnose.common import echo
from attnspec.rules import NotApplicable, clause

NOTHING = 1e-6  # of an output's size


@clause("model.runs", source="PyTorch", why=why.crash)
def test_it_runs(run):
    """Valid input raises no exception."""
    if run.mismatch:
        raise NotApplicable
    assert run.crash is None


@clause("model.trains", source="PyTorch", why=why.training_crash)
def test_it_runs_in_training_mode(model):
    """A call that runs in evaluation mode runs in training mode too."""
    if not model.trains and not model.training_crash:
        raise NotApplicable  # it wants labels, say
    assert model.training_crash is None


@clause("model.products", paper="3.2.1 Eq. 1", why=why.mismatch)
def test_the_products_are_matrix_products(run):
    """QKᵀ and weights · V are matrix products: each sums over an axis that both its factors have."""
    if not (run.attends or run.mismatch):
        raise NotApplicable
    assert run.mismatch is None


@clause("model.view", source="the tutorials", why=why.views)
def test_view_gets_a_contiguous_tensor(run):
    """`view` is never called on a tensor whose layout it cannot express, such as one just transposed."""
    if not run.calls_view:
        raise NotApplicable
    assert not run.views


@clause("model.device", source="PyTorch", why=why.devices)
def test_no_device_is_written_in(run):
    """The code runs on the device of its input."""
    if run.devices is None:
        raise NotApplicable
    assert not run.devices


@clause("model.any-length", paper="3.5", why=why.fixed_length)
def test_no_length_is_written_in(resizable):
    """The same weights serve sequences of another length."""
    if resizable.is_refused(resizable.sizes.other_length()):
        raise NotApplicable
    assert resizable.failure(resizable.sizes.other_length()) is None


@clause("model.any-batch", source="PyTorch", why=why.batch)
def test_no_batch_size_is_written_in(resizable):
    """The same weights serve a batch of another size."""
    if resizable.is_refused(resizable.sizes.other_batch()):
        raise NotApplicable
    assert resizable.failure(resizable.sizes.other_batch()) is None


@clause("model.one-sample", source="PyTorch", why=why.one_sample)
def test_a_batch_may_hold_one_sample(resizable):
    """What takes batches of several sizes takes a batch of one, as the last of an epoch may be."""
    one = replace(resizable.sizes, B=1)
    if not resizable.takes(resizable.sizes.other_batch()) or resizable.is_refused(one):
        raise NotApplicable
    assert resizable.failure(one) is None


@clause("model.one-position", paper="3", why=why.one_position)
def test_a_sequence_may_hold_one_position(resizable):
    """What takes sequences of two positions takes one of a single position, which is where decoding starts."""
    one, two = (replace(resizable.sizes, L=length, S=length) for length in (1, 2))
    if resizable.is_refused(one) or (resizable.failure(one) and (not resizable.takes(two) or resizable.shortens())):
        raise NotApplicable
    assert resizable.failure(one) is None


@clause("model.longest", source="the code's own limit", why=why.longest)
def test_the_longest_stated_length_runs(resizable):
    """A sequence may be as long as the code says that it may be."""
    longest = resizable.longest
    if not longest or not resizable.takes(resizable.sizes.other_length()) or resizable.is_refused(longest):
        raise NotApplicable
    if not resizable.takes(replace(resizable.sizes, B=longest.B)):
        raise NotApplicable
    assert resizable.failure(longest) is None


@clause("model.finite", source="PyTorch", why=why.not_finite)
def test_real_outputs_are_finite(dependence):
    """Every real position gets a finite output, with padding and without."""
    assert dependence.not_finite() is None


@clause("model.causal", paper="3.1", why=echo("lets a later token move an earlier output."))
def test_no_future_token_reaches_an_output(dependence):
    """Changing token j leaves every output before j as it was, and moves output j."""
    if not dependence.causal:
        raise NotApplicable
    reach = dependence.reach("target")
    assert (np.triu(reach, 1) <= NOTHING).all()
    assert (np.diag(reach) > 0).all()


@clause("model.source", paper="3.2.3", why=echo("has a source token that moves no output."))
def test_every_source_token_counts(dependence):
    """Every real source token moves the output."""
    reach = dependence.reach("source")
    if not reach.size:
        raise NotApplicable
    assert (reach.max(0) > 0).all()


@clause("model.padding", source="the authors' code", why=echo("lets padding move real outputs."))
def test_no_padding_reaches_a_real_output(dependence):
    """What stands at padded positions moves no real output."""
    moved = dependence.by_padding()
    if moved is None:
        raise NotApplicable
    assert moved <= NOTHING


@clause("model.samples", paper="3.1", why=echo("lets one sample of a batch move another."))
def test_samples_are_independent(dependence):
    """A sample's output does not depend on the other samples of its batch."""
    assert dependence.by_other_samples() <= NOTHING


@clause("model.order", paper="3.5", why=echo("gives the same outputs whatever the order of its tokens."))
def test_order_matters(dependence):
    """Reordering the tokens changes the outputs, and does not just reorder them."""
    if not dependence.from_tokens:
        raise NotApplicable
    assert dependence.by_order() > 10 * NOTHING


@clause("model.stateless", source="PyTorch", why=why.mutations)
def test_one_call_does_not_change_the_next(model):
    """A call changes neither its inputs nor the result of the next call."""
    assert not model.mutations()
