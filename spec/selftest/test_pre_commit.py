"""The published hook, under real pre-commit in a scratch repository."""

import os
import subprocess
import sys
from pathlib import Path

from records import BAD, GOOD, write

MANIFEST = Path(__file__).parents[2] / ".pre-commit-hooks.yaml"


def test_a_bad_commit_is_stopped_and_a_good_one_goes_through(tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")} | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PRE_COMMIT_HOME": str(tmp_path / "cache"),
        "GIT_CONFIG_GLOBAL": os.devnull,
        "GIT_CONFIG_NOSYSTEM": "1",
    }

    def run(folder, line, check=True):
        how = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8", "errors": "replace"}
        return subprocess.run(line.split(), cwd=folder, env=environment, check=check, **how)

    def commit(folder, files):
        write(folder, files)
        run(folder, "git add .")
        return run(folder, "git -c user.name=test -c user.email=test@example.invalid commit -m change", check=False)

    hooks, project = tmp_path / "hooks", tmp_path / "project"
    for folder in (hooks, project):
        run(tmp_path, f"git init {folder.name}")
    commit(hooks, {MANIFEST.name: MANIFEST.read_text()})
    revision = run(hooks, "git rev-parse HEAD").stdout.strip()
    config = f"repos:\n- repo: {hooks}\n  rev: '{revision}'\n  hooks:\n  - id: attnspec\n"
    write(project, {".pre-commit-config.yaml": config, "pyproject.toml": '[tool.attnspec]\ntargets = ["model.py"]\n'})
    run(project, "pre-commit install")

    stopped = commit(project, {"model.py": BAD})
    assert stopped.returncode == 1 and "model.py:15  fault  scale-d-model" in stopped.stdout
    accepted = commit(project, {"model.py": GOOD})
    assert accepted.returncode == 0 and "Passed" in accepted.stdout, accepted.stdout
    assert run(project, "git rev-list --count HEAD").stdout.strip() == "1"
    assert not run(project, "git status --porcelain").stdout
