"""Scripted language models, small enough to search exhaustively."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnspec.paper.oracle import Array

VOCABULARY = 64
RUNAWAY = 200  # a search that gets this far is stopped
END = -1  # in a script, tokens are counted among the words alone
Words = tuple[int, ...]
Script = Mapping[Words, Mapping[int, float]]  # a prefix, and the probabilities of what follows it
Score = Callable[[Array], float]  # of a finished hypothesis, from its tokens' log-probabilities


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

    def _next(self, prefix: Words) -> Array:
        known = self.script.get(prefix, {END: 1.0} if len(prefix) >= self.depth else {})
        p = np.full(VOCABULARY, 1e-12)
        p[self.words] = max(1 - sum(known.values()), 1e-7) / (len(self.words) - len(known.keys() - {END}))
        for word, chance in known.items():
            p[self.tokens.end if word == END else self.words[word]] = chance
        log_p: Array = np.log(p / p.sum())
        return log_p


def log_ps(script: Script, words: Words) -> Array:
    return np.log([script[words[:i]][word] for i, word in enumerate((*words, END))])


def exhaustive(script: Script, score: Score) -> Words:
    """The best of all endings."""
    return max((prefix for prefix in script if END in script[prefix]), key=lambda words: score(log_ps(script, words)))


def likeliest_steps(script: Script) -> Words:
    words: Words = ()
    while (word := max(script[words], key=script[words].__getitem__)) != END:
        words += (word,)
    return words


def tree(endings: Mapping[Words, float]) -> Script:
    """The script that gives each ending its probability."""
    mass: dict[Words, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for words, chance in endings.items():
        for i, word in enumerate((*words, END)):
            mass[words[:i]][word] += chance
    return {prefix: {word: p / sum(after.values()) for word, p in after.items()} for prefix, after in mass.items()}


def fork(short: Words, long: Words, p_short: float, p_long: float) -> Script:
    """Two endings. The long one is the likelier until its very last token, so every search follows it that far."""
    return {**tree({short: p_short, long: 1 - p_short}), long: {END: p_long / (1 - p_short)}}


def _maze(**percent: int) -> Script:
    return tree({tuple(map("abc".index, sentence)): chance / 100 for sentence, chance in percent.items()})


# Greedy search misses each one's first ending, which is the best by far and always fits in a beam of 4.
MAZES = (
    _maze(bcab=30, aab=14, abca=13, acb=12, acc=11, cab=8, cb=7, bca=5),
    _maze(cab=27, aab=10, aba=11, abc=9, acc=8, bab=12, bb=10, bcc=13),
    _maze(abba=28, aaca=12, aacb=11, aab=10, baab=15, bacc=9, cc=8, cbca=7),
    _maze(bcbca=25, aaab=14, aabca=12, abab=13, acbaa=9, bab=11, cacab=10, cacb=6),
)
