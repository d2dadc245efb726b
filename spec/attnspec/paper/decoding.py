"""§6.1: scripted languages that are small enough to search exhaustively, and what a search should find in them."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from attnspec.paper.oracle import Array

RUNAWAY = 200  # a search that gets this far is stopped
END = -1  # in a script, tokens are counted among the words alone
Words = tuple[int, ...]
Script = Mapping[Words, Mapping[int, float]]  # a prefix, and the probabilities of what follows it
Score = Callable[[Array], float]  # of a finished hypothesis, from its tokens' log-probabilities


def length_penalty(length: int, alpha: float) -> float:
    """As the authors' code has it."""
    return float(((5 + length) / 6) ** alpha)


def divided_by(penalty: Callable[[int], float]) -> list[Score]:
    """The scores log p / penalty(length). The length counts the end token; or neither it nor the start; or both."""

    def score(more: int, log_ps: Array) -> float:
        return float(log_ps.sum() / penalty(len(log_ps) + more))

    return [partial(score, more) for more in (0, -1, 1)]


def papers_scores(alpha: float) -> list[Score]:
    return divided_by(partial(length_penalty, alpha=alpha))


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
FORKS = (((0,), (1,) * 5), ((0,) * 3, (1,) * 8))  # short and long endings
SHORT, LONG = (0,), (1,) * 11
# The short ending is the likelier from the first step on, and the long one wins by its length penalty.
OVERTAKE = tree({SHORT: 0.51, LONG: 0.49})
# The likeliest path can end at every step, and does so only at its last.
EXITS = tree({**{LONG[:n]: 0.02 for n in range(1, 9)}, LONG: 0.84})


def break_even(choose: Callable[[Script], Words | None]) -> Array:
    """For each fork, the ratio of log-probabilities, long to short, at which the choice flips: lp(long)/lp(short)."""
    ratios = []
    for short, long in FORKS:
        low, high = 0.3, 3.5
        for _ in range(10):
            middle = (low + high) / 2
            low, high = (middle, high) if choose(fork(short, long, 0.3, 0.3**middle)) == long else (low, middle)
        ratios.append(low)
    return np.array(ratios)
