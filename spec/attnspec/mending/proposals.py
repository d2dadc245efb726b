"""The edits that a fault's cause proposes, as changes to the drafts."""

import ast
import linecache
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

from attnspec.causes import causes
from attnspec.loader import LoadError
from attnspec.loader.sources import lay_drafts, read
from attnspec.mending.code import Code
from attnspec.mending.drafts import Drafts
from attnspec.mending.splices import changes_of
from attnspec.result import Change, Finding
from attnspec.subject import Place, Span
from attnspec.trace.syntax import everything_in, written_at

Proposal = tuple[Change, ...]


def proposals(fault: Finding, drafts: Drafts, most: int) -> list[Proposal]:
    """The likeliest first."""
    if not (fault.traced and fault.file and causes()[fault.cause].mends):
        return []
    file, line, span = fault.traced
    try:
        drafts.bytes_of(fault.file)
        with _lines_as_checked(file, drafts):
            is_as_checked = linecache.getline(file, line).strip() == fault.source
            code = _code_at(Place(fault.component, file, line, span and Span(*span))) if is_as_checked else None
            return list(islice(_distinct(fault, code), most)) if code else []
    except (OSError, LoadError):  # the file has changed since the check
        return []


def _distinct(fault: Finding, code: Code) -> Iterator[Proposal]:
    seen: set[Proposal] = {()}
    for propose in causes()[fault.cause].mends:
        for edit in filter(None, propose(code)):
            if (proposal := tuple(changes_of(edit, code.file))) not in seen:
                seen.add(proposal)
                yield proposal


@contextmanager
def _lines_as_checked(file: str, drafts: Drafts) -> Iterator[None]:
    """Spans count in the text that Python ran, which for a notebook is made of its cells."""
    lay_drafts((drafts.originals | drafts.edited).items())
    try:
        text = read(Path(file)).text
        linecache.cache[file] = (len(text), None, [f"{line}\n" for line in text.split("\n")], file)
        yield
    finally:
        linecache.cache.pop(file, None)
        lay_drafts(())


def _code_at(place: Place) -> Code | None:
    """A place with no span stands for the innermost statement on its line."""
    statements = (each for each in reversed(everything_in(place.file or "")) if isinstance(each.node, ast.stmt))
    on_its_line = (each for each in statements if each.node.lineno <= (place.line or 0) <= (each.node.end_lineno or 0))
    written = written_at(place) or next(on_its_line, None)
    return Code(written.node, written.file) if written else None
