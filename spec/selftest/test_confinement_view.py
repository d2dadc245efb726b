"""Confined code sees its own changes, as if it had made them."""

import os
import random
import shutil
import sqlite3
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
import torch

from attnspec.confinement import view
from confined import furnish, in_confinement, move_in, on_either_kernel, on_linux, state

pytestmark = [on_linux, pytest.mark.filterwarnings("ignore::DeprecationWarning")]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """It is as it was after every test."""
    project = furnish(move_in(tmp_path, monkeypatch))
    before = state(project)
    yield project
    assert state(project) == before


def append(path, other):
    with path.open("a") as file:
        file.write(other.name)


def link_to_a_neighbour(path, other):
    path.symlink_to(other.name)


CHANGES = [
    *(Path.rename, Path.replace, shutil.copyfile, append, link_to_a_neighbour),
    lambda path, other: path.write_text(other.name),
    lambda path, other: path.mkdir(),
    lambda path, other: path.unlink(),
    lambda path, other: path.rmdir(),
    lambda path, other: shutil.rmtree(path),
    lambda path, other: os.truncate(path, 3),
]
NAMES = ["kept", "inner", "linked", "new"]
PATHS = NAMES + [f"{folder}/{name}" for folder in NAMES for name in NAMES]


def seen(folder):
    """By listing, and by asking for each path."""
    listed = [(os.path.relpath(top, folder), sorted(folders), sorted(files)) for top, folders, files in os.walk(folder)]
    paths = [folder / name for name in PATHS]
    return sorted(listed), [(p.is_symlink(), p.is_dir(), p.is_file() and p.read_bytes()) for p in paths]


@pytest.mark.parametrize("seed", range(8))
def test_the_view_agrees_with_a_real_folder(project, tmp_path, seed):
    real, chance = shutil.copytree(project, tmp_path / "real", symlinks=True), random.Random(seed)
    steps = []
    while len(steps) < 15:
        change, first, second = chance.choice(CHANGES), chance.choice(PATHS), chance.choice(PATHS)
        try:
            change(real / first, real / second)
        except OSError:
            continue
        steps.append((change, first, second, seen(real)))

    def replay():
        for change, first, second, expected in steps:
            change(project / first, project / second)
            assert seen(project) == expected, (change, first, second)

    in_confinement(replay)


def by_torch(path, **options):
    torch.save(torch.tensor(7), path)
    return torch.load(path, **options)


def by_jit(path):
    torch.jit.save(torch.jit.script(torch.nn.ReLU()), path)
    return torch.jit.load(path)(torch.tensor(7))


def by_safetensors(path):
    safetensors = pytest.importorskip("safetensors.torch")
    safetensors.save_file({"w": torch.tensor(7)}, path)
    return safetensors.load_file(path)["w"]


@on_either_kernel
@pytest.mark.parametrize("round_trip", [by_torch, partial(by_torch, mmap=True), by_jit, by_safetensors])
def test_a_checkpoint_is_loaded_as_it_was_saved(kernel, round_trip):
    paths = ["kept", "runs/模型.pt"]
    assert kernel(partial(in_confinement, lambda: [round_trip(path) for path in paths])) == [7, 7]


def query(*statements, name="base.db", **options):
    with closing(sqlite3.connect(name, **options)) as base:
        return [base.execute(statement).fetchall() for statement in statements][-1]


def test_a_database_is_changed_in_a_copy_and_one_too_large_for_that_is_still_read(monkeypatch):
    adding = partial(query, "insert into runs values (8)", "select * from runs")
    assert in_confinement(adding) == in_confinement(partial(adding, name="file:base.db", uri=True)) == [(7,), (8,)]
    monkeypatch.setattr(view, "MAX_COPIED", 10)
    assert in_confinement(partial(query, "select * from runs")) == [(7,)]
    with pytest.raises(sqlite3.OperationalError):
        in_confinement(adding)


def test_a_large_file_is_never_copied(monkeypatch):
    monkeypatch.setattr(view, "MAX_COPIED", 3)
    monkeypatch.setattr(view, "MAX_COPIED_TO_APPEND", 3)

    def act():
        append(Path("kept"), Path("more"))
        os.rename("inner", "moved")
        assert (Path("kept").read_text(), Path("moved/kept").read_text()) == ("more", "precious")
        with pytest.raises(OSError, match="only a copy"):
            Path("moved/kept").open("r+").close()

    in_confinement(act)


@pytest.mark.parametrize(
    ("action", "error"),
    [
        (lambda: Path("kept").open("x").close(), FileExistsError),
        (lambda: Path("inner").write_text(""), IsADirectoryError),
        (lambda: os.mkdir("kept"), FileExistsError),
        (lambda: os.remove("missing"), FileNotFoundError),
        (lambda: os.remove("inner"), IsADirectoryError),
        (lambda: os.rmdir("inner"), OSError),
        (lambda: os.utime("missing"), FileNotFoundError),
        (lambda: shutil.rmtree("linked"), OSError),
        (lambda: shutil.rmtree(""), FileNotFoundError),
        (lambda: os.rename("inner", "inner/below"), OSError),
    ],
)
def test_what_would_fail_outside_fails_inside(action, error):
    with pytest.raises(error):
        in_confinement(action)


@pytest.mark.parametrize("action", [Path.read_text, Path.rmdir])
def test_an_error_names_the_path_that_the_code_gave(action):
    with pytest.raises(FileNotFoundError, match=r": 'kept'$"):
        in_confinement(lambda: (os.remove("kept"), action(Path("kept"))))


def test_a_temporary_file_in_the_project_comes_and_goes():
    def counts():
        with tempfile.NamedTemporaryFile(dir="inner"):
            during = len(os.listdir("inner"))
        return during, len(os.listdir("inner"))

    assert in_confinement(counts) == (2, 1)


def test_a_pattern_finds_what_was_saved_and_not_what_was_deleted():
    def found():
        os.rename("inner/kept", "inner/last.pt")
        return list(Path().glob("inner/*")), list(Path().rglob("last.pt"))

    assert in_confinement(found) == ([Path("inner/last.pt")],) * 2


def test_paths_may_be_bytes():
    assert in_confinement(lambda: (os.mkdir(b"inner/new"), os.listdir(b"inner")))[1] == [b"kept", b"new"]


def test_the_temporary_folder_outlasts_being_cleared():
    in_confinement(lambda: (shutil.rmtree(tempfile.gettempdir()), os.listdir(tempfile.gettempdir())))


def test_the_skeleton_of_a_large_project_is_bounded_and_holds_the_nearest_folders(tmp_path):
    large = tmp_path / "large"
    for name in [".git", "runs", *(f"data/{number}" for number in range(2 * view.MAX_SKELETON))]:
        (large / name).mkdir(parents=True)
    (large / "vocab.txt").touch()
    twin = Path(view.View(Path(tempfile.mkdtemp())).skeleton(large))
    assert sorted(os.listdir(twin)) == ["data", "runs"]
    assert len(list(twin.rglob("*"))) < view.MAX_SKELETON
