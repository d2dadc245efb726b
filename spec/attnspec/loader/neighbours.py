"""The other files of a target's project. They are read for how the model is built, and are not run."""

import ast
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from types import ModuleType

from attnspec.loader import syntax
from attnspec.loader.absent import Absent
from attnspec.loader.errors import LoadError
from attnspec.loader.folders import is_another_version, is_source, may_hold_source
from attnspec.loader.import_statements import run_import
from attnspec.loader.project import Project
from attnspec.loader.scope import Scope
from attnspec.loader.sources import Source, read
from attnspec.loader.unparsed import CONFIG_SUFFIXES, size_limit

MAX_FOLDERS = 100
MAX_FILES = 100  # of each kind; the nearest to the project's root are taken
_SCRIPT = re.compile("train|main|run", re.IGNORECASE)
_IMPORT = re.compile(r'(?m)^[ \t"]*(?:from|import) .*')  # a notebook's lines are in quotes
_UNKNOWN = Absent("a name", "the file does not import it from the project")


def _texts(paths: list[Path]) -> Iterator[tuple[Path, str]]:
    for path in list(dict.fromkeys(paths))[:MAX_FILES]:
        with suppress(OSError):
            if path.is_file() and path.stat().st_size <= size_limit(path):
                yield path, path.read_text("utf-8-sig", "replace")


class Neighbours:
    def __init__(self, project: Project, entry: Path) -> None:
        self._project, self._entry = project, entry
        self._read = cache(read)

    @cached_property
    def _files(self) -> list[Path]:
        """Nearest to the project's root first."""
        folders, files = [self._project.folder_of(self._entry)], []
        for folder in folders:
            with suppress(OSError), os.scandir(folder) as entries:
                for entry in sorted(entries, key=lambda entry: entry.name):
                    if entry.is_dir(follow_symlinks=False):
                        if len(folders) < MAX_FOLDERS and self._belongs(Path(entry)):
                            folders.append(Path(entry))
                    elif entry.name.lower().endswith((".py", ".ipynb", *CONFIG_SUFFIXES)):
                        files.append(Path(entry))
        return files

    def _belongs(self, folder: Path) -> bool:
        return may_hold_source(folder) and not is_another_version(folder, self._entry)

    @cached_property
    def _related(self) -> dict[Path, str]:
        """The target, the files that import it however indirectly, and all that those import. Scripts come first."""
        paths = [path for path in self._files if is_source(path.name)]
        texts = dict(_texts([self._entry, *sorted(paths, key=lambda path: not _SCRIPT.search(path.stem))]))
        imports = {path: set(re.findall(r"\w+", " ".join(_IMPORT.findall(text)))) for path, text in texts.items()}

        def imports_it(importer: Path, path: Path) -> bool:
            return (path.parent.name if path.stem == "__init__" else path.stem) in imports.get(importer, ())

        related = [self._entry]  # each loop also visits what it adds
        for path in related:
            related += [other for other in texts if other not in related and imports_it(other, path)]
        for path in related:
            related += [other for other in texts if other not in related and imports_it(path, other)]
        return {path: text for path, text in texts.items() if path in related}

    def sources(self, mentioning: str = "") -> Iterator[Source]:
        for path, text in self._related.items():
            if mentioning in text:
                with suppress(LoadError):
                    source = self._read(path)
                    yield from (source, *source.written.values())

    def configs(self) -> Iterator[str]:
        return (text for _, text in _texts([path for path in self._files if path.suffix.lower() in CONFIG_SUFFIXES]))

    def value(self, source: Source, name: str) -> object:
        """What a name means in a file, or an Absent. Only the module that the file imports it from is loaded."""
        loaded = self._project.loaded(source.path)
        if loaded and name in vars(loaded):
            return vars(loaded)[name]
        scope = Scope(self._project, ModuleType("neighbour"), source, self._project.layout_of(source.path))
        imports = [node for node in ast.walk(source.tree) if isinstance(node, syntax.Import)]
        named = [(node, alias) for node in imports for alias in node.names if syntax.bound_name(alias) == name]
        stars = [(node, node.names[0]) for node in imports if node.names[0].name == "*"]
        for node, alias in named or stars[::-1]:
            if isinstance(node, ast.Import):
                run_import(scope, ast.Import([alias]))
            elif named or scope.file_for(node.module or "", node.level):
                run_import(scope, ast.ImportFrom(node.module, [alias], node.level))
            if name in scope.globals:
                return scope.globals[name]
        return _UNKNOWN

    def modules(self, name: str) -> list[ModuleType]:
        """The module of this name and those that it imports, if it is one of the project's."""
        return self._project.reached([sys.modules[name]] if self._project.owns(name) else [])
