"""The files as confined code sees them: the real ones, under its own changes, which lie in a scratch folder.

The *twin* of /a/b is scratch/view/a/b, and takes whatever is written to /a/b. A path in the scratch folder is its own
twin. The *original* is the real file that shows at a path which has no twin yet.
"""

import errno
import os
import shutil
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import wraps
from itertools import islice
from pathlib import Path, PurePath
from typing import ParamSpec, TypeVar

from attnspec.confinement.paths import failure, is_device, is_within, refusal

MAX_COPIED = 100_000_000  # bytes of a real file that is opened to be changed in place
MAX_COPIED_TO_APPEND = 1_000_000  # a longer log starts empty
MAX_SKELETON = 100  # folders
_MAX_LISTED = 1000  # entries that are looked at in each of those
_MAX_LINKS = 40

P = ParamSpec("P")
T = TypeVar("T")


class _Activity(threading.local):
    in_view = False


_activity = _Activity()


def uses_real_paths() -> bool:
    """Whether this thread is inside a view, whose own file calls mean the real paths."""
    return _activity.in_view


def on_real_paths(method: Callable[P, T]) -> Callable[P, T]:
    @wraps(method)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        before = _activity.in_view
        try:
            _activity.in_view = True
            return method(*args, **kwargs)
        finally:
            _activity.in_view = before

    return call


class View:
    def __init__(self, scratch: Path) -> None:
        self.scratch = os.path.realpath(scratch)
        self.temporary = os.path.join(self.scratch, "tmp")
        self._root = os.path.join(self.scratch, "view")
        self._originals: dict[str, str | None] = {}  # after a move, the real path that shows there; None if deleted
        self._has_twins = False
        self._is_closed = False
        os.mkdir(self.temporary)

    # Setting up and clearing away.

    @on_real_paths
    def skeleton(self, project: Path) -> str:
        """The project's twin, with its nearest folders and none of its files, for C code to save into."""
        top = os.path.realpath(project)
        for folder in islice(_folders(top), MAX_SKELETON):
            os.makedirs(self._twin(folder), exist_ok=True)
        return self._twin(top)

    @on_real_paths
    def close(self) -> None:
        """Drop the changes. A thread that outlives the view can change nothing."""
        self._is_closed = True
        self._originals.clear()
        shutil.rmtree(self._root, ignore_errors=True)

    # Where a call goes.

    @on_real_paths
    def to_read(self, path: str, follow: bool = True) -> str:
        """Where the file lies. That is given as the path itself wherever it can be."""
        if self._is_untouched(path):
            return path
        located = self._locate(path, follow)
        seen = self._file_seen_at(located)
        leads_there = seen == os.path.abspath(path) and os.pardir not in path
        return path if leads_there or is_device(located) else seen

    @on_real_paths
    def to_write(self, path: str, flags: int) -> str:
        """The twin, made ready to be opened with these flags."""
        located = self._locate(path, follow=True)
        if is_device(located):
            return path
        seen, twin = self._file_seen_at(located), self._make_room(located)
        if seen == twin:
            return twin
        if flags & os.O_EXCL:
            raise failure(errno.EEXIST, path)
        if os.path.isdir(seen):
            os.makedirs(twin, exist_ok=True)
        else:
            _copy(seen, twin, flags)
        return twin

    @on_real_paths
    def own_file(self, path: str, follow: bool) -> str | None:
        """Where the file lies if it is in the scratch folder, and None if it is a real one."""
        seen = self._existing(self._locate(path, follow))
        return seen if is_within(seen, self.scratch) else None

    @on_real_paths
    def changed_listing(self, path: str) -> list[str] | None:
        """The names in a folder, or None if listing the path itself gives the same."""
        return None if self._is_untouched(path) else self._names(self._locate(path, follow=True))

    # Changes.

    @on_real_paths
    def make_folder(self, path: str, mode: int) -> None:
        """A folder that is there already is no error, since a check runs a constructor many times."""
        if not os.path.isdir(self._file_seen_at(self._locate(path, follow=True))):
            os.mkdir(self._new_twin(path), mode)

    @on_real_paths
    def make_symlink(self, target: str, path: str) -> None:
        os.symlink(target, self._new_twin(path))

    @on_real_paths
    def make_link(self, source: str, path: str) -> None:
        """A real file gets no second name, through which it could be written."""
        seen = self._existing(self._locate(source, follow=True))
        twin = self._new_twin(path)
        if is_within(seen, self.scratch):
            os.link(seen, twin)
        else:
            self._set_original(self._locate(path, follow=False), seen)

    @on_real_paths
    def remove_file(self, path: str) -> None:
        located = self._locate(path, follow=False)
        if _is_folder(self._existing(located)):
            raise failure(errno.EISDIR, path)
        self._delete(located)

    @on_real_paths
    def remove_folder(self, path: str) -> None:
        if self._names(self._locate(path, follow=False)):
            raise failure(errno.ENOTEMPTY, path)
        self.remove_tree(path)

    @on_real_paths
    def remove_tree(self, path: str) -> None:
        located = self._locate(path, follow=False)
        if not _is_folder(self._existing(located)):
            raise failure(errno.ENOTDIR, path)
        working = os.getcwd()
        self._delete(located)
        os.makedirs(self.temporary, exist_ok=True)  # the check goes on, and needs both
        if not os.path.exists(working):
            os.makedirs(working)
            os.chdir(working)

    @on_real_paths
    def move(self, source: str, destination: str) -> None:
        """Nothing real is copied, however large: it shows at the new path."""
        old, new = self._locate(source, follow=False), self._locate(destination, follow=False)
        self._existing(old)
        if old == new:
            return
        if is_within(new, old):
            raise failure(errno.EINVAL, source)
        if _is_folder(self._file_seen_at(new)) and self._names(new):
            raise failure(errno.ENOTEMPTY, destination)
        carried = {new: self._original(old)}
        carried |= {
            new + path[len(old) :]: real for path, real in list(self._originals.items()) if is_within(path, old)
        }
        twin = self._make_room(new)
        if os.path.lexists(self._twin(old)):
            os.replace(self._twin(old), twin)
        else:
            _discard(twin)
        self._set_original(old, None)
        for path in sorted(carried):
            self._set_original(path, carried[path])

    # The two layers.

    def _is_untouched(self, path: str) -> bool:
        """A quick test, which passes only while Python has changed nothing. C code may have made a twin meanwhile."""
        if self._has_twins or self._originals:
            return not path
        absolute = os.path.abspath(path)
        return not path or is_within(absolute, self.scratch) or not os.path.lexists(self._twin(absolute))

    def _twin(self, path: str) -> str:
        if is_within(path, self.scratch):
            return path
        drive, rest = os.path.splitdrive(path)
        return os.path.normpath(os.path.join(self._root, drive.replace(":", "").strip("\\?."), rest.lstrip(os.sep)))

    def _original(self, path: str) -> str | None:
        above = path
        while self._originals and above not in self._originals and above != os.path.dirname(above):
            above = os.path.dirname(above)
        if above not in self._originals:
            return None if is_within(path, self.scratch) else path
        real = self._originals[above]
        return real and real + path[len(above) :]

    def _file_seen_at(self, path: str) -> str:
        """The file that the code sees at this path. A twin folder only adds to a real one."""
        twin, original = self._twin(path), self._original(path)
        is_written = os.path.lexists(twin) and not _is_folder(twin)
        return original if original and not is_written and os.path.lexists(original) else twin

    def _existing(self, path: str) -> str:
        seen = self._file_seen_at(path)
        if not os.path.lexists(seen):
            raise failure(errno.ENOENT, path)
        return seen

    def _locate(self, path: str, follow: bool) -> str:
        """As `os.path.realpath`, through the links that the code sees. `follow` is for the last part alone."""
        if not path:
            raise failure(errno.ENOENT, path)
        parts = deque(PurePath(path if os.path.isabs(path) else os.path.join(os.getcwd(), path)).parts)
        located, links = "", 0
        while parts:
            step = os.path.normpath(os.path.join(located, parts.popleft()))
            seen = self._file_seen_at(step)
            if (parts or follow) and os.path.islink(seen):
                links += 1
                if links > _MAX_LINKS:
                    raise failure(errno.ELOOP, path)
                parts.extendleft(reversed(PurePath(os.readlink(seen)).parts))
            else:
                located = step
        return located

    def _names(self, folder: str) -> list[str]:
        names = set(os.listdir(self._existing(folder)))
        if _is_folder(self._twin(folder)):
            names.update(os.listdir(self._twin(folder)))
        for path in list(self._originals):
            if path != folder and os.path.dirname(path) == folder:
                names.discard(os.path.basename(path))
                if os.path.lexists(self._file_seen_at(path)):
                    names.add(os.path.basename(path))
        return sorted(names)

    def _make_room(self, path: str) -> str:
        """The twin, with its folders made: the statement that would have made them may have been passed over."""
        if self._is_closed:
            raise refusal(path)
        twin = self._twin(path)
        self._has_twins |= twin != path
        os.makedirs(os.path.dirname(twin), exist_ok=True)
        return twin

    def _new_twin(self, path: str) -> str:
        """The twin of a path at which the code must see nothing yet."""
        located = self._locate(path, follow=False)
        if os.path.lexists(self._file_seen_at(located)):
            raise failure(errno.EEXIST, path)
        return self._make_room(located)

    def _delete(self, path: str) -> None:
        _discard(self._make_room(path))
        self._set_original(path, None)

    def _set_original(self, path: str, real: str | None) -> None:
        """Make this real path, or nothing, the original of a path and of all below it."""
        for below in [each for each in list(self._originals) if is_within(each, path)]:
            self._originals.pop(below, None)
        if self._original(path) != real:
            self._originals[path] = real


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _discard(twin: str) -> None:
    if _is_folder(twin):
        shutil.rmtree(twin)
    elif os.path.lexists(twin):
        os.remove(twin)


def _copy(original: str, twin: str, flags: int) -> None:
    """Make the twin, with as much of the original as a file opened with these flags needs."""
    size = os.path.getsize(original)
    is_long_log = flags & os.O_APPEND and size > MAX_COPIED_TO_APPEND
    if flags & os.O_TRUNC or is_long_log or not os.path.isfile(original):
        open(twin, "wb").close()
    elif size > MAX_COPIED:
        raise OSError(errno.EFBIG, f"a check changes only a copy, and copies up to {MAX_COPIED // 10**6} MB", original)
    else:
        shutil.copyfile(original, twin)


def _folders(top: str) -> Iterator[str]:
    """Nearest first. A linked folder counts, and is not entered."""
    waiting = deque([top])
    while waiting:
        folder = waiting.popleft()
        yield folder
        if len(waiting) < MAX_SKELETON and not os.path.islink(folder):
            with suppress(OSError), os.scandir(folder) as entries:
                listed = islice(entries, _MAX_LISTED)
                waiting += sorted(
                    each.path for each in listed if not each.name.startswith((".", "__")) and each.is_dir()
                )
