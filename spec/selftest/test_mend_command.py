"""`--fix` and `--diff` as a user runs them."""

import json
import stat

import pytest

from attnspec.cli import main
from attnspec.cli.mend import _write
from attnspec.mending.drafts import Drafts
from attnspec.mending.targets import groups, is_users_own
from attnspec.report import Run, render
from attnspec.result import Change
from commands import ROOT, attnspec, results, run
from equal_programs import adapter_for, compute_the_same
from planted import PROGRAMS, cases
from planted_scripts import source_of
from records import BAD, GOOD, finding, result, waiver, write


def test_three_faults_are_mended_and_the_model_computes_what_it_did(tmp_path):
    case = next(case for case in cases("models") if case.plant == "pe-exponent+causal-sees-future+norm-shared")
    path = case.write(tmp_path)
    done = attnspec(tmp_path, "check", path.name, "--fix", "--format", "json")
    report = results(done)[path.name]
    assert (done.returncode, report["verdict"]) == (0, "pass")
    assert sorted(fault["cause"] for fault in report["mended"]) == case.faults
    assert any("Checkpoints" in note for note in report["notes"])
    original = (PROGRAMS / "models" / "tutorial.py").read_text("utf-8")
    assert compute_the_same(original, adapter_for(original), [path.read_text("utf-8"), case.source]) == [True, False]


def test_the_output_of_diff_is_a_patch_and_nothing_is_written(tmp_path):
    write(tmp_path, {"my model.py": BAD})
    done = attnspec(tmp_path, "check", "my model.py", "--diff")
    assert done.returncode == 1 and (tmp_path / "my model.py").read_text() == BAD
    assert "  edit: my model.py:15\n    - scores = q @ k.transpose(-2, -1) / math.sqrt(d_model)\n    + " in done.stdout
    write(tmp_path, {"patch": done.stdout})
    assert run(tmp_path, "git", "apply", "patch").returncode == 0
    assert (tmp_path / "my model.py").read_text() == GOOD


def test_only_unwaived_faults_are_written_and_links_and_permissions_stay(tmp_path):
    def notebook(text):
        return json.dumps({"cells": [{"cell_type": "code", "source": text.splitlines(True), "outputs": [1]}]}, indent=1)

    waived = BAD.replace("class Attention", "class Waived")
    settings = waiver("scale-d-model").replace('"Attention"', '"Waived"')
    files = {"real/a.py": BAD, "good.py": GOOD, "waived.py": waived, "b.ipynb": notebook(BAD)}
    write(tmp_path, {**files, "pyproject.toml": settings})
    (tmp_path / "real/a.py").chmod(0o750)
    (tmp_path / "link.py").symlink_to("real/a.py")
    done = attnspec(tmp_path, "check", "link.py", "real/a.py", "good.py", "waived.py", "b.ipynb", "--fix")
    assert done.returncode == 0, done.stdout
    after = {name: (tmp_path / name).read_text() for name in files}
    assert after == files | {"real/a.py": GOOD, "b.ipynb": notebook(GOOD)}
    assert (tmp_path / "link.py").is_symlink() and stat.S_IMODE((tmp_path / "real/a.py").stat().st_mode) == 0o750


def test_run_mends_a_script_and_a_module_that_it_imports(tmp_path):
    plants = {"gold = ids[1:]": "gold = ids[:-1]", "    model.zero_grad()\n": ""}
    write(tmp_path, {"train.py": "import learn\n", "learn.py": source_of("by_hand", plants)})
    done = attnspec(tmp_path, "run", "--fix", "train.py")
    assert done.returncode == 0, done.stdout
    assert (tmp_path / "learn.py").read_text() == source_of("by_hand", {})


@pytest.mark.parametrize(("meanwhile", "said"), [("write_text", "has changed meanwhile"), ("chmod", "read-only")])
def test_no_file_is_written_unless_all_can_be(tmp_path, meanwhile, said):
    write(tmp_path, {"a.py": "a\n", "b.py": "a\n"})
    drafts = Drafts().with_changes([Change(str(tmp_path / name), None, 1, ("a",), ("b",)) for name in ("a.py", "b.py")])
    getattr(tmp_path / "b.py", meanwhile)("a\nc\n" if meanwhile == "write_text" else 0o444)
    assert said in _write(drafts)
    assert [(tmp_path / name).read_text()[0] for name in ("a.py", "b.py")] == ["a", "a"]


def test_only_the_users_own_files_may_be_edited(tmp_path, monkeypatch):
    write(tmp_path, {"here/model.py": "", "here/.git/HEAD": "", "there/model.py": ""})
    monkeypatch.chdir(tmp_path / "here")
    assert is_users_own("model.py", ["model.py"]) and is_users_own("../there/model.py", ["../there/model.py"])
    assert not is_users_own("../there/model.py", ["model.py"])
    assert not is_users_own(".venv/lib/site-packages/model.py", ["model.py"])
    monkeypatch.chdir(ROOT)
    assert not is_users_own("impl/attnref/model.py", ["attnref"])


def test_targets_that_share_a_faulty_file_are_mended_together():
    shared, own = finding(file="shared.py"), finding(file="own.py")
    assert groups([result(shared), result(), result(own), result(finding("pre-norm", file="shared.py"))]) == [
        [0, 3],
        [2],
    ]


@pytest.mark.parametrize(("format", "shown"), [("text", "+ y < 2"), ("html", "+ y &lt; 2"), ("json", '"y < 2"')])
def test_each_report_shows_the_edit(format, shown):
    fault = finding(edit=[Change("model.py", None, 23, ("y < 1",), ("y < 2",))], traced=("/hidden.py", 1, None))
    for each in (result(fault), result(mended=[fault])):
        assert shown in (report := render(Run([each]), format)) and "hidden.py" not in report


@pytest.mark.parametrize("flags", [["--watch"], ["--feedback", "pages"]])
def test_flags_that_do_not_go_with_it(flags, capsys):
    assert main(["check", "model.py", "--fix", *flags]) == 2
    assert "--fix and --diff do not go with" in capsys.readouterr().err
