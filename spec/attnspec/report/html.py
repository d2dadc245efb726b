"""One self-contained page, with no script and nothing to fetch; and the same for one result inside a notebook."""

from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from attnspec.causes import causes
from attnspec.report import words
from attnspec.report.heatmap import panels
from attnspec.report.run import Run
from attnspec.result import Result
from attnspec.rules import catalogue


def render(run: Run) -> str:
    return _templates().get_template("page.html").render(run=run)


def fragment(result: Result) -> str:
    """For `_repr_html_`. Its styles reach nothing outside it."""
    return _templates().get_template("fragment.html").render(result=result)


def _shown(value: object) -> object:
    return words.printable_lines(value) if isinstance(value, str) and not isinstance(value, Markup) else value


@cache
def _templates() -> Environment:
    environment = Environment(
        loader=PackageLoader("attnspec.report"),
        autoescape=True,
        finalize=_shown,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(words=words, panels=panels, causes=causes(), clauses=catalogue())
    return environment
