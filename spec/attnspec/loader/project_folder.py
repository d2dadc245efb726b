"""The folder of a file's project. It rests on the files alone, never on the working directory."""

import os
import re
import stat
from collections.abc import Iterator
from itertools import islice, takewhile
from pathlib import Path

from attnspec.loader.folders import is_another_version, is_package, is_repository, is_source, may_hold_source
from attnspec.loader.modules import file_at, is_installed
from attnspec.loader.unparsed import CONFIG_SUFFIXES, imports_in, size_limit, text_of

MAX_ANCESTORS = 5
MAX_SCRIPTS = 100  # that are read for each folder above
_MAX_ENTRIES = 2000  # a folder with more is no folder of scripts
_CONFIG = re.compile(rf"""["']([\w./-]+(?:{"|".join(map(re.escape, CONFIG_SUFFIXES))}))["']""")


def project_folder(path: Path) -> Path:
    """The nearest root of a repository; or else the smallest folder that holds all the file's relatives."""
    folders = ancestors(path)
    if marked := next(filter(is_repository, folders), None):
        return marked
    farthest = max(map(folders.index, _folders_of_relatives(path, folders)), default=0)
    return next((folder for folder in folders[farthest:] if not is_package(folder)), folders[farthest])


def ancestors(path: Path) -> list[Path]:
    """The folders above a file that may belong to its project, nearest first."""
    folders = []
    for folder in path.parents:
        folders.append(folder)
        if os.path.exists(folder / ".git") or (len(folders) > MAX_ANCESTORS and not is_package(folder)):
            break
    return folders


def _folders_of_relatives(path: Path, above: list[Path]) -> set[Path]:
    """The folders above the file that hold what it imports, a config that it names, or a script that imports it."""
    text = _text(path)
    folders = {_holder_of_import(name, above) for name in imports_in(text)}
    folders |= {_holder_of_config(name, above) for name in _CONFIG.findall(text)}
    importable = takewhile(lambda branch: branch.name.isidentifier(), above[:-1])
    folders |= {branch.parent for branch in importable if _is_imported_from(branch, path)}
    return {folder for folder in folders if folder and not _is_shared(folder)}


def _is_shared(folder: Path) -> bool:
    """Such as / and /tmp, where files of the same name meet by chance."""
    return folder == folder.parent or bool(folder.stat().st_mode & stat.S_ISVTX)


def _text(path: Path) -> str:
    try:
        return text_of(path, size_limit(path)) if os.path.isfile(path) else ""
    except OSError:
        return ""


def _holder_of_import(name: str, above: list[Path]) -> Path | None:
    parts = name.lstrip(".").split(".")
    if level := len(name) - len(name.lstrip(".")):
        return next((folder for folder in above[level - 1 : level] if _holds(folder, parts)), None)
    holder = next((folder for folder in above if _holds(folder, parts) or _holds(folder / "src", parts)), None)
    return None if holder is None or is_installed(parts[0]) else holder


def _holds(folder: Path, parts: list[str]) -> bool:
    """Whether the folder has the module of this dotted name, whose last part may be a name in the module."""
    files = (file_at(folder.joinpath(*some)) for some in (parts, parts[:-1]) if some)
    return any(file and os.path.isfile(file) for file in files)


def _holder_of_config(name: str, above: list[Path]) -> Path | None:
    if os.path.isabs(name):
        return None
    file = next((Path(os.path.normpath(folder / name)) for folder in above if os.path.isfile(folder / name)), None)
    return next((folder for folder in above if file.is_relative_to(folder)), None) if file else None


def _is_imported_from(branch: Path, path: Path) -> bool:
    """Whether a nearby script imports from this folder above the file. It may reach the file through others."""
    scripts = () if _is_shared(branch.parent) else islice(_scripts(branch.parent, path), MAX_SCRIPTS)
    return any(_imports_from(branch, script) for script in scripts)


def _imports_from(branch: Path, script: Path) -> bool:
    """By the folder's name; or by a name inside it, if it is `src` or the script puts it on sys.path."""
    text = _text(script)
    is_root = branch.name == "src" or re.search(rf"""sys\.path.*["'/]{branch.name}/?["']""", text)
    if not is_root and branch.name not in text:
        return False
    for parts in (name.split(".") for name in imports_in(text) if not name.startswith(".")):
        if parts[0] == branch.name and _holds(branch.parent, parts):
            if script.parent == branch.parent or not _holds(script.parent, parts):
                return True
        elif is_root and _holds(branch, parts) and not _holds(script.parent, parts):
            return True
    return False


def _scripts(folder: Path, path: Path) -> Iterator[Path]:
    """Those in the folder, and then those in its subfolders that are not another project."""
    entries = _entries(folder)
    yield from (entry for entry in entries if is_source(entry.name))
    for inner in entries:
        if os.path.isdir(inner) and _may_be_of_its_project(inner, path):
            yield from (entry for entry in _entries(inner) if is_source(entry.name))


def _may_be_of_its_project(folder: Path, path: Path) -> bool:
    return (
        may_hold_source(folder)
        and not folder.is_symlink()
        and not is_repository(folder)
        and not is_another_version(folder, path)
    )


def _entries(folder: Path) -> list[Path]:
    try:
        with os.scandir(folder) as listed:
            names = [entry.name for entry in islice(listed, _MAX_ENTRIES + 1)]
    except OSError:
        return []
    return [folder / name for name in sorted(names)] if len(names) <= _MAX_ENTRIES else []
