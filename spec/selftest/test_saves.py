"""`attnspec check --watch`, through a pipe."""

import os
import signal
import subprocess
import sys
import threading

import pytest

from records import BAD, GOOD, waiver, write


@pytest.fixture
def watcher(tmp_path):
    """Gives a function that waits for the next verdict, and returns all that was printed up to it."""
    neighbour = {"model.py": GOOD.replace("import math", "from helpers import math"), "helpers.py": "import math\n"}
    write(tmp_path, {"requirements.txt": "", **neighbour})
    command = [
        sys.executable,
        "-m",
        "attnspec",
        "check",
        "model.py",
        "--watch",
        "--format=json",
        "--output=report.json",
    ]
    how = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"}
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | {"PYTHONUTF8": "1"}, **how) as process:
        deadline = threading.Timer(240, process.kill)
        deadline.start()

        def printed():
            lines = []
            for line in process.stdout:
                if line.startswith("Watching "):
                    return "".join(lines)
                lines.append(line)
            pytest.fail(f"it ended after: {lines}")

        try:
            yield printed
            process.send_signal(signal.SIGINT)
            assert (process.stdout.read().strip(), process.wait()) == ("attnspec: interrupted", 130)
        finally:
            deadline.cancel()
            process.kill()


def test_each_save_of_a_file_that_was_read_gives_a_fresh_verdict(watcher, tmp_path):
    def after_saving(name, text):
        """As editors do that write a new file, and give it the old one's name."""
        (tmp_path / "draft.tmp").write_text(text)
        (tmp_path / "draft.tmp").replace(tmp_path / name)
        printed = watcher()
        assert printed.startswith(f"\nChanged: {name}\n")
        return printed

    assert "\npass: " in watcher()
    (tmp_path / "notes.txt").write_text("no check reads this")
    assert "scale-wrong" in after_saving("helpers.py", "class math:\n    sqrt = staticmethod(lambda x: 3.3)\n")
    assert "model.py:1 " in after_saving("model.py", "def (")
    spoils = GOOD.replace("super().__init__()", "super().__init__(); math.sqrt = float")
    assert "\nfail: " in after_saving("model.py", spoils)
    assert "\npass: " in after_saving("model.py", GOOD), "a check must not see what the one before it did"
    assert "model.py:15  fault  scale-d-model" in after_saving("model.py", BAD)
    assert "error: " in after_saving("pyproject.toml", "[tool.attnspec]\nstrict = \n")
    assert "waived: scale-d-model" in after_saving("pyproject.toml", waiver("scale-d-model"))
