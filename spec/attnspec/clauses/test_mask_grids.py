"""The masks as pictures. A row is a query and a column a key; `#` may be seen, and a padded query is left blank."""

from attnspec.paper.cases import Sizes
from attnspec.rules import NotApplicable, clause


def drawn(masking):
    """The samples side by side."""
    grids = [
        [row if real else None for row, real in zip(sees[0], reals, strict=True)]
        for sees, reals in zip(masking.sees, masking.real, strict=True)
    ]
    width = masking.sees.shape[-1]

    def cells(row):
        return " " * (2 * width - 1) if row is None else " ".join("#" if cell else "." for cell in row)

    return "\n".join("    ".join(map(cells, rows)).rstrip() for rows in zip(*grids, strict=True))


def at_the_usual_sizes(attention):
    s = attention.sizes
    if (
        not attention.masks_known
        or s.B != Sizes.B
        or {s.L, s.S} - {Sizes.L, Sizes.S}
        or attention.visible.shape[-1] != s.S
    ):
        raise NotApplicable


@clause("mask.model-grids", paper="3.2.3")
def test_a_models_three_masks(attention, snapshot):
    """The encoder and the cross-attention see every real source position; the decoder sees a triangle."""
    at_the_usual_sizes(attention)
    two_lengths = len({peer.sizes.L for peer in attention.peers}) == 2
    if (
        attention.role == "stack"
        or not two_lengths
        or not all(p.padded or p.role == "decoder" for p in attention.peers)
    ):
        raise NotApplicable
    rows = drawn(attention.masking("masked")).splitlines()
    # A decoder need not be told of its padding, so only the rows that are real in every sample are compared.
    assert "\n".join(rows[:2] if attention.role == "decoder" else rows) == snapshot(name=attention.role)


@clause("mask.attention-grids", paper="3.2.3")
def test_the_masks_that_one_attention_is_given(attention, snapshot):
    """Causal with padding on the right, padding on the left, any pattern, and a query that sees nothing."""
    at_the_usual_sizes(attention)
    if "pattern" not in attention.scenarios or not attention.visible.all():
        raise NotApplicable
    kind = "self" if len({projection.reads for projection in attention.projections}) == 1 else "cross"
    if kind == "cross" and attention.sizes.S == attention.sizes.L:
        raise NotApplicable
    for scenario in ("masked", "left", "pattern", "empty"):
        assert drawn(attention.masking(scenario)) == snapshot(name=f"{kind}, {scenario}")
