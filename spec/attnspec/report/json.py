"""The record itself, for programs. Fields may be added under the same schema number, and never change their meaning."""

import json
import math
from dataclasses import asdict, replace
from typing import Any

from attnspec.report import Run
from attnspec.report.words import obstacles
from attnspec.result import Result


def render(run: Run) -> str:
    stale = [asdict(waiver) for waiver in run.stale]
    report = {"schema": 1, "targets": [_target(result) for result in run.results], "stale_waivers": stale}
    return json.dumps(_finite(report), indent=2) + "\n"


def _target(result: Result) -> dict[str, Any]:
    fields = asdict(replace(result, pictures=[]))
    del fields["pictures"]  # the heat maps are for the HTML page
    fields["reason"] = dict(obstacles(result)).get(result.target)
    return {"target": result.target, "verdict": result.verdict, **fields}


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity; they become null."""
    match value:
        case dict():
            return {key: _finite(item) for key, item in value.items()}
        case list():
            return [_finite(item) for item in value]
        case float() if not math.isfinite(value):
            return None
    return value
