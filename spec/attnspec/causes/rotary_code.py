"""The edits that several causes in a rotation share."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from attnspec.mending.code import Code, Edit

_COUNTERPARTS = {
    "q": "k",
    "k": "q",
    "xq": "xk",
    "xk": "xq",
    "query": "key",
    "key": "query",
    "queries": "keys",
    "keys": "queries",
}


def with_q_and_k_swapped(text: str) -> str:
    """The text with the names of Q for those of K, and the other way round: `k_rot` for `q_rot`."""

    def other(word: re.Match[str]) -> str:
        found = _COUNTERPARTS.get(word[0].lower(), word[0])
        return found.upper() if word[0].isupper() else found

    return re.sub("[A-Za-z]+", other, text)


def do_as_for_the_queries(code: Code) -> Iterator[Edit]:
    """Replace a step of K by the step that Q takes just before it, with K's names."""
    if code.is_call():
        earlier = [part for part in code.in_function() if part.is_call(code.name) and part.precedes(code)]
    else:
        value = code.value_of(with_q_and_k_swapped(code.target))
        earlier = (
            [value]
            if value and code.parent == code.statement and with_q_and_k_swapped(str(value)) != str(value)
            else []
        )
    yield from (code.becomes(with_q_and_k_swapped(str(each))) for each in earlier[-1:])


def negated(code: Code) -> Edit:
    return code.becomes(code.inner if code.is_negation else f"-{code.term}")
