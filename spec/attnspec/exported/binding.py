"""Find the call of a graph that runs best, and the forms of its masks."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import torch

from attnspec.bind.binding import Binding
from attnspec.bind.calls import Plan
from attnspec.bind.mask_fit import grids
from attnspec.bind.mask_forms import Attempt
from attnspec.bind.masks import MaskSearch
from attnspec.bind.trials import GOOD, Bench, Guess, OutOfBudget, Trial
from attnspec.exported.citations import COMPONENT
from attnspec.exported.files import BadGraph
from attnspec.exported.inputs import IN_AN_ADAPTER, Call, calls
from attnspec.exported.model import OnnxModel
from attnspec.exported.weights import sort_constants
from attnspec.observe.sites import Site
from attnspec.paper.cases import SOURCE_SIDE, Scenario, Sizes

_MOST_MASKS = 4  # whose polarities are tried together


def bench_for(model: OnnxModel) -> Bench:
    return Bench({"torch": torch, "model": model})


def bind(model: OnnxModel) -> Binding:
    """It also sorts the model's constants. Raises BadGraph if no call can be judged."""
    bench, doubts = bench_for(model), []
    try:
        for call, trial in _best_first(bench, _from_the_first_that_runs(bench, model, calls(model))):
            try:
                return _with_masks(bench, call, trial)
            except BadGraph as doubt:
                doubts.append(doubt)
    except OutOfBudget:
        doubts.append(BadGraph(f"has inputs for which no call was found in time. {IN_AN_ADAPTER}"))
    raise doubts[0]


def _with_masks(bench: Bench, call: Call, trial: Trial) -> Binding:
    if "q" in call.plan.inputs and not all(map(_runs_along_positions, trial.sites or ())):
        raise BadGraph(f"takes Q, K and V in a layout that attnspec does not know. {IN_AN_ADAPTER}")
    padding = trial.run.padding() if trial.run else {}

    def attempt(plan: Plan, scenario: Scenario) -> Trial:
        return bench.attempt(replace(trial.guess, body=plan.body()), scenario, padding)

    start = _hiding_nothing(call.plan, attempt)
    usual = attempt(start, "open") if (padding and start.masks) or start != call.plan else trial
    masks = MaskSearch(usual, attempt, usual.is_one_attention).find(start)
    if masks.unexplained:
        raise BadGraph(f"takes `{masks.unexplained[0].name}`, which in no form hid what a mask should. {IN_AN_ADAPTER}")
    _require_telling_sizes(trial)
    if trial.is_one_attention and _hides_at_unequal_lengths(attempt(masks.plan, "open")):
        raise BadGraph("hides keys by itself, and has more or fewer keys than queries. Export it at equal lengths.")
    remarks = [call.plan.layout]
    remarks += [f"{mask.name}: {form.polarity.name}" for mask, form in masks.forms.items() if not form.is_lengths]
    remarks += [f"padding id {id_}" for id_ in dict.fromkeys(padding.values())]
    decodes = call.has_cache and not call.plan.inputs & SOURCE_SIDE and not masks.forms
    guess = replace(trial.guess, body=masks.plan.body())
    return Binding(guess, options={"causal": decodes}, remarks=remarks, plan=masks.plan)


def _runs_along_positions(site: Site) -> bool:
    """If the first query's keys are all from one position, the axis of the heads was taken for that of positions."""
    return len(set(site.labels[1][0, 0, 0, :, 1].tolist())) > 1


def _hiding_nothing(plan: Plan, attempt: Attempt) -> Plan:
    """A graph needs all its masks. While one of them hides every key, the form of another cannot be seen."""
    if not 1 < len(plan.masks) <= _MOST_MASKS:
        return plan
    for texts in product(*((f"{plan.values[mask]}", f"~{plan.values[mask]}") for mask in plan.masks)):
        each = plan.pinned(dict(zip(plan.masks, texts, strict=True)))
        if (seen := grids(attempt(each, "open"))) and all(grid.any() for grid in seen):
            return each
    return plan


def _require_telling_sizes(trial: Trial) -> None:
    batch = trial.guess.sizes.B
    if any(batch in (site.L, site.S) for site in trial.sites or ()):
        raise BadGraph(f"has a batch and a length of {batch}, which cannot be told apart. Export it at other sizes.")


def _hides_at_unequal_lengths(trial: Trial) -> bool:
    """Which query is at which key's position is then not known."""
    return any(grid.shape[-2] != grid.shape[-1] and not grid.all() for grid in grids(trial))


def described(plan: Plan, sizes: Sizes) -> str:
    """A call, for a report."""
    passed = ", ".join(f"{argument.name}={text}" for argument, text in plan.values.items())
    shown = ["B", "L", "S"] if plan.inputs & SOURCE_SIDE else ["B", "L"]
    if "images" in plan.inputs:
        shown = ["B", "C", "H", "W"]
    return f"{COMPONENT}({passed}), at {', '.join(f'{name}={getattr(sizes, name)}' for name in shown)}"


def _guess(call: Call, build: str) -> Guess:
    return Guess(COMPONENT, build, call.plan.body(), call.sizes)


def _from_the_first_that_runs(bench: Bench, model: OnnxModel, possible: list[Call]) -> list[Call]:
    """A tape can be read only once the weights are known, and any call that runs shows which they are."""
    errors = []
    for number, call in enumerate(possible):
        trial = bench.attempt(_guess(call, "model"))
        if trial.run and not trial.error:
            sort_constants(model, trial.run.tape)
            return possible[number:]
        errors.append(str(trial.error).strip().partition("\n")[0].rstrip("."))
    raise BadGraph(f"was called as {described(possible[0].plan, possible[0].sizes)}, and {errors[0]}. {IN_AN_ADAPTER}")


def _best_first(bench: Bench, possible: list[Call]) -> Iterator[tuple[Call, Trial]]:
    """Each call that runs as well as any can, at once; or if there is none, the best of the others."""
    others = []
    for call in possible:
        trial = bench.attempt(_guess(call, "model.with_own_weights()"))
        if trial.rank == GOOD:
            yield call, trial
        else:
            others.append((call, trial))
    if len(others) == len(possible):
        yield max(others, key=lambda each: each[1].rank._replace(progress=0))
