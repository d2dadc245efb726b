"""For the tests of confinement: files to aim at, and a kernel that seems to lack Landlock."""

import ctypes
import errno
import os
import sqlite3
import struct
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from attnspec.confinement import ConfinedThread

CREATE_RULESET = 444  # Landlock's first call, on every machine
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs seccomp and POSIX programs")


def has_landlock():
    return sys.platform == "linux" and ctypes.CDLL(None).syscall(CREATE_RULESET, None, ctypes.c_size_t(0), 1) >= 3


def with_landlock(action):
    if not has_landlock():
        pytest.skip("this kernel has no Landlock of version 3")
    return action()


def without_landlock(action):
    """Act on a thread to which, as to all that it starts, the kernel says that it has no such call."""

    def act():
        load_number, if_equal, give = 0x20, 0x15, 0x06
        refuse, allow = 0x50000 | errno.ENOSYS, 0x7FFF0000
        lines = [(load_number, 0, 0, 0), (if_equal, 0, 1, CREATE_RULESET), (give, 0, 0, refuse), (give, 0, 0, allow)]
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in lines))
        no_new_privileges, set_seccomp, prctl = 38, 22, ctypes.CDLL(None).prctl
        assert prctl(no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
        assert prctl(set_seccomp, ctypes.c_ulong(2), struct.pack("HP", len(lines), ctypes.addressof(code))) == 0
        assert not has_landlock()
        return action()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(act).result()


on_either_kernel = pytest.mark.parametrize("kernel", [with_landlock, without_landlock])


def move_in(tmp_path, monkeypatch):
    """Make and enter a project. It, the home folder and the temporary folder all lie in the test's own."""
    project, temporary = tmp_path / "home" / "project", tmp_path / "tmp"
    project.mkdir(parents=True)
    temporary.mkdir()
    (project / "requirements.txt").touch()
    monkeypatch.setenv("HOME", str(project.parent))
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    monkeypatch.chdir(project)
    return project


def furnish(folder):
    (folder / "inner").mkdir(parents=True)
    (folder / "linked").symlink_to("inner")
    for file in (folder / "kept", folder / "inner" / "kept"):
        file.write_text("precious")
        os.utime(file, (1e9, 1e9))
    with closing(sqlite3.connect(folder / "base.db")) as base:
        base.executescript("pragma synchronous = off; create table runs (loss); insert into runs values (7)")
    return folder


def state(folder):
    """All that could be changed about the files in a folder."""

    def of(path):
        status = path.lstat()
        content = path.is_file() and (path.read_bytes(), os.listxattr(path))
        return content, status.st_mode, status.st_uid, status.st_mtime_ns, status.st_nlink

    return {str(path.relative_to(folder)): of(path) for path in folder.rglob("*")}


def in_confinement(action):
    with ConfinedThread() as thread:
        return thread.run(action)
