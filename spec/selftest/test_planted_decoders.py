"""Caches and decoding loops: correct ones are found and pass, and each mistake is named once, on its line."""

import pytest

from planted import cases, check, miss

CASES = {str(case): case for case in cases("decoders")}


@pytest.mark.parametrize("name", CASES)
def test_the_verdict_is_the_planted_one(name, tmp_path):
    case = CASES[name]
    result = check(case.write(tmp_path))
    assert not miss(case, result)
    if not case.plant:
        assert result.clauses["cache.steps"] == "passed"
        assert ("decoding.whole-pass" in result.clauses) == ("def generate" in case.source)
        assert result.not_covered == []
