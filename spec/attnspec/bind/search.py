"""Search one definition's constructors, calls and sizes for a guess that runs and reads as a Transformer's part."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, islice

from torch import nn

from attnspec.bind.calls import LAYOUTS, Plan, layouts, plans
from attnspec.bind.constructor_search import builds, widths_in_the_error
from attnspec.bind.global_values import GlobalValues, own_sizes
from attnspec.bind.lengths import lengths, tied_lengths
from attnspec.bind.masks import get_through
from attnspec.bind.signatures import Argument, entry_points
from attnspec.bind.slots import Choice, Slot, Template
from attnspec.bind.trials import GOOD, Bench, Exhausted, Guess, Trial
from attnspec.paper.cases import Scenario, Sizes


@dataclass
class Found:
    plan: Plan | None
    trial: Trial
    choice: Choice


class Search:
    def __init__(self, name: str, template: Template | str, around: GlobalValues, bench: Bench) -> None:
        self.name, self.template, self.globals, self.bench = name, template, around, bench
        self.slots: list[Slot] = template.all_slots() if isinstance(template, Template) else []
        self.own_sizes = own_sizes(around.values)
        self.sizes = self.own_sizes or Sizes()
        self.best: Found | None = None
        self._walls: set[object] = set()  # errors that no mask leads past
        self.first: Found | None = None  # the best with the likeliest arguments
        self.pinned: dict[Argument, str] = {}  # what every call is to pass

    def attempt(
        self, guess: Guess, plan: Plan, scenario: Scenario = "open", padding: dict[str, int] | None = None
    ) -> Trial:
        sizes = replace(guess.sizes, B=1) if plan.layout == "unbatched" else guess.sizes
        trial = self.bench.attempt(replace(guess, body=plan.body(), sizes=sizes), scenario, padding)
        trial.needs_memory = plan.needs_memory
        only_so = "transpose" in LAYOUTS.get(plan.layout, "") and not (self.best and self.best.trial.sites)
        if only_so and trial.sites and not trial.rank.along_time:
            return Trial(trial.guess, ValueError("it ran by chance, since in this layout it attends across the batch"))
        return trial

    def guess(self, choice: Choice, sizes: Sizes | None = None, settings: tuple[str, ...] | None = None) -> Guess:
        sizes = sizes or self.sizes
        build = self.template if isinstance(self.template, str) else self.template.text(choice)
        if self.own_sizes:  # they are not free, so no clause may change them
            build = re.sub(r"\bs\.(d_\w+|h)\b", lambda match: str(getattr(sizes, match[1])), build)
        return Guess(self.name, build, (), sizes, self.globals.settings if settings is None else settings)

    def run(self, thorough: bool) -> Found | None:
        """The first guess that is good, or else the best."""
        tried = set()
        with suppress(Exhausted):
            for choice, guess in islice(builds(self), None if thorough else 1):
                if guess in tried:
                    continue
                tried.add(guess)
                try:
                    built = self.bench.specimen(guess).module
                except Exception as error:
                    self._note(Found(None, Trial(guess, error), choice))
                    continue
                if not entry_points(built, guess.sizes):
                    return None
                guess = _fitted(guess, built)
                before = self.best
                if promising := self._promising(guess):
                    self._call(choice, promising, built, thorough=False)
                attends = self.best and self.best.trial.sites  # which its source need not show
                if (thorough or attends) and self.best is not before and not widths_in_the_error(self):
                    with self.bench.holding_back():  # the constructor may be what is wrong
                        self._call(choice, guess, built, thorough=True)
                if self._is_settled():
                    break
        return self.best

    def _promising(self, guess: Guess) -> Guess | None:
        """Another constructor has to do better with the best call so far, before other calls are tried on it."""
        best = self.best
        if not best or not best.plan or best.trial.progress <= 0:
            return guess
        known = best.trial.guess.sizes
        alike = replace(guess, sizes=replace(guess.sizes, B=known.B, L=known.L, S=known.S, max_len=known.max_len))
        if _is_better(self.attempt(alike, best.plan), best.trial):
            return guess
        tied = replace(guess, sizes=tied_lengths(guess.sizes))  # the code may have fixed both its width and its length
        wider = guess.sizes.d_model != known.d_model and "s.max_len" in guess.build
        return tied if wider and self.attempt(tied, best.plan).sites else None

    def _is_settled(self) -> bool:
        """Where a name said nothing, one head or heads of width 1 may only mean that the guess was wrong."""
        if not self.best or self.best.trial.sites is None:
            return bool(self.best and self.best.trial.is_final)
        unsure = any(slot.role == "unknown" or slot.options[1:] == ["s.h"] for slot in self.slots)
        return not unsure or _merit(self.best.trial)[:2] == (GOOD, True)

    def _note(self, found: Found) -> None:
        if self.best is None or _is_better(found.trial, self.best.trial):
            self.best = found
            self.first = self.first if found.choice else found
            if found.trial.is_final:
                raise Exhausted

    def _call(self, choice: Choice, guess: Guess, built: object, thorough: bool) -> None:
        for layout in list(layouts(built, guess.sizes))[: None if thorough else 1]:
            candidates = list(plans(built, guess.sizes, layout))
            for resized in islice(lengths(self, guess, built), None if thorough else 1):
                if not (thorough and layout == "batch-first" and resized is guess):  # that is the quick search
                    self.calls(choice, resized, candidates)
                best = self.best
                if not best or not best.plan or best.trial.rank.complete:
                    break
                if best.trial.progress > 0:  # other lengths are tried on calls like the one that got furthest
                    most, masks = len(best.plan.inputs), len(best.plan.masks)
                    candidates = [plan for plan in candidates if len(plan.inputs) <= most and len(plan.masks) <= masks]
                if best.plan.layout != layout:
                    break
            if not self.best or not (rank := self.best.trial.rank).complete:
                continue
            if self.best.choice is choice and not rank.directed:  # each sequence may have got the other's length
                ran = self.best.trial.guess
                self.calls(choice, replace(ran, sizes=replace(ran.sizes, L=ran.sizes.S, S=ran.sizes.L)), candidates)
            if (rank.whole and rank.along_time) or (layout != "batch-first" and not self.best.trial.folds_batch):
                return

    def calls(self, choice: Choice, guess: Guess, candidates: list[Plan]) -> None:
        """Those that take the same inputs are tried in every order, then at equal lengths, before any with fewer."""
        for inputs, group in groupby((plan.pinned(self.pinned) for plan in candidates), key=lambda plan: plan.inputs):
            orders, sizes = list(group), guess.sizes
            for length in dict.fromkeys([sizes.S, sizes.L] if inputs & {"memory", "source", "k"} else [sizes.S]):
                trials = []
                for plan in orders:
                    found = self._try(choice, replace(guess, sizes=replace(sizes, S=length)), plan)
                    self._note(found)
                    trials.append(found.trial)
                    if found.trial.rank == GOOD or ("tokens" in inputs and widths_in_the_error(self)):
                        return
                if any(trial.rank.complete for trial in trials):
                    return
                if all(trial.progress <= 0 or trial.sites is not None for trial in trials):
                    break

    def _try(self, choice: Choice, guess: Guess, plan: Plan) -> Found:
        """The plan, with whatever masks and other arguments get it furthest."""

        def with_masks(plan: Plan) -> Found:
            trial = self.attempt(guess, plan)
            missed = isinstance(trial.error, AssertionError) or re.search("None|'bool'|missing 1", str(trial.error))
            if not trial.rank.ran and plan.masks and (trial.progress > 0 or missed):
                plan, trial = get_through(plan, trial, partial(self.attempt, guess), self._walls)
            return Found(plan, trial, choice)

        found = with_masks(plan)
        for argument, options in plan.alternatives.items():
            for option in options[1:]:
                if found.plan and not found.trial.rank.readable and found.trial.progress > 0:
                    found = max(found, with_masks(found.plan.given(argument, option)), key=lambda f: f.trial.rank)
        return found


def _is_better(trial: Trial, best: Trial) -> bool:
    """A deeper model gets further before the same error, and is no better for that."""
    if _merit(trial) <= _merit(best):
        return False
    rebuilt = trial.guess.build != best.guess.build and bool(trial.run and best.run)
    return not (rebuilt and trial.error and trial.obstacle == best.obstacle)


def _merit(trial: Trial) -> tuple[object, ...]:
    return trial.rank, all(site.h > 1 for site in trial.sites or ()), trial.built_up_to


def _fitted(guess: Guess, built: object) -> Guess:
    """If the constructor was not told the width, the weights know it."""
    if "s.d_model" in guess.build or not isinstance(built, nn.Module):
        return guess
    widths = [module.in_features for module in built.modules() if isinstance(module, nn.Linear)]
    widths += [
        t.shape[-1]
        for t in (*built.parameters(), *built.buffers())
        if not nn.parameter.is_lazy(t) and t.dim() and t.is_floating_point()
    ]
    widths = [width for width in widths if width > 1]  # a gain may be one number
    known = guess.sizes.d_model != Sizes.d_model or re.search(r"\bs\.d_", guess.build)
    if not widths or guess.sizes.d_model in (widths if known else widths[:1]):
        return guess
    return replace(guess, sizes=replace(guess.sizes, d_model=widths[0]))
