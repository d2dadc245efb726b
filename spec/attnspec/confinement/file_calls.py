"""Python's file calls, sent to the view. pathlib, shutil, tempfile, logging and NumPy are built on these."""

import errno
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from attnspec.confinement.listing import Listing
from attnspec.confinement.patches import Handler
from attnspec.confinement.paths import WRITING, named
from attnspec.confinement.state import Confinement

Call = Callable[..., Any]

_REPLACING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
_FLAGS_OF_MODES = {"w": _REPLACING, "a": os.O_CREAT | os.O_APPEND, "x": os.O_CREAT | os.O_EXCL, "+": os.O_RDWR}


def _is_path(value: object) -> bool:
    """And not a descriptor or an open file."""
    return isinstance(value, str | bytes | os.PathLike)


def _spelt_like(path: Any, text: str) -> str | bytes:
    return os.fsencode(text) if isinstance(os.fspath(path), bytes) else text


def _call_at(place: str, original: Call, path: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call with the view's place for the path. An error names the path that the code gave."""
    if place == os.fsdecode(path):
        return original(path, *args, **kwargs)
    try:
        return original(_spelt_like(path, place), *args, **kwargs)
    except OSError as error:
        error.filename = os.fspath(path)
        raise


# Reading.


def _read(confinement: Confinement, original: Call, /, path: Any, *args: Any, **kwargs: Any) -> Any:
    if not _is_path(path):
        return original(path, *args, **kwargs)
    place = confinement.view.to_read(named(path, kwargs.get("dir_fd")), kwargs.get("follow_symlinks", True))
    return _call_at(place, original, path, *args, **kwargs)


def _read_link(confinement: Confinement, original: Call, /, path: Any, *, dir_fd: int | None = None) -> Any:
    return _call_at(confinement.view.to_read(named(path, dir_fd), follow=False), original, path)


def _changed_names(confinement: Confinement, path: Any) -> list[Any] | None:
    names = confinement.view.changed_listing(named(path)) if _is_path(path) else None
    return None if names is None else [_spelt_like(path, name) for name in names]


def _listdir(confinement: Confinement, original: Call, /, path: Any = os.curdir) -> Any:
    names = _changed_names(confinement, path)
    return original(path) if names is None else names


def _scandir(confinement: Confinement, original: Call, /, path: Any = os.curdir) -> Any:
    names = _changed_names(confinement, path)
    return original(path) if names is None else Listing(path, names)


# Opening.


def _place(confinement: Confinement, path: str, flags: int) -> str:
    return confinement.view.to_write(path, flags) if flags & WRITING else confinement.view.to_read(path)


def _open(confinement: Confinement, original: Call, /, file: Any, mode: Any = "r", *args: Any, **kwargs: Any) -> Any:
    if not _is_path(file) or not isinstance(mode, str):
        return original(file, mode, *args, **kwargs)
    flags = 0
    for letter in mode:
        flags |= _FLAGS_OF_MODES.get(letter, 0)
    return _call_at(_place(confinement, named(file), flags), original, file, mode, *args, **kwargs)


def _os_open(confinement: Confinement, original: Call, /, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
    place = _place(confinement, named(path, kwargs.get("dir_fd")), flags)
    return _call_at(place, original, path, flags, *args, **kwargs)


def _make_node(confinement: Confinement, original: Call, /, path: Any, *args: Any, **kwargs: Any) -> Any:
    place = confinement.view.to_write(named(path, kwargs.get("dir_fd")), os.O_CREAT | os.O_EXCL)
    return _call_at(place, original, path, *args, **kwargs)


def _truncate(confinement: Confinement, original: Call, /, path: Any, length: int) -> Any:
    if not _is_path(path):
        return original(path, length)
    return _call_at(confinement.view.to_write(named(path), os.O_RDWR if length else os.O_TRUNC), original, path, length)


def _set_metadata(confinement: Confinement, original: Call, /, path: Any, *args: Any, **kwargs: Any) -> None:
    """A real file is not worth copying for its mode or its time."""
    if not _is_path(path):
        original(path, *args, **kwargs)
    elif place := confinement.view.own_file(named(path, kwargs.get("dir_fd")), kwargs.get("follow_symlinks", True)):
        _call_at(place, original, path, *args, **kwargs)


# Making, removing and moving.


def _repeatable(confinement: Confinement, change: Call, *paths: str) -> None:
    """A check runs a constructor many times. What worked the first time does not fail for having been done."""
    key = (change.__name__, *map(os.path.abspath, paths))
    try:
        change(*paths)
    except OSError as error:
        if key not in confinement.changes or error.errno not in (errno.EEXIST, errno.ENOENT):
            error.filename = paths[0]
            raise
    confinement.changes.add(key)


def _mkdir(confinement: Confinement, _: Call, /, path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
    confinement.view.make_folder(named(path, dir_fd), mode)


def _remove(confinement: Confinement, _: Call, /, path: Any, *, dir_fd: int | None = None) -> None:
    _repeatable(confinement, confinement.view.remove_file, named(path, dir_fd))


def _rmdir(confinement: Confinement, _: Call, /, path: Any, *, dir_fd: int | None = None) -> None:
    _repeatable(confinement, confinement.view.remove_folder, named(path, dir_fd))


def _rmtree(
    confinement: Confinement, _: Call, /, path: Any, ignore_errors: bool = False, onerror: Any = None, **options: Any
) -> None:
    try:
        _repeatable(confinement, confinement.view.remove_tree, named(path, options.get("dir_fd")))
    except OSError as error:
        if ignore_errors:
            return
        if options.get("onexc"):
            options["onexc"](os.lstat, path, error)
        elif onerror:
            onerror(os.lstat, path, sys.exc_info())
        else:
            raise


def _both(source: Any, destination: Any, options: dict[str, Any]) -> tuple[str, str]:
    return named(source, options.get("src_dir_fd")), named(destination, options.get("dst_dir_fd"))


def _rename(confinement: Confinement, _: Call, /, src: Any, dst: Any, **options: Any) -> None:
    _repeatable(confinement, confinement.view.move, *_both(src, dst, options))


def _link(confinement: Confinement, _: Call, /, src: Any, dst: Any, **options: Any) -> None:
    _repeatable(confinement, confinement.view.make_link, *_both(src, dst, options))


def _symlink(
    confinement: Confinement, _: Call, /, src: Any, dst: Any, target_is_directory: bool = False, **options: Any
) -> None:
    _repeatable(confinement, confinement.view.make_symlink, named(src), named(dst, options.get("dir_fd")))


def _temporary_folder(confinement: Confinement, _: Call, /) -> str:
    return confinement.view.temporary


def _named_temporary_file(confinement: Confinement, original: Call, /, *args: Any, **kwargs: Any) -> Any:
    """It deletes itself by a reference to `os.unlink` that is out of our reach, so it has to know its true place."""
    if folder := kwargs.get("dir"):
        kwargs["dir"] = _spelt_like(folder, confinement.view.to_write(named(folder), os.O_RDWR))
    return original(*args, **kwargs)


# Libraries that open files from C.


def database_file(database: Any) -> str | None:
    """The file that SQLite may write for this name or URI."""
    name = os.fsdecode(database)
    if name.startswith("file:"):
        uri = urlsplit(name)
        if parse_qs(uri.query).get("mode") in (["ro"], ["memory"]):
            return None
        name = unquote(uri.path)
    return None if name in ("", ":memory:") else name


def _connect(confinement: Confinement, original: Call, /, database: Any, *args: Any, **kwargs: Any) -> Any:
    path = database_file(database)
    if path is None:
        return original(database, *args, **kwargs)
    try:
        place = confinement.view.to_write(path, os.O_RDWR)
    except OSError as error:
        if error.errno != errno.EFBIG:
            raise
        place, kwargs = f"{Path(error.filename).as_uri()}?mode=ro", {**kwargs, "uri": True}  # it can still be read
    return original(place, *args, **kwargs)


def _path_at(position: int, flags: int, confinement: Confinement, original: Call, /, *args: Any, **kwargs: Any) -> Any:
    """For a function that takes a path at this position, and opens it with these flags."""
    arguments = list(args)
    if position < len(arguments) and _is_path(arguments[position]):
        arguments[position] = _place(confinement, named(arguments[position]), flags)
    return original(*arguments, **kwargs)


def _each(names: str, handler: Handler) -> dict[str, Handler]:
    return {f"os:{name}": handler for name in names.split()}


HANDLERS: dict[str, Handler] = {
    **_each("stat access chdir statvfs listxattr getxattr", _read),
    **_each("lstat readlink", _read_link),
    **_each("mkfifo mknod", _make_node),
    **_each("chmod chown utime chflags setxattr removexattr", _set_metadata),
    **_each("remove unlink", _remove),
    **_each("rename replace", _rename),
    "os:listdir": _listdir,
    "os:scandir": _scandir,
    "os:open": _os_open,
    "os:truncate": _truncate,
    "os:mkdir": _mkdir,
    "os:rmdir": _rmdir,
    "os:link": _link,
    "os:symlink": _symlink,
    "io:open": _open,  # which is also the built-in `open`
    "shutil:rmtree": _rmtree,
    "tempfile:gettempdir": _temporary_folder,
    "tempfile:NamedTemporaryFile": _named_temporary_file,
    "sqlite3:connect": _connect,
    "torch._C:PyTorchFileWriter.__init__": partial(_path_at, 1, _REPLACING),  # torch.save, torch.export.save
    # Older releases open a path that is not ASCII with io.FileIO.
    "torch.serialization:_open_zipfile_writer_file.__init__": partial(_path_at, 1, _REPLACING),
    "torch._C:PyTorchFileReader.__init__": partial(_path_at, 1, os.O_RDONLY),
    "torch:UntypedStorage.from_file": partial(_path_at, 0, os.O_RDONLY),  # torch.load(mmap=True)
    "torch._C:ScriptModule.save": partial(_path_at, 1, _REPLACING),
    "torch._C:ScriptFunction.save": partial(_path_at, 1, _REPLACING),
    "torch._C:import_ir_module": partial(_path_at, 1, os.O_RDONLY),  # torch.jit.load
    "safetensors:serialize_file": partial(_path_at, 1, _REPLACING),
    "safetensors.torch:load_file": partial(_path_at, 0, os.O_RDONLY),
}
if sys.version_info[:2] == (3, 13):  # there `Path.glob` keeps its own references to these two
    HANDLERS |= {"glob:_StringGlobber.scandir": _scandir, "glob:_StringGlobber.lstat": _read_link}
