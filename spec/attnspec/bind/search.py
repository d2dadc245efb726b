"""Search one definition's constructors, calls and sizes for a guess that runs and reads as a Transformer's part."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, combinations, groupby, islice, permutations
from math import isclose
from types import SimpleNamespace

import numpy as np
from torch import Tensor, nn

from attnspec.bind import names
from attnspec.bind.calls import LAYOUTS, Plan, layouts, plans
from attnspec.bind.masks import get_through
from attnspec.bind.settings import WIDTHS, Known, nameless, reconciled, slot_for, spare_sizes
from attnspec.bind.signatures import entry_points
from attnspec.bind.slots import Choice, Slot, Template
from attnspec.bind.surroundings import Surroundings, own_sizes
from attnspec.bind.trials import GOOD, Bench, Exhausted, Guess, Trial
from attnspec.cases import Scenario, Sizes
from attnspec.loader import AbsentError
from attnspec.observe.frames import raised_at
from attnspec.observe.observation import is_refusal
from attnspec.observe.scores import Scores
from attnspec.observe.source import text_at
from attnspec.observe.specimen import members

_WIDER = [{"d_model": d, "h": h, "d_k": d // h, "d_v": d // h} for d, h in ((96, 4), (128, 4), (512, 8), (768, 12))]
_CONSTRUCTORS = 120
_TIED_LENGTH = 9
_LONGEST = 256


@dataclass
class Found:
    plan: Plan | None
    trial: Trial
    choice: Choice


class Search:
    def __init__(self, name: str, template: Template | str, around: Surroundings, bench: Bench) -> None:
        self.name, self.template, self.around, self.bench = name, template, around, bench
        self.slots: list[Slot] = template.all_slots() if isinstance(template, Template) else []
        self.own_sizes = own_sizes(around.values)
        self.best: Found | None = None
        self.first: Found | None = None  # the best with the likeliest arguments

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
        sizes = sizes or self.own_sizes or Sizes()
        build = self.template if isinstance(self.template, str) else self.template.text(choice)
        if self.own_sizes:  # they are not free, so no clause may change them
            build = re.sub(r"\bs\.(d_\w+|h)\b", lambda match: str(getattr(sizes, match[1])), build)
        return Guess(self.name, build, (), sizes, self.around.settings if settings is None else settings)

    def run(self, thorough: bool) -> Found | None:
        """The first guess that is good, or else the best."""
        tried = set()
        with suppress(Exhausted):
            for choice, guess in islice(self._constructors(), None if thorough else 1):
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
                if (thorough or attends) and self.best is not before:
                    with self.bench.holding_back():  # the constructor may be what is wrong
                        self._call(choice, guess, built, thorough=True)
                if self._is_settled():
                    break
        return self.best

    def _constructors(self) -> Iterator[tuple[Choice, Guess]]:
        yield {}, self.guess({})
        if self.best and isinstance(self.best.trial.error, OSError | AbsentError) and self.around.readers:
            self.around.needed += self.around.readers
            yield {}, self.guess({})
        if self.around.helpful:
            yield {}, self.guess({}, settings=tuple(self.around.needed))
        if isinstance(self.template, str):
            return
        # A key's and a value's width may be meant for all the heads together.
        totals = {slot: "s.d_model" for slot in self.slots if slot.role in ("d_k", "d_v")}
        vocabularies = {
            slot: slot.options[1] for slot in self.slots if slot.options[:1] == ["s.vocab"] and slot.options[1]
        }
        widths = (*WIDTHS, "hidden", "kv_heads")
        own = {slot: slot.options[1] for slot in self.slots if slot.own and slot.role in widths}
        filled = {slot: slot.options[1] for slot in self.slots if slot.role == "optional"}
        first: list[Choice] = [*islice(self._orders(), _CONSTRUCTORS // 2), totals, vocabularies, filled]
        yield from ((choice, self.guess(choice)) for choice in chain(first, self._steps(), [own]) if choice)
        if not self.own_sizes and any(slot.role in ("d_model", "hidden") for slot in self.slots):
            yield from (({}, self.guess({}, Sizes(**wider))) for wider in _WIDER)
        if not (self.best and self.best.trial.progress > 0 and all(slot.sure for slot in self.slots)):
            yield from ((choice, self.guess(choice)) for choice in islice(self.template.choices(3), _CONSTRUCTORS))

    def _steps(self) -> Iterator[Choice]:
        """The best choice so far, with one argument changed: first those that are named where it raised."""
        for _ in range(_CONSTRUCTORS):
            best = self.best
            base = best.choice if best else {}
            if best and self._takes_field(best.trial.error):
                self.best = None
                yield base or {self.slots[0]: self.slots[0].options[0]}
                continue
            blamed = best.trial.blamed if best else set()
            slots = sorted(self.slots, key=lambda slot: (slot.name not in blamed, slot.sure))
            changes = ((slot, o) for slot in slots for o in slot.options if o != base.get(slot, slot.options[0]))
            for slot, option in islice(changes, _CONSTRUCTORS):
                yield {**base, slot: option}
                if self.best is not best:
                    break
            if self.best is best:
                return

    def _takes_field(self, error: BaseException | None) -> bool:
        """Add to the configs a field that the code missed in one: it may read them under any name."""
        by_attribute = isinstance(error, AttributeError) and type(error.obj) is SimpleNamespace
        field = error.name if isinstance(error, AttributeError) else str(error).strip("'")
        if not (field and field.isidentifier() and (by_attribute or isinstance(error, KeyError))):
            return False
        inner = [option for slot in self.slots if isinstance(option := slot.options[0], Template)]
        lacking = [t for t in inner if t.callee == ("SimpleNamespace" if by_attribute else "dict")]
        lacking = [template for template in lacking if all(slot.name != field for slot in template.slots)]
        for template in lacking:
            template.slots = reconciled([*template.slots, slot := slot_for(field, Known())])
            self.slots.append(slot)
        return bool(lacking)

    def _orders(self) -> Iterator[Choice]:
        """The spare sizes, dealt to the parameters whose names say nothing. The width and the heads always are."""
        slots, spare = nameless(self.slots), spare_sizes(self.slots)
        needed = [size for size in spare if size in ("s.d_model", "s.h")]
        rest = sorted((size for size in spare if size not in needed), key=lambda size: size != "s.dropout")
        for hand in combinations(rest, max(len(slots) - len(needed), 0)):
            yield from (dict(zip(slots, order, strict=True)) for order in permutations([*needed, *hand], len(slots)))

    def _promising(self, guess: Guess) -> Guess | None:
        """Another constructor has to do better with the best call so far, before other calls are tried on it."""
        best = self.best
        if not best or not best.plan or best.trial.progress <= 0:
            return guess
        known = best.trial.guess.sizes
        alike = replace(guess, sizes=replace(guess.sizes, B=known.B, L=known.L, S=known.S, max_len=known.max_len))
        if _is_better(self.attempt(alike, best.plan), best.trial):
            return guess
        tied = replace(guess, sizes=_tied(guess.sizes))  # the code may have fixed both its width and its length
        wider = guess.sizes.d_model != known.d_model and "s.max_len" in guess.build
        return tied if wider and self.attempt(tied, best.plan).sites else None

    def _is_settled(self) -> bool:
        """Where a name said nothing, one head or heads of width 1 may only mean that the guess was wrong."""
        if not self.best or self.best.trial.sites is None:
            return False
        unsure = any(slot.role == "unknown" or slot.options[1:] == ["s.h"] for slot in self.slots)
        return not unsure or _merit(self.best.trial)[:2] == (GOOD, True)

    def _note(self, found: Found) -> None:
        if self.best is None or _is_better(found.trial, self.best.trial):
            self.best = found
            self.first = self.first if found.choice else found

    def _call(self, choice: Choice, guess: Guess, built: object, thorough: bool) -> None:
        for layout in list(layouts(built, guess.sizes))[: None if thorough else 1]:
            candidates = list(plans(built, guess.sizes, layout))
            for resized in islice(self._lengths(guess, built), None if thorough else 1):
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
        for inputs, group in groupby(candidates, key=lambda plan: plan.inputs):
            orders, sizes = list(group), guess.sizes
            for length in dict.fromkeys([sizes.S, sizes.L] if inputs & {"memory", "source", "k"} else [sizes.S]):
                trials = []
                for plan in orders:
                    found = self._try(choice, replace(guess, sizes=replace(sizes, S=length)), plan)
                    self._note(found)
                    trials.append(found.trial)
                    if found.trial.rank == GOOD:
                        return
                if any(trial.rank.complete for trial in trials):
                    return
                if all(trial.progress <= 0 or trial.sites is not None for trial in trials):
                    break

    def _try(self, choice: Choice, guess: Guess, plan: Plan) -> Found:
        """The plan, with whatever masks and other arguments get it furthest."""

        def with_masks(plan: Plan) -> Found:
            trial = self.attempt(guess, plan)
            if (
                not trial.rank.ran
                and plan.masks
                and (trial.progress > 0 or re.search("None|'bool'|missing 1", str(trial.error)))
            ):
                plan, trial = get_through(plan, trial, partial(self.attempt, guess))
            return Found(plan, trial, choice)

        found = with_masks(plan)
        for argument, options in plan.alternatives.items():
            for option in options[1:]:
                if found.plan and not found.trial.rank.readable and found.trial.progress > 0:
                    found = max(found, with_masks(found.plan.given(argument, option)), key=lambda f: f.trial.rank)
        return found

    def _lengths(self, guess: Guess, built: object) -> Iterator[Guess]:
        """The usual lengths and batch size; then those that the code may have fixed."""
        sizes, modules = guess.sizes, list(built.modules()) if isinstance(built, nn.Module) else []
        yield guess
        settings = tuple(dict.fromkeys([*guess.settings, *self.around.lengths]))
        if "s.max_len" in f"{guess.build}{settings}":
            tied = _tied(sizes)
            yield replace(guess, sizes=tied, settings=settings)
            if self.best and {"source", "memory"} & set(self.best.trial.guess.inputs):  # the target is shifted
                yield replace(guess, sizes=replace(tied, L=_TIED_LENGTH - 1), settings=settings)
        held = self.around.values | {name: value for module in modules for name, value in vars(module).items()}
        lengths = [value for name, value in held.items() if names.setting(name) == "max_len" and type(value) is int]
        lengths += [
            side for *_, t in members(built) if isinstance(t, Tensor) and not t.requires_grad for side in t.shape
        ]
        for length in [
            n for n in dict.fromkeys(lengths) if 1 < n <= _LONGEST // 2 and n not in (sizes.d_model, sizes.B)
        ][:2]:
            yield replace(guess, sizes=replace(sizes, L=length, S=length))
        for _ in range(2):  # a length that is typed in shows in the error; the other sequence's, in the next one
            best = self.best and self.best.trial
            known = replace(sizes, L=best.guess.sizes.L, S=best.guess.sizes.S) if best else sizes
            shown = map(int, re.findall(r"\d+", str(best.error))) if best and best.error else ()
            for length in [n for n in dict.fromkeys(shown) if n in self.around.typed and 7 < n <= _LONGEST][:2]:
                for axes in ("LS", "L", "S"):
                    longer = dict.fromkeys(axes, length) | {"max_len": max(length, sizes.max_len)}
                    yield replace(guess, sizes=replace(known, **longer))
        error = self.best and self.best.trial.error
        if error and (is_refusal(error) or "cache" in text_at(raised_at(error, ""))):
            yield replace(guess, sizes=replace(sizes, B=1))  # any other failure on a batch is not to be hidden

    def innocent(self, found: Found, plan: Plan) -> Found | None:
        """Where the caller supplies the scale, or the width to scale by: another reading, under which it is right."""
        sites, guess = found.trial.sites, found.trial.guess
        roles = (
            ("scale",) if not sites or sites[0].feeds[0].denses else ("scale", "d_model", "hidden", "d_k", "unknown")
        )
        slots = [slot for slot in self.slots if slot.role in roles]
        arguments = [argument for argument in plan.alternatives if names.setting(argument.name) in roles]
        if not sites or not (slots or arguments) or _is_scaled(self.attempt(guess, plan)):
            return None
        choices = [{**found.choice, s: o} for s in slots for o in (*s.options, "s.d_k", "s.d_k**0.5", "s.d_k**-0.5")]
        readings: list[tuple[Choice, Plan]] = [(choice, plan) for choice in choices]
        readings += [(found.choice, plan.given(a, option)) for a in arguments for option in plan.alternatives[a]]
        with suppress(Exhausted):
            for choice, other in readings:
                if _is_scaled(trial := self.attempt(self.guess(choice, guess.sizes, guess.settings), other)):
                    return Found(other, trial, choice)
        return None


def _tied(sizes: Sizes) -> Sizes:
    return replace(sizes, L=_TIED_LENGTH, S=_TIED_LENGTH, max_len=_TIED_LENGTH)


def _is_better(trial: Trial, best: Trial) -> bool:
    """A deeper model gets further before the same error, and is no better for that."""
    if _merit(trial) <= _merit(best):
        return False
    rebuilt = trial.guess.build != best.guess.build and bool(trial.run and best.run)
    return not (rebuilt and trial.error and trial.obstacle == best.obstacle)


def _merit(trial: Trial) -> tuple[object, ...]:
    return trial.rank, all(site.h > 1 for site in trial.sites or ()), trial.built_up_to


def _is_scaled(trial: Trial) -> bool:
    """Whether the scores are right, for projections that give ones."""
    if not trial.sites:
        return False
    site = trial.sites[0]
    scores, starts = Scores(site), [node for feed in site.feeds[:2] for node in feed.denses or [feed.source]]
    (ones,) = site.read({node: node.value * 0 + 1 for node in starts}, scores.logits)
    logits, width = ones[scores.sees] - scores.bias[scores.sees], site.rows[0].index.shape[-1]
    return bool(logits.size) and isclose(float(np.median(logits)), width**0.5, rel_tol=1e-3)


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
    known = guess.sizes.d_model != Sizes.d_model or re.search(r"\bs\.d_", guess.build)
    if not widths or guess.sizes.d_model in (widths if known else widths[:1]):
        return guess
    return replace(guess, sizes=replace(guess.sizes, d_model=widths[0]))
