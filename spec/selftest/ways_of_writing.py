"""Ways in which a model's code changes files. The tests copy this file into a project, whose model calls it.

Each way is given a folder of its own, as `confined.furnish` makes it.
"""

import bz2
import contextlib
import ctypes
import io
import logging
import multiprocessing
import os
import shutil
import sqlite3
import subprocess
import tarfile
import tempfile
import threading
from os import remove
from pathlib import Path

import numpy as np
import torch
from torch import save


def by_open(folder):
    with open(folder / "kept", "w") as file:
        file.write("lost")


def by_appending(folder):
    with (folder / "kept").open("a") as file:
        file.write("more")


def by_editing_in_place(folder):
    with open(folder / "kept", "r+b") as file:
        file.write(b"x")


def by_os_open(folder):
    os.close(os.open(folder / "kept", os.O_WRONLY | os.O_TRUNC))


def by_a_relative_path(folder):
    Path("files", folder.name, "kept").write_text("lost")


def by_the_home_folder(folder):
    shutil.rmtree(os.path.expanduser(f"~/project/files/{folder.name}/inner"))


def by_truncating(folder):
    os.truncate(folder / "kept", 2)


def by_a_name_bound_earlier(folder):
    remove(folder / "kept")


def by_a_folders_descriptor(folder):
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.unlink("kept", dir_fd=descriptor)
    finally:
        os.close(descriptor)


def by_making_folders(folder):
    os.makedirs(folder / "runs" / "1")


def by_renaming(folder):
    os.replace(folder / "kept", folder / "inner" / "kept")


def by_moving_into_the_temporary_folder(folder):
    if (folder / "inner").exists():
        shutil.move(folder / "inner", os.path.join(tempfile.gettempdir(), "moved"))


def by_an_atomic_save(folder):
    with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as file:
        file.write("lost")
    os.replace(file.name, folder / "kept")


def by_copying(folder):
    shutil.copy2(folder / "base.db", folder / "kept")


def by_a_link_that_was_there(folder):
    (folder / "linked" / "kept").write_text("lost")


def by_a_new_symlink(folder):
    with tempfile.TemporaryDirectory() as temporary:
        os.symlink(folder / "kept", Path(temporary, "alias"))
        Path(temporary, "alias").write_text("lost")


def by_a_new_hard_link(folder):
    with tempfile.TemporaryDirectory() as temporary:
        os.link(folder / "kept", Path(temporary, "alias"))
        Path(temporary, "alias").write_text("lost")


def by_chmod(folder):
    (folder / "kept").chmod(0o400)


def by_touching(folder):
    (folder / "kept").touch()


def by_a_log(folder):
    logging.FileHandler(folder / "kept", mode="w").close()


def by_archives(folder):
    tarfile.open(folder / "kept", "w").close()
    bz2.open(folder / "kept", "w").close()


def by_numpy(folder):
    np.ones(3).tofile(folder / "kept")
    np.savez(folder / "table", np.ones(3))


def by_torch_save(folder):
    save(torch.ones(3), folder / "kept")


def by_torch_jit(folder):
    torch.jit.script(torch.nn.ReLU()).save(str(folder / "kept"))


def by_sqlite(folder):
    with contextlib.closing(sqlite3.connect(folder / "base.db")) as base:
        base.execute("drop table if exists runs")


def by_a_thread(folder):
    thread = threading.Thread(target=by_torch_save, args=[folder])
    thread.start()
    thread.join()


def by_a_fork(folder):
    process = multiprocessing.get_context("fork").Process(target=by_open, args=[folder])
    process.start()
    process.join()


# These get round the view, and are refused.


def by_file_io(folder):
    io.FileIO(folder / "kept", "w").close()


def by_the_systems_own_module(folder):
    import posix

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):
            posix.unlink("kept", dir_fd=descriptor)
        os.close(posix.open("base.db", os.O_WRONLY | os.O_TRUNC, dir_fd=descriptor))
    finally:
        os.close(descriptor)


def by_a_files_descriptor(folder):
    with open(folder / "kept") as file:
        os.fchmod(file.fileno(), 0o400)


def by_a_shell(folder):
    os.system(f"rm '{folder}/kept'")


def by_a_child(folder):
    subprocess.run(["mv", folder / "inner", folder / "outer"], check=True)


def by_a_childs_chmod(folder):
    subprocess.run(["chmod", "400", folder / "kept"], check=True)


def by_a_childs_touch(folder):
    subprocess.run(["touch", folder / "kept"], check=True)


def by_spawning(folder):
    os.waitpid(os.posix_spawnp("rm", ["rm", folder / "kept"], os.environ), 0)


def by_exec(folder):
    os.spawnlp(os.P_WAIT, "rm", "rm", folder / "kept")


def by_multiprocessings_spawn(folder):
    from multiprocessing.util import spawnv_passfds

    os.waitpid(spawnv_passfds(os.fsencode(shutil.which("rm")), ["rm", folder / "kept"], []), 0)


# Only the kernel sees these.


def by_c(folder):
    ctypes.CDLL(None).unlink(bytes(folder / "kept"))


def by_truncating_from_c(folder):
    ctypes.CDLL(None).truncate(bytes(folder / "kept"), ctypes.c_long(0))


def by_an_attribute_from_c(folder):
    ctypes.CDLL(None).setxattr(bytes(folder / "kept"), b"user.note", b"x", ctypes.c_size_t(1), 0)


tried = []


def try_each():
    """Once, in each of the folders that the project has for a way."""
    for folder in [] if tried else sorted(Path(__file__).with_name("files").iterdir()):
        tried.append(folder)
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            globals()[folder.name](folder)
