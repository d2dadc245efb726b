"""Run a script, a module or a notebook as Python would, but for its loops, and say whose fault an error is."""

import ast
import builtins
import linecache
import os
import runpy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from importlib.util import decode_source
from pathlib import Path
from traceback import walk_tb
from types import CodeType, ModuleType
from typing import Any

import torch

from attnspec.confinement import may_be_refusal
from attnspec.confinement.refusals import chain
from attnspec.errors import describe
from attnspec.loader import AbsentError, LoadError
from attnspec.loader.ipython import SHELL, shell
from attnspec.loader.sources import Source, bytes_of, read
from attnspec.result import Command
from attnspec.subject import Place
from attnspec.trace.frames import is_raised_by_user, is_users
from attnspec.watch.endings import NAME, Loops, with_endings
from attnspec.watch.places import is_own, place_of
from attnspec.watch.watcher import Watcher

_TORCH = Path(torch.__file__).parent


def execute(command: Command, notes: list[str]) -> None:
    """Call it within `as_main`. Raises LoadError if the script cannot be read, and whatever the script raises."""
    if command.is_module:
        runpy._run_module_as_main(command.target)  # type: ignore[attr-defined]  # as `python -m` does
        return
    path = Path(os.path.abspath(command.target))
    source = read(path)
    notes += [*source.lost.notes, *source.lost.parts.values()]
    for place, written in source.written.items():  # by `%%writefile`
        place.parent.mkdir(parents=True, exist_ok=True)
        place.write_text(written.text, "utf-8")
    sys.modules["__main__"].__file__ = str(path)
    if path.suffix == ".ipynb":  # where it needs no import
        vars(sys.modules["__main__"])["display"] = lambda *shown, **_: print(*shown)
    exec(_compiled(source), vars(sys.modules["__main__"]))


def _remember_lines(name: str, text: str) -> None:
    """The text that runs may not be the one on the disk. Only a line feed ends a line of it."""
    linecache.cache[name] = (len(text), None, [f"{line}\n" for line in text.split("\n")], name)


def _compiled(source: Source) -> CodeType:
    name = str(source.path)
    _remember_lines(name, source.text)
    try:
        return compile(with_endings(source.tree), name, "exec", dont_inherit=True)
    except SyntaxError as error:
        raise LoadError(f"{source.where(error.lineno or 1)} has a syntax error: {error.msg}.") from error


@contextmanager
def as_main(command: Command, loops: Loops) -> Iterator[None]:
    """Give the script its arguments, its path and a `__main__`, and rewrite the loops of what it imports."""
    folder = Path.cwd() if command.is_module else Path(command.target).resolve().parent
    get_code = SourceFileLoader.get_code

    def get_code_with_endings(loader: Any, name: str) -> CodeType | None:
        if not is_own(loader.path):
            return get_code(loader, name)
        data = bytes_of(Path(loader.path))
        tree = ast.parse(data, loader.path)
        _remember_lines(loader.path, decode_source(data))
        return compile(with_endings(tree), loader.path, "exec", dont_inherit=True)

    before = sys.argv, sys.path[:], sys.modules["__main__"]
    vars(builtins).update({NAME: loops, SHELL: shell})
    SourceFileLoader.get_code = get_code_with_endings  # type: ignore[assignment]
    sys.argv, sys.modules["__main__"] = [command.target, *command.arguments], ModuleType("__main__")
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        del SourceFileLoader.get_code  # it is inherited
        sys.argv, sys.path[:], sys.modules["__main__"] = before


def raised_at(error: BaseException, otherwise: str) -> Place:
    own = [(frame, line) for frame, line in walk_tb(error.__traceback__) if is_own(frame.f_code.co_filename)]
    return place_of(*own[-1]) if own else Place(otherwise)


def excuse(error: BaseException, watcher: Watcher, loops: Loops) -> str | None:
    """Why an error may not be the script's own fault, with what to do. None if it is."""
    files = [frame.f_code.co_filename for frame, _ in walk_tb(error.__traceback__)]
    if any(map(_is_offline, chain(error))):
        return "It needs the network, which is off: give `--network` before the script's name."
    if isinstance(error, ImportError):
        return "Install what it imports."
    if isinstance(error, EOFError):
        return "It waits for input, and gets none here."
    if isinstance(error, AbsentError):
        return "Shell lines and magics are not run."
    if any(Path(file).is_relative_to(_TORCH / "cuda") for file in files) and not torch.cuda.is_available():
        return "It needs a GPU, and there is none."
    if _may_follow_from_stopping(error, watcher, loops):
        return "That may be because its loops were ended early, and its model has hardly learned."
    if may_be_refusal(error) or isinstance(error, MemoryError | SystemExit | KeyboardInterrupt):
        return "Give it the files and arguments that it needs; `--show-output` shows what it printed."
    is_in_a_library = not all(map(is_own, [file for file in files if is_users(file)][-1:]))
    if is_raised_by_user(error) or is_in_a_library or not (watcher.passes or isinstance(error, NameError)):
        return "See whether it runs by itself; `--show-output` shows what it printed."
    return None


def _is_offline(error: BaseException) -> bool:
    """The worker's refusal, or that of Hugging Face's hub, which is told that it is offline."""
    is_the_hubs = type(error).__name__ in ("OfflineModeIsEnabled", "LocalEntryNotFoundError")
    return is_the_hubs or (isinstance(error, AbsentError) and isinstance(error, OSError))


def _may_follow_from_stopping(error: BaseException, watcher: Watcher, loops: Loops) -> bool:
    """Shapes that do not fit in a model, before it has decoded at any length, would not fit in a full run either."""
    is_in_the_model = any(frame.f_code.co_name == "forward" for frame, _ in walk_tb(error.__traceback__))
    if is_in_the_model and isinstance(error, RuntimeError) and watcher.steps.linked < 4:
        return False
    return loops.has_ended_any or watcher.steps.has_steered


def told(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f"exited with {error.code!r}"
    return f"raised {describe(error).rstrip('.')}"
