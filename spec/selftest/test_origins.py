"""A step of a run knows its exact expression, and where the numbers that it uses were computed."""

import ast
import linecache
import runpy

import pytest
import torch

from attnspec.subject import Place
from attnspec.trace.origins import Formula, origin, triangle_behind
from attnspec.trace.syntax import written_at
from attnspec.trace.tape import Tape

PROGRAM = """\
import math, torch
LOW, THETA = -1e-9, 500
class Inner(torch.nn.Module):
    def __init__(self, heat):
        super().__init__()
        self.heat = heat
    def forward(self, x):
        return x / self.heat
class Model(torch.nn.Module):
    def __init__(self, d=4, base=10000):
        super().__init__()
        self.d, self.factor, self.inner = d, 1 / math.sqrt(d), Inner(heat=d**0.25)
        self.root = torch.tensor([d]).sqrt()
        {built}
    def forward(self, x):
        {body}
        return y
"""


@pytest.fixture
def traced(tmp_path):
    def run(body, built="pass"):
        path = tmp_path / "model.py"
        path.write_text(PROGRAM.format(body=body, built=built), "utf-8")
        linecache.checkcache()
        model, x, tape = runpy.run_path(str(path))["Model"](), torch.ones(4, 4), Tape("test").start(None)
        tape.add_input("x", x)
        with tape:
            y = model(x)
        return tape.node(y)

    return run


def text(place):
    return ast.unparse(written_at(place).node)


def test_a_step_and_a_call_span_their_own_expressions(traced):
    node = traced("é = 1; y = self.inner(x.exp()) + (x\n            .tanh())")
    divided, squashed = node.parents
    line = linecache.getline(node.place.file, node.place.line).encode()
    span = divided.parents[0].place.span
    assert line[span.column : span.end_column] == b"x.exp()"
    assert [text(divided.call.made_at), text(squashed.place)] == ["self.inner(x.exp())", "x.tanh()"]


def test_places_on_one_line_are_equal(traced):
    node = traced("y = x.exp().tanh()")
    assert node.place.span != node.parents[0].place.span
    assert {node.place, node.parents[0].place} == {Place("Model", node.place.file, node.place.line)}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = x * self.factor", "1 / math.sqrt(d)"),
        ("y = x.mul(other=self.factor)", "1 / math.sqrt(d)"),
        ("y = x / math.sqrt(self.d)", "x / math.sqrt(self.d)"),
        ("y = x / self.d", "x / self.d"),
        ("y = x / self.root.to(x.device)", "torch.tensor([d]).sqrt()"),
        ("y = self.inner(x)", "d ** 0.25"),
        ("a = x.size(1) ** 0.3; b = 7.0; c = a; y = x * b * c", "x.size(1) ** 0.3"),
        ("y = x.masked_fill(x > 0, LOW)", "-1e-09"),
        ("y = x.clone(); y[x > 0] = LOW", "-1e-09"),
    ],
)
def test_a_number_is_followed_to_the_expression_that_computed_it(traced, body, expected):
    assert text(origin(traced(body))) == expected


@pytest.mark.parametrize("made", ["torch.ones(4, 4).tril()", "torch.arange(4) <= torch.arange(4)[:, None]"])
def test_a_triangle_is_found_where_it_was_built(traced, made):
    node = traced("y = x * self.seen", f"seen = {made}; self.register_buffer('seen', seen)")
    assert text(triangle_behind(node.place)) == made


@pytest.mark.parametrize(
    ("rates", "base"),
    [
        ("1000.0 ** (-steps / d)", "1000.0"),
        ("torch.exp(steps * -math.log(10000.0) / d)", "10000.0"),
        ("torch.pow(0.0001, steps / d)", "0.0001"),
        ("THETA ** (-steps / d)", "500"),
        ("base ** (-steps / d)", "base"),
    ],
)
def test_the_base_of_a_table_is_told_from_its_length(traced, rates, base):
    built = f"steps = torch.arange(d); self.table = torch.sin(torch.arange(10000)[:, None] * {rates})"
    formula = Formula(traced("y = x + self.table[:4]", built).place, None, [])
    assert (text(formula.exponent), text(formula.base)) == (rates, base)
