"""Reports. Each format is a module with `render(run) -> str`, imported only when it is asked for."""

from importlib import import_module

from attnspec.report.run import Run

__all__ = ["FORMATS", "Run", "render"]

FORMATS = ("text", "json", "junit", "github", "html", "csv")


def render(run: Run, format: str) -> str:
    report: str = import_module(f"attnspec.report.{format}").render(run)
    return report
