"""The forms in which a parameter may take a mask: what it covers, its shape and its polarity."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from attnspec.bind import names
from attnspec.bind.calls import Plan
from attnspec.bind.failed_steps import is_shape_clash, may_have_met_none, numbers_in, operands
from attnspec.bind.signatures import Argument
from attnspec.bind.trials import Trial
from attnspec.paper.cases import SOURCE_SIDE, Scenario
from attnspec.trace.frames import raised_at
from attnspec.trace.source import text_at

Attempt = Callable[[Plan, Scenario], Trial]


class Polarity(NamedTuple):
    name: str
    text: str  # converts a mask in which True keeps a key
    dtype: type
    keeps: bool | None  # whether a true value keeps a key


ADDITIVE = Polarity("added to the scores", "torch.where({}, 0.0, -1e9)", float, None)
_POLARITIES = (
    Polarity("True keeps", "{}", bool, True),
    Polarity("True hides", "~{}", bool, False),
    ADDITIVE,
    Polarity("1 keeps", "{}.float()", float, True),
    Polarity("1 hides", "(~{}).float()", float, False),
    Polarity("integer 1 keeps", "{}.long()", int, True),
)
_GRID_SHAPES = (  # ways to reshape a mask of (B, L, S)
    "{}[:, None]",
    "{}",
    "{}[:, None].repeat(1, {h}, 1, 1)",
    "{}.repeat_interleave({h}, 0)",
    "{}.repeat({h}, 1, 1)",
)
_KEY_SHAPES = (  # ways to reshape a mask of (B, S)
    "{}[:, None, None]",
    "{}[:, None]",
    "{}",
    "{0}[:, None].repeat(1, {0}.size(1), 1)",
    "{0}[:, None, None].repeat(1, 1, {0}.size(1), 1)",
    "{0}[:, None].repeat(1, {0}.size(1), 1).repeat_interleave({h}, 0)",
)
_SHAPES = {
    **dict.fromkeys(("mask", "memory_mask"), _GRID_SHAPES),
    **dict.fromkeys(("keep", "source_keep"), _KEY_SHAPES),
    **dict.fromkeys(("lengths", "source_lengths"), ("{}",)),
    "causal": ("{}", "{}[None]", "{}[None, None]"),
}


@dataclass(frozen=True)
class Form:
    """One way to pass a mask."""

    content: str  # the input of `paper.cases` that it is made from
    shape: str
    polarity: Polarity
    by_name: bool = False  # it is lengths, for a parameter whose name asks for them

    @property
    def is_for_source(self) -> bool:
        return self.content.startswith(("memory", "source"))

    @property
    def is_lengths(self) -> bool:
        return self.content.endswith("lengths")

    @property
    def text(self) -> str:
        return self.polarity.text.format(self.shape)


def _possible_contents(name: str, inputs: set[str], alone: bool) -> list[str]:
    """What a mask of this name may cover, the likeliest first.

    `alone` says that the component is one attention, whose mask is for its keys.
    """
    main = ["keep", "mask", "causal"] if names.is_a_mask_of_keys(name) else ["mask", "keep", "causal"]
    source = (
        ["memory_mask", "source_keep"] if alone and not names.says_padding(name) else ["source_keep", "memory_mask"]
    )
    if names.says_lengths(name):
        main, source = ["lengths", *main], ["source_lengths", *source]
    else:
        main, source = [*main, "lengths"], [*source, "source_lengths"]
    if not inputs & SOURCE_SIDE:
        return main
    if alone:
        return source
    return main + source if names.side(name) in ("target", "query") else source + main


def _forms_by_shape(argument: Argument, trial: Trial, alone: bool) -> Iterator[list[Form]]:
    sizes = trial.guess.sizes
    heads = trial.sites[0].h if trial.sites else sizes.h
    contents = _possible_contents(argument.passed_as or argument.name, set(trial.guess.inputs), alone)
    for number, content in enumerate(contents):
        unbatched = ["{}[0]"] if sizes.B == 1 and content != "causal" else []
        for shape in (shape.format(content, h=heads) for shape in (*unbatched, *_SHAPES[content])):
            if content.endswith("lengths"):
                yield [Form(content, shape, _POLARITIES[0], by_name=number == 0)]
            else:
                yield [Form(content, shape, polarity) for polarity in _POLARITIES]


def likeliest_form(argument: Argument, trial: Trial, alone: bool) -> Form:
    return next(_forms_by_shape(argument, trial, alone))[0]


def tried_forms(
    argument: Argument,
    trial: Trial,
    alone: bool,
    run: Callable[[Form], Trial],
    without: object = None,
    is_worth_trying: Callable[[Form], bool] = lambda _: True,
) -> Iterator[tuple[Form, Trial]]:
    """Each form of the mask with its trial.

    After an error, the same shape is tried in other dtypes only if the dtype may be the cause. It is not if the error
    shows sizes, if another dtype gave it too, or if it is `without`, the obstacle that the call meets with no mask.
    """
    for forms in _forms_by_shape(argument, trial, alone):
        obstacles: dict[type, object] = {}
        for form in (form for form in forms if form.polarity.dtype not in obstacles and is_worth_trying(form)):
            yield form, (tried := run(form))
            if not tried.error:
                continue
            is_repeated = tried.obstacle in (without, *obstacles.values())
            if is_repeated or numbers_in(tried.error) or isinstance(tried.error, NameError | AttributeError):
                break
            obstacles[form.polarity.dtype] = tried.obstacle


def with_required_masks(plan: Plan, trial: Trial, attempt: Attempt, hopeless: set[object]) -> tuple[Plan, Trial]:
    """The plan and its trial, with any forms of the masks that get the call further than None does.

    `hopeless` holds the obstacles that no mask gets past, and this function adds to it.
    """
    alone = bool({"values", "v"} & set(trial.guess.inputs))
    rounds = min(len(plan.masks), 2)  # the first mask may be needed only after the second
    for argument in plan.masks * rounds:
        if trial.obstacle in hopeless:
            return plan, trial
        plan, trial = _with_mask(plan, trial, argument, attempt, alone)
        if trial.rank.readable:
            return plan, trial
    for together in _all_at_once(plan, trial, alone):
        if (tried := attempt(together, "open")).rank.readable:
            return together, tried
    if trial.error and not _may_come_from_a_mask(trial.error):
        hopeless.add(trial.obstacle)
    return plan, trial


def _with_mask(start: Plan, trial: Trial, argument: Argument, attempt: Attempt, alone: bool) -> tuple[Plan, Trial]:
    """The plan and its trial, with the form of one mask that gets furthest, or at least past the present obstacle."""

    def run(form: Form) -> Trial:
        return attempt(start.given(argument, form.text), "open")

    plan, obstacle, useless_shapes = start, trial.obstacle, set()
    without = obstacle if start.values[argument] in (None, "None") else None
    for form, tried in tried_forms(argument, trial, alone, run, without):
        moved = tried.obstacle != obstacle
        if tried.rank > trial.rank or (moved and tried.rank == trial.rank and plan is start):
            plan, trial = start.given(argument, form.text), tried
        if not moved:
            useless_shapes.add(form.shape)
        is_not_the_obstacle = len(useless_shapes) == 2 and plan is start
        if trial.rank.readable or is_not_the_obstacle:
            break
    return plan, trial


def _all_at_once(plan: Plan, trial: Trial, alone: bool) -> list[Plan]:
    """Plans that give every mask a form, since two masks may stop the call on one line.

    Either all are shaped to broadcast, or none has an axis added.
    """
    if len(plan.masks) < 2:
        return []
    forms = [likeliest_form(argument, trial, alone) for argument in plan.masks]
    styles = [tuple(form.text for form in forms)]
    styles += [tuple(main if f.content == "mask" else f.content for f in forms) for main in ("mask", "causal", "keep")]
    return [plan.pinned(dict(zip(plan.masks, texts, strict=True))) for texts in dict.fromkeys(styles)]


def _may_come_from_a_mask(error: BaseException) -> bool:
    is_boolean = any(isinstance(value, Tensor) and value.dtype == torch.bool for value in operands(error))
    is_named = names.mentions_masking(text_at(raised_at(error, "")))
    return is_boolean or is_named or may_have_met_none(error) or is_shape_clash(error)
