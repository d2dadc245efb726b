"""The spec as data: the cases of the function clauses as JSON, and another program's results read back."""

VERSION = 1
MARK = "Written by attnspec vectors export."  # a file that does not open with this comment is never replaced


class VectorError(Exception):
    """A folder or a file cannot be used. The text says why, and what to do."""
