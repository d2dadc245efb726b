"""Installed from a wheel or a git URL, it works from an empty folder. Only the dependencies come from this venv."""

import shutil
import sys
import sysconfig
from zipfile import ZipFile

import pytest

from commands import ROOT, causes, results, run

SOURCES = ("spec/attnspec/", "impl/attnref/", "fixtures/attnspec_fixtures/")
OFFLINE = ("--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir")


def succeed(folder, *command):
    done = run(folder, *command)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def files():
    listed = succeed(ROOT, "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0")
    return [name for name in listed if (ROOT / name).is_file()]


@pytest.fixture(scope="module")
def repository(files, tmp_path_factory):
    """The working tree, committed to a repository of its own."""
    folder = tmp_path_factory.mktemp("repository")
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for step in ("init", "add .", "commit --no-verify -m test"):
        succeed(folder, *git, *step.split())
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    """Built by way of the source distribution, which must therefore be whole too."""
    folder = tmp_path_factory.mktemp("dist")
    succeed(folder, sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, repository)
    [built] = folder.glob("*.whl")
    return built


def test_the_wheel_holds_the_three_packages_with_their_data_and_nothing_else(wheel, files):
    with ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert held == {name.partition("/")[2] for name in files if name.startswith(SOURCES)}
    for ending in (".html", ".css", ".toml", ".ambr", ".schema.json", "pytest.ini", "py.typed"):
        assert any(name.endswith(ending) for name in held), ending


@pytest.fixture(scope="module", params=["wheel", "git"])
def scripts(request, repository, tmp_path_factory):
    """The `bin` of a new venv. A path in a .pth file has its own .pth files ignored, the editable install's too."""
    home = tmp_path_factory.mktemp("venv")
    succeed(home, sys.executable, "-m", "venv", "--without-pip", home)
    [packages] = home.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"), "utf-8")
    python = home / "bin" / "python"
    assert "No module named 'attnspec'" in run(home, python, "-c", "import attnspec").stderr
    source = request.getfixturevalue("wheel") if request.param == "wheel" else f"git+{repository.as_uri()}"
    succeed(home, python, "-m", "pip", "install", "--ignore-installed", *OFFLINE, source)
    return python.parent


def test_both_checks_of_torchs_transformer_work_from_an_empty_folder(scripts, tmp_path):
    targets = ("torch.nn:Transformer", "torch.nn:Transformer(norm_first=True)")
    done = run(tmp_path, scripts / "attnspec", "check", "--format", "json", *targets)
    post, pre = map(results(done).get, targets)
    assert post["verdict"] == "pass" and "final-norm" in causes(post, "variant")
    assert pre["verdict"] == "pass" and "pre-norm" in causes(pre, "variant"), pre["components"]
    assert done.returncode == 0 and not list(tmp_path.iterdir())


def test_the_data_files_are_found(scripts, tmp_path):
    assert "scale-d-model" in succeed(tmp_path, scripts / "attnspec", "explain", "attention.scale")
    succeed(tmp_path, scripts / "attnspec", "vectors", "export", "vectors")
    assert {"results.schema.json", "gateway.json"} <= {path.name for path in (tmp_path / "vectors").iterdir()}
    page = run(tmp_path, scripts / "attnspec", "check", "--format", "html", "absent.py").stdout
    assert "<style>" in page and "absent.py" in page
