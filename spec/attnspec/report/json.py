"""The record itself, for programs. Fields may be added under the same schema number, and never change their meaning."""

import json
from dataclasses import asdict, replace
from typing import Any

from attnspec.report.run import Run
from attnspec.report.words import obstacles
from attnspec.result import Result


def render(run: Run) -> str:
    stale = [asdict(waiver) for waiver in run.stale]
    report = {"schema": 1, "targets": [_target(result) for result in run.results], "stale_waivers": stale}
    finite = json.loads(json.dumps(report), parse_constant=lambda name: None)  # JSON has no NaN or infinity
    return json.dumps(finite, indent=2) + "\n"


def _shown(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: value for name, value in fields if name != "traced"}


def _target(result: Result) -> dict[str, Any]:
    fields = asdict(replace(result, pictures=[]), dict_factory=_shown)
    del fields["pictures"]  # the heat maps are for the HTML page
    fields["reason"] = dict(obstacles(result)).get(result.target)
    return {"target": result.target, "verdict": result.verdict, **fields}
