"""What a large target has given so far, in a line for each piece of news. The whole report follows at the end."""

from collections.abc import Callable

from attnspec.report.terminal import remark, show
from attnspec.report.text import inert
from attnspec.report.words import where
from attnspec.result import Result
from attnspec.settings import Settings


class SoFar:
    def __init__(self, settings: Settings, is_text: bool) -> None:
        """Standard output is left to the report, unless that is text."""
        self._settings, self._said = settings, set[str]()
        self._say: Callable[[str], None] = show if is_text else remark

    def tell(self, result: Result) -> None:
        checked = [each.name for each in result.components if each.checked and each.name not in self._said]
        failing = filter(result.fails, self._settings.waive(result).findings)
        found = [f"{where(result, finding)}  {finding.level}  {finding.cause}" for finding in failing]
        news = [f"checked {', '.join(checked)}"] if checked else []
        news += [line for line in found if line not in self._said]
        self._said.update(checked, found)
        if news:
            self._say(inert(f"so far: {line}" for line in news))
