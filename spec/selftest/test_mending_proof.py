"""Which edits the search keeps, with a stand-in for the check."""

from dataclasses import replace

import pytest

from attnspec.mending.search import Search
from attnspec.result import Component, Stretch
from records import finding, result

SOURCE = "a = x.view(n)\nb = y.view(n)\nc = z\n"


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.py").write_text(SOURCE)


def view(line, **changes):
    source = SOURCE.split("\n")[line - 1]
    return finding("view-after-transpose", line=line, source=source, traced=("model.py", line, None), **changes)


def checked(*findings, **changes):
    return result(*findings, **{"clauses": {"demo.rule": "broken", "demo.other": "passed"}, **changes})


def search(first, *later):
    """The lines that were mended, and how many checks that took. `later` is what those checks give."""
    answers = list(later)
    progress = Search(lambda _: [answers.pop(0)], lambda _: True, 60).run([first])
    return [fault.line for fault in progress.mended.values()], len(later) - len(answers)


def test_several_faults_take_one_check():
    assert search(checked(view(1), view(2)), checked()) == ([1, 2], 1)


@pytest.mark.parametrize(
    "after",
    [
        checked(view(1)),
        checked(finding("unexplained", line=3)),
        checked(finding("pre-norm")),
        checked(finding("empty-row-nan", source="a = x.reshape(n)")),
        checked(clauses={"demo.rule": "passed"}),
        checked(clauses={"demo.other": "passed"}),
        checked(components=[Component("Attention", "multi-head", False)]),
        checked(reason="timed out"),
        checked(not_run=[Stretch("f", "model.py", None, 1, 2)]),
    ],
    ids=["stays", "fault", "variant", "hazard", "clause", "own clause", "component", "stopped", "not run"],
)
def test_an_edit_without_its_proof_is_dropped(after):
    assert search(checked(view(1)), after) == ([], 1)


def test_a_waived_fault_is_not_mended_and_may_not_vanish():
    assert search(checked(view(1, waived="meant"))) == ([], 0)
    assert search(checked(view(1), view(2, waived="meant")), checked()) == ([], 1)


def test_a_fault_that_could_not_be_seen_before_does_not_count_against_an_edit():
    uncovered = finding("unexplained", line=3, clause="demo.new")
    assert search(checked(view(1)), checked(uncovered)) == ([1], 1)
    assert search(checked(view(1)), checked(finding("empty-row-nan", source="c = z"))) == ([1], 1)


def test_an_edit_that_shows_another_fault_holds_only_if_that_is_mended_too():
    assert search(checked(view(1)), checked(view(2)), checked()) == ([1, 2], 2)
    assert search(checked(view(1)), checked(view(2)), checked(view(2))) == ([], 2)


def test_a_mask_is_not_made_to_work_while_it_hides_the_wrong_keys(tmp_path):
    (tmp_path / "model.py").write_text(source := "s = s.masked_fill(mask, 1e-4)")
    fill = finding("mask-fill-near-zero", line=1, source=source, traced=("model.py", 1, None))
    for other, mended in ((finding("mask-inverted", line=1), []), (finding("scale-missing", line=1), [1])):
        assert search(checked(fill, other), checked(other)) == (mended, 1)


def test_a_file_that_has_changed_since_the_check_gets_no_edit():
    assert search(checked(replace(view(1), source="a = other.view(n)"))) == ([], 0)
