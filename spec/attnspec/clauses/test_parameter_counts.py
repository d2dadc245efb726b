"""Table 3: how many parameters each model has."""

import tomllib
from importlib.resources import files

import pytest
import torch

from attnspec.rules import clause

TABLE = tomllib.loads((files("attnspec_fixtures") / "table_3.toml").read_text("utf-8"))
ROWS = TABLE["rows"]


@clause("parameters.table-3", paper="6.2 Table 3")
@pytest.mark.parametrize("vocab_size", [37000, 40960])
def test_every_row_has_its_count(library, vocab_size):
    """Each model of Table 3 has the parameters of one tied matrix, biased attention, and no final norm or bias."""
    for name, row in ROWS.items():
        with torch.device("meta"):  # shapes without storage
            model = library.transformer(vocab_size=vocab_size, **TABLE["sizes"] | row["sizes"])
        count = sum(parameter.numel() for parameter in model.parameters())
        assert count == row[str(vocab_size)], f"Row {name} has {count:,}, but should have {row[str(vocab_size)]:,}."


@clause("parameters.printed", paper="6.2 Table 3")
def test_the_printed_counts_need_a_vocabulary_of_40960():
    """A vocabulary of 40960 gives every printed count but the big model's; the paper's "about 37000" gives none."""

    def reproduced(vocab_size):
        return {name for name, row in ROWS.items() if round(row[vocab_size] / 1e6) == row["printed"]}

    assert reproduced("40960") == ROWS.keys() - {"big"}
    assert reproduced("37000") == set()
