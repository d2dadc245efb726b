"""`attnspec check --watch`: check again whenever a file that the last check read is saved."""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import watchfiles

from attnspec.loader import LoadError
from attnspec.loader.folders import Listing, is_source
from attnspec.loader.targets import matches, split
from attnspec.report.terminal import remark
from attnspec.report.words import count, printable_lines, short_path
from attnspec.settings import UsageError, find_settings
from attnspec.workers import kept_loaded
from attnspec.workers.reads import Stamps, stamp

_QUIET = 20  # milliseconds without a change after which a save is taken to be over
_LOOK = 500  # milliseconds between looks in any case, for the disks and the new folders that send no events


@kept_loaded()
def keep_checking(check: Callable[[Stamps], object], typed: Sequence[str], output: Path | None) -> NoReturn:
    """`check` delivers a report, and fills in the files that it read. Ctrl-C ends this."""
    watched = None
    while True:
        reads = {path: stamp(path) for path in _settings_files()}
        sources = _sources(typed)
        try:
            check(reads)
            watched = _Watched(_without_reports(reads, output), typed, sources)
        except UsageError as error:
            if not watched:
                raise
            remark(printable_lines(f"attnspec check: error: {error}"))
            watched = _Watched({path: stamp(path) for path in watched.reads} | reads, typed, sources)
        remark(f"Watching {count(sum(map(bool, watched.reads.values())), 'file')}. Ctrl-C ends it.")
        remark(printable_lines(f"\nChanged: {', '.join(short_path(str(path)) for path in watched.wait())}"))


@dataclass
class _Watched:
    reads: Stamps
    typed: Sequence[str]
    sources: set[Path]  # what the targets stood for before the check

    def wait(self) -> list[Path]:
        """Folders are watched, since many editors save by putting a new file in the old one's place."""
        folders = {path.parent for path, found in self.reads.items() if found} | {Path.cwd()}
        folders = {each for folder in folders for each in (folder, folder.resolve()) if each.is_dir()}
        beside = _sources_in(folders)
        while not (changed := self._changed()):
            # The watcher's thread lasts only as long as this loop, so no worker is forked beside it.
            with suppress(FileNotFoundError):
                for _ in _events(filter(Path.is_dir, folders)):
                    if changed := self._changed() or sorted(_sources_in(folders) - beside):
                        return changed
        return changed

    def _changed(self) -> list[Path]:
        saved = [path for path, found in self.reads.items() if stamp(path) != found]
        return saved or sorted(_sources(self.typed) ^ self.sources)


def _events(folders: Iterable[Path]) -> Iterable[object]:
    return watchfiles.watch(
        *folders,
        watch_filter=None,
        recursive=False,
        step=_QUIET,
        debounce=_LOOK,
        rust_timeout=_LOOK,
        yield_on_timeout=True,
        ignore_permission_denied=True,
    )


def _settings_files() -> list[Path]:
    return [folder / "pyproject.toml" for folder in (Path.cwd(), *Path.cwd().parents)]


def _sources(typed: Sequence[str]) -> set[Path]:
    """The files that the targets stand for now. A pattern or a folder may gain some."""
    found: set[Path] = set()
    with suppress(UsageError, LoadError):  # the check reports these
        for target in typed or find_settings(Path.cwd()).targets:
            for path in map(Path, matches(split(target, Path())[0], Path())):
                found.update(Listing.of(path).paths if path.is_dir() else [path])
    return found


def _sources_in(folders: Iterable[Path]) -> set[Path]:
    """A new one may be the module that an import lacked."""
    found: set[Path] = set()
    for folder in folders:
        with suppress(OSError):
            found.update(folder / name for name in os.listdir(folder) if is_source(name) and not name.startswith("."))
    return found


def _without_reports(reads: Stamps, output: Path | None) -> Stamps:
    """A report in the project is read as a config. Watching it would set off one check after another."""
    written = [os.stat(output)] if output else []
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(OSError):
            written.append(os.fstat(stream.fileno()))
    return {path: found for path, found in reads.items() if not any(_is(path, status) for status in written)}


def _is(path: Path, status: os.stat_result) -> bool:
    return path.exists() and os.path.samestat(path.stat(), status)
