"""`attnspec check` around the checking itself: arguments, settings, output and exit status."""

import json
import os
import subprocess
import sys

import pytest

from attnspec.cli import check, main
from attnspec.result import Options, Result
from attnspec.workers import Limits
from records import BAD, GOOD, finding, result, waiver, write

FINDINGS = {"good.py": [], "bad.py": ["scale-d-model"], "variant.py": ["pre-norm"], "hazard.py": ["empty-row-nan"]}


@pytest.fixture
def calls(monkeypatch, tmp_path):
    """Stands in for the workers, which finish last to first, and notes what they were asked."""
    asked = []

    def check_all(targets, options, limits):
        asked.append((list(targets), options, limits))
        for index, target in reversed(list(enumerate(targets))):
            if target in FINDINGS:
                yield index, result(*map(finding, FINDINGS[target]), target=target, strict=options.strict)
            else:
                yield index, Result(target)

    monkeypatch.setattr(check, "check_all", check_all)
    monkeypatch.chdir(tmp_path)
    return asked


def status(line):
    try:
        return main(["check", *line.split()])
    except SystemExit as stop:
        return stop.code


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("good.py variant.py hazard.py", 0),
        ("bad.py", 1),
        ("variant.py --strict", 1),
        ("hazard.py --strict", 1),
        ("empty.py", 2),
        ("good.py empty.py", 2),
        ("empty.py bad.py", 1),
    ],
)
def test_exit_status(calls, line, expected):
    assert status(line) == expected


def test_json_alone_goes_to_standard_output_in_the_order_typed(calls, capsys):
    status("bad.py good.py bad.py --format json")
    targets = json.loads(capsys.readouterr().out)["targets"]
    assert [(t["target"], t["verdict"]) for t in targets] == [
        ("bad.py", "fail"),
        ("good.py", "pass"),
        ("bad.py", "fail"),
    ]


def test_the_flags_reach_the_workers(calls):
    status("good.py --select loss,search.beam --select cache --dtype float16 --device cuda:1")
    status("good.py --timeout 2.5 --memory 1 --jobs 3")
    assert calls == [
        (["good.py"], Options(False, ("loss", "search.beam", "cache"), "float16", "cuda:1"), Limits()),
        (["good.py"], Options(), Limits(2.5, 1, 3)),
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "give a TARGET"),
        ("good.py --select search.baem", "did you mean search.beam"),
        ("good.py --select gateway.offline", "only under `make spec`"),
        ("good.py --jobs 0", "not a positive"),
        ("good.py --timeout nan", "not a positive"),
        ("good.py --memory much", "not a positive"),
        ("--output good.py bad.py", "would overwrite"),
        ("good.py --output missing/report.txt", "existing folder"),
    ],
)
def test_a_usage_error_comes_before_any_work(calls, capsys, line, message):
    assert status(line) == 2
    out, err = capsys.readouterr()
    assert message in err and not out and not calls


def test_required_parts_come_from_the_settings_unless_the_flag_names_others(calls, tmp_path):
    write(tmp_path, {"pyproject.toml": '[tool.attnspec]\nrequire = ["model"]\n'})
    status("good.py --by-hand")
    status("good.py --require norm,layer --require stack")
    asked = [(options.require, options.by_hand) for _, options, _ in calls]
    assert asked == [(("model",), True), (("norm", "layer", "stack"), False)]


def test_with_an_output_file_the_text_is_still_printed(calls, capsys, tmp_path):
    assert status("bad.py --format json --output report.json") == 1
    assert json.loads((tmp_path / "report.json").read_bytes())["targets"][0]["verdict"] == "fail"
    assert "model.py:23  fault  scale-d-model" in capsys.readouterr().out


def test_a_bare_check_follows_the_settings(calls, capsys, tmp_path):
    table = '[tool.attnspec]\ntargets = ["bad.py"]\nstrict = true\n'
    write(tmp_path, {"pyproject.toml": table + waiver("scale-d-model") + waiver("mask-ignored")})
    assert status("") == 0
    out = capsys.readouterr().out
    assert "waived: scale-d-model (Attention): old weights" in out
    assert "stale: the waiver of mask-ignored" in out and out.count("stale") == 1
    assert status("variant.py") == 1


def run_listing_imports(*arguments, **how):
    code = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr)); import attnspec.__main__"
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, **how)
    return done, set(done.stderr.decode().split())


@pytest.mark.parametrize("line", ["--help", "check --help", "explain", "explain attention.scale"])
def test_help_and_explain_import_nothing_heavy(line):
    done, modules = run_listing_imports(*line.split())
    assert done.returncode == 0 and "attnspec.cli" in modules
    assert not modules & {"torch", "pytest", "rich", "jinja2"}
    assert "numpy" not in modules or line.startswith("explain")  # a cause stands with the code that recognises it


def test_a_class_is_checked_through_an_ascii_pipe(tmp_path):
    own_waiver = waiver("scale-d-model")
    write(tmp_path, {"a/model.py": GOOD, "b/model.py": BAD, "b/pyproject.toml": own_waiver, "c/model.py": "def ("})
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    done, modules = run_listing_imports("check", *(f"{name}/model.py" for name in "abc"), cwd=tmp_path, env=environment)
    out = done.stdout.decode("ascii").replace(os.sep, "/")
    assert done.returncode == 1 and not modules & {"rich", "jinja2"}
    assert "b/model.py:15  fault  scale-d-model" in out and "sqrt d_model" in out
    assert out.splitlines()[-1] == "3 targets: 1 pass, 1 fail, 1 incomplete"
