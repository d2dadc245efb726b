"""`[tool.attnspec]`: reading it, waiving findings, and telling when a waiver is stale."""

import os
from pathlib import Path

import pytest

from attnspec.result import Component, Options, Result
from attnspec.settings import Settings, UsageError, Waiver, find_settings
from records import finding, result

TABLE = """[tool.attnspec]
targets = ["src/*.py:Net(8)", "some.module"]

[[tool.attnspec.waivers]]
cause = "layers-shared"
component = "Encoder"
reason = "as in ALBERT – on purpose"
"""
SCALE = Waiver("scale-d-model", "Attention", "the checkpoint needs it")
GONE = Waiver("pre-norm", "Renamed", "deep stacks")


@pytest.mark.parametrize("saved", [TABLE, "\ufeff" + TABLE.replace("\n", "\r\n")], ids=["clean", "notepad"])
def test_targets_are_found_from_any_folder_of_the_project(tmp_path, monkeypatch, saved):
    project = tmp_path / "a [copy]"
    for name in ("src/b.py", "src/a.py", "tests/pyproject.toml"):
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text("this is = not [for us")
    (project / "pyproject.toml").write_bytes(saved.encode())
    monkeypatch.chdir(project / "tests")
    found = find_settings(Path.cwd())
    assert found.targets == (*(os.path.normpath(f"../src/{name}.py") + ":Net(8)" for name in "ab"), "some.module")
    assert found.waivers == (Waiver("layers-shared", "Encoder", "as in ALBERT – on purpose"),)


def test_settings_outside_the_repository_are_not_taken(tmp_path):
    (tmp_path / "pyproject.toml").write_text(TABLE, "utf-8")
    (tmp_path / "clone/.git").mkdir(parents=True)
    assert find_settings(tmp_path / "clone") == Settings(tmp_path / "clone")


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (TABLE.replace("targets", "target").encode(), "did you mean targets"),
        (TABLE.replace("layers-shared", "layer-shared").encode(), "did you mean layers-shared"),
        (TABLE.replace("reason", "# reason").encode(), "a cause, a component and a reason"),
        (TABLE.replace("as in ALBERT – on purpose", " ").encode(), "a cause, a component and a reason"),
        (TABLE.encode() + b"strict = true", "nothing else"),
        (TABLE.replace("[[", "[").replace("]]", "]").encode(), "double brackets"),
        (TABLE.encode("utf-16"), "save it as UTF-8"),
        (b'[tool.attnspec]\ntargets = "model.py"', "list of strings"),
        (b'[tool.attnspec]\nstrict = "no"', "true or false"),
        (b"[tool.attnspec]\ntargets = [model.py]", "line 2"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(tmp_path, saved, message):
    (tmp_path / "pyproject.toml").write_bytes(saved)
    with pytest.raises(UsageError, match=f"pyproject.toml: .*{message}"):
        find_settings(tmp_path)


def test_a_waiver_covers_one_cause_in_one_component():
    waive = Settings(Path(), waivers=(SCALE,)).waive
    assert waive(result(finding())).verdict == "pass"
    assert waive(result(finding(), finding("mask-ignored"))).verdict == "fail"
    assert waive(result(finding(), finding(component="Other"))).verdict == "fail"
    assert waive(result(finding(), reason="it stopped")).verdict == "incomplete"


A, B = result(target="./a.py"), result(target="b.py")
B_UNBUILT = result(target="b.py", components=[Component("Attention", "multi-head", False, "unbuilt")])


@pytest.mark.parametrize(
    ("targets", "results", "select", "stale"),
    [
        pytest.param(("a.py", "b.py"), [A, B], (), [SCALE, GONE], id="whole project"),
        pytest.param(("a.py", "b.py"), [A, result(finding(), target="b.py")], (), [GONE], id="needed by one target"),
        pytest.param(("a.py", "b.py"), [A], (), [], id="some targets only"),
        pytest.param(("a.py", "b.py"), [A, B], ("mask",), [], id="some clauses only"),
        pytest.param(("a.py", "b.py"), [A, B_UNBUILT], (), [], id="component not checked"),
        pytest.param(("a.py", "b.py"), [A, Result("b.py", reason="it hung")], (), [], id="target not checked"),
        pytest.param((), [A], (), [SCALE], id="no listed targets"),
    ],
)
def test_a_waiver_is_stale_only_if_its_finding_could_have_shown(targets, results, select, stale):
    assert Settings(Path(), targets, (SCALE, GONE)).stale(results, Options(select=select)) == stale
