"""Check the examples, as they are or with mistakes planted in their text."""

from pathlib import Path

from attnspec.checker import check_target
from attnspec.result import Options

EXAMPLES = Path(__file__).parents[2] / "examples"


def edited(example, folder, *edits):
    """A copy of the example in which each (old, new) pair has been replaced."""
    text = (EXAMPLES / example).read_text("utf-8")
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    (folder / example).write_text(text, "utf-8")
    return folder / example


def check_edited(example, folder, *edits, **options):
    return check_target(str(edited(example, folder, *edits)), Options(**options))


def named(result):
    return sorted(finding.cause for finding in result.findings)
