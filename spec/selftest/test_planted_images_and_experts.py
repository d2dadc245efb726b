"""Models of images and frames, and mixtures of experts: correct ones pass, and each mistake is named on its line."""

import pytest

from planted import cases, check, miss


@pytest.mark.parametrize("case", [*cases("images"), *cases("experts")], ids=str)
def test_the_verdict_is_the_planted_one(case, tmp_path):
    assert not miss(case, check(case.write(tmp_path)))
