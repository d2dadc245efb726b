"""Copy each submission into a project of its own in the scratch area, and unpack the archives that it holds."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import NamedTuple

from attnspec.loader.folders import is_source
from attnspec.settings import UsageError
from attnspec.submissions.archives import Allowance, Refusal, is_archive, is_wanted, unpack
from attnspec.submissions.exports import class_folder, entries_of, roster

# Files, and their bytes when unpacked.
EXPORT_LIMITS = 50_000, 1_000_000_000
SUBMISSION_LIMITS = 20_000, 500_000_000
CLASS_LIMITS = 500_000, 4_000_000_000
MAX_NESTING = 3  # of archives within a submission
_MAX_NAME = 60  # characters, of up to four bytes each


@dataclass
class Submission:
    name: str
    home: Path  # its check's working directory, so that a report's paths start with the student's name
    target: str = ""
    refusal: str | None = None


class Class(NamedTuple):
    submissions: list[Submission]
    strays: list[str]  # the files that are nobody's and hold no code


@contextmanager
def staged(source: Path, ours: set[str]) -> Iterator[Class]:
    """`ours` are the real paths of this run's own output, which may lie among the submissions."""
    if not source.exists():
        raise UsageError(f"there is no folder or archive named {source}")
    with TemporaryDirectory(prefix="attnspec-") as temporary:
        scratch = Path(temporary).resolve()
        top = source if source.is_dir() else _unpacked(source, scratch)
        found, allowance = roster(class_folder(top, is_unpacked=top != source), ours), Allowance(*CLASS_LIMITS)
        if not found.work:
            raise UsageError(f"{source} holds no submission: no Python file, notebook, folder or archive")
        submissions = [
            _stage(name, entries, scratch / str(number), Allowance(*SUBMISSION_LIMITS, allowance))
            for number, (name, entries) in enumerate(found.work.items())
        ]
        yield Class(submissions, found.strays)


def file_name(name: str) -> str:
    """One that every system takes, and that stays in its folder."""
    return re.sub(r'[\\/:*?"<>|\x00-\x1f]', "_", name[-_MAX_NAME:]).strip(". ") or "_"


def _unpacked(export: Path, scratch: Path) -> Path:
    folder = Path(mkdtemp(dir=scratch))
    try:
        unpack(export, folder, Allowance(*EXPORT_LIMITS))
    except Refusal as refusal:
        raise UsageError(f"{export} {refusal}. If you trust it, unpack it yourself and give the folder") from refusal
    return folder


def _stage(name: str, entries: list[tuple[Path, str]], home: Path, allowance: Allowance) -> Submission:
    (home / ".git").mkdir(parents=True)  # the loader looks for no import, script or config above a repository's root
    root = home / file_name(name)
    try:
        for entry, own_name in entries:
            is_the_whole = entry.is_dir() or (is_source(entry.name) and not own_name)
            real = Path(os.path.realpath(entry))
            _copy(real, root if is_the_whole else _free(root / (own_name or entry.name)), real, allowance)
        _unpack_within(root, allowance, MAX_NESTING)
    except Refusal as refusal:
        return Submission(name, home, refusal=f"the submission {refusal}.")
    except OSError as error:
        return Submission(name, home, refusal=f"the submission cannot be copied: {error.strerror}.")
    if not root.exists():
        root.mkdir()
    sources = [path for path in root.rglob("*") if is_source(path.name) and path.is_file()]
    target = sources[0] if len(sources) == 1 else root
    return Submission(name, home, os.path.join(os.curdir, target.relative_to(home)))


def _free(path: Path) -> Path:
    """Or one with the same name in a folder beside it."""
    return _free(path.parent / "again" / path.name) if path.exists() else path


def _copy(original: Path, copy: Path, top: Path, allowance: Allowance) -> None:
    """A link that leads out of the submission is left out, since it may lead to another's work."""
    real = Path(os.path.realpath(original))
    if not real.is_relative_to(top) or (original.is_symlink() and real.is_dir()):
        return
    if real.is_dir():
        if not (real / "pyvenv.cfg").exists() and not (real / "conda-meta").exists():
            for entry in entries_of(real):
                _copy(entry, copy / entry.name, top, allowance)
    elif real.is_file() and is_wanted(copy.name, size := real.stat().st_size):
        allowance.spend(size)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(real, copy)


def _unpack_within(folder: Path, allowance: Allowance, levels: int) -> None:
    """An archive's files go beside it, unless one of them is there already: then they get a folder with its name."""
    for archive in sorted(path for path in folder.rglob("*") if is_archive(path.name) and path.is_file()):
        if not levels:
            raise Refusal(f"has archives that are nested more than {MAX_NESTING} deep")
        inside = Path(mkdtemp(dir=archive.parent))
        try:
            unpack(archive, inside, allowance)
        except Refusal as refusal:
            raise Refusal(f"holds {archive.name}, which {refusal}") from refusal
        archive.unlink()
        _unpack_within(inside, allowance, levels - 1)
        entries = list(inside.iterdir())
        if any((archive.parent / entry.name).exists() for entry in entries):
            inside.rename(archive)
        else:
            for entry in entries:
                entry.rename(archive.parent / entry.name)
            inside.rmdir()
