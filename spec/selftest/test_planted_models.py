"""Whole models and their parts: correct ones pass with their variants, and each mistake is named once, on its line."""

from collections import Counter

import pytest

from planted import PROGRAMS, cases, check, miss

CASES = list(cases("models"))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_verdict_is_the_planted_one(case, tmp_path):
    assert not miss(case, check(case.write(tmp_path)))


def test_a_variant_fails_a_strict_check():
    assert check(PROGRAMS / "models" / "tutorial.py", strict=True).verdict == "fail"


def test_each_cause_appears_in_two_programs():
    uses = {(cause, case.program) for case in cases() for cause in (*case.lines, *case.variants)}
    programs = Counter(cause for cause, _ in uses)
    assert [cause for cause, count in programs.items() if count < 2] == []
