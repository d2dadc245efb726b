"""Run a command in a process of its own, as a user would."""

import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).parents[2]


def run(folder, *command, **variables):
    """With none of this pytest run's settings, and with bytecode on, as it is for users."""
    ours = ("PYTEST_", "PYTHON", "MAKE", "SUBJECT")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    environment |= {"PYTHONUTF8": "1", **variables}
    return subprocess.run(list(map(str, command)), cwd=folder, env=environment, capture_output=True, encoding="utf-8")


def attnspec(folder, *arguments):
    return run(folder, sys.executable, "-m", "attnspec", *arguments)


def results(done):
    """The targets of a JSON report, by name."""
    assert done.stdout, done.stderr
    return {result["target"]: result for result in json.loads(done.stdout)["targets"]}


def causes(result, level):
    return sorted({finding["cause"] for finding in result["findings"] if finding["level"] == level})


def make_spec(subject, *flags):
    """The recipe of `make spec`, with more flags for pytest, and without the set-up."""
    recipe = run(ROOT, "make", "--dry-run", "--old-file=.venv/spec.stamp", "spec", f"BIN={Path(sys.executable).parent}")
    assert recipe.returncode == 0, recipe.stderr
    return run(ROOT, "sh", "-c", f'{recipe.stdout.strip()} "$@"', "sh", *flags, SUBJECT=str(subject))


def failures(junit):
    """The text of each failed test in a JUnit file, by name."""
    cases = ElementTree.parse(junit).iter("testcase")
    return {case.get("name"): failure.text for case in cases for failure in case.iter("failure")}
