"""Small projects on disk, for the tests of loading."""

import json
from contextlib import contextmanager
from textwrap import dedent

from attnspec.loader import opened

HEAD = "import math, torch; from torch import nn\n"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(dedent(text), encoding="utf-8")


def tree(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*")}


@contextmanager
def loaded(folder, code, files=None):
    write(folder, {"model.py": HEAD + dedent(code), **(files or {})})
    with opened(str(folder / "model.py")) as program:
        assert not program.broken
        yield program.entries[0]


def notebook(*cells):
    """A cell is its code, or its code and execution count. Cell 1 is a title."""
    pairs = [cell if isinstance(cell, tuple) else (cell, None) for cell in cells]
    code = [{"cell_type": "code", "source": text.splitlines(True), "execution_count": count} for text, count in pairs]
    return json.dumps({"nbformat": 4, "cells": [{"cell_type": "markdown", "source": "# Title"}, *code]}, indent=1)
