"""Turn a file or a notebook into one Python text, and that text's lines back into places that the user knows."""

import ast
import json
import os
import re
import sys
import textwrap
import warnings
from bisect import bisect_right
from dataclasses import dataclass, field
from importlib.util import decode_source
from pathlib import Path

from attnspec.loader.absent import LoadError

MAX_BYTES = 5_000_000
MAX_NOTEBOOK_BYTES = 200_000_000  # they carry their pictures

_MAGIC = re.compile(r"\s*([%!?]|[\w, ]+=\s*[%!]|[\w.]+\?+\s*$|(pip3?|conda|cd|ls|mkdir|cat|rm|cp|mv)\s+[^\s=(])")
_TIMED = re.compile(r"(\s*)%time\s+(.*)")
_RUN = re.compile(r"""%run\s+["']?(?:\./)?([A-Za-z_]\w*)(\.py|\.ipynb)?["']?\s*$""")
_PYTHON_CELL = re.compile(r"%%(time|capture|prun|(write)?file\b.*\.py)\b")
_DEFINITION = re.compile(r"^(?:class|def)\s+(\w+).*(?:\n(?:[ \t)].*)?$)*", re.MULTILINE)

_cells: dict[str, list[tuple[int, int]]] = {}  # for each notebook: the first line of a cell in its text, and its number
_home: list[Path] = []


@dataclass
class Source:
    path: Path
    text: str
    tree: ast.Module
    # What cells with a syntax error would have defined: the line where the cell stands, its code, and the error.
    lost: dict[str, tuple[int, str, str]] = field(default_factory=dict)

    @property
    def is_notebook(self) -> bool:
        return is_notebook(self.path)

    def where(self, line: int) -> str:
        return place(str(self.path), line)


def is_notebook(path: Path) -> bool:
    return path.suffix.lower() == ".ipynb"


def home() -> Path:
    """The user's working directory."""
    return _home[-1] if _home else Path.cwd()


def leave_home(scratch: str) -> None:
    """Change directory, while targets and reports stay relative to the present one."""
    _home.append(home())
    os.chdir(scratch)


def shown(path: Path) -> str:
    return str(path.relative_to(home()) if path.is_relative_to(home()) else path)


def cite(filename: str, line: int) -> tuple[str, int | None, int]:
    """A traceback's file and line as a report gives them: the path, the notebook cell if any, and the line."""
    cells = _cells.get(filename)
    if not cells:
        return shown(Path(filename)), None, line
    start, cell = cells[max(bisect_right(cells, line, key=lambda entry: entry[0]) - 1, 0)]
    return shown(Path(filename)), cell, line - start + 1


def place(filename: str, line: int) -> str:
    path, cell, line = cite(filename, line)
    return f"{path} cell {cell} line {line}" if cell else f"{path}:{line}"


def read(path: Path) -> Source:
    name = shown(path)
    try:
        if path.stat().st_size > (limit := MAX_NOTEBOOK_BYTES if is_notebook(path) else MAX_BYTES):
            raise LoadError(f"{name} is over the limit of {limit // 10**6} MB. Move the model to a smaller file.")
        data = path.read_bytes()
        return _notebook(path, data) if is_notebook(path) else Source(path, *_python(_decoded(name, data)))
    except OSError as error:
        raise LoadError(f"{name} cannot be read: {error.strerror}.") from error
    except SyntaxError as error:
        raise LoadError(f"{name}:{error.lineno} {_rejected(error)}.") from error
    except (ValueError, RecursionError) as error:
        raise LoadError(f"{name} is not Python source in UTF-8: {error}.") from error


def _rejected(error: SyntaxError) -> str:
    return f"has a syntax error under Python {sys.version_info.major}.{sys.version_info.minor}: {error.msg}"


def _decoded(name: str, data: bytes) -> str:
    try:
        return decode_source(data)
    except (SyntaxError, UnicodeError, LookupError) as error:
        raise LoadError(
            f"{name} is not in UTF-8, or not in the encoding that it declares, so Python cannot read it. "
            "Save it as UTF-8, or name its encoding on the first line, as in `# coding: gbk`."
        ) from error


def _python(text: str) -> tuple[str, ast.Module]:
    """Parse, taking out IPython's lines. Only a line that Python rejects is one: `% n` may continue a formula."""
    lines = text.split("\n")
    while True:
        text = "\n".join(lines)
        try:
            with warnings.catch_warnings(action="ignore"):
                return text, ast.parse(text)
        except SyntaxError as error:
            # An unmatched quote or bracket in a shell line is reported there or further down.
            above = range(min(error.lineno or 0, len(lines)) - 1, -1, -1)
            at = next((index for index in above if _MAGIC.match(lines[index])), None)
            if at is None:
                raise
            _replace_magic(lines, at)


def _replace_magic(lines: list[str], at: int) -> None:
    line = lines[at]
    if timed := _TIMED.match(line):
        lines[at] = timed[1] + timed[2]
    elif run := _RUN.match(line):
        lines[at] = f"from {run[1]} import *"
    else:
        lines[at] = line[: len(line) - len(line.lstrip())] + "pass"
        while line.endswith("\\") and (at := at + 1) < len(lines):
            line, lines[at] = lines[at], ""


def _code_cells(path: Path, data: bytes) -> list[tuple[int, str]]:
    """Numbered among all cells, in the order in which the author last ran them; those never run come first."""
    try:
        cells = [
            (int(cell.get("execution_count") or 0), number, "".join(cell["source"]))
            for number, cell in enumerate(json.loads(data)["cells"], 1)
            if cell["cell_type"] == "code"
        ]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise LoadError(
            f"{shown(path)} is not a notebook in format 4 ({type(error).__name__}: {error}). "
            "Open it in Jupyter and save it again."
        ) from error
    counts = [count for count, _, _ in cells if count]
    if len(set(counts)) == len(counts):  # a repeated count comes from another kernel, and then counts tell nothing
        cells.sort()
    return [(number, text) for _, number, text in cells]


def _notebook(path: Path, data: bytes) -> Source:
    lines: list[str] = []
    starts: list[tuple[int, int]] = []
    lost: dict[str, tuple[int, str, str]] = {}
    for number, code in _code_cells(path, data):
        code = textwrap.dedent(re.sub(r"\r\n?", "\n", code))
        if code.lstrip().startswith("%%") and not _PYTHON_CELL.match(code.lstrip()):
            continue
        starts.append((len(lines) + 1, number))
        try:
            lines += [*_python(code)[0].split("\n"), ""]
        except SyntaxError as error:
            reason = f"{shown(path)} cell {number} line {error.lineno} {_rejected(error)}"
            lost |= {match[1]: (len(lines) + 1, match[0], reason) for match in _DEFINITION.finditer(code)}
            lines.append("")
    _cells[str(path)] = starts
    return Source(path, *_python("\n".join(lines)), lost)
