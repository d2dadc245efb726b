"""The shape table."""

from attnspec.rules import clause


@clause("shapes.table", paper="3.2.2", overall=True)
def test_every_stage_has_its_shape(attention):
    """Whatever the layout, Q holds (B, h, L_q, d_k) numbers, V (B, h, L_k, d_v), and the weights (B, h, L_q, L_k)."""
    s = attention.sizes
    stages = {
        "Q": (attention.q.shape, (s.B, s.h, s.L, s.d_k)),
        "K": (attention.k.shape, (s.B, s.h, s.S, s.d_k)),
        "V": (attention.v.shape, (s.B, s.h, s.S, s.d_v)),
        "scores": (attention.logits.shape, (s.B, s.h, s.L, s.S)),
        "weights": (attention.weights.shape, (s.B, s.h, s.L, s.S)),
        "heads": (attention.heads.shape, (s.B, s.h, s.L, s.d_v)),
        "output": (attention.output.shape, (s.B, s.L, *attention.output.shape[2:])),  # of any width
    }
    for name, (observed, expected) in stages.items():
        assert observed == expected, f"{name}.shape={observed}, but should be {expected}."
