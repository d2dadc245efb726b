"""The `search` part: a subject's greedy or beam search, run on toy models."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnspec.callables import call
from attnspec.loops.toys import Runaway, Tokens, Toy
from attnspec.paper.decoding import END, RUNAWAY, Score, Script, Words, break_even, exhaustive
from attnspec.paper.oracle import Array
from attnspec.paper.tolerance import close
from attnspec.rules import NotApplicable, Unchecked
from attnspec.subject import Place


class Run(NamedTuple):
    found: Words | None  # None if the search had to be stopped
    toy: Toy


@dataclass(eq=False)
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
        has_start = ids[:1].tolist() == [self.tokens.start]
        words = toy.read(ids.tolist()[1:] if has_start else ids.tolist())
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
        """Whether its choice between two endings flips just where that score's does."""
        theirs = break_even(lambda script: exhaustive(script, score))
        return self.penalty is not None and close(self.penalty, theirs, 0.005, scale=1)
