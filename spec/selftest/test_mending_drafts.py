"""A change leaves every other byte of a file or a notebook as it was."""

import json

import pytest

from attnspec.mending.drafts import Drafts, Misfit
from attnspec.result import Change


def changed(path, data, line, old, new, cell=None):
    path.write_bytes(data)
    drafts = Drafts().with_changes([Change(str(path), cell, line, old, new)])
    assert path.read_bytes() == data
    return drafts.bytes_of(str(path))


@pytest.mark.parametrize(
    ("end", "first", "encoding"),
    [("\n", "#", "utf-8"), ("\r", "#", "utf-8"), ("\r\n", "#", "utf-8-sig"), ("\r\n", "# coding: gbk", "gbk")],
)
@pytest.mark.parametrize("has_last_end", [True, False])
def test_a_file_keeps_its_encoding_and_line_ends(tmp_path, end, first, encoding, has_last_end):
    def saved(*lines):
        return (end.join([first, "if a:  # 注意\f", *lines]) + end * has_last_end).encode(encoding)

    after = changed(tmp_path / "a.py", saved("\tb = 1"), 3, ("\tb = 1",), ("\tb = 2", "\tc = 3"))
    assert after == saved("\tb = 2", "\tc = 3")


def test_each_line_keeps_its_own_end(tmp_path):
    assert changed(tmp_path / "a.py", b"a\nb\r\nc\n", 2, ("b",), ("d",)) == b"a\nd\r\nc\n"


@pytest.mark.parametrize("layout", [{"indent": 1}, {"indent": "\t", "ensure_ascii": False}, {"separators": (",", ":")}])
@pytest.mark.parametrize("stored", [lambda text: text.splitlines(True), str], ids=["lines", "one string"])
@pytest.mark.parametrize("text", ["{}", "%%time\n  é = 0\n  {}\n  c"])
def test_a_notebook_keeps_its_outputs_and_layout(tmp_path, layout, stored, text):
    def saved(code):
        outputs = [{"text": ['"source": ["b = 1"] é'], "value": 1e-7}]
        cells = [
            {"cell_type": "markdown", "source": ["b = 1"]},
            {"outputs": outputs, "cell_type": "code", "source": stored(text.format(code))},
        ]
        return json.dumps({"metadata": {"cells": []}, "cells": cells}, **layout).replace("\n", "\r\n").encode()

    line, margin = (1, "") if text == "{}" else (3, "  ")
    after = changed(tmp_path / "a.ipynb", saved("b = 1"), line, ("b = 1",), ("b = 2", "à = 3"), cell=2)
    assert after == saved(f"b = 2\n{margin}à = 3")


def test_a_line_that_is_not_as_it_was_checked_is_not_changed(tmp_path):
    with pytest.raises(Misfit):
        changed(tmp_path / "a.py", b"%time b = 1\n", 1, ("b = 1",), ("b = 2",))


def test_lines_keep_their_first_numbers(tmp_path):
    (tmp_path / "a.py").write_text("a\nb\nc\nd\n")
    file = str(tmp_path / "a.py")
    drafts = Drafts().with_changes([Change(file, None, 1, (), ("x", "y")), Change(file, None, 3, ("c",), ())])
    assert drafts.bytes_of(file) == b"x\ny\na\nb\nd\n"
    assert [drafts.original_line(file, None, line) for line in (3, 4, 5)] == [1, 2, 4]
