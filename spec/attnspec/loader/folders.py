"""Which files and folders hold a target's source."""

import os
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

from attnspec.loader.errors import LoadError
from attnspec.loader.sources import shown
from attnspec.loader.unparsed import may_hold_parts

MAX_FILES = 2000  # Python files and notebooks in a folder
MAX_LINKED = 20_000  # files and folders of any kind behind one link
_MARKERS = (".git", "pyproject.toml", "setup.py", "requirements.txt")
_NOT_SOURCE = {"__pycache__", "site-packages", "node_modules", "build", "dist", "tests", "test", "wandb"}


def is_repository(folder: Path) -> bool:
    """Whether it has a file that marks the root of one."""
    return any(os.path.exists(folder / marker) for marker in _MARKERS)


def is_package(folder: Path) -> bool:
    return os.path.isfile(folder / "__init__.py")


def is_source(name: str) -> bool:
    return name.lower().endswith((".py", ".ipynb"))


def may_hold_source(folder: Path) -> bool:
    environment = any(os.path.exists(folder / mark) for mark in ("pyvenv.cfg", "conda-meta"))
    return not (folder.name.startswith(".") or folder.name in _NOT_SOURCE or environment)


def is_another_version(folder: Path, target: Path) -> bool:
    """Of a folder above the target. For ann/model.py, bo/ is one if it has a model.py of its own."""
    if not target.is_relative_to(folder.parent) or target.is_relative_to(folder):
        return False
    inner = target.relative_to(folder.parent).parts[1:]
    twin = folder.joinpath(*inner)
    return os.path.isfile(twin) and may_hold_parts(twin)


@dataclass
class Listing:
    """A folder's Python files and notebooks. One that is behind a link has the path that leads through the link."""

    top: Path
    paths: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    _seen: set[Path] = field(default_factory=set)
    _links: deque[Path] = field(default_factory=deque)

    @classmethod
    def of(cls, top: Path) -> "Listing":
        listing = cls(top)
        listing._walk(top, limit=None)
        while listing._links:  # last, so that a folder which is also there itself goes by its own name
            link = listing._links.popleft()
            if not top.is_relative_to(link.resolve()):  # a link that leads up is a loop
                listing._walk(link, MAX_LINKED)
        return listing

    def _walk(self, start: Path, limit: int | None) -> None:
        """Nearest first, so that code in a linked folder shows before its limit is reached."""
        waiting, found, count = deque([start]), list[Path](), 0
        while waiting:
            entries = self._entries(waiting.popleft())
            for entry in entries:
                self._take(entry, waiting, found)
            count += len(entries)
            if len(self.paths) + len(found) > MAX_FILES:
                raise _too_large(self.top, f"{MAX_FILES} Python files")
            if limit and count > limit:
                if found:
                    raise _too_large(start, f"{limit} files and folders")
                self.notes.append(f"{shown(start)} was taken for data: its first {limit} entries hold no Python.")
                return
        self.paths += sorted(found, key=lambda path: (path.parent.parts, path.name))

    def _entries(self, folder: Path) -> list[os.DirEntry[str]]:
        if (real := folder.resolve()) in self._seen:
            return []
        self._seen.add(real)
        try:
            with os.scandir(folder) as entries:
                return sorted(entries, key=lambda entry: entry.name)
        except OSError as error:
            if folder == self.top:
                raise LoadError(f"{shown(folder)} cannot be read: {error.strerror}.") from error
            self.notes.append(f"{shown(folder)} was passed over: {error.strerror}.")
            return []

    def _take(self, entry: os.DirEntry[str], folders: deque[Path], files: list[Path]) -> None:
        if entry.name.startswith("."):
            return
        is_dangling = entry.is_symlink() and not os.path.exists(entry)
        if is_dangling and not is_source(entry.name):
            self.notes.append(f"{shown(Path(entry))} is a link that leads nowhere.")
        elif not is_dangling and entry.is_dir():
            if may_hold_source(Path(entry)):
                (self._links if entry.is_symlink() else folders).append(Path(entry))
        elif is_source(entry.name) and not entry.name.startswith("test_") and (is_dangling or entry.is_file()):
            files.append(Path(entry))


def _too_large(folder: Path, limit: str) -> LoadError:
    return LoadError(f"{shown(folder)} holds over {limit}. Name a smaller folder, or the file.")
