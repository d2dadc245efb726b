"""The plain values that a project gives to each name: in assignments, arguments, argparse and config files."""

import ast
import math
import re
from collections.abc import Iterator
from contextlib import suppress

from attnspec.bind import names
from attnspec.bind.usage import label
from attnspec.loader import Neighbours

ProjectValues = dict[str, object]  # by the name in snake_case
_PAIR = re.compile(r"""(?m)\b(\w+)["']? *[:=] *["']?([\w.+-]+)["']? *(?=[,}]|$)""")
_LITERAL_WORDS = {"true": True, "false": False, "null": None, "none": None}
_WORD = re.compile(r"[A-Za-z][\w-]{0,19}|[\w./-]+\.(json|ya?ml|toml)")


def is_plain_value(name: str, value: object) -> bool:
    """Whether a value may appear in a report: a number, a word such as "gelu" or a config's path, and no secret."""
    if isinstance(value, str):
        return bool(_WORD.fullmatch(value)) and not names.is_a_secret(name)
    if isinstance(value, float):
        return math.isfinite(value)  # the repr of any other is not Python
    return value is None or type(value) in (bool, int)


def project_values(neighbours: Neighbours) -> ProjectValues:
    """The first value of each name, and None only if it has no other. A flag that is set both ways is left out."""
    pairs = [pair for text in neighbours.configs() for pair in _in_config(text)]
    for source in neighbours.sources():
        for name, value in (pair for node in ast.walk(source.tree) for pair in _in_code(node)):
            if isinstance(value, ast.Constant | ast.UnaryOp):
                with suppress(ValueError, TypeError):
                    pairs.append((name, ast.literal_eval(value)))
    pairs.sort(key=lambda pair: pair[1] is None)
    pairs = [(names.words(name), value) for name, value in pairs if name and is_plain_value(name, value)]
    on, off = ({name for name, value in pairs if value is flag} for flag in (True, False))
    return {name: value for name, value in reversed(pairs) if name not in on & off}


def _in_config(text: str) -> Iterator[tuple[str, object]]:
    for name, written in _PAIR.findall(re.sub("#.*", "", text)):
        try:
            yield name, int(written) if written.lstrip("+-").isdigit() else float(written)
        except ValueError:
            yield name, _LITERAL_WORDS.get(written.lower(), written)


def _in_code(node: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    match node:
        case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
            yield label(target), value
        case ast.arguments(_, named, defaults=defaults):
            yield from zip((argument.arg for argument in reversed(named)), reversed(defaults), strict=False)
        case ast.keyword(str(name), value):
            yield name, value
        case ast.Dict(keys, values):
            yield from ((str(k.value), v) for k, v in zip(keys, values, strict=True) if isinstance(k, ast.Constant))
        case ast.Call(ast.Attribute(_, "add_argument"), [*_, ast.Constant(str(flag))], keywords):
            given = {keyword.arg: keyword.value for keyword in keywords}
            name = flag.lstrip("-").replace("-", "_")
            if "store_true" in ast.unparse(node):  # a run may set it either way
                yield from ((name, ast.Constant(value)) for value in (False, True))
            elif "default" in given:
                yield name, given["default"]
