"""Shazeer et al. 2017, §2: a token's output is Σ G(x)ᵢ · Eᵢ(x), over the experts that the router G chooses for it."""

from attnspec.paper.tolerance import TOLERANCE
from attnspec.parts.model import NOTHING
from attnspec.rules import NotApplicable, clause


@clause("experts.tokens", source="Shazeer et al. 2017, §2")
def test_each_token_is_routed_on_its_own(mixture):
    """Once the experts are chosen, a token's output depends on no other token, of its own sample or of another."""
    _, moved = mixture.by_other_tokens()
    assert moved <= 10 * NOTHING, f"Other tokens move a token's output by {moved:.2g} of its size."


@clause("experts.router", source="Shazeer et al. 2017, §2.1")
def test_the_router_learns(mixture):
    """The output has a gradient in the router's scores. The choice itself has none, so it comes through the weights."""
    gradient = mixture.router_gradient()
    if gradient is None:
        raise NotApplicable
    assert gradient > TOLERANCE, f"The gradient is {gradient:.2g} of the output's size."


@clause("experts.sum", source="Shazeer et al. 2017, §2 Eq. 1")
def test_the_outputs_are_added_up(mixture):
    """The outputs of a token's experts are added. One may be left out because its expert is full, but none is lost."""
    lost = sum(loss.rows for loss in mixture.losses())
    assert not lost, f"{lost} outputs are computed and lost."


@clause("experts.weights", source="Shazeer et al. 2017, §2.1")
def test_each_output_has_its_own_experts_weight(mixture):
    """Each output has a positive weight, which grows with the router's score for that token and that expert."""
    shares = mixture.shares()
    if not shares:
        raise NotApplicable
    assert (least := min(share.weight for share in shares)) > 0, f"One of {len(shares)} weights is {least:.2g}."
    assert not mixture.doubled_weights, f"{mixture.doubled_weights} of {len(shares)} outputs have another's weight."
    assert not mixture.strays, f"The {len(shares)} outputs do not each come from the expert that was scored."
