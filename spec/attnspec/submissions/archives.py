"""Unpack a zip or tar archive: within limits, and only regular files, all below one folder."""

import lzma
import re
import shutil
import stat
import struct
import tarfile
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

from attnspec.loader.folders import is_source

MAX_DATA_BYTES = 10_000_000  # a larger file that is no code and no archive, such as a checkpoint, is left out
MAX_DEPTH = 50  # of folders
_SUFFIX = re.compile(r"\.(zip|tar|tgz|tar\.gz|tar\.bz2|tar\.xz|rar|7z)$", re.IGNORECASE)
_LITTER = {"__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini", "site-packages", "node_modules"}
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, NotImplementedError, ValueError)
_ENCRYPTED, _UTF_8, _UNICODE_PATH = 0x1, 0x800, 0x7075  # two flags and an extra field of the zip format


class Refusal(Exception):
    """The text completes a sentence about the archive or the folder."""


@dataclass
class Allowance:
    """How much may be unpacked. What is spent also counts against the wider allowance."""

    entries: int
    size: int
    wider: "Allowance | None" = None
    _spent_entries: int = 0
    _spent_size: int = 0

    def spend(self, size: int) -> None:
        self._spent_entries += 1
        self._spent_size += size
        if self._spent_entries > self.entries:
            raise Refusal(f"is past the limit of {self.entries:,} files")
        if self._spent_size > self.size:
            raise Refusal(f"is past the limit of {self.size // 10**6:,} MB, unpacked")
        if self.wider:
            self.wider.spend(size)


@dataclass
class _Member:
    name: str
    size: int
    open: Callable[[], IO[bytes] | None] | None  # None for a folder, a link or a device
    is_folder: bool


def is_archive(name: str) -> bool:
    return bool(_SUFFIX.search(name))


def is_litter(name: str) -> bool:
    """What systems and tools leave beside the work."""
    return name.startswith(".") or name in _LITTER


def is_wanted(name: str, size: int) -> bool:
    return is_source(name) or is_archive(name) or size <= MAX_DATA_BYTES


def unpack(archive: Path, folder: Path, allowance: Allowance) -> None:
    """Raises Refusal. Neither format gives more of a member than its stated size, so those sizes can be trusted."""
    try:
        for member in _members(archive):
            allowance.spend(member.size)
            path = _inside(member.name)
            if not any(map(is_litter, path.parts)):
                _write(member, folder / path)
    except _DAMAGE as error:
        raise Refusal(f"is damaged, or is packed in a way that cannot be read: {error}") from error
    except OSError as error:
        raise Refusal(f"cannot be unpacked: {error.strerror or error}") from error


def _inside(name: str) -> PurePosixPath:
    """Windows writes backslashes. macOS writes an accent apart from its letter."""
    path = PurePosixPath(unicodedata.normalize("NFC", name).replace("\\", "/"))
    if path.is_absolute() or any(part == ".." or re.match("[A-Za-z]:", part) for part in path.parts):
        raise Refusal(f"has a name that leads outside it: {name}")
    if len(path.parts) > MAX_DEPTH:
        raise Refusal(f"has folders that are nested more than {MAX_DEPTH} deep")
    return path


def _write(member: _Member, path: Path) -> None:
    if member.is_folder:
        path.mkdir(parents=True, exist_ok=True)
    elif member.open and is_wanted(path.name, member.size) and (content := member.open()):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists():  # or one student's file could take the place of another's
            raise Refusal(f"holds two files named {member.name}")
        with content, path.open("xb") as file:
            shutil.copyfileobj(content, file)


def _members(archive: Path) -> Iterator[_Member]:
    if tarfile.is_tarfile(archive):  # first, since a tar file that ends in a zip file passes for one
        with tarfile.open(archive) as tar:
            for entry in tar:
                content = partial(tar.extractfile, entry) if entry.isfile() else None
                yield _Member(entry.name, entry.size, content, entry.isdir())
    elif zipfile.is_zipfile(archive):
        yield from _zipped(archive)
    else:
        raise Refusal("is not a whole zip or tar archive")


def _zipped(archive: Path) -> Iterator[_Member]:
    with zipfile.ZipFile(archive) as zipped:
        for info in zipped.infolist():
            if info.flag_bits & _ENCRYPTED:
                raise Refusal("has a password")
            name = _name(info)
            content = None if stat.S_ISLNK(info.external_attr >> 16) else partial(zipped.open, info)
            yield _Member(name, info.file_size, content, name.endswith(("/", "\\")))


def _name(info: zipfile.ZipInfo) -> str:
    """A name that is not marked as UTF-8 is read as code page 437. But macOS writes UTF-8, and does not mark it."""
    if info.flag_bits & _UTF_8:
        return info.filename
    with suppress(UnicodeError):
        return (_unicode_path(info.extra) or info.filename.encode("cp437")).decode()
    return info.filename


def _unicode_path(extra: bytes) -> bytes | None:
    """The second name, in UTF-8, that 7-Zip and WinRAR add. Python reads it only from 3.12."""
    while len(extra) >= 4:
        kind, length = struct.unpack("<HH", extra[:4])
        if kind == _UNICODE_PATH:
            return extra[9 : 4 + length]  # after a version and a checksum
        extra = extra[4 + length :]
    return None
