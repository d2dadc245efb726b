"""The READMEs' commands work, and their examples show what is really printed."""

import re
import shlex
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
READMES = [path.read_text("utf-8") for path in ROOT.glob("README*.md")]
COMMANDS = sorted(
    {
        command
        for text in READMES
        for command in re.findall(
            r"(?m)^(?:\$ )?attnspec ([a-z]+ \S+.*)", "\n".join(re.findall(r"(?s)```.*?```", text))
        )
    }
)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    clone = tmp_path_factory.mktemp("clone")
    for folder in ("examples", "fixtures"):
        shutil.copytree(ROOT / folder, clone / folder)

    @cache
    def run(command):
        arguments = [sys.executable, "-m", "attnspec", *shlex.split(command)]
        return subprocess.run(arguments, cwd=clone, capture_output=True, encoding="utf-8")

    return run


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_works(command, run):
    done = run(command)
    assert (done.returncode, done.stderr) == (int(command.startswith("check examples/model.py")), "")
    assert done.stdout


@pytest.mark.parametrize("text", READMES, ids=range(len(READMES)))
def test_the_failure_is_real_and_the_make_targets_exist(text, run):
    ((command, shown),) = re.findall(r"(?s)```console\n\$ attnspec (.*?)\n(.*?)```", text)
    assert run(command).stdout.startswith(shown)
    for target in re.findall(r"(?m)^make (\w+)", text):
        assert re.search(rf"(?m)^{target}:", (ROOT / "Makefile").read_text())


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.+)", re.sub(r"(?s)```.*?```", "", page.read_text("utf-8")))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*ROOT.glob("README*.md"), *ROOT.glob("docs/*.md")], ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"(?s)```.*?```|`.*?`", "", page.read_text("utf-8"))
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"
