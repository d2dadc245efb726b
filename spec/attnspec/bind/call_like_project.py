"""Call the code in the layout, and with the source and target, that its project uses, whatever would suit it best."""

from dataclasses import dataclass, field

from attnspec.bind import names
from attnspec.bind.call_search import plans_like, try_plan
from attnspec.bind.calls import TIME_FIRST, USUAL_LAYOUT, Plan, names_settle_order
from attnspec.bind.catalogue import Definition
from attnspec.bind.project_calls import Passed, ProjectCall, project_calls
from attnspec.bind.search import Search, TriedCall
from attnspec.bind.signatures import Argument
from attnspec.bind.slots import Evidence


@dataclass
class CallWithEvidence:
    tried: TriedCall
    evidence: dict[str, Evidence] = field(default_factory=dict)  # the choices that are no longer guesses
    remarks: list[str] = field(default_factory=list)


def call_like_project(search: Search, tried: TriedCall, definition: Definition) -> CallWithEvidence:
    """The call as the project makes it, if all the project's calls agree and the code runs so.

    Otherwise it is unchanged.
    """
    plan = tried.plan
    if not plan or len(plan.methods) > 1 or not tried.trial.sites or not (calls := project_calls(definition)):
        return CallWithEvidence(tried)
    passed = [_sequences_of(call, plan) for call in calls]
    layout, sequences = _layout(plan, passed), _order(plan, passed)
    evidence = {choice: Evidence.PROJECT for choice, shown in (("layout", layout), ("inputs", sequences)) if shown}
    layout, sequences = layout or plan.layout, sequences or dict(plan.sequences)
    if (layout, sequences) == (plan.layout, plan.sequences):
        return CallWithEvidence(tried, evidence)
    if other := _run_as(search, tried, plan, layout, sequences):
        return CallWithEvidence(other, evidence, [f"as {calls[0].place.cited} calls it"])
    return CallWithEvidence(tried)


def _sequences_of(call: ProjectCall, plan: Plan) -> dict[Argument, Passed]:
    parameters = [argument for argument in plan.values if not argument.within]
    given = {a: call.arguments.get(a.name) or call.arguments.get(number) for number, a in enumerate(parameters)}
    return {argument: passed for argument, passed in given.items() if passed and argument in plan.sequences}


def _layout(plan: Plan, calls: list[dict[Argument, Passed]]) -> str | None:
    shown = [{passed.batch_axis for passed in call.values()} - {None} for call in calls]
    batch_first = plan.layout.removeprefix(TIME_FIRST).removeprefix(", ") or USUAL_LAYOUT
    if all(axes == {0} for axes in shown):
        return batch_first
    if all(axes == {1} for axes in shown):
        return TIME_FIRST if batch_first == USUAL_LAYOUT else f"{TIME_FIRST}, {batch_first}"
    return None


def _order(plan: Plan, calls: list[dict[Argument, Passed]]) -> dict[Argument, str] | None:
    """Which argument the project's calls give the source, for a translator whose own parameters do not say."""
    if sorted(plan.sequences.values()) != ["source", "tokens"] or names_settle_order(list(plan.sequences)):
        return None
    orders = [{argument: _input_named(passed.name) for argument, passed in call.items()} for call in calls]
    is_shown = sorted(orders[0].values()) == ["source", "tokens"] and all(order == orders[0] for order in orders)
    return orders[0] if is_shown else None


def _input_named(name: str) -> str:
    if names.is_plainly_the_source(name):
        return "source"
    return "tokens" if names.is_plainly_the_target(name) else ""


def _run_as(
    search: Search, tried: TriedCall, usual: Plan, layout: str, sequences: dict[Argument, str]
) -> TriedCall | None:
    guess = tried.trial.guess
    for plan in plans_like(search, guess, usual, layout):
        if plan.sequences == sequences and (other := try_plan(search, tried.picks, guess, plan)).trial.sites:
            return other
    return None
