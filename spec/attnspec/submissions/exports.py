"""Which of a folder's entries are whose, by the names that course systems give them."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from attnspec.loader.folders import is_source
from attnspec.submissions.archives import is_archive, is_litter

# Each gives a student, and the name that the file had when it was handed in.
_MOODLE = re.compile(r"(?P<student>.+_\d+)_assignsubmission_[a-z]+_?(?P<file>.*)")
_BLACKBOARD = re.compile(r"(?:.*?_)?(?P<student>[^_]+)_attempt_(?P<time>\d{4}(?:-\d\d){5})(?:_(?P<file>.+)|\.txt)")
_CANVAS = re.compile(
    r"(?P<name>\D*?)_?(?:(?i:late)_)?(?P<id>\d\d+)_(?:(?P<upload>\d\d+)_(?P<file>.+)|(?:text|link)\.html)"
)
_CANVAS_REPEAT = re.compile(r"-\d+(?=\.\w+$)")  # model-1.py is a second upload of model.py
_GRADESCOPE = "submission_metadata.yml"


@dataclass
class Roster:
    work: dict[str, list[tuple[Path, str]]] = field(default_factory=dict)  # by student: entries, and their own names
    strays: list[str] = field(default_factory=list)  # the files that are nobody's and hold no code

    def add(self, student: str, entry: Path, name: str = "") -> None:
        self.work.setdefault(student, []).append((entry, name))


def entries_of(folder: Path) -> list[Path]:
    return sorted(
        (path for path in folder.iterdir() if not is_litter(path.name)), key=lambda path: path.name.casefold()
    )


def class_folder(top: Path, is_unpacked: bool) -> Path:
    """macOS and Gradescope put one folder around all the submissions."""
    while len(entries := entries_of(top)) == 1 and entries[0].is_dir() and not _MOODLE.fullmatch(entries[0].name):
        inner = entries_of(entries[0])
        holds_several = len(inner) > 1 or any(path.is_dir() for path in inner)
        if not (is_unpacked and holds_several) and not (entries[0] / _GRADESCOPE).is_file():
            break
        top = entries[0]
    return top


def roster(folder: Path, ours: set[str]) -> Roster:
    """`ours` are the real paths of this run's own output."""
    entries = [each for each in entries_of(folder) if os.path.realpath(each) not in ours and each.name != _GRADESCOPE]
    found, submitters, uploads = Roster(), _submitters(folder / _GRADESCOPE), _canvas_uploads(entries)
    for entry in entries:
        if entry.name in submitters:
            found.add(f"{submitters[entry.name]} ({entry.name})", entry)
        elif match := _MOODLE.fullmatch(entry.name):
            found.add(match["student"], entry, match["file"])
        elif match := _BLACKBOARD.fullmatch(entry.name):
            found.add(f"{match['student']}_{match['time']}", entry, match["file"] or entry.name)
        elif match := uploads.get(entry):
            name = _CANVAS_REPEAT.sub("", match["file"] or entry.name)
            found.add(f"{match['name']}_{match['id']}".lstrip("_"), entry, name)
        elif entry.is_dir() or is_source(entry.name) or is_archive(entry.name):
            found.add(entry.name, entry)
        else:
            found.strays.append(entry.name)
    return found


def _canvas_uploads(entries: list[Path]) -> dict[Path, re.Match[str]]:
    """cs_224_2025_ann.py and cs_224_2025_bo.py have Canvas's form too, but share one number for the upload."""
    uploads = {entry: match for entry in entries if (match := _CANVAS.fullmatch(entry.name)) and entry.is_file()}
    numbers = {(match["id"], match["upload"]) for match in uploads.values()}
    return {} if len(uploads) > 1 and len(numbers) == 1 else uploads


def _submitters(metadata: Path) -> dict[str, str]:
    """By the name of each submission's folder. Without readable metadata, the rows have those names alone."""
    if not metadata.is_file():
        return {}
    import yaml

    try:  # the base loader makes only strings, lists and dicts, whatever tags Ruby wrote
        submissions = yaml.load(metadata.read_bytes(), getattr(yaml, "CBaseLoader", yaml.BaseLoader))
    except yaml.YAMLError:
        return {}
    names = {}
    for folder, fields in submissions.items() if isinstance(submissions, dict) else ():
        match fields:
            case {":submitters": [*people]} if people and all(isinstance(person, dict) for person in people):
                names[folder] = ", ".join(str(person.get(":name", "")) for person in people)
    return names
