"""Through no door does the user's code change a file, with the kernel's help or without it."""

import logging
import runpy
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest

import attnspec
import ways_of_writing
from attnspec.cli import main
from attnspec.confinement import may_be_refusal
from attnspec.result import Options
from attnspec.workers import Limits, check_all, isolated
from commands import make_spec
from confined import (
    furnish,
    in_confinement,
    move_in,
    on_either_kernel,
    on_linux,
    state,
    with_landlock,
    without_landlock,
)
from records import GOOD

pytestmark = [on_linux, pytest.mark.filterwarnings("ignore::DeprecationWarning")]

WAYS = [name for name in vars(ways_of_writing) if name.startswith("by_")]
SEEN_BY_PYTHON = WAYS[: WAYS.index("by_c")]
REDIRECTED = WAYS[: WAYS.index("by_file_io")]
ADAPTER = """
import attnspec, model, writing
writing.try_each()

@attnspec.component(lambda s: model.Attention(s.d_model, s.h), masks=False)
def attention(module, x):
    return module(x)
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    return move_in(tmp_path, monkeypatch)


def write_model(project, top="", constructor="pass"):
    assert "super().__init__()" in GOOD
    source = GOOD.replace("super().__init__()", f"super().__init__()\n        {constructor}")
    (project / "model.py").write_text(f"{top}\n{source}")


def by_check():
    assert main(["check", "model.py"]) == 0


def by_check_of_a_folder():
    assert main(["check", "."]) == 0


def by_bind():
    assert main(["bind", "model.py"]) == 0


def by_shapes():
    assert main(["shapes", "model.py"]) == 0


def by_an_adapter():
    assert main(["check", "adapter.py"]) == 0


def by_suite():
    attnspec.suite(str(Path("model.py").absolute()))(str(Path("model.py").absolute()), "complete")


def by_the_function():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path.cwd())
        patch.setattr(sys, "dont_write_bytecode", True)
        try:
            import model

            assert attnspec.check(model.Attention).verdict == "pass"
            assert model.writing.tried
        finally:
            del sys.modules["model"], sys.modules["writing"]


def by_make_spec():
    report = Path("../../junit.xml").resolve()
    done = make_spec(Path("model.py").absolute(), "-k", "attention", f"--junitxml={report}")
    assert done.returncode == 0, done.stdout
    assert "attention.scale" in report.read_text()


DOORS = [by_check, by_check_of_a_folder, by_bind, by_shapes, by_an_adapter, by_suite, by_the_function, by_make_spec]


@pytest.mark.parametrize("way", WAYS)
def test_each_way_does_harm_when_it_is_not_confined(project, way):
    folder = furnish(project / "files" / way)
    shutil.copy(ways_of_writing.__file__, project / "writing.py")
    before = state(folder)
    runpy.run_path(str(project / "writing.py"))["try_each"]()
    assert state(folder) != before


@on_either_kernel
@pytest.mark.parametrize("door", DOORS)
def test_no_door_lets_any_way_do_harm(project, door, kernel):
    for way in WAYS if kernel is with_landlock else SEEN_BY_PYTHON:
        furnish(project / "files" / way)
    shutil.copy(ways_of_writing.__file__, project / "writing.py")
    (project / "adapter.py").write_text(ADAPTER)
    write_model(project, "import writing", "writing.try_each(); assert len(writing.tried) > 12")
    before = state(project.parent)
    kernel(door)
    assert state(project.parent) == before


def errors_of_two_tries(folders):
    errors = {}
    for folder in folders * 2:
        try:
            getattr(ways_of_writing, folder.name)(folder)
        except Exception as error:
            errors[folder.name] = may_be_refusal(error)
    return errors


def in_a_worker(action):
    [(_, outcome)] = isolated(lambda target: action(), ["."], Limits())
    return outcome


@on_either_kernel
@pytest.mark.parametrize("confine", [in_confinement, in_a_worker])
def test_pythons_writes_work_however_often_and_the_rest_are_known_for_refusals(project, confine, kernel):
    folders = [furnish(project / "files" / way) for way in SEEN_BY_PYTHON]
    errors = kernel(partial(confine, partial(errors_of_two_tries, folders)))
    assert errors.keys() & REDIRECTED == set()
    assert "by_file_io" in errors and all(errors.values())


def checked(target="model.py"):
    [(_, result)] = check_all([target], Options(), Limits())
    return result


@on_either_kernel
def test_a_log_that_is_set_up_at_top_level_costs_nothing(project, kernel):
    (project / "old.log").write_text("precious")
    top = """
import logging, os
def get_logger(folder):
    os.makedirs(folder)
    logger = logging.getLogger("model")
    logger.addHandler(logging.FileHandler(os.path.join(folder, "run.log"), mode="w"))
    logger.addHandler(logging.FileHandler(os.path.join(os.path.dirname(__file__), "old.log")))
    return logger
log = get_logger("logs")
"""
    write_model(project, top, "assert len(log.handlers) == 2; log.error(f'{d_model} wide')")
    before = state(project)
    assert kernel(checked).verdict == "pass"
    assert state(project) == before


def test_a_child_saves_into_a_folder_that_the_project_has_and_sees_none_of_its_files(project):
    furnish(project / "out")
    (project / "src").mkdir()
    saving = "subprocess.run('ls out/kept || echo 7 > out/linked/kept', shell=True, check=True)"
    write_model(project / "src", "import subprocess", f"{saving}; assert open('out/linked/kept').read() == '7\\n'")
    before = state(project)
    assert with_landlock(partial(checked, "src/model.py")).verdict == "pass"
    assert state(project) == before


def test_a_worker_leaves_alone_the_files_that_its_parent_has_open(project, monkeypatch):
    with open("notes", "w") as notes, open("session.log", "w") as log:
        monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler(log)])
        write_model(project, "import logging, os", f"logging.error('built'); os.write({notes.fileno()}, b'built')")
        assert checked().verdict == "pass"
    assert Path("notes").read_text() == Path("session.log").read_text() == ""


def test_without_landlock_a_program_is_refused_with_the_reason(project):
    with pytest.raises(PermissionError, match="starts no program"):
        without_landlock(partial(in_confinement, partial(ways_of_writing.by_a_shell, furnish(project / "files"))))
