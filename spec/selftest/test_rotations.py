"""Rotary functions that stand alone in a file, and the design that `attnspec shapes` measures."""

import pytest

from attnspec.checker import inventory_of
from attnspec.cli.shapes import measured
from planted import PROGRAMS, check

FORMULA = """import torch


def apply_rope(x):
    length, width = x.size(1), x.size(-1)
    angles = torch.arange(length)[:, None, None] * 10000 ** (-torch.arange(0, width, 2) / width)
    a, b = x.chunk(2, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], -1)
"""
TAKES_TABLES = """import torch


def rotate_half(x):
    a, b = x.chunk(2, -1)
    return torch.cat([-b, a], -1)


def apply_rotary(q, k, cos, sin):
    return q * cos + rotate_half(q) * sin, k * cos + rotate_half(k) * sin
"""
WITH_ITS_TABLES = f"""{TAKES_TABLES}

def rotary_tables(length, head_dim):
    angles = torch.outer(torch.arange(length), 10000 ** -(torch.arange(0, head_dim, 2) / head_dim))
    angles = angles.repeat(1, 2)
    return angles.cos(), angles.sin()
"""
MODULE = """import torch


class RoPE(torch.nn.Module):
    def __init__(self, d_k, max_len):
        super().__init__()
        rates = 10000 ** -(torch.arange(0, d_k, 2) / d_k)
        self.register_buffer("phases", torch.exp(1j * torch.arange(max_len)[:, None] * rates))

    def forward(self, x, positions):
        pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * self.phases[positions]).flatten(-2)
"""


def checked(source, folder):
    (folder / "rope.py").write_text(source, "utf-8")
    return check(folder / "rope.py")


@pytest.mark.parametrize(
    ("source", "old", "new", "fault"),
    [
        (FORMULA, "cos() - b", "cos() + b", ("rope-sign", 8)),
        (TAKES_TABLES, "[-b", "[b", ("rope-sign", 6)),
        (WITH_ITS_TABLES, "repeat(1, 2)", "repeat_interleave(2, -1)", ("rope-pairs", 15)),
        (MODULE, "** -(", "** (", ("rope-frequencies-grow", 7)),
    ],
    ids=["formula", "takes tables", "with its tables", "module"],
)
def test_a_rotary_function_is_a_part(source, old, new, fault, tmp_path):
    right = checked(source, tmp_path)
    assert (right.verdict, [component.kind for component in right.components]) == ("pass", ["rotary positions"])
    assert all(clause.startswith("rotary.") for clause in right.clauses)
    assert [(f.cause, f.line) for f in checked(source.replace(old, new), tmp_path).findings] == [fault]


def test_a_function_is_not_accused_with_a_table_that_was_guessed(tmp_path):
    result = checked(TAKES_TABLES.replace("[-b, a]", "[-a.flip(-1), b]"), tmp_path)
    assert (result.verdict, result.findings) == ("incomplete", [])


def test_an_adapter_offers_a_rotation(tmp_path):
    (tmp_path / "rope.py").write_text(FORMULA, "utf-8")
    adapter = (
        f"import attnspec\nrope = attnspec.load({str(tmp_path / 'rope.py')!r})\n"
        "@attnspec.rotation(lambda s: rope.apply_rope)\ndef check(module, q, k):\n    return module(q), module(k)\n"
    )
    (tmp_path / "adapter.py").write_text(adapter, "utf-8")
    assert [finding.cause for finding in check(tmp_path / "adapter.py").findings] == ["rope-axis"]


@pytest.mark.parametrize(
    ("program", "edit", "says"),
    [
        ("complex_pairs", ("", ""), ["base 500,000; pairs of neighbours; 6 of 6", "order 0 0 1 1", "2 × (self-att"]),
        ("halves_normed", ("= positions[", "= 0.25 * positions["), ["halves", "divided by 4", "0 1 0 1", "qk-norm"]),
        ("partial_flex", ("", ""), ["base 1,000; pairs of neighbours; 4 of 6", "itself and 2 before"]),
        ("neighbours_window", ("", ""), ["base 10,000", "itself and 127 before"]),
        ("neighbours_window", ("window=128", "window=512"), ["with window=3, a position sees itself and 2 before"]),
        ("latent", ("cos - second", "cos + second"), ["no sound rotation"]),
    ],
)
def test_the_design_is_measured(program, edit, says, tmp_path):
    (tmp_path / "model.py").write_text(
        (PROGRAMS / "rotary" / f"{program}.py").read_text("utf-8").replace(*edit), "utf-8"
    )
    with inventory_of(str(tmp_path / "model.py")) as inventory:
        (design,) = measured(list(inventory.offers()))
    assert [words for words in says if words not in design] == [], design
