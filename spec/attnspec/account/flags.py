"""Turn each flag of a component, and bind it again where that runs lines which have not run yet."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from attnspec.bind import names
from attnspec.bind.binding import Binding, Remark
from attnspec.bind.catalogue import Definition
from attnspec.bind.components import bindings
from attnspec.bind.constructor_search import run_search
from attnspec.bind.crashes import is_inherent
from attnspec.bind.search import Search
from attnspec.bind.signatures import Argument
from attnspec.bind.slot_options import FEWER_HEADS
from attnspec.bind.trials import BUDGET, GOOD, Bench, Exhausted, Guess, Trial
from attnspec.observe.scores import Scores
from attnspec.observe.specimen import Rehearsal, Tour
from attnspec.trace.errors import Unreadable, describe, is_refusal, may_lack_an_argument
from attnspec.trace.frames import raised_at
from attnspec.trace.graph import array, same
from attnspec.trace.lines import Lines

MOST_FLAGS = 12  # for one component
# Whatever is seen or hidden under such a flag may be what it is for.
_ABOUT_MASKS = r"bidirection|encoder|cross|prefix|self_att"


@dataclass
class Turn:
    """A binding with one flag at its other value."""

    name: str
    value: str
    guess: Guess
    pinned: dict[Argument, str]  # if it is a flag of the call

    @property
    def text(self) -> str:
        return f"{self.name}={self.guess.sizes.h // 2 if self.value == FEWER_HEADS else self.value}"

    @property
    def is_about_masks(self) -> bool:
        return names.switches_causality(self.name) or bool(re.search(_ABOUT_MASKS, self.name))


class Flags:
    def __init__(self, search: Search, usual: Binding, definition: Definition, lines: Lines) -> None:
        """`lines` are those that have run, and it adds to them."""
        assert usual.plan
        self.search, self.usual, self.plan, self.definition, self.lines = search, usual, usual.plan, definition, lines

    def _bench(self) -> Bench:
        return Bench(self.search.bench.scope, self.search.bench.needs_attention)

    def _turns(self) -> Iterator[Turn]:
        guess = self.usual.guess
        for slot in self.search.slots:
            if slot.turned and slot not in self.usual.choice:
                build = self.search.guess({**self.usual.choice, slot: slot.turned}, guess.sizes).build
                yield Turn(slot.name, slot.turned, replace(guess, build=build), {})
        for argument, value in self.plan.values.items():
            if argument.flag is not None or value in ("True", "False"):
                other = str(value != "True" if value else not argument.flag)
                body = self.plan.given(argument, other).body()
                yield Turn(argument.name, other, replace(guess, body=body), {argument: other})

    def outcomes(self, usual: Tour, has_unrun_lines: bool) -> Iterator[Binding | Remark]:
        """Fewer key heads are tried in any case, since the same lines then do something else."""
        turns = [turn for turn in self._turns() if not names.is_about_a_cache(turn.name) or turn.value == FEWER_HEADS]
        for turn in [turn for turn in turns if has_unrun_lines or turn.value == FEWER_HEADS][:MOST_FLAGS]:
            if turn.guess != self.usual.guess:
                yield from self._outcome(turn, usual)

    def _outcome(self, turn: Turn, usual: Tour) -> Iterator[Binding | Remark]:
        bench = self._bench()
        try:
            tour = bench.tour(turn.guess)
        except Exception as error:  # the user's constructor
            yield from self._stopped(turn, Trial(turn.guess, error))
            return
        if tour.lines.ran <= self.lines.ran and turn.value != FEWER_HEADS:
            return
        if _agree(tour.evaluation, usual.evaluation) and _agree(tour.training, usual.training):
            self.lines.add(tour.lines)
        elif (trial := bench.attempt(turn.guess)).rank == GOOD:
            self.lines.add(tour.lines)
            yield self._flagged(replace(self.usual, guess=turn.guess), turn)
        else:
            yield from self._searched(turn, trial)

    def _searched(self, turn: Turn, first: Trial) -> Iterator[Binding | Remark]:
        """The flag may change how it is called, as `batch_first` does."""
        search = Search(turn.guess.name, turn.guess.build, replace(self.search.globals, helpful=[]), self._bench())
        search.globals.needed, search.sizes, search.pinned = list(turn.guess.settings), turn.guess.sizes, turn.pinned
        search.bench.left = BUDGET // 8
        found = None if first.error and is_refusal(first.error) else run_search(search, thorough=True)
        if not found or not found.trial.rank.readable:
            yield from self._stopped(turn, found.trial if found and found.trial.rank.ran else first)
            return
        with suppress(Exhausted):
            binding = next((b for b in bindings(search, found, self.definition) if isinstance(b, Binding)), None)
            if binding and binding.plan:
                self.lines.add(self._bench().tour(binding.guess).lines)
                yield self._flagged(binding, turn)

    def _stopped(self, turn: Turn, trial: Trial) -> Iterator[Binding | Remark]:
        """The same guesses ran without the flag. But the flag may need a further argument, or refuse on purpose."""
        error = trial.error
        if error is None or is_refusal(error):
            return
        inherent = is_inherent(self.search, trial, self.definition.catalogue)
        of_sizes = inherent is None and trial.run and type(error) in (RuntimeError, IndexError, UnboundLocalError)
        if (inherent or of_sizes) and not may_lack_an_argument(error) and raised_at(error, "").file:
            yield Binding(turn.guess, options={"certain": True, "flag": turn.text})
        else:
            why = str(error) if isinstance(error, Unreadable) else f"it raised {describe(error).rstrip('.')}"
            yield Remark(f"With {turn.text}, {turn.guess.name} was not checked: {why}.")

    def _flagged(self, binding: Binding, turn: Turn) -> Binding:
        options = binding.options | {"flag": turn.text, "partial": self.usual.options.get("partial", False)}
        if turn.is_about_masks:
            options |= {"masks": False, "causal": False}
        else:
            options["causal"] = self.usual.options.get("causal") or self._is_causal()
        return replace(binding, options=options, plan=None, keeps=set())

    def _is_causal(self) -> bool:
        """Whether, without the flag, every attention hides the future of its own accord."""
        sites = self._bench().attempt(self.usual.guess).sites
        return bool(sites) and not any(Scores(site).sees[..., 0, -1].any() for site in sites or ())


def _agree(one: Rehearsal, other: Rehearsal) -> bool:
    """Whether all that the other returned is returned alike. One that also returns its weights, say, agrees."""
    if one.error or other.error or len(one.results) < len(other.results):
        return bool(one.error and other.error)
    return all(same(array(a), array(b)) for a, b in zip(one.results, other.results, strict=False))
