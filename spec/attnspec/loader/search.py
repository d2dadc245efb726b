"""Find things on disk: a project's roots, the file that an import means, and a folder's model files."""

import os
import re
import sys
from importlib.util import find_spec
from pathlib import Path

from attnspec.loader.absent import LoadError
from attnspec.loader.sources import home, shown

MAX_FILES = 2000  # Python files and notebooks in a folder
MAX_ANCESTORS = 5
_FEW_FOLDERS = 12
_MARKERS = (".git", "pyproject.toml", "setup.py", "requirements.txt")
_NOT_SOURCE = {"__pycache__", "site-packages", "node_modules", "build", "dist", "tests", "test", "wandb"}
_STARTUP = {"os", "io", "abc", "site", "codecs", "stat", "math", *sys.builtin_module_names}  # no script can shadow them


def _ancestors(path: Path) -> list[Path]:
    folders = []
    for folder in path.parents:
        folders.append(folder)
        if (folder / ".git").exists() or (len(folders) > MAX_ANCESTORS and not _is_package(folder)):
            break
    return folders


def _is_package(folder: Path) -> bool:
    return (folder / "__init__.py").is_file()


def project_folder(path: Path) -> Path:
    """The nearest folder that looks like a repository's root; or else the one that the user works in."""
    folders = _ancestors(path)
    marked = (folder for folder in folders if any((folder / marker).exists() for marker in _MARKERS))
    outside_packages = next((folder for folder in folders if not _is_package(folder)), path.parent)
    return next(marked, home() if home() in folders else outside_packages)


def roots_of(path: Path) -> list[Path]:
    """Where a file's absolute imports may start, likeliest first."""
    folders = _ancestors(path)
    return list(dict.fromkeys([*folders, project_folder(path) / "src", folders[-1].parent, home()]))


def file_at(stem: str | Path) -> Path | None:
    """The file of the module at this path. A folder without an `__init__.py` gives the one that it would have."""
    for ending in (f"{os.sep}__init__.py", ".py", ".ipynb"):
        if os.path.isfile(f"{stem}{ending}"):
            return Path(f"{stem}{ending}")
    return Path(stem, "__init__.py") if os.path.isdir(stem) else None


def defines(path: Path, name: str) -> bool:
    return bool(re.search(rf"^(def |class )?{name}\b", path.read_text("utf-8", "replace"), re.MULTILINE))


def origin_of(package: str) -> str | None:
    try:
        spec = find_spec(package)
    except (ImportError, ValueError):
        return "" if package in sys.modules else None
    if spec and not spec.origin:  # any folder on sys.path passes for a namespace package
        return "" if any("-packages" in folder for folder in spec.submodule_search_locations or ()) else None
    return spec.origin if spec else None


def is_installed(package: str) -> bool:
    return origin_of(package) is not None


def locate(name: str, roots: tuple[Path, ...], importer: Path) -> Path | None:
    """The project's file for `import name`, or None where it means an installed module or nothing."""
    parts = name.split(".")
    if parts[0] in _STARTUP or parts[0] == "attnspec":
        return None
    folders = dict.fromkeys([*roots, importer.parent])
    found = [(root, path) for root in folders if (path := file_at(os.path.join(root, *parts))) and path != importer]
    if not found:
        if is_installed(parts[0]):
            return None
        return _only_one(parts, project_folder(importer)) or _renamed(parts, importer)
    origin = origin_of(parts[0])
    for root, path in sorted(found, key=lambda entry: not entry[1].exists()):
        if origin is None and (path.exists() or any(path.parent.glob("*.py")) or any(path.parent.glob("*/*.py"))):
            return path
        if origin is None:  # a folder of data or logs, such as wandb/
            continue
        # As in Python, a script's own folder comes before what is installed; the inside of a package does not.
        top = file_at(root / parts[0])
        if top and str(top) == origin:  # the project is itself installed, or on sys.path
            return None if "-packages" in origin else path
        run_from = root in (roots[0], project_folder(importer)) and not _is_package(root)
        if top and top.suffix == ".py" and top.exists() and run_from:
            return path
    return None


def _only_one(parts: list[str], project: Path) -> Path | None:
    """An editor puts its source folders on the path. If just one of the project's has the module, that is it."""
    if not any((project / marker).exists() for marker in _MARKERS) and len(list(project.glob("*/"))) > _FEW_FOLDERS:
        return None
    found = [path for depth in ("*", "*/*") for path in project.glob(f"{depth}/{'/'.join(parts)}.py")]
    return found[0] if len(found) == 1 and all(map(may_hold_source, found[0].parents[:2])) else None


def _renamed(parts: list[str], importer: Path) -> Path | None:
    """A project that imports itself as `pkg.x` may lie in a folder such as `pkg-main`, as a download does."""
    folders = (f for f in _ancestors(importer) if parts[0].lower() in f.name.lower().replace("-", "_"))
    found = (file_at(folder.joinpath(*parts[1:])) for folder in folders if len(parts) > 1)
    return next((path for path in found if path and path.exists() and path != importer), None)


def sources_in(folder: Path) -> list[Path]:
    paths: list[Path] = []
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if may_hold_source(Path(parent, name)))
        names = (name for name in sorted(files) if not name.startswith((".", "test_")))
        paths += [Path(parent, name) for name in names if name.lower().endswith((".py", ".ipynb"))]
        if len(paths) > MAX_FILES:
            raise LoadError(f"{shown(folder)} holds over {MAX_FILES} Python files. Name a smaller folder, or the file.")
    return paths


def may_hold_source(folder: Path) -> bool:
    environment = any(os.path.exists(folder / mark) for mark in ("pyvenv.cfg", "conda-meta"))
    return not (folder.name.startswith(".") or folder.name in _NOT_SOURCE or environment)
