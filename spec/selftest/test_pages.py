"""The catalogue of causes, and the pages that are generated from it and from the clauses."""

import re
from pathlib import Path

import pytest

from attnspec.causes import causes
from attnspec.pages import PAGES
from attnspec.report.words import LEVELS
from attnspec.rules import catalogue

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("name", PAGES)
def test_the_page_is_current(name):
    assert (DOCS / name).read_text("utf-8") == PAGES[name](), "run `make docs`"


def test_the_pages_hold_every_clause_and_cause():
    assert sorted(re.findall(r"(?m)^\| `(.+?)`", PAGES["rules.md"]())) == sorted(catalogue())
    assert sorted(re.findall(r"(?m)^### (.+)", PAGES["causes.md"]())) == sorted(causes())


def test_every_cause_has_a_level_a_remedy_and_two_pieces_of_code():
    for cause in causes().values():
        assert cause.level in LEVELS and cause.summary.endswith(".") and cause.help.endswith("."), cause.name
        if cause.name != "unexplained":
            assert cause.wrong and cause.right and cause.wrong != cause.right, cause.name
