"""Find the file of a module from its name, without importing it or its parents."""

import os
import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path

_OURS = ("attnspec", "torch")  # the check runs on these, wherever they are installed


def file_at(stem: str | Path) -> Path | None:
    """The file of the module at this path. A folder without an `__init__.py` gives the one that it would have."""
    for ending in (f"{os.sep}__init__.py", ".py", ".ipynb"):
        if os.path.isfile(f"{stem}{ending}"):
            return Path(f"{stem}{ending}")
    return Path(stem, "__init__.py") if os.path.isdir(stem) else None


def in_site_packages(path: str | Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)


def _spec(package: str) -> ModuleSpec | None:
    """For a name without dots, `find_spec` imports nothing."""
    try:
        return find_spec(package)
    except (ImportError, ValueError):
        return ModuleSpec(package, None, origin="made in memory") if package in sys.modules else None


def origin_of(package: str) -> str | None:
    spec = _spec(package)
    if spec and not spec.origin:  # any folder on sys.path passes for a namespace package
        return "" if any(map(in_site_packages, spec.submodule_search_locations or ())) else None
    return spec.origin if spec else None


def is_installed(package: str) -> bool:
    return origin_of(package) is not None


def places_of(package: str) -> list[Path]:
    """The folders of a top-level package on Python's path, or the file of a top-level module."""
    spec = _spec(package)
    if spec and spec.submodule_search_locations:
        return [Path(folder) for folder in spec.submodule_search_locations]
    return [Path(str(spec.origin))] if spec and spec.has_location else []


def file_of(name: str) -> Path | None:
    """As `file_at`, for a module on Python's path."""
    package, *inner = name.split(".")
    for place in places_of(package):
        if place.suffix == ".py" and not inner and place.is_file():
            return place
        if path := file_at(place.joinpath(*inner)):
            return path
    return None


def is_library(name: str) -> bool:
    """Whether the module really lives in site-packages or comes with Python. An editable install does not."""
    package = name.partition(".")[0]
    if package in _OURS or package in sys.stdlib_module_names:
        return is_installed(package)
    own = [place for place in places_of(package) if not in_site_packages(place.resolve())]
    path = file_of(name)
    return is_installed(package) and not (own and (path is None or any(map(path.is_relative_to, own))))
