"""A language model that follows a script, and records what a search asks of it."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnspec.paper.decoding import END, RUNAWAY, Script, Words
from attnspec.paper.oracle import Array

VOCABULARY = 64


class Tokens(NamedTuple):
    pad: int
    start: int
    end: int

    @property
    def words(self) -> list[int]:
        return [token for token in range(VOCABULARY) if token not in self]


class Runaway(BaseException):
    """Not an Exception, so that no handler in a user's search swallows it."""


class Toy:
    """Follows a script, and spreads what that leaves over the other words. Off the script, it ends after `depth`."""

    def __init__(self, script: Script, tokens: Tokens, depth: int | None = None) -> None:
        self.script, self.tokens, self.words = script, tokens, tokens.words
        self.depth = max(map(len, script)) + 3 if depth is None else depth
        self.index = {token: word for word, token in enumerate(self.words)} | {tokens.end: END}
        self.calls: list[list[Words]] = []

    def __call__(self, prefixes: Tensor) -> Tensor:
        if prefixes.dim() != 2 or (prefixes[:, 0] != self.tokens.start).any():
            raise ValueError(f"the model takes (N, t) prefixes that begin with start_id={self.tokens.start}")
        if prefixes.size(1) > RUNAWAY:
            raise Runaway
        self.calls.append([self.read(row) for row in prefixes[:, 1:].tolist()])
        return torch.tensor(np.stack([self._next(prefix) for prefix in self.calls[-1]]), dtype=torch.float32)

    def read(self, ids: Sequence[int]) -> Words:
        return tuple(self.index.get(token, VOCABULARY) for token in ids)

    def ids(self, words: Words) -> list[int]:
        return [self.words[word] if word < len(self.words) else self.tokens.pad for word in words]

    def asked(self, prefix: Words) -> bool:
        return any(prefix in call for call in self.calls)

    @property
    def steps(self) -> int:
        return 1 + max((len(call[0]) for call in self.calls), default=-1)

    @property
    def rows_never_moved(self) -> bool:
        """After the first step it was asked about several prefixes, each of which went on from the same row's last."""
        later = self.calls[1:]
        steps = (zip(before, after, strict=False) for before, after in pairwise(later))
        return all(len(call) > 1 for call in later) and all(new[:-1] == old for step in steps for old, new in step)

    def _next(self, prefix: Words) -> Array:
        known = self.script.get(prefix, {END: 1.0} if len(prefix) >= self.depth else {})
        p = np.full(VOCABULARY, 1e-12)
        p[self.words] = max(1 - sum(known.values()), 1e-7) / (len(self.words) - len(known.keys() - {END}))
        for word, chance in known.items():
            p[self.tokens.end if word == END else self.words[word]] = chance
        log_p: Array = np.log(p / p.sum())
        return log_p
