"""One target's hang, crash or appetite costs only its own row, and no process is left behind."""

import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from attnspec.loader import cite, opened
from attnspec.result import Options, Result
from attnspec.workers import Limits, check_all, isolated, pool
from load_helpers import notebook, tree, write

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and POSIX signals")
HEAD = "import ctypes, os, signal, socket, subprocess, sys, threading, time, torch\n"
SLEEPER = "subprocess.Popen(['sleep', '600'], start_new_session={}).pid"


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def call(target):
    with opened(target) as program:
        return program.entries[0].f()


def run(*bodies, work=call, **limits):
    write(Path(), {f"{index}.py": f"{HEAD}def f():\n    {body}" for index, body in enumerate(bodies)})
    outcomes = dict(isolated(work, [f"{index}.py" for index in range(len(bodies))], Limits(**limits)))
    return [outcomes[index] for index in range(len(bodies))]


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("sys.exit(3)", "exited, with 3, at 0.py:3"),
        ("os._exit(0)", "exited, with status 0"),
        ("ctypes.string_at(0)", "crashed at 0.py:3: signal 11"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "signal 9"),
        ("input()", "stopped at 0.py:3: EOFError"),
        ("raise KeyboardInterrupt", "stopped at 0.py:3: KeyboardInterrupt"),
        ("return lambda: 0", "internal error in attnspec"),
        ("return (", "0.py:3 has a syntax error"),
    ],
)
def test_a_failure_is_a_reason_and_spares_the_others(body, reason):
    stopped, fine = run(body, "return 7")
    assert reason in stopped.reason
    assert "\n" not in stopped.reason
    assert fine == 7


@pytest.mark.parametrize("body", ["time.sleep(600)", "sum(range(10**15))"], ids=["asleep", "holding the GIL"])
def test_a_hang_is_stopped_and_located(body):
    [stopped] = run(body, timeout=1)
    assert "still running after 1 s at 0.py:3" in stopped.reason
    assert "--timeout" in stopped.reason


def test_a_hang_in_a_notebook_is_cited_by_cell():
    write(Path(), {"笔记.ipynb": notebook("import time", "def f():\n    time.sleep(600)")})
    [(_, stopped)] = isolated(call, ["笔记.ipynb"], Limits(timeout=1))
    assert "at 笔记.ipynb cell 3 line 2" in stopped.reason


def test_a_memory_hog_is_stopped():
    limit = psutil.Process().memory_info().rss / 2**30 + 0.3
    stopped, fine = run("kept = b'x' * 2**30; time.sleep(600)", "time.sleep(0.4); return 7", memory_gb=limit)
    assert "GB of memory" in stopped.reason
    assert fine == 7


@pytest.mark.parametrize(
    ("ending", "reason"),
    [
        ("time.sleep(600)", "timed out"),
        ("ctypes.string_at(0)", "the process crashed"),
        ("sys.exit()", "the code exited"),
    ],
)
def test_a_worker_that_is_stopped_keeps_the_results_that_it_has(monkeypatch, ending, reason):
    def check_target(target, options, on_progress):
        on_progress(Result(target, reason="Not reached: a.py, b.py."))
        on_progress(Result(target, clauses={"heads.split": "passed"}, reason="Not reached: b.py."))
        call(target)

    monkeypatch.setattr("attnspec.checker.check_target", check_target)
    tidying = "[shutil.rmtree(folder, ignore_errors=True) for folder in (os.getcwd(), tempfile.gettempdir())]"
    write(Path(), {"a.py": f"{HEAD}import shutil, tempfile\ndef f():\n    {tidying}\n    {ending}"})
    [(_, result)] = check_all(["a.py"], Options(), Limits(timeout=1 if "sleep" in ending else 60))
    assert result.clauses == {"heads.split": "passed"}
    assert result.reason.startswith(reason) and result.reason.endswith(". Not reached: b.py.")


def test_a_worker_with_no_room_for_its_result_says_so(monkeypatch):
    def check_target(target, options, on_progress, readings=None):
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
        on_progress(Result(target))
        return Result(target)

    resource = pytest.importorskip("resource")
    monkeypatch.setattr("attnspec.checker.check_target", check_target)
    [(_, result)] = check_all(["."], Options(), Limits())
    assert result.reason.startswith(f"the result could not be written in {tempfile.gettempdir()}: File too large.")


def test_results_come_as_they_finish(tmp_path):
    write(tmp_path, {"slow.py": HEAD + "def f(): time.sleep(600)", "quick.py": "def f(): return b'x' * 10**7"})
    before = psutil.Process().children()
    outcomes = isolated(call, ["slow.py", "quick.py"], Limits(jobs=2))
    assert next(outcomes) == (1, b"x" * 10**7)
    outcomes.close()
    assert psutil.Process().children() == before


def test_each_target_starts_clean():
    body = "seen = hasattr(torch, 'mark'); torch.mark = 1; return seen, torch.get_num_threads()"
    assert run(body, body, jobs=1) == [(False, 1), (False, 1)]


def test_nothing_is_printed_or_left_on_disk(tmp_path, capfd):
    body = "print('a'); os.write(1, b'b'); os.system('echo c >&2'); torch.save(1, 'x.pt'); return os.getcwd()"
    [folder] = run(body)
    assert capfd.readouterr() == ("", "")
    assert tree(tmp_path) == {"0.py"}
    assert not Path(folder).exists()


def cited(target):
    with opened(target) as program:
        return cite(program.entries[0].__file__, 1)


def test_paths_stay_relative_to_the_users_directory():
    assert run("pass", work=cited) == [("0.py", None, 1)]


def test_there_is_no_network():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = server.getsockname()
        outcomes = run(f"socket.create_connection({address})", f"socket.socket().connect({address})")
    assert all("runs offline" in stopped.reason for stopped in outcomes)


@pytest.mark.parametrize("own_session", [False, True])
def test_what_a_target_starts_ends_with_it(own_session):
    [pid] = run(f"threading.Thread(target=time.sleep, args=[600]).start(); return {SLEEPER.format(own_session)}")
    assert eventually(lambda: is_gone(pid))


def hang_with_a_child(target):
    subprocess.Popen(["sleep", "600"])
    sum(range(10**15))


def wait_for_two_hangs():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
    next(isolated(hang_with_a_child, ["a", "b"], Limits(jobs=2)))


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_the_parent(tmp_path, monkeypatch, how):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    parent = multiprocessing.get_context("fork").Process(target=wait_for_two_hangs)
    parent.start()
    started = eventually(lambda: len(psutil.Process(parent.pid).children(recursive=True)) == 4)
    descendants = psutil.Process(parent.pid).children(recursive=True)
    os.kill(parent.pid, how)
    parent.join()
    assert started
    assert len(descendants) == 4
    assert eventually(lambda: all(is_gone(process.pid) for process in descendants))


def test_where_there_is_no_fork_a_fresh_interpreter_serves(monkeypatch):
    monkeypatch.setattr(pool, "_start_method", lambda: "spawn")
    assert run("print('a'); return 7") == [7]


def test_every_target_gets_a_result_under_its_own_index(tmp_path):
    write(tmp_path, {"bad.py": "("})
    results = dict(check_all(["bad.py", "gone.py", "bad.py:Net"], Options(strict=True), Limits()))
    assert [results[index].target for index in range(3)] == ["bad.py", "gone.py", "bad.py:Net"]
    assert "no file" in results[1].reason
    assert "syntax error" in results[2].reason
    assert all(result.strict and result.verdict == "incomplete" for result in results.values())
