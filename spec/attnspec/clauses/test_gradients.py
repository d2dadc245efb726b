"""Every parameter is registered, used, and gets its gradient."""

from attnspec.parts.model import GRADIENT_TOLERANCE
from attnspec.rules import NotApplicable, clause


@clause("gradients.registered", source="PyTorch")
def test_every_weight_is_a_parameter(model):
    """Every weight that the output depends on is among the module's parameters."""
    if not model.has_weights:
        raise NotApplicable
    missed = sum(weight.count for weight in model.weights() if not weight.is_registered)
    assert not missed, f"{missed:,} weights are not."


@clause("gradients.used", source="PyTorch")
def test_every_parameter_is_used(model):
    """Every parameter takes part in the output. A key bias does, although its gradient is zero."""
    if not model.has_weights and not model.members():
        raise NotApplicable
    unused = [member for member in model.members() if member.fate != "used"]
    assert not unused, f"{sum(member.count for member in unused):,} parameters take no part."


@clause("gradients.whole", source="PyTorch")
def test_no_path_is_cut(model):
    """Autograd gives the gradient of the function that the forward pass computes.

    A straight-through estimator, which gives a step function the gradient of its argument, is left alone.
    """
    for error in model.gradient_errors().values():
        assert error <= GRADIENT_TOLERANCE, f"The gradient is off by {error:.2g} of its length."


@clause("gradients.backward", source="PyTorch")
def test_the_backward_pass_runs(model):
    """No operation in place overwrites a value that the backward pass needs."""
    if not model.trains:
        raise NotApplicable
    assert model.overwrite_before_backward() is None
