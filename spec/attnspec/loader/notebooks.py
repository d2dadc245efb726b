"""A notebook's cells as Python: one script for the notebook, and one for each file that `%%writefile` would write."""

import ast
import json
import re
import textwrap
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from attnspec.loader import syntax
from attnspec.loader.errors import Unparsable
from attnspec.loader.ipython import as_python, parse, rejected, words

_CELL_MAGIC = re.compile(r"((?:[ \t]*(?:#.*)?\n)*)[ \t]*%%(\w+)(.*)")  # Colab lets comments come first
_IS_CODE = {"code": True, "markdown": False, "raw": False}  # a cell of any other type might be either
_RUN_THEIR_BODY = ("time", "capture", "prun")
_SYNTAX_ERROR = "a syntax error"
_WRITE_THEIR_BODY = ("writefile", "file")
_DEFINITION = re.compile(r"^(?:class|def)\s+(\w+).*(?:\n(?:[ \t)].*)?$)*", re.MULTILINE)
_PART_OR_PATCH = re.compile(rf"{syntax.PART.pattern}|\bdef forward\(|\.forward\s*=|^class (?s:.*)\bnn\.", re.MULTILINE)


@dataclass
class Dropped:
    """A cell that is not run."""

    number: int
    line: int  # where it stands in its script
    code: str
    label: str  # the obstacle, in a word or two
    reason: str


@dataclass
class Script:
    lines: list[str] = field(default_factory=list)
    starts: list[tuple[int, int]] = field(default_factory=list)  # each cell's first line in the script, and its number
    dropped: list[Dropped] = field(default_factory=list)

    def add(self, notebook: str, number: int, code: str) -> None:
        try:
            text = as_python(textwrap.dedent(code), is_cell=True)[0]
        except SyntaxError as error:
            line = f" line {error.lineno}" if error.lineno else ""
            self.drop(number, code, _SYNTAX_ERROR, f"{notebook} cell {number}{line} {rejected(error)}")
        else:
            self.starts.append((len(self.lines) + 1, number))
            self.lines += [*text.split("\n"), ""]

    def drop(self, number: int, code: str, label: str, reason: str) -> None:
        self.lines.append("")
        self.dropped.append(Dropped(number, len(self.lines), textwrap.dedent(code), label, reason))


def scripts_in(notebook: str, data: bytes) -> tuple[Script, dict[PurePosixPath, Script]]:
    """The notebook's own, and the written ones by their paths from its folder. `notebook` is its name in messages."""
    own, written = Script(), dict[PurePosixPath, Script]()
    for number, cell in _code_cells(notebook, data):
        magic, arguments, code = _under_magic(cell)
        file = _python_file(arguments) if magic in _WRITE_THEIR_BODY else None
        if magic is None:
            own.add(notebook, number, code)
        elif file:
            if file not in written or not {"-a", "--append"} & set(arguments):
                written[file] = Script()
            written[file].add(notebook, number, code)
        else:
            reason = f"{notebook} cell {number} is under `%%{magic}`, which a check does not run"
            own.drop(number, code, f"%%{magic}", f"{reason}; move the code to a plain cell")
    return own, written


def _code_cells(notebook: str, data: bytes) -> list[tuple[int, str]]:
    """Numbered among all cells, in the order in which the author last ran them; those never run come first."""
    try:
        cells = [
            (int(cell.get("execution_count") or 0), number, "".join(cell["source"]))
            for number, cell in enumerate(json.loads(data)["cells"], 1)
            if _IS_CODE[cell["cell_type"]]
        ]
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
        raise Unparsable(
            f"{notebook} is not a notebook in format 4 ({type(error).__name__}: {error}). "
            "Open it in Jupyter and save it again."
        ) from error
    counts = [count for count, _, _ in cells if count]
    if len(set(counts)) == len(counts):  # a repeated count comes from another kernel, and then counts tell nothing
        cells.sort()
    return [(number, re.sub(r"\r\n?", "\n", text)) for _, number, text in cells]


def _under_magic(code: str) -> tuple[str | None, list[str], str]:
    """The cell magic that keeps the code from running, if any; its arguments; and the code, with magics left blank."""
    while magic := _CELL_MAGIC.match(code):
        code = "\n" * magic[1].count("\n") + code[magic.end() :]
        if magic[2] not in _RUN_THEIR_BODY:
            return magic[2], words(magic[3]), code
    return None, [], code


def _python_file(arguments: list[str]) -> PurePosixPath | None:
    """A file that is written outside the notebook's folder, as in Colab's /content, is taken to lie beside it."""
    paths = (PurePosixPath(word.replace("\\", "/")) for word in arguments if word.endswith(".py"))
    path = next(paths, None)
    return PurePosixPath(path.name) if path and not all(map(str.isidentifier, path.parent.parts)) else path


@dataclass
class Losses:
    """What a script lacks for its dropped cells."""

    names: dict[str, str] = field(default_factory=dict)  # what they would have set, each with the reason
    parts: dict[str, str] = field(default_factory=dict)  # the definitions or whole cells that may be parts
    notes: list[str] = field(default_factory=list)
    has_unparsable_part: bool = False


def losses(notebook: str, dropped: list[Dropped], tree: ast.Module) -> Losses:
    lost, harmless = Losses(), []
    last_set = {name: node.lineno for node in tree.body for name in syntax.binds(node)} if dropped else {}
    for cell in sorted(dropped, key=lambda cell: cell.number):
        definitions = {match[1]: match[0] for match in _DEFINITION.finditer(cell.code)}
        standing = {name: code for name, code in definitions.items() if last_set.get(name, 0) < cell.line}
        parts = [name for name, code in standing.items() if _PART_OR_PATCH.search(code)]
        if not parts and _PART_OR_PATCH.search(_DEFINITION.sub("", cell.code)):
            parts = [f"{notebook} cell {cell.number}"]
        lost.names |= dict.fromkeys([*standing, *(_assigned(cell.code) - last_set.keys())], cell.reason)
        lost.parts |= dict.fromkeys(parts, cell.reason)
        lost.has_unparsable_part |= bool(parts) and cell.label == _SYNTAX_ERROR
        if not parts:
            harmless.append(f"{cell.number} ({cell.label})")
    if harmless:
        lost.notes.append(f"{notebook}: these cells define no part and were not run: {', '.join(harmless)}.")
    return lost


def _assigned(code: str) -> set[str]:
    """The names that the code sets, as far as it or its single lines can be parsed."""
    names: set[str] = set()
    for piece in (code, *code.split("\n")):
        with suppress(SyntaxError, ValueError):
            names |= syntax.binds(parse(piece))
    return names
