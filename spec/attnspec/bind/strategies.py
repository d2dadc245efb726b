"""Which search to make for a definition: from its names alone, or from how its project builds it."""

from collections.abc import Iterator
from itertools import chain, islice

from attnspec.bind.catalogue import Definition
from attnspec.bind.constructor_search import run_search
from attnspec.bind.constructors import constructor
from attnspec.bind.crashes import is_inherent
from attnspec.bind.global_values import global_values
from attnspec.bind.precedents import Precedent, precedents
from attnspec.bind.search import Found, Search
from attnspec.bind.traits import takes_parts
from attnspec.bind.trials import BUDGET, Bench, Rank


def best_search(definition: Definition, plain: Search, thorough: bool) -> tuple[Search, Found | None]:
    """The first search that ran, or the one that got furthest. Parts and flags are first taken from the project."""
    assembled = takes_parts(definition, plain.slots)
    doubtful = assembled or (thorough and any(slot.role == "flag" and not slot.sure for slot in plain.slots))
    informed = _informed(definition, plain) if thorough or assembled else ()
    results: list[tuple[Search, Found | None]] = []
    for search in chain(informed, [plain]) if doubtful else chain([plain], informed):
        if any(found and found.trial.progress > 0 for _, found in results):  # the input was taken
            if search is plain and assembled:
                break
            search.bench.left = BUDGET if search is plain else BUDGET // 4
        found = run_search(search, thorough or search is not plain)
        if found and (found.trial.rank.readable or found.trial.is_final):
            return search, found
        if search is plain and not doubtful and found and is_inherent(search, found.trial, definition.catalogue):
            return search, found  # other arguments could only lead round it
        results.append((search, found))

    def promise(result: tuple[Search, Found | None]) -> tuple[object, ...]:
        """A wrong argument may be stored without a word, so being built counts for nothing."""
        search, found = result
        rank = max(found.trial.rank, Rank(False)) if found else Rank(False)
        return rank, rank == Rank(False) and search is not plain

    return max(results, key=promise)


def _informed(definition: Definition, plain: Search) -> Iterator[Search]:
    """As the project calls it; or, if it never does, with the values that it states."""
    catalogue, scope = definition.catalogue, plain.bench.scope
    if not catalogue.program.neighbours or not plain.slots:
        return
    calls = list(islice(precedents(definition, catalogue.program.neighbours), 4))
    scope |= catalogue.aliases
    stated = Precedent(constructor(definition, stated=catalogue.stated), [])
    ways = {call.template.text({}): call for call in calls or [stated]}
    for text, way in islice(ways.items(), 2):
        if calls or text != plain.guess({}).build:
            bench = Bench(scope, definition.has_attention)
            yield Search(definition.name, way.template, global_values(definition, *way.definitions), bench)
