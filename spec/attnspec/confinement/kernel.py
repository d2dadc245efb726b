"""What Linux enforces, with no privileges. It binds the calling thread for good, with all that the thread starts."""

import ctypes
import glob
import os
import struct
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

# By the start of their paths. A GPU's driver is reached by opening its nodes for writing.
DEVICES = ("/dev/null", "/dev/zero", "/dev/nvidia", "/dev/dri", "/dev/kfd", "/dev/dxg", "/dev/accel")
_SHARED_MEMORY = "/dev/shm"  # semaphores, and tensors that processes share

# From linux/landlock.h.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION, _PATH_BENEATH = 1, 1
_WRITE_FILE, _REFER, _TRUNCATE = 1 << 1, 1 << 13, 1 << 14
_REMOVE_AND_MAKE = sum(1 << bit for bit in range(4, 13))
_RIGHTS_SINCE = {1: _WRITE_FILE | _REMOVE_AND_MAKE, 2: _REFER, 3: _TRUNCATE}

# From linux/prctl.h, sched.h, seccomp.h and filter.h.
_SET_NO_NEW_PRIVS, _CLONE_FS = 38, 0x200
_SET_MODE_FILTER, _KEEP_SPECULATION = 1, 4
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_NUMBER_AT, _ARCHITECTURE_AT = 0, 4
_ALLOW, _SKIP_AND_SUCCEED = 0x7FFF0000, 0x00050000


class _Machine(NamedTuple):
    architecture: int
    seccomp: int
    metadata_calls: tuple[int, ...]  # every form of chmod, chown, utime, setxattr and removexattr


_NEWER_CALLS = (452, 463, 466, 469)  # these have one number on all machines
_MACHINES = {
    "x86_64": _Machine(
        0xC000003E, 317, (90, 91, 92, 93, 94, 132, 188, 189, 190, 197, 198, 199, 235, 260, 261, 268, 280)
    ),
    "aarch64": _Machine(0xC00000B7, 277, (5, 6, 7, 14, 15, 16, 52, 53, 54, 55, 88)),
}


def restrict(scratch: str, homes: Iterable[Path]) -> bool:
    """Apply all that this kernel has. True if, after that, no file outside the scratch folder can be changed.

    Shared memory stays writable, unless one of the user's `homes` lies in it.
    """
    machine = _MACHINES.get(os.uname().machine) if sys.platform == "linux" else None
    if machine is None:
        return False
    writable = [scratch, "/proc/self", *(node for start in DEVICES for node in glob.glob(f"{start}*"))]
    if not any(home.resolve().is_relative_to(os.path.realpath(_SHARED_MEMORY)) for home in homes):
        writable.append(_SHARED_MEMORY)
    try:
        _call("prctl", _SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        rights = _write_only_in(writable)
        _freeze_metadata(machine)
    except OSError:
        return False
    return bool(rights & _TRUNCATE)


def detach_working_directory() -> bool:
    """Give the calling thread a working directory of its own, at the same place. Containers may forbid it."""
    if sys.platform == "linux":
        with suppress(OSError):
            _call("unshare", _CLONE_FS)
            return True
    return False


def _write_only_in(places: Iterable[str]) -> int:
    """Landlock. Gives the rights that this version of it can withhold."""
    version = _call("syscall", _CREATE_RULESET, 0, 0, _ASK_VERSION)
    rights = sum(added for since, added in _RIGHTS_SINCE.items() if since <= version)
    handled = struct.pack("Q", rights)
    ruleset = _call("syscall", _CREATE_RULESET, handled, len(handled), 0)
    try:
        for place in filter(os.path.exists, places):
            _grant(ruleset, place, rights if os.path.isdir(place) else rights & (_WRITE_FILE | _TRUNCATE))
        _call("syscall", _RESTRICT_SELF, ruleset, 0)
    finally:
        os.close(ruleset)
    return rights


def _grant(ruleset: int, place: str, rights: int) -> None:
    descriptor = os.open(place, os.O_PATH)
    try:
        _call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
    finally:
        os.close(descriptor)


def _freeze_metadata(machine: _Machine) -> None:
    """Landlock does not cover modes, owners, times or attributes, and a seccomp filter cannot read a path.

    So those calls do nothing, anywhere. They report success, since `cp -p`, `tar` and linkers make them in passing.
    """
    allow = (_RETURN, 0, 0, _ALLOW)
    program = [(_LOAD, 0, 0, _ARCHITECTURE_AT), (_JUMP_IF_EQUAL, 1, 0, machine.architecture), allow]
    program.append((_LOAD, 0, 0, _NUMBER_AT))
    for number in machine.metadata_calls + _NEWER_CALLS:
        program += [(_JUMP_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, _SKIP_AND_SUCCEED)]
    program.append(allow)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    _call("syscall", machine.seccomp, _SET_MODE_FILTER, _KEEP_SPECULATION, header)


def _call(function: str, *arguments: int | bytes) -> int:
    """Call the C library. Bytes are passed by their address."""
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    result: int = getattr(ctypes.CDLL(None, use_errno=True), function)(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
