"""Reports. Each format is a module with `render(run) -> str`, imported only when it is asked for."""

from dataclasses import dataclass, field
from importlib import import_module

from attnspec.result import Result
from attnspec.settings import Waiver

FORMATS = ("text", "json", "junit", "github", "html", "csv")


@dataclass
class Run:
    results: list[Result]  # in the order of the targets
    stale: list[Waiver] = field(default_factory=list)


def render(run: Run, format: str) -> str:
    report: str = import_module(f"attnspec.report.{format}").render(run)
    return report
