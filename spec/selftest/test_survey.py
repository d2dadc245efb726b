"""bench/survey.py, on a tiny folder of checkouts."""

import csv
import json
import re
import sys

import pytest

from commands import ROOT, run

COMMIT = "1" * 40
LIST = f"""\
name\tcommit\tpath\tkind\tfaults
a/right\t{COMMIT}\tthe model.py\tpaper\tnone
b/wrong\t{COMMIT}\tthe model.py\thomework\tffn-no-activation pe-base
c/mislabelled\t{COMMIT}\tthe model.py\tpaper\tnone
d/empty\t{COMMIT}\tthe model.py\tpaper\tnone
e/absent\t{COMMIT}\tthe model.py\tpaper\tnone
"""
RIGHT = """\
from torch import nn


class FeedForward(nn.Module):
    def __init__(self, d_model, d_ff):
        super().__init__()
        self.first, self.second = nn.Linear(d_model, d_ff), nn.Linear(d_ff, d_model)

    def forward(self, x):
        return self.second(self.first(x).relu())
"""
WRONG = RIGHT.replace(".relu()", "")


def survey(folder, *arguments):
    return run(folder, sys.executable, ROOT / "bench" / "survey.py", "checkouts", "--list", "list.tsv", *arguments)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("survey")
    (folder / "list.tsv").write_text(LIST)
    for name, source in {"a+right": RIGHT, "b+wrong": WRONG, "c+mislabelled": WRONG, "d+empty": ""}.items():
        git = folder / "checkouts" / name / ".git"
        git.mkdir(parents=True)
        (git.parent / "the model.py").write_text(source)
    for name, commit in {"a+right": COMMIT, "b+wrong": "2" * 40}.items():
        run(folder / "checkouts" / name, "git", "init")
        (folder / "checkouts" / name / ".git" / "HEAD").write_text(commit + "\n")
    return folder


@pytest.fixture(scope="module")
def printed(folder):
    done = survey(folder, "--save", "saved.json")
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_it_says_which_checkouts_are_missing_or_at_another_commit(printed):
    assert "Missing: e/absent" in printed
    assert "At another commit: b/wrong" in printed
    assert "Commit unknown: 2 of 4" in printed


def test_it_gives_the_rates_and_the_repositories_behind_them(printed):
    assert printed[-6:] == [
        "Wholly checked: 3 of 4 (75%)",
        "  d/empty",
        "Repositories with a fault that the label does not have: 1 of 4 (25%)",
        "  c/mislabelled: ffn-no-activation",
        "Labelled faults missed: 1 of 2 (50%)",
        "  b/wrong (fail): pe-base",
    ]


def test_it_gives_the_differences_from_saved_results(folder, printed):
    results = json.loads((folder / "saved.json").read_text())
    results["a/right"]["components"][0].update(checked=False, reason="it could not be built")
    results["a/right"]["verdict"] = "incomplete"
    results["b/wrong"]["findings"][0]["line"] = 3
    del results["d/empty"]
    (folder / "earlier.json").write_text(json.dumps(results))
    done = survey(folder, "--load", "saved.json", "--against", "earlier.json")
    assert done.stdout.splitlines()[-7:] == [
        "Not in the saved results: d/empty",
        "Repositories that differ: 2 of 3 (67%)",
        "  a/right: incomplete -> pass",
        "    - not checked, FeedForward: it could not be built",
        "  b/wrong: fail",
        "    - fault ffn-no-activation, the model.py:3",
        "    + fault ffn-no-activation, the model.py:10",
    ]


def test_it_filters_by_name(folder, printed):
    done = survey(folder, "--load", "saved.json", "--only", "RIGHT", "--only", "d+empty")
    assert "Wholly checked: 1 of 2 (50%)" in done.stdout
    assert "Missing" not in done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--only", "absent"], "none of the listed targets"),
        (["--against", "nowhere.json"], "nowhere.json"),
        (["--against", "list.tsv"], "list.tsv holds no saved results"),
        (["--timeout", "-1"], "gave no report"),  # attnspec is handed the limit, and refuses it
        (["--attnspec", "nowhere"], "nowhere"),
        (["--attnspec", sys.executable], "gave no report"),
    ],
)
def test_a_survey_that_cannot_be_made_says_why(folder, arguments, message):
    done = survey(folder, *arguments)
    assert done.returncode != 0
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_the_list_gives_whole_commits_and_causes_from_the_docs():
    causes = set(re.findall(r"^### (\S+)", (ROOT / "docs" / "causes.md").read_text(encoding="utf-8"), re.MULTILINE))
    rows = list(csv.DictReader((ROOT / "bench" / "repositories.tsv").read_text().splitlines(), delimiter="\t"))
    assert len({row["name"] for row in rows}) == len(rows) >= 100
    for row in rows:
        assert re.fullmatch("[0-9a-f]{40}", row["commit"]), row
        assert row["faults"] == "none" or set(row["faults"].split()) <= causes, row
