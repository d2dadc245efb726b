"""Pass optional positions to a model that would otherwise go without any."""

import ast
from collections.abc import Iterator
from dataclasses import replace

from attnspec.bind import names
from attnspec.bind.calls import Plan
from attnspec.bind.catalogue import Definition
from attnspec.bind.decoding_loops import takes_the_model
from attnspec.bind.project_calls import project_calls
from attnspec.bind.search import Search, TriedCall
from attnspec.bind.signatures import Argument
from attnspec.bind.trials import Trial
from attnspec.paper.tolerance import same
from attnspec.trace.graph import array


def with_optional_positions(search: Search, tried: TriedCall, definition: Definition) -> TriedCall:
    """The call with the positions that a model of tokens uses only if it is given them.

    They stay out if the model makes up its own, or if its project leaves them out too: a fault is then the code's.
    """
    plan = tried.plan
    if not plan or "tokens" not in plan.inputs or not tried.trial.sites:
        return tried
    for argument in plan.options:
        is_left_out = plan.values[argument] is None and names.meaning_in_call(argument.name) == "positions"
        if is_left_out and (given := _given(search, tried, argument)):
            tried = tried if _project_leaves_out(definition, plan, argument) else given
    return tried


def _given(search: Search, tried: TriedCall, argument: Argument) -> TriedCall | None:
    """The call with the first form of these positions that adds steps."""
    assert tried.plan
    for value in filter(None, tried.plan.options[argument]):
        plan = tried.plan.given(argument, value)
        trial = search.attempt(tried.trial.guess, plan)
        if trial.rank >= tried.trial.rank and _adds_steps(trial, tried.trial):
            return replace(tried, plan=plan, trial=trial)
    return None


def _adds_steps(trial: Trial, before: Trial) -> bool:
    """Whether it does more to its input than the trial before, and gets another output by that."""
    assert trial.run and before.run
    does_more = len(trial.run.graph.live) > len(before.run.graph.live)
    return does_more and not same(array(trial.run.output.value), array(before.run.output.value))


def _project_leaves_out(definition: Definition, plan: Plan, argument: Argument) -> bool:
    position = [each for each in plan.values if not each.within].index(argument.within or argument)

    def leaves_out(call: ast.Call) -> bool:
        may_be_by_position = len(call.args) > position or any(isinstance(each, ast.Starred) for each in call.args)
        return not may_be_by_position and all(keyword.arg not in (None, argument.name) for keyword in call.keywords)

    calls = [*(call.node for call in project_calls(definition)), *_calls_in_its_program(definition)]
    return any(map(leaves_out, calls))


def _calls_in_its_program(definition: Definition) -> Iterator[ast.Call]:
    """Those in its own methods, and those in functions that take a model."""
    yield from _calls_of("self", definition)
    for function in (each for each in definition.catalogue.definitions.values() if not each.is_class):
        for parameter in filter(takes_the_model, function.parameters):
            yield from _calls_of(parameter.name, function)


def _calls_of(variable: str, within: Definition) -> Iterator[ast.Call]:
    calls = (node for tree in within.trees for node in ast.walk(tree) if isinstance(node, ast.Call))
    return (call for call in calls if ast.unparse(call.func) in (variable, f"{variable}.forward"))
