"""Which search to make for a definition: from its names alone, or from how its project builds it."""

from collections.abc import Iterator
from functools import partial
from itertools import chain, islice

from attnspec.bind.catalogue import Definition
from attnspec.bind.certain_crashes import raises_on_any_arguments
from attnspec.bind.constructor_search import run_search
from attnspec.bind.constructors import constructor
from attnspec.bind.global_values import global_values
from attnspec.bind.precedents import Precedent, precedents
from attnspec.bind.search import Search, TriedCall
from attnspec.bind.set_up import prepared
from attnspec.bind.traits import takes_parts
from attnspec.bind.trials import BUDGET, Bench, Rank


def best_search(definition: Definition, by_names: Search, thorough: bool) -> tuple[Search, TriedCall | None]:
    """The first search that ran, or the one that got furthest.

    The project's own calls are tried first if the constructor takes parts, or a flag that has no default.
    """
    is_built_from_parts = takes_parts(definition, by_names.slots)
    has_unsure_flag = any(slot.meaning == "flag" and not slot.sure for slot in by_names.slots)
    project_first = is_built_from_parts or (thorough and has_unsure_flag)
    by_project = _searches_by_project(definition, by_names) if thorough or is_built_from_parts else ()
    results: list[tuple[Search, TriedCall | None]] = []
    for search in chain(by_project, [by_names]) if project_first else chain([by_names], by_project):
        if any(tried and tried.trial.progress > 0 for _, tried in results):  # an earlier one took the input
            if search is by_names and is_built_from_parts:
                break
            search.bench.budget = BUDGET if search is by_names else BUDGET // 4
        is_a_crash = partial(raises_on_any_arguments, search, catalogue=definition.catalogue)
        tried = run_search(search, thorough or search is not by_names, is_a_crash)
        search, tried = prepared(search, tried, thorough)
        if tried and _is_conclusive(search, tried, definition, may_crash=search is by_names and not project_first):
            return search, tried
        results.append((search, tried))
    return max(results, key=lambda result: _sort_key(result[1], by_project=result[0] is not by_names))


def _is_conclusive(search: Search, tried: TriedCall, definition: Definition, may_crash: bool) -> bool:
    """Whether to try no other search. After a crash that is the code's own, other arguments could only hide it."""
    trial = tried.trial
    return (
        trial.rank.readable
        or trial.is_final
        or bool(may_crash and raises_on_any_arguments(search, trial, definition.catalogue))
    )


def _sort_key(tried: TriedCall | None, by_project: bool) -> tuple[Rank, bool]:
    """How good a search's result is.

    Of two that never ran, the project's call wins: being built proves nothing, since a wrong argument may be kept
    unused.
    """
    nothing = Rank(ran=False)
    rank = max(tried.trial.rank, nothing) if tried else nothing
    return rank, by_project and rank == nothing


def _searches_by_project(definition: Definition, by_names: Search) -> Iterator[Search]:
    """Searches that start from the project's calls, or else from the values that it gives to the parameters' names."""
    catalogue, scope = definition.catalogue, by_names.bench.scope
    if not catalogue.program.neighbours or not by_names.slots:
        return
    calls = list(islice(precedents(definition, catalogue.program.neighbours), 4))
    scope |= catalogue.aliases
    by_values = Precedent(constructor(definition, catalogue.project_values), [])
    distinct = {call.template.text({}): call for call in calls or [by_values]}
    for text, call in islice(distinct.items(), 2):
        if calls or text != by_names.guess({}).build:
            bench = Bench(scope, definition.has_attention)
            yield Search(definition.name, call.template, global_values(definition, *call.definitions), bench)
