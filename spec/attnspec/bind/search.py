"""Search the constructors, calls and sizes of one definition for a guess that runs and reads as a Transformer's part."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from math import isclose

import numpy as np
from torch import nn

from attnspec.bind import names
from attnspec.bind.calls import LAYOUTS, Plan, plans
from attnspec.bind.constructors import Surroundings, own_sizes
from attnspec.bind.masks import get_through
from attnspec.bind.slots import Choice, Template
from attnspec.bind.trials import GOOD, Bench, Exhausted, Guess, Trial
from attnspec.cases import Scenario, Sizes
from attnspec.observe.scores import Scores

_WIDER = [{"d_model": d, "h": h, "d_k": d // h, "d_v": d // h} for d, h in ((96, 4), (128, 4), (512, 8), (768, 12))]
_BUILDS = 150


@dataclass
class Found:
    plan: Plan | None
    trial: Trial
    choice: Choice


class Search:
    def __init__(self, name: str, template: Template | str, around: Surroundings, bench: Bench) -> None:
        self.name, self.around, self.bench = name, around, bench
        self.template = template if isinstance(template, Template) else None
        self.fixed = template if isinstance(template, str) else ""
        self.own_sizes = own_sizes(around.values)
        self.best: Found | None = None

    def attempt(
        self, guess: Guess, plan: Plan, scenario: Scenario = "open", padding: dict[str, int] | None = None
    ) -> Trial:
        sizes = replace(guess.sizes, B=1) if plan.layout == "unbatched" else guess.sizes
        return self.bench.attempt(replace(guess, body=plan.body(), sizes=sizes), scenario, padding)

    def guess(self, choice: Choice, sizes: Sizes, settings: list[str]) -> Guess:
        build = self.template.text(choice) if self.template else self.fixed
        if self.own_sizes:  # they are not free, so no clause may change them
            build = re.sub(r"\bs\.(d_\w+|h)\b", lambda match: str(getattr(sizes, match[1])), build)
        return Guess(self.name, build, (), sizes, tuple(settings))

    def _builds(self, thorough: bool) -> Iterator[tuple[Choice, Guess]]:
        sizes, around = self.own_sizes or Sizes(), self.around
        settings = around.needed + around.helpful
        yield {}, self.guess({}, sizes, settings)
        if not thorough:
            return
        slots = list(self.template.all_slots()) if self.template else []
        if around.helpful:
            yield {}, self.guess({}, sizes, around.needed)
        # A key's and a value's width may be meant for all heads together.
        totals: Choice = {slot: "s.d_model" for slot in slots if slot.role in ("d_k", "d_v")}
        defaults: Choice = {
            slot: None for slot in slots if None in slot.options and slot.role not in ("N", "dropout", "device")
        }
        choices = list(islice(self.template.choices(4), 1, _BUILDS)) if self.template else []
        early = sum(len(choice) == 1 for choice in choices)
        for choice in filter(None, [totals, *choices[:early], defaults]):
            yield choice, self.guess(choice, sizes, settings)
        for wider in _WIDER if not self.own_sizes and any(slot.role in ("d_model", "hidden") for slot in slots) else ():
            yield {}, self.guess({}, replace(sizes, **wider), settings)
        for choice in choices[early:]:
            yield choice, self.guess(choice, sizes, settings)

    def run(self, thorough: bool) -> Found | None:
        """The first guess that is good, or else the best."""
        with suppress(Exhausted):
            for choice, guess in self._builds(thorough):
                try:
                    built = self.bench.specimen(guess).module
                except Exception as error:
                    self._note(Found(None, Trial(guess, error), choice))
                    continue
                # Another constructor is first tried with the best call so far.
                if self.best and self.best.plan and self.best.trial.progress > 0:
                    again = self.attempt(
                        replace(
                            _fitted(guess, built),
                            sizes=_with_lengths(_fitted(guess, built).sizes, self.best.trial.guess.sizes),
                        ),
                        self.best.plan,
                    )
                    if again.rank <= self.best.trial.rank:
                        continue
                self._call(choice, _fitted(guess, built), built, thorough)
                if self.best and self.best.trial.sites is not None and self._settled(self.best):
                    break
        return self.best and self._innocent(self.best)

    def _settled(self, found: Found) -> bool:
        """With a single head, a guess at a name may simply be wrong."""
        unsure = self.template and any(
            slot.role == "unknown" or slot.options[1:] == ["s.h"] for slot in self.template.all_slots()
        )
        return not unsure or (found.trial.rank >= GOOD and all(site.h > 1 for site in found.trial.sites or ()))

    def _note(self, found: Found) -> None:
        def merit(found: Found) -> tuple[object, ...]:
            return found.trial.rank, all(site.h > 1 for site in found.trial.sites or ())

        if self.best is None or merit(found) > merit(self.best):
            self.best = found

    def _call(self, choice: Choice, guess: Guess, built: object, thorough: bool) -> None:
        for sizes in self._lengths(guess.sizes, built) if thorough else [guess.sizes]:
            for layout in LAYOUTS if thorough else list(LAYOUTS)[:1]:
                if self.calls(choice, replace(guess, sizes=sizes), list(plans(built, sizes, layout))):
                    return
                if layout == "time-first" and self.best and self.best.trial.rank[0] == 2:
                    break
            if self.best and self.best.trial.rank[:2] == GOOD[:2]:
                return

    def calls(self, choice: Choice, guess: Guess, candidates: list[Plan]) -> bool:
        """Whether one of the plans is good. A call on one sequence does not stand in for one that takes two."""
        for plan in candidates:
            trial = self.attempt(guess, plan)
            if trial.sites is None and plan.masks and (trial.progress > 0 or "None" in str(trial.error)):
                plan, trial = get_through(plan, trial, lambda plan, scenario: self.attempt(guess, plan, scenario))
            for argument, options in plan.alternatives.items():
                for option in options[1:] if trial.sites is None and trial.progress > 0 else ():
                    if (other := self.attempt(guess, plan.given(argument, option))).rank > trial.rank:
                        plan, trial = plan.given(argument, option), other
            if (
                trial.sites is None
                and trial.progress > 0
                and guess.sizes.L != guess.sizes.S
                and {"memory", "source", "k"} & set(trial.guess.inputs)
            ):
                equal = replace(guess, sizes=replace(guess.sizes, S=guess.sizes.L))
                if (other := self.attempt(equal, plan)).rank[:2] == GOOD[:2] and not self._other_order(
                    guess, plan, candidates
                ):
                    trial = other
            self._note(Found(plan, trial, choice))
            if trial.rank >= GOOD:
                return True
            if (
                self.best
                and self.best.trial.rank[:3] == GOOD[:3]
                and _inputs(plan)
                != _inputs(
                    candidates[min(candidates.index(plan) + 1, len(candidates) - 1)] if plan in candidates else plan
                )
            ):
                return True
        return False

    def _other_order(self, guess: Guess, plan: Plan, candidates: list[Plan]) -> bool:
        """Whether the same inputs in another order work at different lengths."""
        same = (other for other in candidates if _inputs(other) == _inputs(plan) and other is not plan)
        return any(self.attempt(guess, other).rank >= GOOD for other in same)

    def _lengths(self, sizes: Sizes, built: object) -> Iterator[Sizes]:
        """The usual lengths; then those that the code may have fixed."""
        yield sizes
        held = {
            name: value
            for module in (built.modules() if isinstance(built, nn.Module) else ())
            for name, value in vars(module).items()
        }
        stated = [value for name, value in (self.around.values | held).items() if names.setting(name) == "max_len"]
        tables = [t.shape[i] for t in (built.buffers() if isinstance(built, nn.Module) else ()) for i in range(t.dim())]
        for length in dict.fromkeys(
            [*stated, *([sizes.max_len] if self.template and "s.max_len" in self.template.text({}) else []), *tables]
        ):
            if isinstance(length, int) and 1 < length <= 256 and length not in (sizes.d_model, sizes.B):
                yield replace(sizes, L=length, S=length)
        batches = [value for name, value in (self.around.values | held).items() if re.search("(?i)batch", name)]
        yield from (replace(sizes, B=b) for b in batches[:1] if isinstance(b, int) and 1 < b <= 128)

    def _innocent(self, found: Found) -> Found:
        """Where the caller supplies the scale, or the width to scale by, take the reading under which it is right."""
        plan, sites = found.plan, found.trial.sites
        if not plan or not sites or _scaled(found.trial):
            return found
        bare = not sites[0].feeds[0].denses
        roles = ("scale", "d_model", "hidden", "d_k") if bare else ("scale",)
        guess = found.trial.guess
        with suppress(Exhausted):
            for slot in (
                (slot for slot in self.template.all_slots() if slot.role in roles or (bare and slot.role == "unknown"))
                if self.template
                else ()
            ):
                for option in (
                    (*slot.options, "s.d_k", "s.d_k**0.5", "s.d_k**-0.5") if slot.role == "unknown" else slot.options
                ):
                    choice = {**found.choice, slot: option}
                    if _scaled(trial := self.attempt(self.guess(choice, guess.sizes, list(guess.settings)), plan)):
                        return Found(plan, trial, choice)
            for argument, options in plan.alternatives.items():
                for option in options if names.setting(argument.name) in roles else ():
                    if _scaled(trial := self.attempt(guess, plan.given(argument, option))):
                        return Found(plan.given(argument, option), trial, found.choice)
        return found


def _inputs(plan: Plan) -> list[str]:
    return sorted(str(value) for argument, value in plan.values.items() if argument not in plan.masks)


def _with_lengths(sizes: Sizes, other: Sizes) -> Sizes:
    return replace(sizes, B=other.B, L=other.L, S=other.S)


def _scaled(trial: Trial) -> bool:
    if not trial.sites or not trial.run:
        return False
    site = trial.sites[0]
    scores, graph = Scores(site), trial.run.graph
    ones = site.fed(lambda zeros: zeros + 1)
    logits = site.read(ones, scores.logits)[0] - np.where(scores.sees, scores.bias, 0)
    raw = [
        site.read({node: graph.native(node, np.ones(graph.sequence(node).shape)) for node in site.sources}, rows)[0]
        for rows in site.rows[:2]
    ]
    width = raw[0].shape[-1]
    products = np.full(logits.shape, width) if not site.feeds[0].denses else (raw[0][..., None, :] * raw[1]).sum(-1)
    ratios = (logits / products)[scores.sees]
    return bool(ratios.size) and isclose(float(np.median(ratios)), width**-0.5, rel_tol=1e-3)


def _fitted(guess: Guess, built: object) -> Guess:
    """If the constructor was not told the width, the weights know it."""
    if "s.d_model" in guess.build or not isinstance(built, nn.Module):
        return guess
    widths = [m.in_features for m in built.modules() if isinstance(m, nn.Linear)]
    widths += [t.shape[-1] for t in (*built.parameters(), *built.buffers()) if t.dim() and t.is_floating_point()]
    told = re.search(r"\bs\.d_", guess.build)
    if (
        not widths
        or guess.sizes.d_model in widths[:1]
        or (guess.sizes.d_model != Sizes.d_model and guess.sizes.d_model in widths)
    ):
        return guess
    return (
        guess
        if told and guess.sizes.d_model in widths
        else replace(guess, sizes=replace(guess.sizes, d_model=widths[0]))
    )
