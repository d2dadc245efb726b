"""What can be told from a file's text without parsing it, which is quick and works on a file that does not parse."""

import re
from pathlib import Path

from attnspec.loader import syntax
from attnspec.loader.sources import MAX_BYTES, MAX_NOTEBOOK_BYTES, is_notebook

MAX_CONFIG_BYTES = 100_000
CONFIG_SUFFIXES = {".json", ".yaml", ".yml", ".toml", ".ini", ".cfg"}

# In a notebook's JSON. Each alternative begins with a literal, which lets the search skip through images quickly.
_STARTS_A_LINE = re.compile(r'(?:\\r\\n|\\r"|\\n|"(?<!\\"))(?:>>> |\.\.\. |In \[\d+\]: )?')
_IMPORT = re.compile(r"^[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?import[ \t]*(\([^)]*|[^#;\n]*)", re.MULTILINE)


def text_of(path: Path, limit: int = MAX_NOTEBOOK_BYTES) -> str:
    """Its start, with the lines of a notebook's cells as lines. Raises OSError."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        text = file.read(limit).replace("\0", "")
    if is_notebook(path):
        return _STARTS_A_LINE.sub("\n", text).replace("\\t", "\t").replace('\\"', '"')
    return text


def size_limit(path: Path) -> int:
    """How much is read of a file that is not the target."""
    return MAX_BYTES if is_notebook(path) else MAX_CONFIG_BYTES


def may_hold_parts(path: Path) -> bool:
    try:
        return bool(syntax.PART.search(text_of(path)))
    except OSError:
        return True


def imports_in(text: str) -> set[str]:
    """Dotted names. `from ..a import b` gives `..a.b`, whether `b` is a module or not."""
    names = set()
    for module, listed in _IMPORT.findall(text):
        prefix = module if not module or module.endswith(".") else f"{module}."
        names |= {prefix + name for name in re.findall(r"(?:^|[(,])\s*([\w.]+|\*)", re.sub("#.*", "", listed))}
    return names
