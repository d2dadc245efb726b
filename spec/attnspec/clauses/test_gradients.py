"""Every parameter is registered, used, and gets its gradient."""

from attnspec.diagnose import model as why
from attnspec.rules import NotApplicable, clause


@clause("gradients.registered", source="PyTorch", why=why.unregistered)
def test_every_weight_is_a_parameter(model):
    """Every weight that the output depends on is among the module's parameters."""
    if not model.has_weights:
        raise NotApplicable
    assert not model.unregistered()


@clause("gradients.used", source="PyTorch", why=why.unused)
def test_every_parameter_is_used(model):
    """Every parameter takes part in the output. A key bias does, although its gradient is zero."""
    if not model.has_weights and not model.unused():
        raise NotApplicable
    assert not model.unused()


@clause("gradients.whole", source="PyTorch", why=why.cuts)
def test_no_path_is_cut(model):
    """Autograd gives the gradient of the function that the forward pass computes.

    A straight-through estimator, which gives a step function the gradient of its argument, is left alone.
    """
    assert not model.cuts()


@clause("gradients.backward", source="PyTorch", why=why.backward)
def test_the_backward_pass_runs(model):
    """No operation in place overwrites a value that the backward pass needs."""
    if not model.trains:
        raise NotApplicable
    assert model.backward_error() is None
