"""A subject's search, run on toy models; and why it misses the best ending."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import pairwise, takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnspec.callbacks import call
from attnspec.loops.toys import END, MAZES, RUNAWAY, Runaway, Score, Script, Tokens, Toy, Words, exhaustive, fork, tree
from attnspec.paper.oracle import Array
from attnspec.rules import Diagnosis, NotApplicable, Unchecked
from attnspec.subject import Place

FORKS = (((0,), (1,) * 5), ((0,) * 3, (1,) * 8))  # short and long endings
SHORT, LONG = (0,), (1,) * 11
# The short ending is the likelier from the first step on, and the long one wins by its length penalty.
OVERTAKE = tree({SHORT: 0.51, LONG: 0.49})
# The likeliest path can end at every step, and does so only at its last.
EXITS = tree({**{LONG[:n]: 0.02 for n in range(1, 9)}, LONG: 0.84})


class Run(NamedTuple):
    found: Words | None  # None if the search had to be stopped
    toy: Toy


@dataclass
class Search:
    place: Place
    function: Callable[[Any, Tensor], Any]
    role: str  # greedy or beam
    tokens: Tokens
    alpha: float

    def only(self, role: str) -> None:
        if self.role != role:
            raise NotApplicable

    def run(self, script: Script, depth: int | None = None, source_length: int = 5) -> Run:
        toy = Toy(script, self.tokens, depth)
        source, signature = torch.tensor([toy.words[:source_length]]), f"{self.role}(model, source) -> one list of ids"
        try:
            ids = call(signature, lambda: torch.atleast_1d(torch.as_tensor(self.function(toy, source)).squeeze()))
        except Runaway:
            return Run(None, toy)
        if not toy.calls or ids.dim() != 1:
            raise Unchecked(f"it should call the model and give one output. The adapter should give {signature}.")
        words = toy.read(ids.tolist()[ids[:1].tolist() == [self.tokens.start] :])
        return Run(tuple(takewhile(lambda word: word != END, words)), toy)

    def steps_without_end(self, source_length: int) -> int:
        """How long it goes on when the model never ends."""
        return self.run({}, depth=RUNAWAY, source_length=source_length).toy.steps

    @cached_property
    def penalty(self) -> Array | None:
        """Measured as `break_even` has it. None if the search does not get to compare the two endings."""
        runs: list[tuple[Run, Script]] = []

        def choose(script: Script) -> Words | None:
            runs.append((self.run(script), script))
            return runs[-1][0].found

        measured = break_even(choose)
        fair = all(run.found in script and run.toy.asked(max(script, key=len)) for run, script in runs)
        return measured if fair else None

    def ranks_by(self, score: Score) -> bool:
        theirs = break_even(lambda script: exhaustive(script, score))
        return self.penalty is not None and bool(np.allclose(self.penalty, theirs, rtol=0, atol=0.005))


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


def _divided(penalty: Callable[[int, float], float], alpha: float) -> list[Score]:
    """The length may count the end token, or neither it nor the start token, or both."""

    def counting(more: int) -> Score:
        return lambda log_ps: float(log_ps.sum() / penalty(len(log_ps) + more, alpha))

    return [counting(more) for more in (0, -1, 1)]


def _paper(length: int, alpha: float) -> float:
    return float(((5 + length) / 6) ** alpha)


def accepted_scores(alpha: float) -> list[Score]:
    return _divided(_paper, alpha)


def _compounded(alpha: float) -> list[Score]:
    def counting(first: int) -> Score:
        return lambda log_ps: reduce(lambda s, p: (s + p[1]) / _paper(p[0], alpha), enumerate(log_ps, first), 0.0)

    return [counting(first) for first in (1, 0, 2)]


def _deviations(alpha: float) -> Iterator[tuple[str, str, list[Score]]]:
    if alpha:
        yield "length-penalty", "ranks finished hypotheses by log-probability alone", [np.sum]
        yield (
            "length-penalty",
            "multiplies by the length penalty, and so favours short outputs",
            _divided(_paper, -alpha),
        )
        yield "length-penalty", "divides by (5 + length/6)^α", _divided(lambda n, a: (5 + n / 6) ** a, alpha)
        yield "length-penalty", "divides the running score by the penalty again at every step", _compounded(alpha)
    for other in sorted({alpha, 0.5, 0.6, 0.7, 0.75, 0.8, 1.0} - {0}):
        yield "length-penalty-other", f"divides by length^{other:g}", _divided(pow, other)
        if other != alpha:
            yield "length-penalty-other", f"has α={other:g}, not {alpha:g}", _divided(_paper, other)


def _ranking(search: Search) -> list[tuple[str, str, Score]]:
    """The scores that reproduce the subject's choices, with their causes."""
    if right := [("", "", score) for score in accepted_scores(search.alpha) if search.ranks_by(score)]:
        return right
    deviations = _deviations(search.alpha)
    return [(cause, words, score) for cause, words, scores in deviations for score in scores if search.ranks_by(score)]


def why_penalty(search: Search) -> Iterator[Diagnosis]:
    if search.penalty is None:
        yield from why_missed(search)
        return
    fits = _ranking(search)
    if len({cause for cause, _, _ in fits}) == 1 and fits[0][0]:
        message = (
            f"{search.place.component} {fits[0][1]}. It penalises 6 tokens {search.penalty[0]:.2f} times as much as 2; "
            f"((5+length)/6)^{search.alpha:g} gives {_paper(6, search.alpha) / _paper(2, search.alpha):.2f}."
        )
        yield Diagnosis(fits[0][0], message, search.place)


def why_missed(search: Search) -> Iterator[Diagnosis]:
    """The faults that show in what the search asked of the model."""
    name, fits = search.place.component, _ranking(search)
    for run in map(search.run, MAZES):
        in_place = all(
            new[:-1] == old for a, b in pairwise(run.toy.calls[1:]) for old, new in zip(a, b, strict=False)
        ) and all(len(call) > 1 for call in run.toy.calls[1:])
        if run.found and in_place and not run.toy.asked(run.found):
            message = (
                f"{name} returns {run.toy.ids(run.found)}, which the model never saw: "
                "when hypotheses change rows, the model's past stays where it was."
            )
            yield Diagnosis("cache-not-reordered", message, search.place)
            return
    own = fits[0][2] if fits else accepted_scores(search.alpha)[0]
    for script in fork(*FORKS[0], 0.3, 0.6), OVERTAKE:
        run = search.run(script)
        if words := _abandoned(run, exhaustive(script, own)):
            yield Diagnosis("beam-stops-early", f"{name} {words}.", search.place)
            return
    if fits and fits[0][0] == "length-penalty":  # it stops rightly by its own score
        yield from why_penalty(search)


def _abandoned(run: Run, best: Words) -> str | None:
    """In words, if the search stopped while it was still following the best ending."""
    steps = run.toy.steps
    if run.found is None or run.found == best or steps > len(best) or not run.toy.asked(best[: steps - 1]):
        return None
    return (
        f"stops after {steps} steps and returns {run.toy.ids(run.found)}, "
        f"though a hypothesis still in its beam would have scored more, as {run.toy.ids(best)}"
    )


def why_full(search: Search) -> Iterator[Diagnosis]:
    if faults := list(why_missed(search)):
        yield from faults
    elif (words := _abandoned(run := search.run(EXITS), LONG)) and run.toy.steps > 4:
        message = f"Once {run.toy.steps - 1} hypotheses have ended, {search.place.component} {words}."
        yield Diagnosis("beam-stops-when-full", message, search.place)


def why_cap(search: Search) -> Iterator[Diagnosis]:
    few, more = (n if n < RUNAWAY else f"over {RUNAWAY}" for n in map(search.steps_without_end, (3, 9)))
    message = f"{search.place.component} allows {few} tokens for an input of 3 and {more} for 9; the paper, 53 and 59."
    yield Diagnosis("length-cap-other", message, search.place)


def why_unstopped(search: Search) -> Iterator[Diagnosis]:
    run = search.run(MAZES[0])
    if run.found is not None:
        message = f"{search.place.component} takes {run.toy.steps} steps where all has ended after {run.toy.depth + 1}."
        yield Diagnosis("search-runs-to-cap", message, search.place)
