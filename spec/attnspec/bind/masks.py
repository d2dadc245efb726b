"""Find the shape, type and polarity in which a parameter takes a mask, by what the attention then hides."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cache, partial

import numpy as np

from attnspec.bind import names
from attnspec.bind.calls import Plan
from attnspec.bind.signatures import Argument
from attnspec.bind.trials import Trial
from attnspec.observe.given_masks import asked
from attnspec.observe.scores import Scores
from attnspec.observe.sites import Site
from attnspec.observe.specimen import Pass
from attnspec.paper.cases import Scenario
from attnspec.paper.masks import is_borrowed
from attnspec.paper.oracle import Array
from attnspec.trace.errors import Unreadable
from attnspec.trace.frames import raised_at
from attnspec.trace.source import text_at
from attnspec.trace.tape import Node

Attempt = Callable[[Plan, Scenario], Trial]

ADDITIVE = "added to the scores"
POLARITIES = {
    "True keeps": "{}",
    "True hides": "~{}",
    ADDITIVE: "torch.where({}, 0.0, -1e9)",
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
    "{0}[:, None].repeat(1, {0}.size(1), 1)",
    "{0}[:, None, None].repeat(1, 1, {0}.size(1), 1)",
    "{0}[:, None].repeat(1, {0}.size(1), 1).repeat_interleave({h}, 0)",
)
_SHAPES = {
    **dict.fromkeys(("mask", "memory_mask"), _FULL),
    **dict.fromkeys(("keep", "source_keep"), _KEYS),
    **dict.fromkeys(("lengths", "source_lengths"), ("{}",)),
    "causal": ("{}", "{}[None]", "{}[None, None]"),
}
_BARE: tuple[dict[str, str], ...] = ({}, {"mask": "causal"}, {"mask": "keep"})
_MISTYPED = r"(?i)bool|dtype|float|long|byte|integer|scalar type|Subtraction|Negation|not implemented"
_OF_MASKS = r"(?i)mask|None|bool|pad|len|size of tensor"


class Fit(IntEnum):
    RAISES = 0
    NO_EFFECT = 1
    OTHER = 2
    MISPLACED = 3  # the right grid, for another sample or transposed
    LEAKY = 4  # the right cells, though they keep some weight
    EXACT = 5


@dataclass(frozen=True)
class Form:
    content: str
    shape: str
    polarity: str
    by_name: bool = False  # lengths, for a parameter whose name asks for them

    @property
    def is_sources(self) -> bool:
        return self.content.startswith(("memory", "source"))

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


def _forms_of(argument: Argument, trial: Trial, alone: bool) -> Iterator[list[Form]]:
    """For each content and shape, its polarities."""
    sizes = trial.guess.sizes
    heads = trial.sites[0].h if trial.sites else sizes.h
    for number, content in enumerate(contents(argument, set(trial.guess.inputs), alone)):
        counts = content.endswith("lengths")
        for shape in ("{}[0]",) * (sizes.B == 1 and content != "causal") + _SHAPES[content]:
            text = shape.format(content, h=heads)
            yield [Form(content, text, p, counts and not number) for p in list(POLARITIES)[: 1 if counts else None]]


def _tries(argument: Argument, trial: Trial, alone: bool, run: Callable[[Form], Trial]) -> Iterator[tuple[Form, Trial]]:
    for polarities in _forms_of(argument, trial, alone):
        for form in polarities:
            yield form, (tried := run(form))
            if tried.error and not re.search(_MISTYPED, str(tried.error)):
                break


def get_through(plan: Plan, trial: Trial, attempt: Attempt, walls: set[object]) -> tuple[Plan, Trial]:
    """For masks that cannot be left out: any forms with which the call gets further. It adds to `walls`."""
    alone = "values" in trial.guess.inputs or "v" in trial.guess.inputs

    def run(plan: Plan, argument: Argument, form: Form) -> Trial:
        return attempt(plan.given(argument, form.text), "open")

    for argument in plan.masks * min(len(plan.masks), 2):
        if trial.obstacle in walls:
            return plan, trial
        start, stuck, unmoved = plan, trial.obstacle, 0
        for form, tried in _tries(argument, trial, alone, partial(run, start, argument)):
            moved = tried.obstacle != stuck
            if tried.rank > trial.rank or (moved and tried.rank == trial.rank and plan is start):
                plan, trial = start.given(argument, form.text), tried
            if trial.rank.readable:
                return plan, trial
            unmoved += not moved
            if unmoved == 2 and plan is start:  # this parameter is not what stops the call
                break
    # Two that cannot be None may stop the call at the same line. They are all ready to broadcast, or all bare.
    firsts = {argument: next(_forms_of(argument, trial, alone))[0] for argument in plan.masks}
    styles = [[form.text for form in firsts.values()]]
    styles += [[bare.get(form.content, form.content) for form in firsts.values()] for bare in _BARE]
    for texts in dict.fromkeys(map(tuple, styles)) if len(plan.masks) > 1 else ():
        every = replace(plan, values={**plan.values, **dict(zip(plan.masks, texts, strict=True))})
        if (tried := attempt(every, "open")).rank.readable:
            return every, tried
    if trial.error and not re.search(_OF_MASKS, f"{trial.error} {text_at(raised_at(trial.error, ''))}"):
        walls.add(trial.obstacle)
    return plan, trial


def _grids(trial: Trial) -> list[Array]:
    try:
        return [Scores(site).sees for site in trial.sites or ()]
    except Unreadable:
        return []


def _tags(run: Pass) -> list[Node]:
    """The copies by which the mask that is being tried is marked on the tape."""
    return [node for node in run.tape.nodes if node.op == "clone" and node.call is run.tape.stack.root]


def _fit(form: Form, trial: Trial, usual: list[Site], before: list[Array], opened: Callable[[], list[Array]]) -> Fit:
    """The best that the form does in any one attention."""
    if not trial.sites or not trial.run or [site.h for site in trial.sites] != [site.h for site in usual]:
        return Fit.RAISES
    tags, inputs = _tags(trial.run), trial.run.inputs
    best, padded = Fit.NO_EFFECT, trial.run.padding()
    for number, site in enumerate(trial.sites):
        scores = Scores(site)
        sees, (wanted, _) = scores.sees, asked(site, inputs, {form.content})
        _, real = asked(site, inputs, {form.content, *padded})
        reached = any(c.follows(tag) for step in scores.maskings for c in step.constants for tag in tags)
        if sees.shape[-1] != site.S or (not reached and np.array_equal(sees, before[number])):
            continue
        # A mask meant as 0 and 1 may hide well enough when given −1e9, and shows it in the cells that it leaves.
        misused = form.polarity == ADDITIVE and scores.looks_like_a_mask and scores.bias[sees].any()
        if misused or len(site.mixes[0].shape) > len(usual[number].mixes[0].shape):
            return Fit.RAISES  # or a mask with an axis too many has been broadcast into the scores
        # What else may hide cells here: the code itself, or another mask that does not have its polarity yet.
        others = [before[number], np.ones((), bool)]
        if site.L == site.S == inputs["keep"].shape[1]:
            order, keys = np.tri(site.L, dtype=bool), inputs["keep"][:, None, None]
            others += [order, ~order, keys, ~keys]
        fit = _match(sees, wanted, real, others)
        if fit is Fit.OTHER and not wanted.all() and len(own := opened()) > number and own[number].any():
            fit = _match(sees, wanted, real, [own[number]])
        if fit is Fit.OTHER and form.by_name and _cuts_rows(sees, before[number]):
            fit = Fit.MISPLACED
        if fit is Fit.OTHER and np.array_equal(sees, before[number]):
            continue
        if fit is Fit.EXACT and not scores.hides_properly:
            fit = Fit.LEAKY
        if fit is Fit.EXACT:
            return fit
        best = max(best, fit)
    return best


def _cuts_rows(sees: Array, before: Array) -> bool:
    """Whether each row is cut at one key, as lengths do. They have one form, so it stands, right or wrong."""
    edges = np.diff((sees | ~before).astype(int), axis=-1)
    return not np.array_equal(sees, before) and bool(
        (np.abs(edges).sum(-1) <= 1).all() and (edges == edges[:, :, :1]).all()
    )


def _match(sees: Array, wanted: Array, real: Array, others: list[Array]) -> Fit:
    if wanted.all() or not sees.any():
        return Fit.OTHER
    expected = [np.broadcast_to(wanted & other, sees.shape) for other in others]
    padding = ~real[:, None, :, None] & ~sees.any(-1, keepdims=True)  # a padded query may be given nothing to see
    if any(((sees == grid) | padding).all() and grid[0].any(-1).sum() > 1 for grid in expected):
        return Fit.EXACT
    for grid in expected[:2]:
        transposed = sees.shape[-1] == sees.shape[-2] and (sees == grid.swapaxes(-1, -2)).all()
        if transposed or (is_borrowed(sees, grid) and not sees.all()):
            return Fit.MISPLACED
    return Fit.OTHER


@dataclass
class Masks:
    plan: Plan
    forms: dict[Argument, Form] = field(default_factory=dict)
    puzzling: list[Argument] = field(default_factory=list)  # they have an effect that no form explains
    switches: list[Argument] = field(default_factory=list)  # they only turn on a mask of the code's own
    idle: bool = False  # one is passed that has no effect

    @property
    def hides(self) -> bool:
        return bool(self.forms) and not self.idle

    def take(self, argument: Argument, form: Form) -> None:
        self.plan, self.forms[argument] = self.plan.given(argument, form.text), form


def _fits(
    plan: Plan, argument: Argument, usual: Trial, before: list[Array], attempt: Attempt, alone: bool
) -> dict[Form, Fit]:
    """Up to the first form that is exact, or the third shape that runs to no effect."""

    def run(form: Form, scenario: Scenario = "masked") -> Trial:
        return attempt(plan.given(argument, f"({form.text}).clone()"), scenario)  # the copy marks it on the tape

    def opened(form: Form) -> list[Array]:
        return _grids(run(form, "open"))

    fits: dict[Form, Fit] = {}
    for form, tried in _tries(argument, usual, alone, run):
        # Lengths that are needed have had their effect already, and a slice that they bound leaves no mark.
        without = _grids(usual) if form.content.endswith("lengths") and form.text == plan.values[argument] else before
        try:
            fits[form] = _fit(form, tried, usual.sites or [], without, cache(partial(opened, form)))
        except Unreadable:
            fits[form] = Fit.RAISES
        ran = {(each.shape, fit) for each, fit in fits.items() if fit}
        if fits[form] is Fit.EXACT or [fit for _, fit in ran] == [Fit.NO_EFFECT] * 3:
            break
    return fits


def _best(fits: dict[Form, Fit]) -> Form | None:
    """One mask for all samples cannot show that a head gets another sample's, so it comes after one that does."""
    order = [Fit.EXACT, Fit.LEAKY, Fit.MISPLACED]
    ranked = sorted((form for form in fits if fits[form] in order), key=lambda form: order.index(fits[form]))
    misplaced = [form for form in ranked if fits[form] is Fit.MISPLACED and form.content != "causal"]
    return misplaced[0] if misplaced and ranked[0].content == "causal" else next(iter(ranked), None)


def _is_a_switch(plan: Plan, argument: Argument, attempt: Attempt) -> bool:
    """Whether plain True makes it hide something that None does not. If False hides everything, its value is used."""

    def grids(value: str) -> list[Array]:
        return _grids(attempt(plan.given(argument, value), "open"))

    on = grids("True")
    off = grids("None") if on and all(grid.any() for grid in grids("False")) else []
    return any(a.shape == b.shape and a.any() and (b & ~a).any() for a, b in zip(on, off, strict=False))


def _is_put_on_scores(plan: Plan, argument: Argument, fits: dict[Form, Fit], attempt: Attempt) -> bool:
    """Whether the code uses it to pick cells of an attention's scores, even if it then drops the result."""
    form = next((form for form, fit in fits.items() if fit is not Fit.RAISES), None)
    trial = form and attempt(plan.given(argument, f"({form.text}).clone()"), "masked")
    if not trial or not trial.run or not trial.sites or re.search(names.OTHER_MASKS, argument.name):
        return False
    scores = {node for site in trial.sites for node in (*site.products, *site.path)}
    fills = (n for n in trial.run.graph.live if n.op in ("masked_fill", "where") and scores & set(n.live_parents))
    return any(constant.follows(tag) for fill in fills for constant in fill.constants for tag in _tags(trial.run))


def settle(plan: Plan, usual: Trial, attempt: Attempt, alone: bool) -> Masks:
    """Give each mask parameter the form that hides what it should. One that has no effect is passed all the same."""
    found, sites = Masks(plan), usual.sites or []
    unexplained: dict[Argument, dict[Form, Fit]] = {}
    for argument in (*plan.masks, *plan.spare):
        hidden = (
            found.forms
            or any(plan.values[a] not in (None, "None") for a in plan.masks)
            or (usual.run and usual.run.padding())
        )
        before = (_grids(attempt(found.plan, "masked")) if hidden else []) or _grids(usual)
        if not sites or [grid.shape[-1] for grid in before] != [site.S for site in sites]:
            break
        if argument in plan.masks and _is_a_switch(found.plan, argument, attempt):
            found.plan = found.plan.given(argument, "True")
            found.switches.append(argument)
            continue
        fits = _fits(found.plan, argument, usual, before, attempt, alone)
        if best := _best(fits):
            found.take(argument, best)
        elif names.is_a_mask(argument.name) or _is_put_on_scores(found.plan, argument, fits, attempt):
            unexplained[argument] = fits

    two = bool({"memory", "source", "k"} & set(usual.guess.inputs))
    settled = list(found.forms.values())
    for argument, fits in unexplained.items():
        effective = [form for form in fits if fits[form] is Fit.OTHER]
        idle = [
            form for form in fits if fits[form] is Fit.NO_EFFECT and (form.by_name or "lengths" not in form.content)
        ]
        # The other sequence's mask shows how this one is meant.
        if alike := [form for form in effective if any(_is_twin(form, other) for other in settled)]:
            found.take(argument, alike[0])
        elif effective or not idle or usual.guess.sizes.B == 1:  # a lone sample has no padding to hide
            found.puzzling.append(argument)
        elif alone or not any(other.is_sources == idle[0].is_sources for other in settled):
            found.idle = True
            keys = Form("keep", "keep[:, None, None]", idle[0].polarity)
            pads = idle[0].content == "mask" and not (alone or two or names.side(argument.name) == "target")
            found.take(
                argument, keys if pads and attempt(found.plan.given(argument, keys.text), "masked").sites else idle[0]
            )
    return found


def first_form(plan: Plan, argument: Argument, usual: Trial, alone: bool) -> Plan:
    return plan.given(argument, next(_forms_of(argument, usual, alone))[0].text)


def _is_twin(form: Form, other: Form) -> bool:
    shapes = {each.shape.replace("source_", "").replace("memory_", "") for each in (form, other)}
    return form.polarity == other.polarity and form.is_sources != other.is_sources and len(shapes) == 1
