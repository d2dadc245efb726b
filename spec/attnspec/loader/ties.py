"""What ties a file to the folders above it: its imports, the configs that it names, and the scripts that import it."""

import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from attnspec.loader.folders import is_marked, is_package, is_rival, is_source, may_hold_source
from attnspec.loader.guard import CONFIG_SUFFIXES, MAX_CONFIG_BYTES
from attnspec.loader.modules import file_at, is_installed
from attnspec.loader.skim import imports_in, text_of
from attnspec.loader.sources import MAX_BYTES, is_notebook

MAX_SCRIPTS = 100  # that are read for each folder above
_MAX_ENTRIES = 2000  # a folder with more is no folder of scripts
_CONFIG = re.compile(rf"""["']([\w./-]+(?:{"|".join(map(re.escape, CONFIG_SUFFIXES))}))["']""")


def tied_folders(path: Path, above: list[Path]) -> set[Path]:
    """Those of the folders above the file, which are given nearest first, that it has a tie with."""
    text = _text(path)
    tied = {_holder_of_import(name, above) for name in imports_in(text)}
    tied |= {_holder_of_config(name, above) for name in _CONFIG.findall(text)}
    tied.add(next((folder for folder in above[1:] if _has_importer(folder, path)), None))
    return {folder for folder in tied if folder}


def _text(path: Path) -> str:
    try:
        return text_of(path, MAX_BYTES if is_notebook(path) else MAX_CONFIG_BYTES) if os.path.isfile(path) else ""
    except OSError:
        return ""


def _holder_of_import(name: str, above: list[Path]) -> Path | None:
    parts = name.lstrip(".").split(".")
    if level := len(name) - len(name.lstrip(".")):
        return next((folder for folder in above[level - 1 : level] if _holds(folder, parts)), None)
    holder = next((folder for folder in above if _holds(folder, parts) or _holds(folder / "src", parts)), None)
    return None if holder is None or is_installed(parts[0]) else holder


def _holds(folder: Path, parts: list[str]) -> bool:
    """The last part may be a name in the module."""
    files = (file_at(folder.joinpath(*some)) for some in (parts, parts[:-1]) if some)
    return any(file and os.path.isfile(file) for file in files)


def _holder_of_config(name: str, above: list[Path]) -> Path | None:
    if os.path.isabs(name):
        return None
    file = next((Path(os.path.normpath(folder / name)) for folder in above if os.path.isfile(folder / name)), None)
    return next((folder for folder in above if file.is_relative_to(folder)), None) if file else None


def _has_importer(folder: Path, path: Path) -> bool:
    """Whether a script here imports the file: by its dotted name from here, or after adding its folder to sys.path."""
    names = _names(path, folder) | _names(path, folder / "src")
    start = next((above for above in path.parents if not is_package(above)), path.parent)
    on_path = re.compile(rf"sys\.path.*\b{re.escape(start.name)}\b")
    bare_names = _names(path, start) if start.parent == folder else set()
    if not names and not bare_names:
        return False
    for text in map(_text, islice(_scripts(folder, path), MAX_SCRIPTS)):
        wanted = names | bare_names if on_path.search(text) else names
        if any(f"{imported}.".startswith(f"{name}.") for imported in imports_in(text) for name in wanted):
            return True
    return False


def _names(path: Path, root: Path) -> set[str]:
    """The dotted names from this root of the file and of the packages that hold it."""
    modules = [path.with_suffix(""), *filter(is_package, path.parents)]
    routes = (module.relative_to(root).parts for module in modules if root in module.parents)
    return {".".join(route) for route in routes if all(map(str.isidentifier, route))}


def _scripts(folder: Path, path: Path) -> Iterator[Path]:
    """Those in the folder, and then those in its subfolders that are neither above the file nor another project."""
    entries = _entries(folder)
    yield from (entry for entry in entries if is_source(entry.name))
    for inner in entries:
        if os.path.isdir(inner) and inner not in path.parents and _is_open_to(inner, path):
            yield from (entry for entry in _entries(inner) if is_source(entry.name))


def _is_open_to(folder: Path, path: Path) -> bool:
    return may_hold_source(folder) and not folder.is_symlink() and not is_marked(folder) and not is_rival(folder, path)


def _entries(folder: Path) -> list[Path]:
    try:
        with os.scandir(folder) as listed:
            names = [entry.name for entry in islice(listed, _MAX_ENTRIES + 1)]
    except OSError:
        return []
    return [folder / name for name in sorted(names)] if len(names) <= _MAX_ENTRIES else []
