"""A fault in a layer stands only if the paper's step in its place moves the output."""

from itertools import permutations

import pytest

from test_kinds_of_code import assert_passes, rewritten

SEQUENTIAL = """x = self.first(x + self.drop(self.attention(x, x, mask)))
        return self.second(x + self.drop(self.ffn(x)))"""
TERMS = ("x", "self.attention(h, h, mask)", "self.ffn(self.second(x))")


def faults(edits, folder, only):
    result = rewritten({"program": "translator", "only": only, "edits": edits}, folder)
    return [finding for finding in result.findings if finding.level == "fault"]


@pytest.mark.parametrize("terms", list(permutations(TERMS)))
def test_the_order_of_a_parallel_layers_sum_does_not_matter(terms, tmp_path):
    edit = [SEQUENTIAL, f"h = self.first(x)\n        return {' + '.join(terms)}"]
    result = rewritten({"program": "translator", "only": "EncoderLayer", "edits": [edit]}, tmp_path)
    assert_passes(result, {"EncoderLayer"})
    assert "parallel-sublayers" in {finding.cause for finding in result.findings}


def test_a_fault_says_how_far_the_papers_step_moves_the_output(tmp_path):
    (finding,) = faults([["self.second(x + ", "self.second("]], tmp_path, "EncoderLayer")
    assert finding.cause == "residual-missing"
    assert finding.witness.moved > 0.1
    assert f"moves by {finding.witness.moved:.2g} of its size" in finding.message


def test_a_step_that_moves_nothing_is_no_fault(tmp_path):
    """The norm takes off again what is added to every feature of the sum."""
    assert faults([["self.second(x + ", "self.second(3 + x + "]], tmp_path, "EncoderLayer") == []
