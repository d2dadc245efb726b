"""`--each` and `--feedback`: exports as course systems make them, archives past the limits, and students kept apart."""

import csv
import io
import json
import struct
import tarfile
import unicodedata
import zipfile
import zlib

import pytest

from attnspec.cli import main
from attnspec.settings import UsageError
from attnspec.submissions import staged, staging
from commands import attnspec
from records import BAD, GOOD, write


def zipped(files):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


def tarred(name, text):
    data, entry = io.BytesIO(), tarfile.TarInfo(name)
    entry.size = len(text)
    with tarfile.open(fileobj=data, mode="w:gz") as archive:
        archive.addfile(entry, io.BytesIO(text.encode()))
    return data.getvalue()


def with_raw_name(raw, extra=b""):
    """One file in a folder whose name is these bytes, and is not marked as UTF-8."""
    info = zipfile.ZipInfo("#" * len(raw) + "/model.py")
    info.extra = extra
    return zipped({info: "", "bo/model.py": ""}).replace(b"#" * len(raw), raw)


def rows_of(source):
    """Each submission's files as its report would name them, or else why it was refused."""
    with staged(source, set()) as (submissions, _):
        return {
            each.name: each.refusal
            or sorted(path.relative_to(each.home).as_posix() for path in each.home.rglob("*") if path.is_file())
            for each in submissions
        }


@pytest.fixture
def rows(tmp_path):
    def rows(export):
        (tmp_path / "export.zip").write_bytes(export if isinstance(export, bytes) else zipped(export))
        return rows_of(tmp_path / "export.zip")

    return rows


GRADESCOPE = """---
submission_11:
  :submitters:
  - :name: Ann/Lee
    :sid: '1'
  - :name: 李明
  :created_at: !ruby/object:ActiveSupport::TimeWithZone
    utc: 2025-03-01 12:00:00.000000000 Z
"""
EXPORTS = {
    "moodle": (
        {
            "José Núñez_101_assignsubmission_file_/model.py": "",
            "José Núñez_101_assignsubmission_onlinetext_/onlinetext.html": "",
            "李明_102_assignsubmission_file/hw.zip": zipped({"hw/model.py": "", "__MACOSX/hw/._model.py": ""}),
        },
        {
            "José Núñez_101": ["José Núñez_101/model.py", "José Núñez_101/onlinetext.html"],
            "李明_102": ["李明_102/hw/model.py"],
        },
    ),
    "moodle, one student": (
        {"Ann_1_assignsubmission_file/a.py": "", "Ann_1_assignsubmission_file/b.py": ""},
        ["Ann_1"],
    ),
    "moodle, no folders": (
        {"Ann Lee_1_assignsubmission_file_my_model.py": "", "Ann Lee_1_assignsubmission_file_masks.py": ""},
        {"Ann Lee_1": ["Ann Lee_1/masks.py", "Ann Lee_1/my_model.py"]},
    ),
    "canvas": (
        {
            "leeann_4101_90001_model-1.py": "",
            "leeann_4101_90002_masks.py": "",
            "wubo_LATE_4102_90003_hw_2.tar.gz": tarred("model.py", ""),
            "kimcy_4103_text.html": "",
        },
        {
            "kimcy_4103": ["kimcy_4103/kimcy_4103_text.html"],
            "leeann_4101": ["leeann_4101/masks.py", "leeann_4101/model.py"],
            "wubo_4102": ["wubo_4102/model.py"],
        },
    ),
    "not canvas": ({"cs_224_2025_ann.py": "", "cs_224_2025_bo.py": ""}, ["cs_224_2025_ann.py", "cs_224_2025_bo.py"]),
    "blackboard": (
        {"Lab 2_alee_attempt_2025-03-01-12-00-00_model.py": "", "Lab 2_alee_attempt_2025-03-01-12-00-00.txt": ""},
        ["alee_2025-03-01-12-00-00"],
    ),
    "gradescope": (
        {
            "assignment_7_export/submission_metadata.yml": GRADESCOPE,
            "assignment_7_export/submission_11/model.py": "",
            "assignment_7_export/submission_12/model.ipynb": "",
        },
        {
            "Ann/Lee, 李明 (submission_11)": ["Ann_Lee, 李明 (submission_11)/model.py"],
            "submission_12": ["submission_12/model.ipynb"],
        },
    ),
    "macos": (
        {"hw/ann.py": "", "hw/bo.zip": zipped({"m.py": ""}), "hw/.DS_Store": "", "__MACOSX/hw/._ann.py": ""},
        {"ann.py": ["ann.py"], "bo.zip": ["bo.zip/m.py"]},
    ),
    "macos's accents": (with_raw_name(unicodedata.normalize("NFD", "Zoë").encode()), ["bo", "Zoë"]),
    "windows": ({"ann\\model.py": "", "bo\\src\\model.py": ""}, {"ann": ["ann/model.py"], "bo": ["bo/src/model.py"]}),
    "windows's accents": (with_raw_name("Jürgen".encode("cp437")), ["bo", "Jürgen"]),
    "7-zip in china": (
        with_raw_name(
            "李明".encode("gbk"),
            struct.pack("<HHBI", 0x7075, 20, 1, zlib.crc32("李明/model.py".encode("gbk"))) + "李明/model.py".encode(),
        ),
        ["bo", "李明"],
    ),
    "a file and its archive": (
        {"ann/model.py": "", "ann/old.zip": zipped({"model.py": ""}), "bo/report.pdf": ""},
        {"ann": ["ann/model.py", "ann/old.zip/model.py"], "bo": ["bo/report.pdf"]},
    ),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_each_student_has_one_row_with_the_files_as_they_were_named(rows, name):
    export, expected = EXPORTS[name]
    assert type(expected)(rows(export)) == expected


@pytest.mark.parametrize(
    ("export", "message"),
    [
        (zipped({"ann/model.py": "", "../outside.py": ""}), "leads outside"),
        (zipped({"ann\\..\\..\\outside.py": ""}), "leads outside"),
        (zipped({"/outside.py": ""}), "leads outside"),
        (zipped({"C:/outside.py": ""}), "leads outside"),
        (tarred("../outside.py", ""), "leads outside"),
        (zipped({"ann/weights.bin": bytes(3_000_000)}), "limit of 2 MB"),
        (zipped({f"{number}.py": "" for number in range(11)}), "limit of 10 files"),
        (zipped({"ann.py": GOOD})[:-30], "not a whole zip"),
        (zipped({"ann.py": ""}).replace(b"\x14\x00\x00\x00\x08", b"\x14\x00\x01\x00\x08"), "password"),
        (zipped({"a/" * 1500 + "model.py": ""}), "50 deep"),
        (zipped({"marks.csv": ""}), "holds no submission"),
    ],
    ids=range(11),
)
def test_a_bad_archive_is_refused_and_costs_a_student_only_their_own_row(rows, monkeypatch, tmp_path, export, message):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "tmp"))
    monkeypatch.setattr(staging, "EXPORT_LIMITS", (10, 2_000_000))
    monkeypatch.setattr(staging, "SUBMISSION_LIMITS", (10, 2_000_000))
    with pytest.raises(UsageError, match=message):
        rows(export)
    found = rows({"ann.zip": export, "bo.py": ""})
    assert found["bo.py"] == ["bo.py"] and (message in found["ann.zip"] or found["ann.zip"] == ["ann.zip/marks.csv"])
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["export.zip", "tmp"]


def test_archives_are_nested_three_deep_at_most(rows):
    archive = zipped({"model.py": ""})
    for _ in range(2):
        archive = zipped({"inner.zip": archive})
    found = rows({"ann.zip": archive, "bo.zip": zipped({"inner.zip": archive})})
    assert found["ann.zip"] == ["ann.zip/model.py"] and "more than 3 deep" in found["bo.zip"]


def test_a_link_to_anothers_work_is_not_followed(rows, tmp_path):
    write(tmp_path, {"class/ann/model.py": "", "class/bo/own.py": "", "class/bo/venv/pyvenv.cfg": ""})
    (tmp_path / "class/bo/model.py").symlink_to("../ann/model.py")
    (tmp_path / "class/bo/loop").symlink_to(".")
    (tmp_path / "class/knot").symlink_to("knot")
    assert rows_of(tmp_path / "class") == {"ann": ["ann/model.py"], "bo": ["bo/own.py"]}
    link = zipfile.ZipInfo("bo/model.py")
    link.external_attr = 0o120777 << 16
    assert rows({"ann/model.py": "", link: "../ann/model.py", "bo/own.py": ""})["bo"] == ["bo/own.py"]


def test_a_class_gets_marks_and_pages_that_show_no_one_else(tmp_path):
    notebook = json.dumps({"cells": [{"cell_type": "code", "source": BAD.replace("Attention", "OfZoe")}]})
    work = {
        "Annika/parts.py": GOOD.replace("Attention", "OfAnnika"),
        "Boris/model.py": "from parts import OfAnnika as Theirs\nclass Mine(Theirs): pass\n",
        "Zoë.ipynb": notebook,
        "attnref/report.txt": "",
        "Dimitri.py": GOOD.replace("):", ")"),
        "李明.py": "def attention(q, k, v):\n    raise NotImplementedError\n",
        "Eve.py": GOOD.replace("super().__init__()", "__import__('ctypes').string_at(0)"),
        "roll.txt": "",
    }
    write(tmp_path / "class", work)
    write(tmp_path, {".git/HEAD": "", "pyproject.toml": '[tool.attnspec]\nrequire = ["multi-head"]\n'})
    line = "check --each class --feedback class/pages --format csv --output class/marks.csv --jobs 1"
    done = attnspec(tmp_path, *line.split())
    assert done.returncode == 1 and done.stderr.strip().endswith("have no row: roll.txt")
    assert "Zoë.ipynb:cell 1:15  fault  scale-d-model" in done.stdout and "attnspec-" not in done.stdout
    assert "crashed at Eve.py:8" in done.stdout
    with (tmp_path / "class/marks.csv").open(encoding="utf-8-sig") as sheet:
        marks = {row["target"]: (row["verdict"], row["multi-head"], row["obstacle"]) for row in csv.DictReader(sheet)}
    assert marks.pop("Boris")[0] != "pass"
    assert marks == {
        "Annika": ("pass", "present", ""),
        "attnref": ("fail", "missing", "empty"),
        "Dimitri.py": ("incomplete", "not checked", "unparsable"),
        "Eve.py": ("incomplete", "not checked", ""),
        "Zoë.ipynb": ("fail", "present", ""),
        "李明.py": ("incomplete", "not checked", "unfinished"),
    }
    pages = {path.stem: path.read_text("utf-8") for path in (tmp_path / "class/pages").iterdir()}
    assert pages.keys() == {*marks, "Boris"} and "OfZoe" in pages["Zoë.ipynb"]
    for name in ("Zoë.ipynb", "Dimitri.py", "李明.py", "Boris"):
        assert [other for other, page in pages.items() if name in page] == [name]
    assert "Annika/" not in pages["Boris"] and str(tmp_path) not in "".join(pages.values())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--each gone", "no folder or archive"),
        ("--each class ann.py", "leave out TARGET"),
        ("--each class/ann.py", "not a whole zip"),
        ("--each class --feedback notes/class.html", "needs a folder"),
        ("--each . --feedback notes", "not an earlier report"),
    ],
)
def test_a_usage_error_comes_before_any_work(tmp_path, monkeypatch, capsys, line, message):
    write(tmp_path, {"class/ann.py": GOOD, "notes/class.html": "<p>my own notes</p>"})
    monkeypatch.chdir(tmp_path)
    assert main(["check", *line.split()]) == 2
    assert message in capsys.readouterr().err
