"""The file that an import means. That rests on the files alone, never on the working directory."""

import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from attnspec.loader.folders import is_another_version, is_package, is_repository, may_hold_source
from attnspec.loader.modules import file_at, in_site_packages, origin_of
from attnspec.loader.project_folder import ancestors
from attnspec.loader.sources import Source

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
    folders = ancestors(path)
    return Layout(project, list(dict.fromkeys([*folders, project / "src", folders[-1].parent])))


def enclosing_package(name: str, members: Sequence[str], importer: Path) -> Path | None:
    """In transformer/, `from transformer import encoder` means the folder, though transformer.py lies closer."""
    for folder in importer.parents:
        if folder.name == name != "attnspec" and folder.is_dir():
            modules = [folder / f"{each}.py" for each in members if f"{each}.py" in os.listdir(folder)]
            # `from attention import attention` may be a function of attention/attention.py.
            if any(path.stem != name or not _defines(path, name) for path in modules):
                return folder / "__init__.py"
    return None


def _defines(path: Path, name: str) -> bool:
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
    origin = origin_of(parts[0])
    found = sorted(candidates(name, roots, importer), key=lambda entry: not entry[1].exists())
    if origin is not None:
        return _shadowing(parts[0], origin, found, run_from=(roots[0], project))
    if found:
        return next((path for _, path in found if _holds_code(path)), None)
    return _only_one(parts, project, importer) or _renamed(parts, importer)


def _holds_code(path: Path) -> bool:
    """A folder of data or logs, such as wandb/, is no package."""
    return path.exists() or any(path.parent.glob("*.py")) or any(path.parent.glob("*/*.py"))


def _shadowing(package: str, origin: str, found: list[tuple[Path, Path]], run_from: tuple[Path, ...]) -> Path | None:
    """As in Python, a script's own folder comes before what is installed; the inside of a package does not."""
    for root, path in found:
        top = file_at(root / package)
        if top and origin and top.resolve() == Path(origin).resolve():  # the project is installed, or on sys.path
            return None if in_site_packages(top) else path
        if top and top.suffix == ".py" and top.exists() and root in run_from and not is_package(root):
            return path
    return None


def _only_one(parts: list[str], project: Path, importer: Path) -> Path | None:
    """An editor puts its source folders on the path. If just one of the project's has the module, that is it."""
    if not is_repository(project) and len(list(project.glob("*/"))) > _FEW_FOLDERS:
        return None
    found = [path for depth in ("*", "*/*") for path in project.glob(f"{depth}/{'/'.join(parts)}.py")]
    found = [path for path in found if not any(is_another_version(folder, importer) for folder in path.parents)]
    return found[0] if len(found) == 1 and all(map(may_hold_source, found[0].parents[:2])) else None


def _renamed(parts: list[str], importer: Path) -> Path | None:
    """A project that imports itself as `pkg.x` may lie in a folder such as `pkg-main`, as a download does."""
    folders = (f for f in ancestors(importer) if parts[0].lower() in f.name.lower().replace("-", "_"))
    found = (file_at(folder.joinpath(*parts[1:])) for folder in folders if len(parts) > 1)
    return next((path for path in found if path and path.exists() and path != importer), None)
