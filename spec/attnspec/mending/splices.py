"""Replacements of spans in the text that Python ran, and the changes of whole lines that they come to."""

import ast
import io
import linecache
import re
import tokenize
from collections import Counter
from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher
from typing import NamedTuple

from attnspec.loader import cite
from attnspec.loader.ipython import parse
from attnspec.loader.syntax import binds
from attnspec.result import Change
from attnspec.subject import Span
from attnspec.trace.syntax import parsed

_IMPORTABLE = ("copy", "math", "torch")  # an edit may use these, and gets their import if the file lacks it


class Splice(NamedTuple):
    span: Span
    text: str


Edit = tuple[Splice, ...]  # all in one file


def text_between(file: str, start: tuple[int, int], end: tuple[int, int]) -> str:
    """Each end is a line and a column, as in a span."""
    lines = [line.encode() for line in linecache.getlines(file)[start[0] - 1 : end[0]]]
    lines[-1] = lines[-1][: end[1]]
    lines[0] = lines[0][start[1] :]
    return b"".join(lines).decode()


def changes_of(edit: Edit, file: str) -> list[Change]:
    """From the top of the file down. There are none if the edit would break the syntax or lose a comment."""
    before = "".join(linecache.getlines(file))
    after = _spliced(before, [*edit, *_missing_imports(edit, file)])
    if after is None or not _parses(after) or _comments(before) - _comments(after):
        return []
    old, new = before.split("\n"), after.split("\n")
    changes = []
    for kind, start, end, new_start, new_end in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        if kind != "equal":
            path, cell, line = cite(file, start + 1)
            lines = tuple(old[start:end]), tuple(new[new_start:new_end])
            changes.append(Change(path, cell, line, *lines))
    return changes


def _spliced(text: str, splices: Iterable[Splice]) -> str | None:
    """None if two of them overlap."""
    data = text.encode()
    starts = [0, 0, *(match.end() for match in re.finditer(b"\n", data))]  # of each line, by its number
    pieces, done = [], 0
    for span, new in sorted(dict.fromkeys(splices), key=lambda splice: splice.span):
        start = starts[span.line] + span.column
        if start < done:
            return None
        pieces += [data[done:start], new.encode()]
        done = starts[span.end_line] + span.end_column
    return b"".join([*pieces, data[done:]]).decode()


def _missing_imports(edit: Edit, file: str) -> Iterator[Splice]:
    """Each goes above the first import of its own kind: one of torch, or any."""
    body = parsed(file).body
    bound = {name for statement in body for name in binds(statement)}
    imports = [s for s in body if isinstance(s, ast.Import | ast.ImportFrom) and "__future__" not in ast.unparse(s)]
    for module in _IMPORTABLE:
        if imports and module not in bound and any(re.search(rf"(?<![\w.]){module}\.", text) for _, text in edit):
            line = next((s for s in imports if module in ast.unparse(s)), imports[0]).lineno
            yield Splice(Span(line, 0, line, 0), f"import {module}\n")


def _parses(text: str) -> bool:
    try:
        parse(text)
    except SyntaxError:
        return False
    return True


def _comments(text: str) -> Counter[str]:
    tokens = tokenize.generate_tokens(io.StringIO(text).readline)
    return Counter(token.string for token in tokens if token.type == tokenize.COMMENT)
