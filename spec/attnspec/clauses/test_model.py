"""The whole, end to end: what reaches an output, and what it takes to get one."""

import numpy as np

from attnspec.diagnose import model as why
from attnspec.diagnose.common import echo
from attnspec.rules import NotApplicable, clause

NOTHING = 1e-6  # of an output's size


@clause("model.runs", source="PyTorch", why=why.crash)
def test_it_runs(run):
    """Valid input raises no exception."""
    assert run.crash is None


@clause("model.products", paper="3.2.1 Eq. 1", why=why.mismatch)
def test_the_products_are_matrix_products(run):
    """QKᵀ and weights · V are matrix products: each sums over an axis that both its factors have."""
    assert run.mismatch is None


@clause("model.view", source="the tutorials", why=why.views)
def test_view_gets_a_contiguous_tensor(run):
    """`view` is never called on a tensor whose layout it cannot express, such as one just transposed."""
    assert not run.views


@clause("model.device", source="PyTorch", why=why.devices)
def test_no_device_is_written_in(run):
    """The code runs on the device of its input."""
    assert not run.devices


@clause("model.any-length", paper="3.5", why=why.fixed_length)
def test_no_length_is_written_in(resizable):
    """The same weights serve sequences of another length."""
    assert why.other_length(resizable) is None


@clause("model.any-batch", source="PyTorch", why=why.batch)
def test_no_batch_size_is_written_in(resizable):
    """The same weights serve a batch of another size."""
    assert why.batch_failure(resizable) is None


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
