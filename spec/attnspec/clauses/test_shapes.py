"""The shape table."""

from attnspec.diagnose.common import echo
from attnspec.rules import clause


@clause("shapes.table", paper="3.2.2", why=echo("has a stage whose sizes are not those of the shape table."))
def test_every_stage_has_its_shape(attention):
    """Whatever the layout, Q holds (B, h, L_q, d_k) numbers, V (B, h, L_k, d_v), and the weights (B, h, L_q, L_k)."""
    s = attention.sizes
    assert attention.q.shape == (s.B, s.h, s.L, s.d_k)
    assert attention.k.shape == (s.B, s.h, s.S, s.d_k)
    assert attention.v.shape == (s.B, s.h, s.S, s.d_v)
    assert attention.logits.shape == attention.weights.shape == (s.B, s.h, s.L, s.S)
    assert attention.heads.shape == (s.B, s.h, s.L, s.d_v)
    assert attention.output.shape[:2] == (s.B, s.L)
