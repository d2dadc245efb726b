"""The catalogue of causes, one TOML file per subject area."""

import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from attnspec.result import Level


@dataclass(frozen=True)
class Cause:
    name: str
    level: Level
    summary: str
    help: str
    wrong: str = ""  # for a variant, the variant's code
    right: str = ""
    defect: bool = False  # nobody means it, so it counts even where a flag asks for it


@cache
def causes() -> dict[str, Cause]:
    tables = (tomllib.loads(path.read_text("utf-8")) for path in sorted(Path(__file__).parent.glob("*.toml")))
    return {name: Cause(name, **fields) for table in tables for name, fields in table.items()}
