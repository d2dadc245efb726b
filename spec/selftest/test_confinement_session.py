"""`attnspec.check` confines the code that it checks, and nothing else of the Python that it runs in."""

import atexit
import builtins
import copy
import gc
import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from logging.handlers import RotatingFileHandler
from pathlib import Path
from types import ModuleType

import pytest
import torch

import attnspec
from attnspec.confinement import ConfinedThread, kernel, may_be_refusal
from confined import furnish, in_confinement, move_in, on_either_kernel, on_linux, state, with_landlock
from records import GOOD

pytestmark = on_linux


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    return furnish(move_in(tmp_path, monkeypatch))


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    """Define an attention, whose constructor has one more line, and give its module."""

    def define(line, more=""):
        module, file = ModuleType("notebook"), tmp_path / "notebook.py"
        source = GOOD.replace("super().__init__()", f"super().__init__()\n        {line}")
        file.write_text(f"import atexit, logging, os, signal, threading, torch, weakref\n{source}\n{more}")
        module.__file__ = str(file)
        monkeypatch.setitem(sys.modules, "notebook", module)
        exec(compile(file.read_text(), file, "exec"), vars(module))
        return module

    return define


@on_either_kernel
def test_other_threads_go_on_as_before(project, notebook, capsys, kernel):
    def bystander():
        Path("mine").write_text(Path("kept").read_text())
        torch.save(1, "mine.pt")
        print("still here")
        return os.system("touch childs"), os.getcwd()

    module = notebook("open('kept', 'w').close(); print('built'); results or results.append(ask())")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()  # its thread is there before the check
        module.results, module.ask = [], lambda: pool.submit(bystander).result()
        assert kernel(partial(attnspec.check, module.Attention)).verdict == "pass"
    assert module.results == [(0, str(project))]
    assert Path("mine").read_text() == "precious" and Path("mine.pt").exists() and Path("childs").exists()
    assert capsys.readouterr().out == "still here\n"


def test_the_session_is_afterwards_as_it_was(tmp_path, notebook):
    def session():
        functions = [builtins.open, os.stat, atexit.register, logging.Handler.handle, module.remove]
        return list(map(id, functions)), dict(os.environ), os.getcwd(), gc.isenabled(), os.listdir(tmp_path / "tmp")

    module = notebook("remove('kept'); os.environ['CACHE'] = gettempdir()", "from os import remove")
    exec("from tempfile import gettempdir", vars(module))
    before = session()
    assert attnspec.check(module.Attention).verdict == "pass"
    assert session() == before
    Path("kept").write_text("mine")
    assert os.system("grep -q mine kept && chmod 400 kept") == 0 and Path("kept").stat().st_mode & 0o777 == 0o400


@pytest.mark.parametrize("may_unshare", [True, False])
def test_the_codes_chdir_is_not_the_sessions(project, monkeypatch, may_unshare):
    if not may_unshare:
        monkeypatch.setattr(kernel, "detach_working_directory", lambda: False)
    assert in_confinement(lambda: (os.chdir("inner"), os.listdir())[1]) == ["kept"]
    assert Path.cwd() == project


def test_a_function_that_is_kept_from_the_confinement_acts_as_the_original():
    stat = in_confinement(lambda: os.stat)
    holder = type("Holder", (), {"stat": stat})()
    assert stat is not os.stat and stat in os.supports_fd and holder.stat("kept").st_size == len("precious")
    assert pickle.loads(pickle.dumps(stat)) is copy.deepcopy(stat) is os.stat


def test_the_sessions_logs_get_nothing_from_the_check_and_go_on_afterwards(notebook, monkeypatch):
    handlers = [logging.FileHandler("session.log", "w"), RotatingFileHandler("rotating.log", maxBytes=9, backupCount=1)]
    monkeypatch.setattr(logging.root, "handlers", handlers[:])
    level = logging.root.level
    line = "logging.error('built'); logging.basicConfig(filename='kept', level=1, force=True); logging.info('again')"
    assert attnspec.check(notebook(line).Attention).verdict == "pass"
    assert (logging.root.handlers, logging.root.level) == (handlers, level)
    logging.error("after")
    for handler in handlers:
        handler.close()
    assert [Path(name).read_text() for name in ("session.log", "rotating.log", "kept")] == [
        *["after\n"] * 2,
        "precious",
    ]


def test_a_log_that_the_code_opens_late_is_not_opened_by_the_session():
    with ConfinedThread() as thread:
        handler = thread.run(partial(logging.FileHandler, "kept", "w", delay=True))
        handler.handle(logging.makeLogRecord({}))
    assert Path("kept").read_text() == "precious"


def test_nothing_of_the_codes_runs_later(project, notebook):
    line = "self.cycle = [self]; atexit.register(save); weakref.finalize(self, save); signal.signal(15, save)"
    saving = "def save(*_):\n    saves.append(1)\n    torch.save(1, 'kept')\nAttention.__del__ = save\nsaves = []"
    module = notebook(line, saving)
    attnspec.check(notebook("weakref.finalize(self, int)").Attention)  # Python's own callbacks are in place
    sys.modules["notebook"] = module
    before = state(project), atexit._ncallbacks(), signal.getsignal(15)
    assert attnspec.check(module.Attention).verdict == "pass"
    saves = len(module.saves)
    del module.Attention.__init__
    gc.collect()
    assert len(module.saves) == saves > 0
    assert (state(project), atexit._ncallbacks(), signal.getsignal(15)) == before


def test_a_program_that_the_code_starts_has_a_temporary_folder():
    assert with_landlock(partial(in_confinement, partial(subprocess.call, "mktemp"))) == 0


def test_nothing_is_compiled_until_the_check_is_over(notebook):
    more = "graphs = []\ncompiled = torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)"
    more += "\n@compiled\ndef wave(x): return x.sin()"
    module = notebook("wave(torch.ones(2)); assert torch.compile(len) is len", more)
    assert attnspec.check(module.Attention).verdict == "pass" and not module.graphs
    module.wave(torch.ones(2))
    assert module.graphs


def test_the_code_finds_what_its_module_keeps_for_the_thread(notebook):
    module = notebook("assert settings.ready", "settings = threading.local()\nsettings.ready = True")
    assert attnspec.check(module.Attention).verdict == "pass"


@on_either_kernel
def test_a_thread_that_outlives_the_check_stays_confined(project, kernel):
    def start():
        pool = ThreadPoolExecutor(1)
        pool.submit(int).result()
        return pool

    before, stat = state(project), os.stat
    with kernel(partial(in_confinement, start)) as pool:
        attempts = [partial(torch.save, 1, "kept"), partial(os.remove, "kept"), partial(open, "kept", "w")]
        assert all(may_be_refusal(pool.submit(attempt).exception()) for attempt in attempts)
        assert state(project) == before
        Path("mine").touch()
    assert (project / "mine").exists()
    deadline = time.monotonic() + 10
    while os.stat is not stat and time.monotonic() < deadline:
        time.sleep(0.01)
    assert os.stat is stat


@pytest.fixture
def press_ctrl_c():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
    yield partial(signal.pthread_kill, threading.main_thread().ident, signal.SIGINT)
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_stops_the_check(project, notebook, press_ctrl_c):
    more = "def spin():\n    press()\n    while True: pass\nAttention.__del__ = lambda self: torch.save(1, 'kept')"
    module = notebook("spin()", more)
    module.press = press_ctrl_c
    before = state(project), threading.active_count(), sys.stdout, id(os.stat)
    with pytest.raises(KeyboardInterrupt):
        attnspec.check(module.Attention)
    gc.collect()
    assert (state(project), threading.active_count(), sys.stdout, id(os.stat)) == before


def test_a_second_ctrl_c_leaves_behind_code_that_will_not_stop(press_ctrl_c):
    released, threads = threading.Event(), []

    def stubborn():
        threads.append(threading.current_thread())
        try:
            press_ctrl_c()
            while True:
                pass
        except KeyboardInterrupt:
            time.sleep(0.1)
            press_ctrl_c()
            released.wait()
            Path("kept").write_text("lost")

    with pytest.raises(KeyboardInterrupt):
        in_confinement(stubborn)
    released.set()
    threads[0].join()
    assert Path("kept").read_text() == "precious"
