"""A target as it is typed: a path, a pattern or a module's name, and then perhaps `:Name(arguments)`."""

import glob
import os
import re
from pathlib import Path

from attnspec.loader.errors import LoadError
from attnspec.loader.frameworks import advice_for_file, is_graph
from attnspec.loader.modules import file_at, file_of, is_library, places_of
from attnspec.loader.saved_models import CONFIG
from attnspec.loader.sources import home

_CODE = (".py", ".ipynb", "")
_DOTTED = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"
_NAMED = re.compile(rf"(.+?):({_DOTTED})\s*(?:\((.*)\))?\s*", re.DOTALL)


def split(target: str, folder: Path) -> tuple[str, str | None, str | None]:
    """The place, the name and the arguments. A file in the folder may have a colon in its own name."""
    named = None if os.path.exists(folder / target) else _NAMED.fullmatch(target)
    return (named[1], named[2], named[3]) if named else (target, None, None)


def matches(place: str, folder: Path) -> list[str]:
    """What a path or a pattern stands for, seen from the folder. A file that exists is never taken for a pattern."""
    place = os.path.expanduser(place)
    if place and os.path.exists(folder / place):
        return [place]
    return sorted(glob.glob(place, root_dir=folder, recursive=True))


def expand(target: str) -> list[str]:
    """A target for each match of a pattern. Shells on Windows leave that to us, and all do before `:Name`."""
    place = split(target, home())[0]
    return [path + target.removeprefix(place) for path in matches(place, home())] or [target]


def find(target: str) -> tuple[Path | str, str | None, str | None]:
    """One target's real path or installed module, its name and its arguments. Runs nothing. Raises LoadError."""
    place, name, arguments = split(target, home())
    paths = matches(place, home())
    if len(paths) > 1:
        raise LoadError(f"{place} matches {len(paths)} paths, such as {paths[0]} and {paths[1]}. Name one of them.")
    if paths:
        return _checkable(paths[0]), name, arguments
    if re.fullmatch(_DOTTED, place) and not place.endswith((".py", ".ipynb", ".onnx")):
        return _module(place), name, arguments
    if re.search(r"\.(py|ipynb):", place):
        raise LoadError(f"{target} is not of the form FILE:Name or FILE:Name(arguments).")
    if re.search(r"[*?]", place):
        raise LoadError(f"nothing matches the pattern {place}.")
    raise LoadError(f"there is no file or folder named {place or repr(place)}.")


def _checkable(place: str) -> Path:
    path = home() / place
    if is_graph(path):
        return path.parent.resolve() / path.name  # a link may lead to a file without the suffix
    if path.is_file() and (advice := advice_for_file(path)):
        raise LoadError(f"{place} cannot be checked as it is. {advice}")
    if path.name == CONFIG:  # in the hub's cache it is a link to a file without a name, far from its weights
        return path.parent.resolve() / CONFIG
    if not path.is_dir() and not (path.is_file() and path.suffix.lower() in _CODE):
        raise LoadError(f"{place} is not a .py file, a notebook, an .onnx file or a folder.")
    return path.resolve()


def _module(name: str) -> Path | str:
    """Its file or folder; or its name if it is a library's, which alone is safe to import as usual."""
    local = file_at(home().joinpath(*name.split(".")))
    if local and local.exists():
        return local.resolve()
    if is_library(name):
        return name
    if path := file_of(name):
        return path.resolve() if path.exists() else path.parent.resolve()
    if places := places_of(name.partition(".")[0]):
        raise LoadError(f"there is no Python file for {name} in {places[0]}.")
    raise LoadError(f"there is no file, folder or installed module named {name}.")
