"""`suite()` in a user's own pytest run."""

import os
import subprocess
import sys
from xml.etree import ElementTree

from records import BAD, GOOD, waiver, write


def run_pytest(folder, *flags):
    """Each case's outcome by name, and the output."""
    command = [sys.executable, "-m", "pytest", "-v", "--strict-markers", "--junitxml", "out.xml", *flags]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, encoding="utf-8", errors="replace")
    cases = ElementTree.parse(folder / "out.xml").iter("testcase")
    outcomes = {
        case.get("name").partition("@")[0]: next((child.get("type") or child.tag for child in case), "passed")
        for case in cases
    }
    return outcomes, done.stdout


def failed(outcomes):
    return {name for name, outcome in outcomes.items() if outcome in ("failure", "error")}


def test_two_lines_give_a_test_for_each_clause_and_honour_the_waivers(tmp_path):
    tests = """from attnspec import suite
test_model = suite("model.py")
test_missing = suite("missing.py", select="attention")

def test_the_model_ran_elsewhere():
    import sys
    assert not {"torch", "model"} & set(sys.modules)
"""
    settings = waiver("scale-d-model") + waiver("mask-ignored")
    write(tmp_path, {"model.py": BAD, "tests/test_it.py": tests, "pyproject.toml": settings})
    outcomes, output = run_pytest(tmp_path, "-p", "no:xdist")
    assert failed(outcomes) == {"test_missing[complete]"}, output
    assert outcomes["test_model[attention.scale]"] == "pytest.xfail"
    assert outcomes["test_model[complete]"] == "passed"
    assert outcomes["test_model[search.beam]"] == "pytest.skip"
    assert "test_missing[search.beam]" not in outcomes
    assert "StaleWaiver: the waiver of mask-ignored" in output and "no file or folder named missing.py" in output


def test_a_class_spreads_over_two_workers(tmp_path):
    tests = 'from attnspec import suite\ntest_class = suite("*/model.py")\n'
    write(tmp_path, {"a/model.py": GOOD, "b/model.py": BAD, "test_it.py": tests})
    outcomes, output = run_pytest(tmp_path, "-n", "2", "--dist", "loadgroup")
    assert failed(outcomes) == {"test_class[b/model.py-attention.scale]"}, output
    assert outcomes["test_class[a/model.py-attention.scale]"] == "passed"
    assert "model.py:15  fault  scale-d-model" in output
    lines = [line for line in output.splitlines() if line.startswith("[gw")]
    workers = [{line.split()[0] for line in lines if f"[{name}/model.py" in line} for name in "ab"]
    assert sorted(map(sorted, workers)) == [["[gw0]"], ["[gw1]"]]
