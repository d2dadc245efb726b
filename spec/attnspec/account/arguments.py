"""Guess the arguments of a function that makes a mask or a table of positions."""

import re
from collections.abc import Iterator
from itertools import islice, product

from attnspec.bind import names
from attnspec.bind.slots import REQUIRED, is_named, parameters

_MOST_GUESSES = 40


def _role(name: str) -> str:
    if re.fullmatch(r"(seq|sequence|x|ids)(_?[qk])?", name):
        return "tokens"
    if re.search(r"(lens|lengths)$|valid_len", name):
        return "lengths"
    if name.endswith("mask"):
        return "mask"
    return names.meaning(name) or ("config" if names.is_config(name) else "")


def argument_lists(
    function: object, options: dict[str, list[str]], otherwise: list[str], with_widths: bool = False
) -> Iterator[str]:
    """For the parameters that need a value. `options` has the values for each meaning, and `otherwise` for the rest.

    `with_widths` gives one to a width that has a default too.
    """
    named = (p for p in parameters(function) if is_named(p) and p.name not in ("self", "cls"))
    always = ("device", "d_k", "d_model", "hidden") if with_widths else ("device",)
    needed = [p.name for p in named if p.default is REQUIRED or names.meaning(p.name) in always]
    lists = [[f"{name}={option}" for option in options.get(_role(name), otherwise)] for name in needed]
    return (", ".join(chosen) for chosen in islice(product(*lists), _MOST_GUESSES))
