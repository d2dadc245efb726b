"""The edits that a fault's cause proposes, as changes to the drafts."""

import ast
import linecache
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice, product
from pathlib import Path

from attnspec.causes import causes
from attnspec.loader import LoadError
from attnspec.loader.sources import lay_drafts, read
from attnspec.mending.code import Code
from attnspec.mending.drafts import Drafts
from attnspec.mending.splices import changes_of
from attnspec.result import Change, Finding
from attnspec.subject import Place, Span
from attnspec.trace.syntax import everything_in, parsed, written_at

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
            place = Place(fault.component, file, line, span and Span(*span))
            return list(islice(_distinct(fault, _code_at(place)), most)) if is_as_checked else []
    except (OSError, LoadError):  # the file has changed since the check
        return []


def _distinct(fault: Finding, codes: list[Code]) -> Iterator[Proposal]:
    seen: set[Proposal] = {()}
    for code, propose in product(codes, causes()[fault.cause].mends):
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


def _code_at(place: Place) -> list[Code]:
    """A place with no span stands for the innermost statement on its line, and for each step that this takes."""
    if written := written_at(place):
        return [Code(written.node, written.file, parsed(written.file))]
    statements = (each for each in reversed(everything_in(place.file or "")) if isinstance(each.node, ast.stmt))
    on_its_line = (each for each in statements if each.node.lineno <= (place.line or 0) <= (each.node.end_lineno or 0))
    if not (written := next(on_its_line, None)):
        return []
    statement = Code(written.node, written.file, parsed(written.file))
    inside = [] if hasattr(statement.node, "body") else statement.parts()
    return [statement, *(part for part in inside if isinstance(part.node, ast.Call | ast.Compare | ast.Subscript))]
