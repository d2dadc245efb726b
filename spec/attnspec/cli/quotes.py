"""cmd.exe does not know single quotes: it passes them on, and splits what they enclose at each space."""

import os
import re
from collections.abc import Sequence

_OPENS = re.compile(r"(--[\w-]+=)?'")
_QUOTED = re.compile(r"(--[\w-]+=|)'(.*)'", re.DOTALL)


def unquoted(words: Sequence[str]) -> list[str]:
    """The arguments as a POSIX shell would have given them. A file with quotes in its name keeps them."""
    arguments: list[str] = []
    rest = list(words)
    while rest:
        argument, used = _first(rest)
        arguments.append(argument)
        del rest[:used]
    return arguments


def _first(words: list[str]) -> tuple[str, int]:
    """The first argument, and how many words it takes up."""
    if _OPENS.match(words[0]) and not os.path.exists(words[0]):
        for used in range(1, len(words) + 1):
            if quoted := _QUOTED.fullmatch(" ".join(words[:used])):
                return quoted[1] + quoted[2], used
    return words[0], 1
