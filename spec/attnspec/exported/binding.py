"""Find the call of a graph that runs best, and the forms of its masks."""

from dataclasses import replace

import torch

from attnspec.bind.binding import Binding
from attnspec.bind.calls import Plan
from attnspec.bind.masks import MaskSearch
from attnspec.bind.trials import GOOD, Bench, Guess, Trial
from attnspec.exported.citations import COMPONENT
from attnspec.exported.files import BadGraph
from attnspec.exported.inputs import IN_AN_ADAPTER, Call, calls
from attnspec.exported.model import OnnxModel
from attnspec.exported.weights import sort_constants
from attnspec.paper.cases import SOURCE_SIDE, Scenario


def bench_for(model: OnnxModel) -> Bench:
    return Bench({"torch": torch, "model": model})


def bind(model: OnnxModel) -> Binding:
    """It also sorts the model's constants. Raises BadGraph if no call runs."""
    bench, possible = bench_for(model), list(calls(model))
    call, trial = _best(bench, _from_the_first_that_runs(bench, model, possible))
    assert trial.run
    padding = trial.run.padding()

    def attempt(plan: Plan, scenario: Scenario) -> Trial:
        return bench.attempt(replace(trial.guess, body=plan.body()), scenario, padding)

    usual = attempt(call.plan, "open") if padding and call.plan.masks else trial
    masks = MaskSearch(usual, attempt, usual.is_one_attention).settle(call.plan)
    if masks.unexplained:
        raise BadGraph(f"takes `{masks.unexplained[0].name}`, which in no form hid what a mask should. {IN_AN_ADAPTER}")
    remarks = [call.plan.layout]
    remarks += [f"{mask.name}: {form.polarity.name}" for mask, form in masks.forms.items() if not form.is_lengths]
    remarks += [f"padding id {id_}" for id_ in dict.fromkeys(padding.values())]
    decodes = call.has_cache and not call.plan.inputs & SOURCE_SIDE and not masks.forms
    guess = replace(trial.guess, body=masks.plan.body())
    return Binding(guess, options={"causal": decodes}, remarks=remarks, plan=masks.plan)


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
    first = possible[0]
    at = f"a batch of {first.sizes.B} and a length of {first.sizes.L}"
    raise BadGraph(f"stopped with {at}: {errors[0]}. If it takes other inputs or sizes: {IN_AN_ADAPTER}")


def _best(bench: Bench, possible: list[Call]) -> tuple[Call, Trial]:
    tried = []
    for call in possible:
        tried.append((call, trial := bench.attempt(_guess(call, "model.with_own_weights()"))))
        if trial.rank == GOOD:
            break
    return max(tried, key=lambda each: each[1].rank._replace(progress=0))
