"""The file of `--output`. Only an earlier report is replaced, and only by a whole new one."""

import os
import re
import shutil
from pathlib import Path

from attnspec.settings import UsageError

_SOURCE_SUFFIXES = (".py", ".ipynb", ".toml")
_SAMPLE = 65_536  # bytes read at each end of a file
# JSON, JUnit, HTML and CSV reports are known by how they begin.
_BEGINNING = re.compile(
    r'\{\s*"schema": \d+,\s*"targets": \['
    r'|<\?xml .*\s*<testsuites name="attnspec"'
    r"|\s*<!DOCTYPE html>(?s:.*?)<title>attnspec: "
    r"|target,verdict,faults,"
)
# Text and GitHub's commands end in a summary, which only stale waivers may follow.
_SUMMARY = re.compile(r"\d+ (fault|difference)s?, .*\d+ not checked|\d+ targets?: \d+ pass, \d+ fail")


def require_replaceable(path: Path) -> None:
    """Raise unless a report can be written there with nothing lost."""
    real = Path(os.path.realpath(path))
    if path.suffix.lower() in _SOURCE_SUFFIXES or real.suffix.lower() in _SOURCE_SUFFIXES:
        raise UsageError(f"{path} names source code or settings, which the report would overwrite")
    if _is_stream(path):
        return
    if real.is_dir() or not real.parent.is_dir():
        raise UsageError(f"{path} is not a file in an existing folder")
    if real.exists() and not (real.is_file() and _is_report_or_empty(real)):
        raise UsageError(
            f"{path} is not an earlier report, and this one would overwrite it: choose another name, or remove it"
        )
    if not os.access(real.parent, os.W_OK) or (real.exists() and not os.access(real, os.W_OK)):
        raise UsageError(f"cannot write {path}: it or its folder is read-only")


def save(path: Path, report: bytes) -> None:
    require_replaceable(path)  # again, as a long check leaves time to put something there
    try:
        if _is_stream(path):
            path.write_bytes(report)
        else:
            replace_file(Path(os.path.realpath(path)), report)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error


def _is_stream(path: Path) -> bool:
    """Such as /dev/null, or a shell's `>(command)`."""
    return path.is_char_device() or path.is_fifo()


def _is_report_or_empty(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(_SAMPLE).decode("utf-8-sig", "replace")
        file.seek(max(path.stat().st_size - _SAMPLE, 0))
        tail = file.read().decode("utf-8", "replace")
    lines = [line for line in tail.splitlines() if line and not line.startswith("stale: ")]
    return not head or bool(_BEGINNING.match(head)) or any(map(_SUMMARY.search, lines[-1:]))


def replace_file(path: Path, data: bytes) -> None:
    """Whole or not at all, and with the permissions that it had."""
    draft = path.with_name(f".attnspec-{os.urandom(6).hex()}")
    try:
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())  # some file systems tell only here that they are full
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
