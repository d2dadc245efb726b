"""Files that hold attention alone: correct ones pass, and each planted mistake is named once, on its line."""

import pytest

from planted import cases, check, miss

CASES = list(cases("attention"))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_verdict_is_the_planted_one(case, tmp_path):
    assert not miss(case, check(case.write(tmp_path)))


def test_each_fault_is_planted_in_four_programs():
    programs = {}
    for case in CASES:
        for cause in case.faults:
            programs.setdefault(cause, set()).add(case.program)
    assert [cause for cause in programs if len(programs[cause]) < 4] == []
