"""`--output` replaces an earlier report, and nothing else."""

import errno
import os
import sys
from pathlib import Path

import pytest

from attnspec.cli import check, main
from attnspec.report import FORMATS
from attnspec.result import Result
from records import GOOD, finding, result, waiver, write

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs links, modes and devices")
KEPT = {
    "model.py": GOOD,
    "pkg/__init__.py": "",
    "train": GOOD,
    "pyproject.toml": waiver("mask-ignored"),
    "best.pt": "PK\x03\x04\0",
    "config.json": '{"schema": 1, "width": 8}',
    "data.csv": "target,source\nhallo,hello\n",
    "pom.xml": '<?xml version="1.0" encoding="utf-8"?>\n<testsuites name="pytest"/>',
    "index.html": "<!DOCTYPE html>\n<title>attnspec and me</title>",
    "notes.txt": "2 targets: 1 pass, 1 fail, 0 incomplete\nAsk Bo about the second.\n",
}


@pytest.fixture(autouse=True)
def checked(monkeypatch, tmp_path):
    """Stands in for the workers, and lists the targets that they were given."""
    seen = []

    def check_all(targets, options, limits):
        seen.extend(targets)
        known = {"good.py": result(target="good.py"), "坏.py": result(finding(), target="坏.py")}
        return enumerate(known.get(target) or Result(target, reason="it is gone") for target in targets)

    monkeypatch.setattr(check, "check_all", check_all)
    monkeypatch.chdir(tmp_path)
    write(tmp_path, KEPT)
    return seen


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def run(targets, output, format="text"):
    return main(["check", *targets.split(), "--output", output, "--format", format])


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("earlier", ["good.py", "坏.py", "gone.py", "good.py 坏.py gone.py"])
def test_an_earlier_report_of_any_format_is_replaced(format, earlier):
    run(earlier, "report.txt", format)
    assert run("坏.py good.py", "report.txt", "csv") == 1
    assert Path("report.txt").read_text("utf-8-sig").splitlines()[2].startswith("good.py,pass")


@pytest.mark.parametrize("earlier", ["", "1 component, 9 clauses: 0 faults, 0 variants, 0 hazards, 0 not checked\r\n"])
def test_so_is_an_empty_file_or_the_text_of_an_earlier_release(earlier):
    Path("report").write_bytes(earlier.encode())
    assert run("坏.py", "report") == 1
    assert "scale-d-model" in Path("report").read_text("utf-8")


@pytest.mark.parametrize("name", [*KEPT, "new.py", "new.ipynb", "pkg/pyproject.toml"])
@pytest.mark.parametrize("link", [None, pytest.param(os.symlink, marks=posix)])
def test_any_other_file_is_refused_before_the_work(checked, capsys, name, link):
    if link:
        link(name, "report.txt")
    before = contents()
    assert run("good.py", "report.txt" if link else name) == 2
    assert "would overwrite" in capsys.readouterr().err
    assert contents() == before and not checked


@posix
def test_a_report_behind_a_link_keeps_its_link_and_its_mode():
    run("good.py", "real.txt")
    os.chmod("real.txt", 0o640)
    os.symlink("real.txt", "latest.txt")
    assert run("坏.py", "latest.txt") == 1
    assert Path("latest.txt").is_symlink() and "scale-d-model" in Path("real.txt").read_text("utf-8")
    assert os.stat("real.txt").st_mode & 0o777 == 0o640


@posix
def test_a_pipe_is_written_to():
    reader, writer = os.pipe()
    assert run("good.py", f"/dev/fd/{writer}", "csv") == 0
    assert os.read(reader, 14) == b"target,verdict"
    os.close(reader), os.close(writer)


def test_a_failed_write_leaves_the_earlier_report_and_still_prints_the_text(monkeypatch, capsys):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    run("good.py", "report.txt")
    before = contents()
    monkeypatch.setattr(os, "fsync", full)
    assert run("坏.py", "report.txt") == 2
    out, err = capsys.readouterr()
    assert contents() == before and "scale-d-model" in out
    assert err == "attnspec check: error: cannot write report.txt: No space left on device\n"
