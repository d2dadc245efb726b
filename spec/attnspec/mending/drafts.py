"""The user's files with changes made to them, in memory. Every byte outside the changed lines stays."""

import difflib
import io
import json
import os
import re
import tokenize
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from attnspec.loader.sources import is_notebook
from attnspec.result import Change

_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_BETWEEN_VALUES = re.compile(r"[\s,:]*")


class Misfit(Exception):
    """A change cannot be made without disturbing something else."""


@dataclass(frozen=True)
class Drafts:
    """Files go by their real paths, so that two links to one file are one draft."""

    originals: dict[str, bytes] = field(default_factory=dict)  # as first read; all later drafts share this
    edited: dict[str, bytes] = field(default_factory=dict)
    history: tuple[Change, ...] = ()  # in the order in which they were made

    def bytes_of(self, file: str) -> bytes:
        path = os.path.realpath(file)
        if path not in self.originals:
            self.originals[path] = Path(path).read_bytes()
        return self.edited.get(path, self.originals[path])

    def with_changes(self, changes: Sequence[Change]) -> "Drafts":
        """They are made from the bottom up, so that none moves the lines of another. Raises Misfit."""
        drafts = self
        for change in sorted(set(changes), key=lambda change: (change.line, len(change.old)), reverse=True):
            edit = _notebook_with if is_notebook(Path(change.file)) else _file_with
            edited = drafts.edited | {os.path.realpath(change.file): edit(drafts.bytes_of(change.file), change)}
            drafts = Drafts(self.originals, edited, (*drafts.history, change))
        return drafts

    def original_line(self, file: str, cell: int | None, line: int) -> int:
        """The number that a line had before any change. A new line gets that of the one in whose place it stands."""
        for change in reversed(self.history):
            if change.cell == cell and os.path.realpath(change.file) == os.path.realpath(file):
                if line >= change.line + len(change.new):
                    line += len(change.old) - len(change.new)
                elif line >= change.line:
                    line = min(line, change.line + max(len(change.old) - 1, 0))
        return line

    def as_first_numbered(self, change: Change) -> Change:
        return replace(change, line=self.original_line(change.file, change.cell, change.line))

    def patch(self) -> bytes:
        """A unified diff, for `git apply` or `patch -p1` in the working directory."""
        lines: list[bytes] = []
        for path, edited in sorted(self.edited.items()):
            name = os.fsencode(Path(os.path.relpath(path)).as_posix()) + (b"\t" if " " in path else b"")
            old, new = (io.BytesIO(data).readlines() for data in (self.originals[path], edited))
            lines += difflib.diff_bytes(difflib.unified_diff, old, new, b"a/" + name, b"b/" + name)
        return b"".join(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines)


def _file_with(data: bytes, change: Change) -> bytes:
    encoding = tokenize.detect_encoding(io.BytesIO(data).readline)[0]
    text = data.decode(encoding)
    if text.encode(encoding) != data:
        raise Misfit
    return "".join(_lines_with(_LINE.findall(text), change)).encode(encoding)


def _lines_with(lines: list[str], change: Change) -> list[str]:
    """New lines end as the one in whose place they stand. A cell may be indented as a whole, and they are then too."""
    start, end = change.line - 1, change.line - 1 + len(change.old)
    filled = [line for line in lines if line.strip() and not line.startswith("%%")]
    margin = min((line[: len(line) - len(line.lstrip(" \t"))] for line in filled), key=len, default="")
    if [line.rstrip("\r\n").removeprefix(margin) for line in lines[start:end]] != list(change.old):
        raise Misfit  # as where a magic was read as plain Python
    ends = [line[len(line.rstrip("\r\n")) :] for line in [*lines[start : start + 1], *lines]]
    line_end = next(filter(None, ends), "\n")
    lacks_last_end = not ends[-1]
    ended = [*lines[:-1], lines[-1] + line_end] if lacks_last_end else lines
    edited = [*ended[:start], *(margin + line + line_end for line in change.new), *ended[end:]]
    return [*edited[:-1], edited[-1].rstrip("\r\n")] if lacks_last_end else edited


def _notebook_with(data: bytes, change: Change) -> bytes:
    """Only the changed strings of the cell's source are written anew, so outputs and layout stay as they are."""
    encoding = json.detect_encoding(data)
    text = data.decode(encoding)
    cells = _member(text, text.index("{"), "cells")
    cell = list(_values(text, cells.start))[(change.cell or 0) - 1]
    source = _member(text, cell.start, "source")
    lines = _lines_with(_LINE.findall("".join(json.loads(text[source]))), change)
    escapes = text.isascii()
    if text[source.start] == '"':
        written = json.dumps("".join(lines), ensure_ascii=escapes)
    else:
        items = list(_values(text, source.start))
        opening, closing = text[source.start : items[0].start], text[items[-1].stop : source.stop]
        separator = text[items[0].stop : items[1].start] if len(items) > 1 else f",{opening[1:]}"
        as_it_was = {json.loads(text[item]): text[item] for item in items}
        strings = (as_it_was.get(line) or json.dumps(line, ensure_ascii=escapes) for line in lines)
        written = opening + separator.join(strings) + closing
    if text.encode(encoding) != data:
        raise Misfit
    return (text[: source.start] + written + text[source.stop :]).encode(encoding)


def _values(text: str, opening: int) -> Iterator[slice]:
    """Where each element of a JSON array is written, or each key and value of an object."""
    at, decoder = opening + 1, json.JSONDecoder()
    while (gap := _BETWEEN_VALUES.match(text, at)) and text[gap.end()] not in "]}":
        at = decoder.raw_decode(text, gap.end())[1]
        yield slice(gap.end(), at)


def _member(text: str, opening: int, key: str) -> slice:
    values = list(_values(text, opening))
    return {json.loads(text[name]): value for name, value in zip(values[::2], values[1::2], strict=True)}[key]
