"""Result records for the tests of reports and settings."""

from dataclasses import replace

from attnspec.causes import causes
from attnspec.result import Component, Finding, Picture, Result

CAUSAL = Picture("Who sees whom", "mask", [[1, 0, 0], [1, 1, 0], [1, 1, 1]], [[1, 1, 0], [1, 1, 1], [1, 1, 1]])


def finding(cause="scale-d-model", component="Attention", **changes):
    level = causes()[cause].level
    found = Finding(level, cause, "demo.rule", component, "model.py", 23, "It divides by √24.", "divide by √6.")
    return replace(found, **{"source": "e = q @ k / width", **changes})


def result(*findings, target="model.py", **changes):
    clauses = {"demo.other": "passed"} | {found.clause: "broken" for found in findings}
    made = Result(target, False, [Component("Attention", "multi-head", True)], list(findings), clauses)
    return replace(made, **changes)
