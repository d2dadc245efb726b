"""Turn a file or a notebook into one Python text, and that text's lines back into places that the user knows."""

import ast
import os
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib.util import decode_source
from pathlib import Path

from attnspec.loader.errors import LoadError, Unparsable
from attnspec.loader.ipython import as_python, parse, rejected, with_runs_as_imports
from attnspec.loader.notebooks import Losses, Script, losses, scripts_in

MAX_BYTES = 5_000_000
MAX_NOTEBOOK_BYTES = 200_000_000  # they carry their pictures

_cells: dict[str, tuple[Path, list[tuple[int, int]]]] = {}  # for each text made of cells: its notebook, and `starts`
_home: list[Path] = []
_drafts: dict[str, bytes] = {}


@dataclass
class Source:
    """The `part.py` that `a/n.ipynb` writes has the path `a/n.ipynb/part.py`, and stands for `a/part.py`."""

    path: Path
    text: str
    tree: ast.Module
    lost: Losses = field(default_factory=Losses)
    written: dict[Path, "Source"] = field(default_factory=dict)  # by its notebook, under the paths that they stand for
    stands_for: Path | None = None

    @property
    def is_notebook(self) -> bool:
        return is_notebook(self.path)

    def where(self, line: int) -> str:
        return place(str(self.path), line)


def is_notebook(path: Path) -> bool:
    return path.suffix.lower() == ".ipynb"


def writer_of(path: Path) -> Path | None:
    """The notebook, if this is the path of a file that one writes."""
    return next((above for above in path.parents if is_notebook(above) and above.is_file()), None)


def home() -> Path:
    """The user's working directory. Typed paths start there and reports are relative to it; no verdict rests on it."""
    return _home[-1] if _home else Path.cwd()


def leave_home(scratch: str) -> None:
    """Change directory, while targets and reports stay relative to the present one."""
    _home.append(home())
    os.chdir(scratch)


def shown(path: Path) -> str:
    return str(path.relative_to(home()) if path.is_relative_to(home()) else path)


def cite(filename: str, line: int) -> tuple[str, int | None, int]:
    """A traceback's file and line as a report gives them: the path, the notebook cell if any, and the line."""
    notebook, cells = _cells.get(filename, (None, None))
    if not (notebook and cells):
        return shown(Path(filename)), None, line
    start, cell = cells[max(bisect_right(cells, line, key=lambda entry: entry[0]) - 1, 0)]
    return shown(notebook), cell, line - start + 1


def place(filename: str, line: int) -> str:
    path, cell, line = cite(filename, line)
    return f"{path} cell {cell} line {line}" if cell else f"{path}:{line}"


def lay_drafts(drafts: Iterable[tuple[str, bytes]]) -> None:
    """From now on, read these bytes in place of the files at these real paths."""
    _drafts.clear()
    _drafts.update(drafts)


def bytes_of(path: Path) -> bytes:
    draft = _drafts.get(os.path.realpath(path)) if _drafts else None
    return path.read_bytes() if draft is None else draft


def read(path: Path) -> Source:
    name = shown(path)
    if notebook := writer_of(path):
        return _written_by(notebook, path)
    try:
        if path.stat().st_size > (limit := MAX_NOTEBOOK_BYTES if is_notebook(path) else MAX_BYTES):
            raise LoadError(f"{name} is over the limit of {limit // 10**6} MB. Move the model to a smaller file.")
        data = bytes_of(path)
        return _notebook(path, data) if is_notebook(path) else _file(path, _decoded(name, data))
    except OSError as error:
        raise LoadError(f"{name} cannot be read: {error.strerror}.") from error
    except SyntaxError as error:
        where = f"{name}:{error.lineno}" if error.lineno else name
        raise Unparsable(f"{where} {rejected(error)}.") from error
    except RecursionError as error:
        raise Unparsable(f"{name} is nested too deeply for Python to parse.") from error
    except ValueError as error:
        raise Unparsable(f"{name} is not Python source in UTF-8: {error}.") from error


def _decoded(name: str, data: bytes) -> str:
    if b"\0" in data:
        raise Unparsable(f"{name} is not text in UTF-8: it has null bytes, as a file in UTF-16 does. Save it as UTF-8.")
    try:
        return decode_source(data)
    except (SyntaxError, UnicodeError, LookupError) as error:
        raise Unparsable(
            f"{name} is not in UTF-8, or not in the encoding that it declares, so Python cannot read it. "
            "Save it as UTF-8, or name its encoding on the first line, as in `# coding: gbk`."
        ) from error


def _file(path: Path, saved: str) -> Source:
    """Colab exports a notebook to a .py file with its shell lines in it."""
    text, tree = as_python(saved, is_cell=False)
    if text == saved:
        return Source(path, text, tree)
    pairs = zip(saved.split("\n"), text.split("\n"), strict=False)
    first = next((number for number, (old, new) in enumerate(pairs, 1) if old != new), 1)
    note = f"{shown(path)}:{first} is for IPython, and Python rejects it. The file was read as a notebook's cell."
    return Source(path, text, with_runs_as_imports(tree), Losses(notes=[note]))


def _notebook(path: Path, data: bytes) -> Source:
    own, written = scripts_in(shown(path), data)
    notebook = _of_cells(path, path, own)
    for file, script in written.items():
        source = notebook.written[path.parent / file] = _of_cells(path / file, path, script)
        source.written, source.stands_for = notebook.written, path.parent / file
    return notebook


def _of_cells(path: Path, notebook: Path, script: Script) -> Source:
    _cells[str(path)] = notebook, script.starts
    text = "\n".join(script.lines)
    tree = with_runs_as_imports(parse(text))
    return Source(path, text, tree, losses(shown(notebook), script.dropped, tree))


def _written_by(notebook: Path, path: Path) -> Source:
    for source in read(notebook).written.values():
        if source.path == path:
            return source
    raise LoadError(f"no cell of {shown(notebook)} writes {path.relative_to(notebook).as_posix()}.")
