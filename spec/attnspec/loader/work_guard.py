"""Stop a top-level statement at the moment when it turns from computing a value to doing work.

This keeps honest scripts from training or downloading. The user's files are kept safe by `attnspec.confinement`.
"""

import argparse
import gc
import io
import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

from attnspec.confinement import is_confined, uses_real_paths
from attnspec.loader.absent import HOOK, Absent, is_users
from attnspec.loader.errors import Refused
from attnspec.loader.unparsed import CONFIG_SUFFIXES, MAX_CONFIG_BYTES

MAX_STEPS = 100_000  # lines of the user's code, for one statement

# The packages that a statement may call. Within them, the functions that match _WORK are still refused.
_LIGHT = sys.stdlib_module_names | {
    *("torch", "numpy", "einops", "packaging", "typing_extensions", "yaml", "toml", "tomli"),
    *("addict", "attr", "attrs", "box", "easydict", "ml_collections", "munch", "omegaconf", "pydantic", "yacs"),
}
_WORK = re.compile(
    r"time\.sleep|builtins\.(input|breakpoint)|(posix|nt)\.(_exit|abort|read)|_?(thread|signal|multiprocessing|asyncio)"
    r"|(concurrent|getpass|pdb|select|atexit)\."
    r"|torch\.(optim|hub|nn\.parallel|serialization|utils\.(data|tensorboard)|onnx|multiprocessing)"
    r"|torch\.(compile|.*\.backward)$"
    r"|torch\.(.*\.)?(set_(default|grad|num|detect|float32)|use_deterministic|init_process_group)"
)
# These may be called in any package that is loaded already.
_HARMLESS = re.compile(r"^attnspec\.(loader|confinement)\.|logg|Config\.__init__")
# Audit events.
_WRITES = {"os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.truncate", "shutil.rmtree"}
_EFFECTS = re.compile(
    r"(socket|subprocess|urllib|http|ftplib|smtplib|shutil|sqlite3|webbrowser|tempfile)\."
    r"|os\.(system|exec|fork|posix_spawn|spawn|kill|chdir|chmod|link|symlink|putenv|unsetenv|startfile)"
)


@dataclass
class Guard:
    folder: Path  # the project
    any_package: bool  # decorators and base classes may come from anywhere
    may_build: bool  # a default argument or a class attribute may be one of the user's modules
    steps: int = 0
    refusal: str | None = None

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = self.refusal or reason
        raise Refused(self.refusal)

    def trace(self, frame: FrameType, event: str, arg: object) -> Any:
        if not is_users(frame):
            return None
        self.steps += 1
        if event == "line" and (self.refusal or self.steps > MAX_STEPS):
            sys.setprofile(self.profile)  # Python drops a hook that raises, and a bare `except:` carries on
            self.refuse("it runs for long")
        return self.trace

    def profile(self, frame: FrameType, event: str, arg: Any) -> None:
        if event == "c_call" and is_users(frame):
            self._called(f"{arg.__module__ or type(arg.__self__).__module__}.{arg.__name__}")
        elif event == "call" and not is_users(frame):
            name = f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}"
            is_generated = frame.f_code.co_filename == "<string>"  # such as a namedtuple's __new__
            if name == "torch.nn.modules.module.Module.__init__" and not self.may_build:
                self._building(type(frame.f_locals["self"]))
            elif is_users(frame.f_back) and not is_generated:
                self._called(name)

    def _building(self, module: type) -> None:
        if HOOK in getattr(sys.modules.get(module.__module__), "__builtins__", ()):
            self.refuse(f"it builds {module.__name__}")

    def _called(self, name: str) -> None:
        foreign = name.partition(".")[0] not in _LIGHT and not _HARMLESS.search(name)
        if self.refusal or (not self.any_package and (foreign or _WORK.match(name))):
            self.refuse(f"it calls {name.removesuffix('.__init__')}")

    def reading(self, path: Path) -> None:
        if self.any_package or path.suffix == ".py":
            return
        inside = path.suffix in CONFIG_SUFFIXES and path.is_relative_to(self.folder)
        if not inside or (path.exists() and path.stat().st_size > MAX_CONFIG_BYTES):
            self.refuse(f"it reads {path.name}")

    def writing(self, path: Path) -> None:
        """Confined code may make its log and its folders, since it writes only to the scratch folder."""
        if not is_confined() and str(path) != os.devnull:
            self.refuse(f"it writes {path.name}")


_guards: list[Guard | None] = [None]


def before_import(module: str) -> None:
    guard, package = _guards[-1], module.partition(".")[0]
    if guard and not guard.any_package and module not in sys.modules and (package not in _LIGHT or _WORK.match(module)):
        guard.refuse(f"it uses {module}")


@contextmanager
def under(guard: Guard | None) -> Iterator[None]:
    """Run the block under this guard, or under none, whichever is in force outside."""
    if guard is None and _guards[-1] is None:
        yield
        return
    trace, profile = sys.gettrace(), sys.getprofile()
    sys.setprofile(None)
    with ExitStack() as stack:
        stack.callback(sys.setprofile, profile)
        if guard:
            _isolate_statement(stack)
        _guards.append(guard)
        sys.settrace(guard.trace if guard else None)
        sys.setprofile(guard.profile if guard else None)
        try:
            yield
        finally:
            sys.setprofile(None)
            sys.settrace(trace)
            _guards.pop()
    if guard and guard.refusal:
        raise Refused(guard.refusal)


def _isolate_statement(stack: ExitStack) -> None:
    """Until the stack closes, a statement has no command line, input or output, and makes no large tensor."""
    if gc.isenabled():  # a finalizer would look like a call by the user
        gc.disable()
        stack.callback(gc.enable)
    stack.enter_context(redirect_stdout(io.StringIO()))
    stack.enter_context(redirect_stderr(io.StringIO()))
    for owner, name, value in (
        (sys, "argv", sys.argv[:1]),
        (sys, "stdin", io.StringIO()),
        (argparse.ArgumentParser, "parse_known_args", _parse_with_defaults),
    ):
        stack.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)
    if "torch" in sys.modules:
        from attnspec.loader.small_tensors import SmallTensors

        stack.enter_context(SmallTensors())


_parse = argparse.ArgumentParser.parse_known_args


def _parse_with_defaults(parser: argparse.ArgumentParser, args: Any = None, namespace: Any = None) -> Any:
    """Parse as if the required arguments had been given, as Absent."""
    if not args:
        for action in parser._actions:
            if action.required:
                action.required, action.default = False, Absent(action.dest, "it comes from the command line")
                action.nargs = action.nargs if action.option_strings else "?"
    return _parse(parser, args, namespace)


@cache
def watch_files() -> None:
    """Start hearing of file and network use. Python keeps such a hook for good, so it is added once."""
    sys.addaudithook(_audit)


def _audit(event: str, args: tuple[Any, ...]) -> None:
    guard = _guards[-1]
    if guard is None:
        return
    is_about_a_path = (event == "open" or event in _WRITES) and not isinstance(args[0], int)
    if not (is_about_a_path or _EFFECTS.match(event)) or not _is_for_the_user(sys._getframe(1)):
        return
    if not is_about_a_path:
        guard.refuse(f"it uses {event}")
    path = Path(os.path.realpath(os.fsdecode(args[0])))
    if event == "open" and not args[2] & (os.O_WRONLY | os.O_RDWR):
        guard.reading(path)
    else:
        guard.writing(path)


def _is_for_the_user(frame: FrameType | None) -> bool:
    """False while a package is being imported, and while the confinement copies a file."""
    while frame and not is_users(frame):
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            return False
        frame = frame.f_back
    return frame is not None and not uses_real_paths()
