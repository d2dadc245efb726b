"""The folder of `--feedback`: a page for each target, which is drawn from that target's result alone."""

from collections.abc import Sequence
from itertools import chain, count
from pathlib import Path

from attnspec.cli.output import require_replaceable, save
from attnspec.report import Run, render
from attnspec.result import Result
from attnspec.settings import UsageError
from attnspec.submissions.staging import file_name


class Feedback:
    def __init__(self, folder: Path, names: Sequence[str]) -> None:
        """Raises unless every page can be written with nothing lost."""
        if folder.exists() and not folder.is_dir():
            raise UsageError(f"{folder} is a file, and --feedback needs a folder")
        folder.mkdir(parents=True, exist_ok=True)
        pages: dict[str, Path] = {}  # by a name without case, as on macOS and Windows
        for stem in map(file_name, names):
            choices = chain([stem], (f"{stem} ({number})" for number in count(2)))
            free = next(choice for choice in choices if choice.casefold() not in pages)
            pages[free.casefold()] = folder / f"{free}.html"
        self._pages = list(pages.values())
        for page in self._pages:
            require_replaceable(page)

    def write(self, index: int, result: Result) -> None:
        save(self._pages[index], render(Run([result]), "html").encode())
