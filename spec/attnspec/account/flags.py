"""Turn each flag of a component, and bind it again where it then runs new lines or computes something else."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from torch import nn

from attnspec.account.ledger import Ledger
from attnspec.account.unexercised import looked_for_an_input
from attnspec.account.unrun import has_unrun_lines
from attnspec.bind import names
from attnspec.bind.binding import Binding, Unbound
from attnspec.bind.catalogue import Definition
from attnspec.bind.certain_crashes import raises_on_any_arguments
from attnspec.bind.constructor_search import run_search
from attnspec.bind.crashes import raises_on_valid_input, shows_a_stated_size
from attnspec.bind.empty_buffers import uses_an_empty_buffer
from attnspec.bind.failures import ADAPTER_HINT, stopped_by
from attnspec.bind.mask_fit import grids
from attnspec.bind.search import Search, TriedCall
from attnspec.bind.signatures import Argument
from attnspec.bind.slot_options import FEWER_HEADS, NARROW_WINDOW, SIZES, WIDTHS
from attnspec.bind.slots import Picks
from attnspec.bind.trials import BUDGET, GOOD, Bench, Guess, OutOfBudget, Trial
from attnspec.bind.uses import bindings
from attnspec.errors import describe
from attnspec.observe.specimen import CoverageRun, UnrecordedCall
from attnspec.paper.tolerance import same
from attnspec.trace.errors import Unreadable, is_refusal, may_lack_an_argument
from attnspec.trace.frames import raised_at
from attnspec.trace.graph import array
from attnspec.trace.lines import Lines

MOST_FLAGS = 12  # for one component
# Patterns for the names of flags. No run can tell whether a mask is dropped on purpose.
_ABOUT_MASKS = r"bidirection|encoder|cross|prefix|self_att"
_ABOUT_SPEED = r"fast|slow|flash|fused|sdpa|efficient|kernel|checkpoint"
_UNUSABLE = "attnspec.loader.Absent('an argument', 'nothing shows what it takes')"


@dataclass
class Turn:
    """A binding with one flag at its other value."""

    name: str
    value: str
    guess: Guess
    pinned: dict[Argument, str]  # the flag, if it is one of the call's
    picks: Picks  # the flag, if it is one of the constructor's

    @property
    def is_required(self) -> bool:
        """Whether every call must give the flag, so that neither value is the usual one."""
        return any(argument.required for argument in self.pinned)

    @property
    def text(self) -> str:
        return f"{self.name}={self.guess.sizes.h // 2 if self.value == FEWER_HEADS else self.value}"

    @property
    def is_about_masks(self) -> bool:
        return names.switches_causality(self.name) or bool(re.search(_ABOUT_MASKS, self.name))


@dataclass
class Flags:
    """The flags of a binding, `usual`, which has run as `usual_coverage`."""

    search: Search
    usual: Binding
    usual_coverage: CoverageRun
    definition: Definition
    ledger: Ledger

    def turn_each(self) -> None:
        turns = [turn for turn in self._turns() if turn.value == FEWER_HEADS or not names.is_about_a_cache(turn.name)]
        for turn in turns[:MOST_FLAGS]:
            if turn.value == NARROW_WINDOW:
                self._try_window(turn)
            elif turn.guess != self.usual.guess:
                self._try(turn)
        with suppress(OutOfBudget):
            self._try_parts_left_out()

    def _try_parts_left_out(self) -> None:
        """The search turns a part off to get past an error, which may be the part's own.

        That error is then the fault. The run without the part counts as one under a flag, so the part is not missed.
        """
        guess, picks, search = self.usual.guess, self.usual.picks, self.search.restarted()
        for slot in (slot for slot in picks if slot.meaning == "flag" and slot.text({}) == "True"):
            others = {other: option for other, option in picks.items() if other is not slot}
            trial = search.bench.attempt(search.rebuilt(guess, others))
            tried, catalogue = TriedCall(self.usual.plan, trial, others), self.definition.catalogue
            if trial.run and trial.error and raises_on_valid_input(search, tried, trial.error, catalogue):
                self.ledger.reported.append(Binding(trial.guess, options={"certain": True}))
                self.usual.options["flag"] = f"{slot.name}={slot.text(picks)}"

    def _bench(self) -> Bench:
        return Bench(self.search.bench.scope, self.search.bench.needs_attention)

    def _turns(self) -> Iterator[Turn]:
        guess, picks, plan = self.usual.guess, self.usual.picks, self.usual.plan
        assert plan
        for slot in self.search.slots:
            if slot.other_value and slot not in picks:
                build = self.search.guess({**picks, slot: slot.other_value}, guess.sizes).build
                yield Turn(slot.name, slot.other_value, replace(guess, build=build), {}, {slot: slot.other_value})
        for argument, value in plan.values.items():
            if argument.flag is not None or value in ("True", "False"):
                other = "False" if (value or str(argument.flag)) == "True" else "True"
                body = plan.given(argument, other).body()
                yield Turn(argument.name, other, replace(guess, body=body), {argument: other}, {})

    def _try(self, turn: Turn) -> None:
        bench, lines = self._bench(), self.ledger.lines
        try:
            specimen = bench.specimen(turn.guess)
        except Exception as error:  # the user's constructor
            self._report_error(turn, Trial(turn.guess, error), Lines())
            return
        needs_new_lines = self._matters_only_for_new_lines(turn, specimen.module)
        if needs_new_lines and not has_unrun_lines(self.definition.reach, lines):
            return
        coverage, usual = bench.coverage_of(turn.guess), self.usual_coverage
        if needs_new_lines and coverage.lines.ran <= lines.ran:
            return
        if _agree(coverage.evaluation, usual.evaluation) and _agree(coverage.training, usual.training):
            lines.add(coverage.lines)
        elif (trial := bench.attempt(turn.guess)).rank == GOOD:
            lines.add(coverage.lines)
            self._report(replace(self.usual, guess=turn.guess), turn)
        else:
            self._search_again(turn, trial, coverage.lines)

    def _try_window(self, turn: Turn) -> None:
        """The name may stand for something else, such as the sequence's length. It counts if it changes the masks."""
        narrow = self._bench().attempt(turn.guess)
        if narrow.rank == GOOD:
            pairs = zip(grids(narrow), grids(self._bench().attempt(self.usual.guess)), strict=False)
            if any(now.shape == before.shape and (before & ~now).any() for now, before in pairs):
                self.ledger.lines.add(self._bench().coverage_of(turn.guess).lines)
                self._report(replace(self.usual, guess=turn.guess), turn)

    def _matters_only_for_new_lines(self, turn: Turn, built: object) -> bool:
        """Its values tell nothing new if it was checked in a model, sets a mask, or adds weights as `bias` does."""
        if turn.value == FEWER_HEADS:
            return False
        return turn.text in self.ledger.checked_flags or turn.is_about_masks or _shapes(built) != self._usual_shapes

    @cached_property
    def _usual_shapes(self) -> list[object]:
        return _shapes(self.search.bench.specimen(self.usual.guess).module)

    def _search_again(self, turn: Turn, first: Trial, first_lines: Lines) -> None:
        """The flag may change how it is called, as `batch_first` does."""
        values = replace(self.search.globals, helpful=[], needed=list(turn.guess.overrides))
        search = Search(turn.guess.name, turn.guess.build, values, self._bench())
        search.sizes, search.pinned, search.bench.budget = turn.guess.sizes, turn.pinned, BUDGET // 8
        found = None if first.error and is_refusal(first.error) else run_search(search, thorough=True)
        if not found or not found.trial.rank.readable:
            self._report_error(turn, found.trial if found and found.trial.rank.ran else first, first_lines)
            return
        with suppress(OutOfBudget):
            binding = next((b for b in bindings(search, found, self.definition) if isinstance(b, Binding)), None)
            if binding and binding.plan:
                self.ledger.lines.add(self._bench().coverage_of(binding.guess).lines)
                self._report(binding, turn)

    def _report_error(self, turn: Turn, trial: Trial, lines: Lines) -> None:
        """The same guesses ran without the flag. But the flag may need a further argument, or refuse on purpose."""
        error = trial.error
        if error is None or is_refusal(error):
            return
        is_crash = raises_on_any_arguments(self.search, trial, self.definition.catalogue)
        if is_crash is None and trial.run and type(error) in (RuntimeError, IndexError, UnboundLocalError):
            needs_an_input = looked_for_an_input(self.definition, lines, self.usual_coverage.lines)
            is_crash = not needs_an_input and not self._may_come_from_a_guess(turn, trial, error)
        lacks_an_argument = may_lack_an_argument(error) and not uses_an_empty_buffer(error, self.definition.catalogue)
        if is_crash and not lacks_an_argument and raised_at(error, "").file:
            self.ledger.reported.append(Binding(turn.guess, options={"certain": True, "flag": turn.text}))
        elif turn.is_required and not lacks_an_argument and not self.usual.options.get("partial"):
            reason = stopped_by(error, f"If that needs other arguments, {ADAPTER_HINT}")
            self.ledger.reported.append(Unbound(turn.guess.name, f"With {turn.text}, it {reason}"))
        else:
            why = str(error) if isinstance(error, Unreadable) else f"it raised {describe(error).rstrip('.')}"
            self.ledger.notes.append(f"With {turn.text}, {turn.guess.name} was not checked: {why}.")

    def _may_come_from_a_guess(self, turn: Turn, trial: Trial, error: BaseException) -> bool:
        """Whether the flag may put a guessed argument to use, or be meant for an input of one size."""
        assert self.usual.plan
        if self.usual.plan.unknowns or self._uses_an_unknown_argument(turn, trial) or self._needs_the_length(turn):
            return True
        return shows_a_stated_size(self.search, trial.guess.sizes, error, self._sizes_of_heads())

    def _uses_an_unknown_argument(self, turn: Turn, trial: Trial) -> bool:
        """It does not if it stops at the same error when each such argument is a value that raises on any use."""
        unknown = {slot: _UNUSABLE for slot in self.search.slots if slot.meaning == "unknown"}
        if not unknown:
            return False
        guess = self.search.rebuilt(turn.guess, {**self.usual.picks, **turn.picks, **unknown})
        return self._bench().attempt(guess).obstacle != trial.obstacle

    def _needs_the_length(self, turn: Turn) -> bool:
        """Whether it runs once some size that we chose for its constructor is the input's length."""
        guess, picks = turn.guess.resized(S=turn.guess.sizes.L), {**self.usual.picks, **turn.picks}
        sizes = (slot for slot in self.search.slots if slot.meaning in SIZES)
        guesses = (self.search.rebuilt(guess, {**picks, slot: "s.L"}) for slot in sizes)
        return any(self._bench().attempt(each).error is None for each in guesses)

    def _sizes_of_heads(self) -> list[int]:
        """The number and the width of the heads without the flag, unless they disagree with a width that we gave."""
        guess = self.usual.guess
        is_told_a_width = not guess.sizes_for_building.keys().isdisjoint(WIDTHS)
        heads = ((site.h, site.rows[0].index.shape[-1]) for site in self._bench().attempt(guess).sites or ())
        return [size for h, d_k in heads if h * d_k == guess.sizes.d_model or not is_told_a_width for size in (h, d_k)]

    def _report(self, binding: Binding, turn: Turn) -> None:
        options = binding.options | {"flag": turn.text, "partial": self.usual.options.get("partial", False)}
        if turn.is_about_masks:
            options |= {"masks": False, "causal": False}
        elif not re.search(_ABOUT_SPEED, turn.name) and self._only_shows_more_keys(binding):
            options |= {"masks": False, "causal": False}
            self.ledger.notes.append(f"With {turn.text}, {turn.guess.name} sees more keys, which was taken as meant.")
        else:
            options["causal"] = self.usual.options.get("causal") or self._hides_the_future()
        self.ledger.checked_flags.add(turn.text)
        self.ledger.reported.append(replace(binding, options=options, plan=None, polarities=set()))

    def _only_shows_more_keys(self, binding: Binding) -> bool:
        """Whether the flag uncovers keys, and otherwise only leaves operations out. Then that is what it is for."""
        turned, usual = (self._bench().attempt(each.guess, "masked") for each in (binding, self.usual))
        if not turned.run or not usual.run:
            return False
        remaining = (node.op for node in usual.run.graph.live)
        if not all(node.op in remaining for node in turned.run.graph.live):  # `in` uses them up, so the order counts
            return False
        pairs = zip(grids(turned), grids(usual), strict=False)
        return any(now.shape == before.shape and (now & ~before).any() for now, before in pairs)

    def _hides_the_future(self) -> bool:
        """Whether, without the flag, every attention does so of its own accord."""
        seen = grids(self._bench().attempt(self.usual.guess))
        return bool(seen) and not any(grid[..., 0, -1].any() for grid in seen)


def _shapes(built: object) -> list[object]:
    weights = built.parameters() if isinstance(built, nn.Module) else ()
    return [weight.shape for weight in weights if not nn.parameter.is_lazy(weight)]


def _agree(one: UnrecordedCall, other: UnrecordedCall) -> bool:
    """Whether all that the other returned is returned alike. One that also returns its weights, say, agrees."""
    if one.error or other.error or len(one.results) < len(other.results):
        return bool(one.error and other.error)
    return all(same(array(a), array(b)) for a, b in zip(one.results, other.results, strict=False))
