"""A file's project, and the file that an import means. Both rest on the files alone, never on the working directory."""

import os
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

from attnspec.loader.folders import is_marked, is_package, is_rival, may_hold_source
from attnspec.loader.modules import file_at, in_site_packages, is_installed, origin_of
from attnspec.loader.sources import Source
from attnspec.loader.ties import tied_folders

MAX_ANCESTORS = 5
_FEW_FOLDERS = 12
_STARTUP = {"os", "io", "abc", "site", "codecs", "stat", "math", *sys.builtin_module_names}  # no script can shadow them


@dataclass
class Layout:
    """Where a script finds things. The modules that it imports share it, as they would share sys.path."""

    folder: Path  # the project
    roots: list[Path]  # where absolute imports may start, likeliest first
    written: dict[Path, Source] = field(default_factory=dict)  # by notebooks; these come before the files on disk

    def written_at(self, stem: Path) -> Path | None:
        """As `file_at`, among the written files."""
        for path in self.written:
            if path.with_suffix("") == stem:
                return path
        for path, source in self.written.items():
            if stem in path.parents and stem not in source.path.parents:  # a folder that the cell names
                return stem / "__init__.py"
        return None


def layout_of(path: Path, project: Path) -> Layout:
    folders = _ancestors(path)
    return Layout(project, list(dict.fromkeys([*folders, project / "src", folders[-1].parent])))


def _ancestors(path: Path) -> list[Path]:
    folders = []
    for folder in path.parents:
        folders.append(folder)
        if os.path.exists(folder / ".git") or (len(folders) > MAX_ANCESTORS and not is_package(folder)):
            break
    return folders


def project_folder(path: Path) -> Path:
    """The nearest folder that looks like a repository's root; or else the least one that holds all the file's ties."""
    folders = _ancestors(path)
    if marked := next(filter(is_marked, folders), None):
        return marked
    farthest = max(map(folders.index, tied_folders(path, folders)), default=0)
    return next((folder for folder in folders[farthest:] if not is_package(folder)), folders[farthest])


def defines(path: Path, name: str) -> bool:
    return bool(re.search(rf"^(def |class )?{name}\b", path.read_text("utf-8", "replace"), re.MULTILINE))


def candidates(name: str, roots: tuple[Path, ...], importer: Path) -> list[tuple[Path, Path]]:
    """Each root that has a module of this name, with its file."""
    files = ((root, file_at(root.joinpath(*name.split(".")))) for root in dict.fromkeys([*roots, importer.parent]))
    return [(root, path) for root, path in files if path and path != importer]


def locate(name: str, roots: tuple[Path, ...], importer: Path, project: Path) -> Path | None:
    """The project's file for `import name`, or None where it means an installed module or nothing."""
    parts = name.split(".")
    if parts[0] in _STARTUP or parts[0] == "attnspec":
        return None
    found = candidates(name, roots, importer)
    if not found:
        if is_installed(parts[0]):
            return None
        return _only_one(parts, project, importer) or _renamed(parts, importer)
    origin = origin_of(parts[0])
    for root, path in sorted(found, key=lambda entry: not entry[1].exists()):
        if origin is None and (path.exists() or any(path.parent.glob("*.py")) or any(path.parent.glob("*/*.py"))):
            return path
        if origin is None:  # a folder of data or logs, such as wandb/
            continue
        # As in Python, a script's own folder comes before what is installed; the inside of a package does not.
        top = file_at(root / parts[0])
        if top and origin and top.resolve() == Path(origin).resolve():  # the project is installed, or on sys.path
            return None if in_site_packages(top) else path
        run_from = root in (roots[0], project) and not is_package(root)
        if top and top.suffix == ".py" and top.exists() and run_from:
            return path
    return None


def _only_one(parts: list[str], project: Path, importer: Path) -> Path | None:
    """An editor puts its source folders on the path. If just one of the project's has the module, that is it."""
    if not is_marked(project) and len(list(project.glob("*/"))) > _FEW_FOLDERS:
        return None
    found = [path for depth in ("*", "*/*") for path in project.glob(f"{depth}/{'/'.join(parts)}.py")]
    found = [path for path in found if not any(is_rival(folder, importer) for folder in path.parents)]
    return found[0] if len(found) == 1 and all(map(may_hold_source, found[0].parents[:2])) else None


def _renamed(parts: list[str], importer: Path) -> Path | None:
    """A project that imports itself as `pkg.x` may lie in a folder such as `pkg-main`, as a download does."""
    folders = (f for f in _ancestors(importer) if parts[0].lower() in f.name.lower().replace("-", "_"))
    found = (file_at(folder.joinpath(*parts[1:])) for folder in folders if len(parts) > 1)
    return next((path for path in found if path and path.exists() and path != importer), None)
