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

from attnspec.confinement import is_at_work, is_confined
from attnspec.loader.absent import HOOK, Absent, is_users

MAX_STEPS = 100_000  # lines of the user's code, for one statement
MAX_CONFIG_BYTES = 100_000
CONFIG_SUFFIXES = {".json", ".yaml", ".yml", ".toml", ".ini", ".cfg"}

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
_HARMLESS = re.compile(
    r"^attnspec\.(loader|confinement)\.|logg|Config\.__init__"
)  # in any package that is loaded already
_WRITES = {"os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.truncate", "shutil.rmtree"}
_EFFECTS = re.compile(
    r"(socket|subprocess|urllib|http|ftplib|smtplib|shutil|sqlite3|webbrowser|tempfile)\."
    r"|os\.(system|exec|fork|posix_spawn|spawn|kill|chdir|chmod|link|symlink|putenv|unsetenv|startfile)"
)


class Refused(BaseException):
    """Not an Exception, so that the user's handlers do not take it for a failed download and try again."""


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
            if name == "torch.nn.modules.module.Module.__init__" and not self.may_build:
                built = type(frame.f_locals["self"])
                if HOOK in getattr(sys.modules.get(built.__module__), "__builtins__", ()):
                    self.refuse(f"it builds {built.__name__}")
            elif is_users(frame.f_back) and frame.f_code.co_filename != "<string>":  # such as a namedtuple's __new__
                self._called(name)

    def _called(self, name: str) -> None:
        foreign = name.partition(".")[0] not in _LIGHT and not _HARMLESS.search(name)
        if self.refusal or (not self.any_package and (foreign or _WORK.match(name))):
            self.refuse(f"it calls {name.removesuffix('.__init__')}")

    def opening(self, path: Path) -> None:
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
            _prepare(stack)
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


def _prepare(stack: ExitStack) -> None:
    if gc.isenabled():  # a finalizer would look like a call by the user
        gc.disable()
        stack.callback(gc.enable)
    stack.enter_context(redirect_stdout(io.StringIO()))
    stack.enter_context(redirect_stderr(io.StringIO()))
    for owner, name, value in (
        (sys, "argv", sys.argv[:1]),
        (sys, "stdin", io.StringIO()),
        (argparse.ArgumentParser, "parse_known_args", _defaults),
    ):
        stack.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)
    if "torch" in sys.modules:
        from attnspec.loader.torch_side import SmallTensors

        stack.enter_context(SmallTensors())


_parse = argparse.ArgumentParser.parse_known_args


def _defaults(parser: argparse.ArgumentParser, args: Any = None, namespace: Any = None) -> Any:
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
    if (event == "open" or event in _WRITES) and not isinstance(args[0], int):
        if _is_for_the_user(sys._getframe(1)):
            writes = event != "open" or args[2] & (os.O_WRONLY | os.O_RDWR)
            (guard.writing if writes else guard.opening)(Path(os.path.realpath(os.fsdecode(args[0]))))
    elif _EFFECTS.match(event) and _is_for_the_user(sys._getframe(1)):
        guard.refuse(f"it uses {event}")


def _is_for_the_user(frame: FrameType | None) -> bool:
    """And not a package's own business while it is imported, or the confinement's as it copies a file."""
    while frame and not is_users(frame):
        frame = None if frame.f_code.co_filename.startswith("<frozen importlib") else frame.f_back
    return frame is not None and not is_at_work()
