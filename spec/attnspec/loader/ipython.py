"""Parse code that may hold IPython's syntax. IPython is imported only for code that Python rejects.

Every line stays where it was, so a line number in the result is one in the user's cell or file.
"""

import ast
import re
import sys
import textwrap
import warnings
from collections.abc import Iterator
from pathlib import PurePosixPath

from attnspec.loader.absent import Absent

SHELL = "__shell__"  # the name of `shell` in the builtins of the user's modules
_CALL = "get_ipython()."  # how IPython's transformer begins the Python for each of its own lines
# IPython runs these with no `%`. It decides that in a live shell, and not in its transformer.
_AUTOMAGIC = re.compile(r"(\s*)((?:pip3?|conda|cd|ls|mkdir|cat|rm|cp|mv)\s+[^\s=(].*)", re.DOTALL)
_WORD = re.compile(r""""([^"]+)"|'([^']+)'|(\S+)""")


def shell(*line: str) -> Absent:
    """What `x = !command` and `x = %magic` assign."""
    return Absent(" ".join(line), "it comes from a shell line or a magic, and a check runs neither")


def words(arguments: str) -> list[str]:
    """A magic's arguments, without their quotes."""
    return ["".join(groups) for groups in _WORD.findall(arguments)]


def parse(text: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(text)


def rejected(error: SyntaxError) -> str:
    return f"has a syntax error under Python {sys.version_info.major}.{sys.version_info.minor}: {error.msg}"


def as_python(text: str, is_cell: bool) -> tuple[str, ast.Module]:
    """The text as Python, and its tree. Raises SyntaxError."""
    try:
        return text, parse(text)
    except SyntaxError:
        lines = _lines(_without_prompts(text) if is_cell else text)
    while True:
        lines = _without_magics(lines, is_cell)
        try:
            return "".join(lines), parse("".join(lines))
        except SyntaxError as error:
            at = min(error.lineno or 1, len(lines)) - 1
            if not (command := _AUTOMAGIC.match(lines[at])):
                raise
            lines[at] = f"{command[1]}%{command[2]}"


def _lines(text: str) -> list[str]:
    """Split as Python's parser does: `splitlines` would also break at a form feed."""
    return [f"{line}\n" for line in text.split("\n")]


def _without_prompts(text: str) -> str:
    from IPython.core.inputtransformer2 import classic_prompt, ipython_prompt

    lines = _lines(text)
    first = next((index for index, line in enumerate(lines) if line.strip()), 0)
    return "\n" * first + textwrap.dedent("".join(ipython_prompt(classic_prompt(lines[first:]))))


def _without_magics(lines: list[str], is_cell: bool) -> list[str]:
    """One at a time, since IPython joins a continued line and we must put back the lines that it saves."""
    from IPython.core.inputtransformer2 import TransformerManager

    for _ in range(2 * len(lines)):  # `%time` may stand before another
        after = TransformerManager().do_one_token_transform(lines)[1]
        at = next((index for index, line in enumerate(after) if line != lines[index]), None)
        if at is None or not (is_cell or _CALL in after[at]):  # in a file, a line that starts with `/` is a slip
            break
        padding = ["\n"] * (len(lines) - len(after))
        lines = [*after[:at], _in_place_of(after[at]), *padding, *after[at + 1 :]]
    return lines


def _in_place_of(line: str) -> str:
    """What we run for one of the transformer's calls. `%run` stays, for `with_runs_as_imports`."""
    before, is_call, call = line.partition(_CALL)
    if not is_call:
        return line
    arguments = ast.literal_eval(f"[{call.strip().partition('(')[2].removesuffix(')')}]")
    magic = arguments[0] if call.startswith("run_line_magic") else None
    if magic == "time":
        return f"{before}{arguments[1].strip() or 'pass'}\n"
    if before.strip() or magic == "run":
        return f"{before}{SHELL}({', '.join(map(repr, arguments))})\n"
    return f"{before}pass\n"


def with_runs_as_imports(tree: ast.Module) -> ast.Module:
    """`%run a.py` becomes `from a import *`. That is done in the tree, as a file's name may be no identifier."""
    for block in _blocks(tree):
        for index, node in enumerate(block):
            match node:
                case ast.Expr(ast.Call(ast.Name(name), [ast.Constant("run"), ast.Constant(str(text))])) if (
                    name == SHELL
                ):
                    block[index] = ast.fix_missing_locations(ast.copy_location(_import_for(text), node))
    return tree


def _blocks(node: ast.Module | ast.stmt) -> Iterator[list[ast.stmt]]:
    """The lists of statements that run at top level."""
    if isinstance(node, ast.Module | ast.If | ast.Try | ast.With):
        for block in (node.body, getattr(node, "orelse", [])):
            yield block
            for child in block:
                yield from _blocks(child)


def _import_for(arguments: str) -> ast.stmt:
    file = next((word for word in words(arguments) if not word.startswith("-")), "")
    parts = PurePosixPath(re.sub(r"\.(py|ipynb)$", "", file).replace("\\", "/")).parts
    names = [part for part in parts if part not in ("..", "/")]
    if not names:
        return ast.Pass()
    level = parts.count("..") + 1 if ".." in parts else 0
    return ast.ImportFrom(".".join(names), [ast.alias("*")], level)
