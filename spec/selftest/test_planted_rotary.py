"""Rotary positions, grouped heads and windows: correct programs pass, and each mistake is named once, on its line."""

import pytest

from planted import cases, check, miss

CASES = list(cases("rotary"))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_verdict_is_the_planted_one(case, tmp_path):
    assert not miss(case, check(case.write(tmp_path)))
