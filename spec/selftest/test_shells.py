"""The commands in shells as they are: patterns and quotes left to us, Ctrl-C, full disks and closed pipes."""

import errno
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from attnspec.cli import check, explain, main
from attnspec.cli.quotes import unquoted
from attnspec.loader import LoadError, expand, find
from records import GOOD, result, write

ATTNSPEC = [sys.executable, "-m", "attnspec"]
posix = pytest.mark.skipif(sys.platform != "linux", reason="needs signals and /dev/full")


@pytest.fixture(autouse=True)
def in_a_class_folder(tmp_path, monkeypatch):
    write(tmp_path, dict.fromkeys(["ann/model.py", "bo/model.py", "bo/old/net.py", ".env/net.py", "m[1].py"], GOOD))
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("*/model.py", ["ann/model.py", "bo/model.py"]),
        ("*/model.py:Net([1], a='*:b')", ["ann/model.py:Net([1], a='*:b')", "bo/model.py:Net([1], a='*:b')"]),
        ("**/net.py:Net", ["bo/old/net.py:Net"]),
        ("[ab]?", ["bo"]),
        ("m[1].py:Net", ["m[1].py:Net"]),
        ("torch.nn:Transformer", ["torch.nn:Transformer"]),
        ("*.ipynb", ["*.ipynb"]),
    ],
)
def test_a_pattern_is_expanded(target, expected):
    assert [each.replace(os.sep, "/") for each in expand(target)] == expected


def test_a_pattern_may_be_absolute_or_start_at_home(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    assert expand("~/a*/*.py:Net") == expand(f"{tmp_path}/a*/*.py:Net") == [f"{tmp_path / 'ann' / 'model.py'}:Net"]


def test_where_one_target_is_wanted_a_pattern_must_match_one(tmp_path):
    assert find("a*/model.py:Net(2)") == (tmp_path / "ann" / "model.py", "Net", "2")
    with pytest.raises(LoadError, match=r"matches 2 .*ann.model\.py.* Name one"):
        find("*/model.py")
    with pytest.raises(LoadError, match=r"nothing matches the pattern \*\.ipynb"):
        find("*.ipynb:Net")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (["'m.py:Net(8)'"], ["m.py:Net(8)"]),
        (["'m.py:Net(8,", "h=2)'", "'b.py'", "--strict"], ["m.py:Net(8, h=2)", "b.py", "--strict"]),
        (["--output='my", "report.txt'"], ["--output=my report.txt"]),
        (["m.py:Net(act='relu')", "ann's.py"], ["m.py:Net(act='relu')", "ann's.py"]),
        (["'open", "b.py"], ["'open", "b.py"]),
        (["'"], ["'"]),
        (["'kept'"], ["'kept'"]),
    ],
)
def test_the_quotes_that_cmd_exe_keeps_are_taken_off(tmp_path, typed, meant):
    (tmp_path / "'kept'").mkdir()
    assert unquoted(typed) == meant


def test_check_takes_patterns_in_quotes(monkeypatch, capsys):
    monkeypatch.setattr(check, "check_all", lambda targets, *_: enumerate(result(target=each) for each in targets))
    assert main(["check", "'*/model.py:Net(8,", "2)'", "--format", "'csv'"]) == 0
    rows = capsys.readouterr().out.replace(os.sep, "/").splitlines()[1:]
    assert [row.split('"')[1] for row in rows] == ["ann/model.py:Net(8, 2)", "bo/model.py:Net(8, 2)"]


@posix
@pytest.mark.parametrize("line", ["--help", "explain", "check gone.py --format json", "vectors verify . gone.json"])
@pytest.mark.parametrize("trouble", ["full", "pipe", "closed"])
def test_output_that_cannot_be_written_gives_one_line(line, trouble):
    reader, writer = os.pipe()
    os.close(reader)
    redirection = {"full": ">/dev/full", "pipe": "", "closed": ">&-"}[trouble]
    command = ["sh", "-c", f'"$@" {redirection}', "sh", *ATTNSPEC, *line.split()]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    [said] = done.stderr.splitlines()
    assert done.returncode == 2 and "standard output" in said


@posix
def test_with_nowhere_to_say_so_the_status_is_still_no_fault():
    with open("/dev/full", "w") as full:
        assert subprocess.run([*ATTNSPEC, "explain"], stdout=full, stderr=full).returncode == 2


@pytest.mark.parametrize(
    ("error", "status", "said"),
    [
        (OSError(errno.ENOSPC, "No space left", "/scratch"), 2, "attnspec: error: /scratch: No space left\n"),
        (KeyboardInterrupt(), 130, "attnspec: interrupted\n"),
        (ZeroDivisionError("ours"), 2, "ZeroDivisionError: ours\n"),
    ],
)
def test_whatever_stops_a_command_is_not_taken_for_a_fault(monkeypatch, capsys, error, status, said):
    def run(arguments):
        raise error

    monkeypatch.setattr(explain, "run", run)
    assert main(["explain"]) == status
    assert capsys.readouterr().err.endswith(said)


@posix
def test_ctrl_c_gives_one_line_and_leaves_no_worker_or_scratch_folder(tmp_path):
    write(tmp_path, {"slow.py": GOOD.replace("super().__init__()", "while True: pass"), "scratch/mine": ""})
    code = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); import attnspec.__main__"
    command = [sys.executable, "-c", code, "check", "slow.py"]
    environment = os.environ | {"TMPDIR": str(tmp_path / "scratch")}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as parent:
        while not (workers := psutil.Process(parent.pid).children()):
            assert parent.poll() is None
            time.sleep(0.05)
        time.sleep(0.3)
        for _ in range(3):
            with suppress(ProcessLookupError):
                parent.send_signal(signal.SIGINT)
            time.sleep(0.002)
        assert parent.stderr.read() == "attnspec: interrupted\n"
    assert parent.returncode == 130
    assert not any(worker.is_running() for worker in workers)
    assert os.listdir(tmp_path / "scratch") == ["mine"]
