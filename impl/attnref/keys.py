"""Find the API key, and keep secrets out of text."""

import os
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from io import StringIO
from pathlib import Path

from dotenv import dotenv_values

from attnref.config import VARIABLE, Config, read_text
from attnref.failures import MalformedKey, NoKey

PLACEHOLDER = re.compile(
    r"(^|[-_ ])your[-_ ]|你的|^(sk-)?(<.*>|\$\{?\w+\}?|[x*.…-]*|change.?me|replace.?me|placeholder)$", re.IGNORECASE
)
PIECE = 12  # a run of this many characters of a secret counts as the secret
UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")  # surrogates, and controls but \t and \n


@dataclass(frozen=True)
class Key:
    value: str = field(repr=False)
    source: str


def cleaned(pasted: str | None) -> str:
    """The key without what pasting adds to it; empty for a placeholder."""
    visible = "".join(character for character in pasted or "" if unicodedata.category(character) != "Cf")
    key = re.sub(r"(?i)^bearer(\s+|$)", "", visible.strip().strip("'\"").strip())
    return "" if PLACEHOLDER.search(key) else key


def key_in_file(config: Config) -> str:
    return cleaned(config.api.api_key.get_secret_value() if config.api.api_key else None)


def find_key(config: Config, folder: Path, variable: str) -> Key:
    """The first key in the environment, in the folder's .env, or in the config."""
    dotenv = folder / ".env"
    key = Key(cleaned(os.environ.get(variable)), f"{variable} in the environment")
    if not key.value:
        key = Key(cleaned(_saved(dotenv).get(variable)), f"{variable} in {dotenv}")
    if not key.value:
        key = Key(key_in_file(config), "api_key in the config")
    if not key.value:
        others = [name for name, value in _saved(dotenv).items() if cleaned(value) and re.match(VARIABLE, name)]
        hint = f" That file sets {', '.join(others[:5])}." if others else ""
        raise NoKey(f"{variable} is unset, empty or a placeholder, in the environment and in {dotenv}.{hint}")
    if not re.fullmatch(r"[!-~]+", key.value):
        raise MalformedKey(f"The key from {key.source} has a space, a line break or a non-ASCII character inside it.")
    return key


def _saved(dotenv: Path) -> dict[str, str | None]:
    # Without interpolation, so that a .env cannot draw on another variable. A virtualenv may be called .env too.
    return dotenv_values(stream=StringIO(read_text(dotenv)), interpolate=False) if dotenv.is_file() else {}


class Censor:
    """Makes a server's words safe to show: no secret, no long piece of one, and nothing that steers a terminal."""

    def __init__(self, secrets: Iterable[str]) -> None:
        self._pieces = {
            secret[start : start + PIECE]
            for secret in filter(None, secrets)
            for start in range(max(1, len(secret) - PIECE + 1))
        }

    def __call__(self, text: str) -> str:
        printable = UNPRINTABLE.sub(" ", text)
        present = [piece for piece in self._pieces if piece in text]  # far quicker than a pattern, on a long text
        if not present:
            return printable
        shown = list(printable)
        for piece in present:
            # A short password may be part of an honest word.
            pattern = re.escape(piece) if len(piece) >= 8 else rf"(?<!\w){re.escape(piece)}(?!\w)"
            for found in re.finditer(f"(?={pattern})", text, re.ASCII):
                shown[found.start() : found.start() + len(piece)] = "\0" * len(piece)
        return re.sub("\0+", "[hidden]", "".join(shown))

    def quote(self, text: str) -> str:
        line = " ".join(self(text[:10_000]).split())
        return f'"{line[:300]}{"…" * (len(line) > 300)}"'
