"""Find the shape, type and polarity in which a parameter takes a mask, by what the attention then hides."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from attnspec.bind import names
from attnspec.bind.calls import Argument, Plan
from attnspec.bind.trials import Trial
from attnspec.cases import Scenario
from attnspec.observe.graph import Unreadable
from attnspec.observe.masking import asked
from attnspec.observe.scores import Scores
from attnspec.observe.sites import Site
from attnspec.oracle import Array

Attempt = Callable[[Plan, Scenario], Trial]

POLARITIES = {
    "True keeps": "{}",
    "True hides": "~{}",
    "added to the scores": "torch.where({}, 0.0, -1e9)",
    "1 keeps": "{}.float()",
    "1 hides": "(~{}).float()",
    "integer 1 keeps": "{}.long()",
}
_FULL = (
    "{}[:, None]",
    "{}",
    "{}[:, None].repeat(1, {h}, 1, 1)",
    "{}.repeat_interleave({h}, 0)",
    "{}.repeat({h}, 1, 1)",
)
_KEYS = (
    "{}[:, None, None]",
    "{}[:, None]",
    "{}",
    "{}[:, None].repeat(1, {n}, 1)",
    "{}[:, None, None].repeat(1, 1, {n}, 1)",
)
_SHAPES = {
    **dict.fromkeys(("mask", "memory_mask"), _FULL),
    **dict.fromkeys(("keep", "source_keep"), _KEYS),
    **dict.fromkeys(("lengths", "source_lengths"), ("{}",)),
    "causal": ("{}", "{}[None]", "{}[None, None]"),
}
_MISSHAPEN = r"(?i)shape|size|dim|expand|broadcast|unpack"
_OTHER_MASKS = r"head|layer|token|loss|label|channel|drop|mlm|quer|^q_"


class Fit(IntEnum):
    RAISES = 0
    NO_EFFECT = 1
    OTHER = 2
    MISPLACED = 3  # the right grid, for another sample or transposed
    SHARED = 4  # right, but the same for every sample, so it could not show a misplaced one
    LEAKY = 5  # the right cells, though they keep some weight
    EXACT = 6


@dataclass(frozen=True)
class Form:
    content: str
    shape: str
    polarity: str

    @property
    def text(self) -> str:
        return POLARITIES[self.polarity].format(self.shape)


def contents(argument: Argument, inputs: set[str], alone: bool) -> list[str]:
    name = names.words(argument.name)
    main = ["keep", "mask", "causal"] if re.search("pad|key|valid", name) else ["mask", "keep", "causal"]
    source = ["memory_mask", "source_keep"] if alone and "pad" not in name else ["source_keep", "memory_mask"]
    counts = bool(re.search("len", name))
    main.insert(0 if counts else 3, "lengths")
    source.insert(0 if counts else 2, "source_lengths")
    if not inputs & {"memory", "source", "k"}:
        return main
    if alone:
        return source
    return main + source if names.side(argument.name) in ("target", "query") else source + main


def forms(content: str, heads: int, length: int, unbatched: bool) -> Iterator[list[Form]]:
    """For each shape, its polarities."""
    polarities = list(POLARITIES)[: 1 if content.endswith("lengths") else None]
    for shape in ("{}[0]",) * (unbatched and content != "causal") + _SHAPES[content]:
        yield [Form(content, shape.format(content, h=heads, n=length), polarity) for polarity in polarities]


def _tries(argument: Argument, trial: Trial, alone: bool, run: Callable[[Form], Trial]) -> Iterator[tuple[Form, Trial]]:
    sizes = trial.guess.sizes
    heads = trial.sites[0].h if trial.sites else sizes.h
    for content in contents(argument, set(trial.guess.inputs), alone):
        for polarities in forms(content, heads, sizes.S if content == "source_keep" else sizes.L, sizes.B == 1):
            for form in polarities:
                yield form, (tried := run(form))
                if tried.error and re.search(_MISSHAPEN, str(tried.error)):
                    break


def get_through(plan: Plan, trial: Trial, attempt: Attempt) -> tuple[Plan, Trial]:
    """For masks that cannot be left out: any forms with which the call gets further."""
    alone = "values" in trial.guess.inputs or "v" in trial.guess.inputs
    for argument in (*plan.masks, *plan.masks[:-1]):
        if trial.rank.ran and trial.rank.readable:
            break
        start = plan

        def run(form: Form, start: Plan = start, argument: Argument = argument) -> Trial:
            return attempt(start.given(argument, form.text), "open")

        stuck = str(trial.error)
        for count, (form, tried) in enumerate(_tries(argument, trial, alone, run)):
            if tried.rank > trial.rank or (tried.rank == trial.rank and plan is start and str(tried.error) != stuck):
                plan, trial = start.given(argument, form.text), tried
            # The same error as without it: this parameter is not what stops the call.
            if trial.sites is not None or (
                count == 0 and str(tried.error) == stuck and tried.progress == trial.progress and "None" in stuck
            ):
                break
    return plan, trial


def _grids(trial: Trial) -> list[Array]:
    try:
        return [Scores(site).sees for site in trial.sites or ()]
    except Unreadable:
        return []


def _fit(form: Form, trial: Trial, usual: Trial, before: list[Array], opened: Callable[[], list[Array]]) -> Fit:
    if not trial.sites or not trial.run or [s.h for s in trial.sites] != [s.h for s in usual.sites or ()]:
        return Fit.RAISES
    tape = trial.run.tape
    tags = [node for node in tape.nodes if node.op == "clone" and node.call is tape.stack.root]
    best = Fit.NO_EFFECT
    for number, site in enumerate(trial.sites):
        try:
            scores = Scores(site)
            wanted = asked(site, trial.run.inputs, {form.content})[0]
        except Unreadable:
            return Fit.RAISES
        reached = any(c.follows(tag) for step in scores.maskings for c in step.constants for tag in tags)
        if scores.sees.shape[-1] != site.S or (not reached and np.array_equal(scores.sees, before[number])):
            continue
        fit = _match(site, scores.sees, wanted, [before[number]], trial.run.inputs["keep"])
        if form.content.endswith("lengths") and (scores.sees != wanted).all():  # lengths have no other polarity
            fit = Fit.MISPLACED
        if fit is Fit.OTHER and not wanted.all() and len(own := opened()) > number and own[number].any():
            fit = _match(site, scores.sees, wanted, [own[number]], trial.run.inputs["keep"])
        # A mask meant as 0 and 1 may hide well enough when given −1e9, and shows it in the cells that it leaves.
        misused = form.polarity == "added to the scores" and (scores.bias[scores.sees] != 0).any() and scores.two_valued
        if misused or len(site.mixes[0].shape) > len((usual.sites or [])[number].mixes[0].shape):
            return Fit.RAISES  # or a mask with an axis too many has been broadcast into the scores
        if fit is Fit.EXACT and not scores.hides_properly:
            fit = Fit.LEAKY
        if fit is Fit.EXACT:
            return Fit.SHARED if form.content == "causal" else fit
        best = max(best, Fit.MISPLACED if fit is Fit.LEAKY and form.content == "causal" else fit)
    return best


def _match(site: Site, sees: Array, wanted: Array, others: list[Array], keep: Array) -> Fit:
    """Whether the grid is the wanted one, together with whatever else hides cells in this attention."""
    if wanted.all() or not sees.any():
        return Fit.OTHER
    others = [*others, np.ones((), bool)]
    if site.L == site.S:  # another mask of the same call may not have its polarity yet
        order, keys = np.tri(site.L, dtype=bool), keep[:, None, None, : site.L]
        others += [order, ~order, keys, ~keys] if keys.shape[-1] == site.L else [order]
    expected = [
        np.broadcast_to(wanted & other, sees.shape)
        for other in others
        if other.shape in ((), sees.shape) or other.ndim != 4 or other.shape[1] == 1
    ]
    if any((sees == grid).all() for grid in expected):
        return Fit.EXACT
    for grid in expected[:2]:
        borrowed = (sees[:, :, None] == grid[None, :, :1].swapaxes(1, 2)).all((-1, -2)).any(-1).all()
        if (borrowed and not sees.all()) or (site.L == site.S and (sees == grid.swapaxes(-1, -2)).all()):
            return Fit.MISPLACED
    return Fit.OTHER


@dataclass
class Masks:
    plan: Plan
    forms: dict[Argument, Form]
    puzzling: list[Argument]  # they have an effect that no form explains


def settle(plan: Plan, usual: Trial, attempt: Attempt, alone: bool) -> Masks:
    """Give each mask parameter the form that hides what it should. One that has no effect is passed all the same."""
    found, idle = Masks(plan, {}, []), {}
    padded = bool(usual.run and usual.run.padding())
    for argument in plan.masks:
        start = found.plan
        before = _grids(
            attempt(start, "masked") if found.forms or start.values[argument] not in (None, "None") or padded else usual
        )
        if len(before) != len(usual.sites or ()):
            before = _grids(usual)
        if not before or any(grid.shape[-1] != site.S for grid, site in zip(before, usual.sites or (), strict=True)):
            break

        def run(form: Form, scenario: Scenario = "masked", start: Plan = start, argument: Argument = argument) -> Trial:
            return attempt(start.given(argument, f"({form.text}).clone()"), scenario)

        fits: dict[Form, Fit] = {}
        for form, tried in _tries(argument, usual, alone, run):
            fits[form] = _fit(form, tried, usual, before, lambda form=form: _grids(run(form, "open")))  # type: ignore[misc]
            nothing = [fit for fit in fits.values() if fit is not Fit.RAISES]
            if fits[form] is Fit.EXACT or nothing == [Fit.NO_EFFECT] * 3:
                break
            if fits[form] is Fit.SHARED:
                break
        order = (
            [Fit.EXACT, Fit.MISPLACED, Fit.SHARED, Fit.LEAKY]
            if Fit.LEAKY not in fits.values()
            else [Fit.EXACT, Fit.SHARED, Fit.LEAKY]
        )
        best = next((form for fit in order for form in fits if fits[form] is fit), None)
        if best:
            found.plan, found.forms[argument] = start.given(argument, best.text), best
        elif Fit.OTHER in fits.values() or Fit.NO_EFFECT not in fits.values():
            named = "mask" in argument.name.lower() and not re.search(_OTHER_MASKS, argument.name)
            found.puzzling += [argument] * named
        elif "mask" in argument.name.lower() and not re.search(_OTHER_MASKS, argument.name):
            idle[argument] = [form for form in fits if fits[form] is Fit.NO_EFFECT]

    two = bool({"memory", "source", "k"} & set(usual.guess.inputs))
    sides = {form.content.startswith(("memory", "source")) for form in found.forms.values()}
    for argument, running in idle.items():
        form = running[0]
        if form.content == "mask" and not (alone or two or names.side(argument.name) == "target"):
            keys = Form("keep", "keep[:, None, None]", form.polarity)
            form = keys if attempt(found.plan.given(argument, keys.text), "masked").sites else form
        for_memory = re.search("mem|cross|enc", argument.name) and not two and found.forms
        if (form.content.startswith(("memory", "source")) not in sides or alone) and not for_memory:
            found.plan, found.forms[argument] = found.plan.given(argument, form.text), form
    return found
