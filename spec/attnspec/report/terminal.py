"""Writing to the standard streams: colour on a terminal, a progress bar, and encodings that lack our symbols."""

import codecs
import errno
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TextIO, TypeVar

Item = TypeVar("Item")

SPELT = {"√": "sqrt ", "§": "Sec. ", "×": "x", "−": "-", "–": "-", "≠": "!=", "≤": "<=", "≥": ">=", "·": "*", "→": "->"}
SPELT |= {"ε": "eps", "α": "alpha", "β": "beta", "ᵀ": "^T", "²": "^2", "∞": "inf"}
STYLES = {
    r"^\S.*?(?=  (?:fault|hazard|variant|mended)  \S+  \[)|^== .*|^\d+ target.*": "bold",
    r"^(?:target|cause) +(?:verdict|level) .*": "bold underline",
    r"(?<=  )fault  [a-z-]+(?=  \[)|(?<=  )(?:fault|fail)(?=  |$)|(?<=: )fail$|^fail:|^  wrong:$": "bold red",
    r"(?<=  )hazard  [a-z-]+(?=  \[)|(?<=  )(?:hazard|incomplete)(?=  |$)|(?<=: )incomplete$": "bold yellow",
    r"^(?:not checked|stale|incomplete|hazards):": "bold yellow",
    r"(?<=  )variant  [a-z-]+(?=  \[)|(?<=  )variant(?=  )|^variants:|^ *(?:help|edit):": "cyan",
    r"(?<=  )pass$|(?<=: )pass$|^pass:|^  right:$|(?<=  )mended  [a-z-]+(?=  \[)": "bold green",
    r"^    - .*": "red",
    r"^    \+ .*": "green",
    r"^    \d+ \||(?<=  )\[[^]\n]*\]$|^assumed: .*(?:\n {9}.*)*|^(?:waived|note|not covered):": "dim",
}


def _spell(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    missing = error.object[error.start : error.end]
    return "".join(SPELT.get(character, ascii(character)[1:-1]) for character in missing), error.end


codecs.register_error("attnspec.spell", _spell)


def show(text: str) -> None:
    """Print text for people: coloured on a terminal, plain when piped or under NO_COLOR."""
    encoding = _stdout().encoding or "utf-8"
    text = text.removesuffix("\n").encode(encoding, "attnspec.spell").decode(encoding) + "\n"
    if sys.stdout.isatty() and not os.environ.get("NO_COLOR"):
        from rich.console import Console
        from rich.text import Text

        styled = Text(text)
        for pattern, style in STYLES.items():
            styled.highlight_regex(f"(?m){pattern}", style)
        Console().print(styled, soft_wrap=True, end="")
    else:
        emit(text.encode(encoding))


def emit(data: bytes) -> None:
    """Write to standard output. The OSError of a full disk or a closed pipe names it."""
    stream = _stdout()
    try:
        stream.flush()
        stream.buffer.write(data)
        stream.buffer.flush()
    except OSError as error:
        raise OSError(error.errno, error.strerror, "standard output") from error


def _stdout() -> TextIO:
    if sys.stdout is None:
        raise OSError(errno.EBADF, "it is closed", "standard output")
    return sys.stdout


def remark(message: str) -> None:
    """A line for the person at the terminal, which is no part of the report."""
    if sys.stderr:
        print(message, file=sys.stderr, flush=True)


def last_words(message: str) -> None:
    """Say on standard error why a command ends. Text that a stream cannot take is dropped, or Python would complain."""
    if sys.stderr:
        with suppress(OSError):
            print(message, file=sys.stderr)
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def progress(items: Iterable[Item], total: int) -> Iterator[Item]:
    """Count the items on a terminal's standard error. It has no thread, so the workers may be forked meanwhile."""
    if total < 2 or not (sys.stderr and sys.stderr.isatty()):
        yield from items
        return

    def draw(done: int) -> str:
        bar = f"checking [{'#' * (30 * done // total):-<30}] {done}/{total}"
        print(f"\r{bar}", end="", file=sys.stderr, flush=True)
        return bar

    bar = draw(0)
    try:
        for done, item in enumerate(items, 1):
            bar = draw(done)
            yield item
    finally:
        print(f"\r{' ' * len(bar)}\r", end="", file=sys.stderr, flush=True)
