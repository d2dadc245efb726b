"""Write the vectors, their schemas and the gateway's table."""

import json
import os
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np

from attnspec.causes.deviations import applied, deviations, families
from attnspec.causes.fitting import predicted
from attnspec.causes.functions import FORMULAS_IN
from attnspec.paper.tolerance import PORTABLE, error
from attnspec.porting.cases import Case, all_cases
from attnspec.porting.vectors import MARK, VERSION, VectorError
from attnspec.rules import catalogue

DECIMALS = 6  # far above the last bits, in which machines differ, and far below the tolerance


def exported() -> list[Case]:
    return [case for case in all_cases() if case.clause]


def plain(value: Any) -> Any:
    """Inputs as JSON holds them."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {name: plain(inner) for name, inner in value.items() if inner is not None}
    if isinstance(value, tuple):
        return [*map(plain, value)]
    if isinstance(value, np.ndarray):
        return {"shape": [*value.shape], "data": (value.ravel() + 0).tolist()}  # True becomes 1, and −0.0 becomes 0.0
    return value


def _exposes(case: Case) -> list[str]:
    formulas, expected = FORMULAS_IN[case.function], case.predict()
    mistakes = [*deviations(*formulas), *(family.member(family.low) for family in families(*formulas))]
    outputs = ((mistake.cause, predicted(case.predict, applied([mistake]))) for mistake in mistakes)
    shown = {cause for cause, output in outputs if output is not None and error(expected, output) > PORTABLE}
    return sorted(filter(None, {*shown, case.hazard}))


def _vector(case: Case) -> dict[str, Any]:
    return {
        "id": case.id,
        "function": case.function,
        "comment": case.comment,
        "clause": case.clause,
        "source": catalogue()[str(case.clause)].source,
        "exposes": _exposes(case),
        "optional": case.optional,
        "tolerance": PORTABLE,
        "inputs": plain(case.inputs),
        "expected": plain(case.predict().round(DECIMALS)),
    }


def documents() -> dict[str, bytes]:
    """Each file's name and content."""
    lines = ",\n".join(json.dumps(_vector(case), allow_nan=False, separators=(",", ":")) for case in exported())
    texts = {"vectors.json": f'{{"$comment": "{MARK}", "version": {VERSION}, "vectors": [\n{lines}\n]}}'}
    for package, name in (
        ("attnspec.porting.vectors", "vectors.schema.json"),
        ("attnspec.porting.vectors", "results.schema.json"),
        ("attnspec_fixtures", "gateway.json"),
    ):
        content = json.loads(files(package).joinpath(name).read_bytes())
        texts[name] = json.dumps({"$comment": MARK, **content}, allow_nan=False, indent=1)
    return {name: f"{text}\n".encode("ascii") for name, text in texts.items()}


def _is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return MARK.encode() in file.read(200)


def export(folder: Path) -> list[Path]:
    """Write all of the files, or none if one would replace a file that is not an earlier export."""
    contents = {folder / name: content for name, content in documents().items()}
    try:
        for path in contents:
            if os.path.lexists(path) and not _is_ours(path):
                raise VectorError(f"{path} exists and is not from an export: move it, or choose another folder")
        folder.mkdir(parents=True, exist_ok=True)
        for path, content in contents.items():
            path.write_bytes(content)
    except OSError as error:
        raise VectorError(f"cannot write to {folder}: {error.strerror}") from error
    return list(contents)
