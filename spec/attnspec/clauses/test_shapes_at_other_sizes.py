"""The shape table and Eq. 1 at the tutorials' sizes, and at sizes that Hypothesis draws."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from attnspec.paper import oracle
from attnspec.paper.tolerance import assert_close
from attnspec.rules import NotApplicable, clause

BASE = {"B": 2, "L": 10, "S": 10, "d_model": 512, "h": 8, "d_k": 64, "d_v": 64}
TABLES = {
    "base": BASE,
    "four-heads": BASE | {"h": 4, "d_k": 128, "d_v": 128},
    "d_k-is-not-d_v": BASE | {"d_k": 16},
    "L_q-is-not-L_k": BASE | {"S": 7},
}


def table(s):
    projected = {"q": (s.L, s.d_k), "k": (s.S, s.d_k), "v": (s.S, s.d_v)}
    return {
        "input": (s.B, s.L, s.d_model),
        **{f"{name} projected": (s.B, length, s.h * width) for name, (length, width) in projected.items()},
        **{f"{name} split": (s.B, s.h, length, width) for name, (length, width) in projected.items()},
        "scores": (s.B, s.h, s.L, s.S),
        "weights": (s.B, s.h, s.L, s.S),
        "weights · V": (s.B, s.h, s.L, s.d_v),
        "concatenated": (s.B, s.L, s.h * s.d_v),
        "output": (s.B, s.L, s.d_model),
    }


def observed(attention):
    return {stage.name: stage.shape for stage in attention.shapes}


def require_the_tables_layout(resizable):
    """Fused projections and folded heads are as right, and `shapes.table` holds them to the same sizes."""
    if not (resizable.takes_widths and resizable.two_sequences and {"d_model", "h"} <= resizable.free):
        raise NotApplicable
    if [observed(attention) for attention in resizable.attentions(resizable.sizes)] != [table(resizable.sizes)]:
        raise NotApplicable


@clause("shapes.tutorials", source="the tutorials")
@pytest.mark.parametrize("name", TABLES)
def test_the_tutorials_tables(resizable, name, snapshot):
    """At the tutorials' sizes, every stage of a forward pass has the shape in their table."""
    require_the_tables_layout(resizable)
    attentions = resizable.attentions(resizable.at(**TABLES[name]))
    if not attentions:
        pytest.skip("it refuses these sizes")
    for attention in attentions:
        rows = [f"{stage.name:13}{stage.symbols:17}{stage.shape}" for stage in attention.shapes]
        assert "\n".join(rows) == snapshot(name="table")


@st.composite
def sizes(draw):
    """B and the lengths differ from every other size, since that is how their axes are told apart."""
    h, d_k, d_v = draw(st.integers(1, 5)), draw(st.integers(1, 9)), draw(st.integers(1, 9))
    lengths = {name: draw(st.sampled_from([11, 13, 17])) for name in "LS"}
    return {
        "B": draw(st.integers(2, 3)),
        **lengths,
        "d_model": draw(st.integers(4, 10)),
        "h": h,
        "d_k": d_k,
        "d_v": d_v,
    }


@clause("shapes.any-size", paper="3.2.2", overall=True)
@given(drawn=sizes())
def test_the_table_and_the_values_hold_at_any_size(resizable, drawn):
    """At any sizes, h·d_k ≠ d_model among them, the stages have the table's shapes and the output is the oracle's."""
    require_the_tables_layout(resizable)
    s = resizable.at(**drawn)
    is_equation_1 = all(usual.is_equation_1 for usual in resizable.attentions(resizable.sizes))
    for attention in resizable.attentions(s):
        assert observed(attention) == table(s), f"The shapes are {observed(attention)}, but should be {table(s)}."
        if is_equation_1 and attention.has_papers_scores:
            x_q, x_k, x_v = attention.inputs
            expected = oracle.multi_head(x_q, x_k, x_v, attention.visible, attention.recover(), s.h)
            assert_close(attention.output, expected, "output", 1e-3)
