"""Compare two targets: find the components that correspond, compare each two, and fill the result record."""

import linecache
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import product

from attnspec.bind.slot_options import OPTIONS
from attnspec.checker import quietly
from attnspec.comparison.building import Pair, at_the_same_sizes, drop_in
from attnspec.comparison.difference import HELP, Difference
from attnspec.comparison.entries import Entry, Source, Target, name_of, opened
from attnspec.comparison.pairs import Comparison, Outcome, sentence
from attnspec.comparison.sides import Side
from attnspec.comparison.trials import ORDER
from attnspec.comparison.weights import shapes
from attnspec.loader import LoadError, cite
from attnspec.observe.observation import ComponentError
from attnspec.parts.graphs import NodePlace
from attnspec.result import Component, Counterpart, Finding, Result
from attnspec.subject import Place
from attnspec.trace.errors import Unreadable
from attnspec.trace.frames import raised_at
from attnspec.trace.graph import is_dense, is_product

CLAUSE = "compare.same"
_SETTINGS = {"other-epsilon": "epsilon", "other-design": "base", "other-activation": "activation"}
_NAME_THEM = "Name the two to compare, as in `attnspec compare a.py:Model b.py:Model`."


def compare_targets(a: Source, b: Source) -> Result:
    result = Result(name_of(b), against=name_of(a))
    with ExitStack() as stack, quietly():
        targets = []
        for letter, source in (("A", a), ("B", b)):
            try:
                targets.append(stack.enter_context(opened(source)))
            except LoadError as error:
                result.reason = f"{letter} could not be loaded: {error}"
                return result
        return compare_opened(targets[0], targets[1], result)


def compare_opened(a: Target, b: Target, result: Result) -> Result:
    """Fills the result."""
    _Targets(a, b, result).compare()
    return result


class _Targets:
    def __init__(self, a: Target, b: Target, result: Result) -> None:
        self.a, self.b, self.result = a, b, result
        self.done: dict[str, set[str]] = {"A": set(), "B": set()}  # what was paired, or ran inside something that was
        self.flags: set[tuple[str, str | None]] = set()  # B's components that were compared, each with its flag
        self.renamed: dict[str, str] = {}  # for each drop-in, the name of what it stands for
        self.told: set[object] = set()  # a part is compared inside its model, and again by itself
        self.stood_in: set[str] = set()  # what ran as part of a B that only A's adapter could call

    def compare(self) -> None:
        for entry in self.a.entries:
            self._as_drop_in(entry)
        for name in dict.fromkeys(entry.recipe.name for entry in self.b.entries if entry.is_main):
            if name not in self.done["B"]:
                self._with_counterpart(name)
        self._account_for_the_rest()
        result = self.result
        result.notes = list(dict.fromkeys(result.notes))
        if any(component.checked for component in result.components) or result.findings:
            result.clauses[CLAUSE] = "broken" if result.findings else "passed"
        elif not result.components:
            result.reason = "No part of a Transformer was found in either. " + _NAME_THEM

    def _as_drop_in(self, entry: Entry) -> None:
        """B may be built by A's own words. Otherwise only its main components are candidates."""
        name = entry.recipe.name
        if not entry.is_guessed or (not entry.is_main and entry.trained):
            return
        own = self._alike_in_b(entry) if entry.is_main else []
        candidates = list(filter(None, [self.a.as_built_in(entry, self.b), *own]))
        try:
            a = Side("A", entry, entry.recipe.sizes) if candidates else None
        except ComponentError as stopped:
            if entry.is_main:
                self._not_compared(name, f"A's could not be built: {stopped}.")
            return
        for candidate in candidates:
            if a and (pair := drop_in(a, candidate)) and (candidate not in own or self._is_built_alike(pair)):
                outcome, self.renamed[pair.b.name] = self._enter(pair), name
                if not any(each.recipe.name == name and not each.recipe.certain for each in self.b.entries):
                    self.stood_in |= outcome.ran.get("B", set()) | {name}
                return
        if a and entry.is_main:
            self._blame_constructor(a, candidates[0])

    def _alike_in_b(self, entry: Entry) -> list[Entry]:
        """B's main entries that are used as this one of A's is, and whose names may stand for its name."""
        alike = (each for each in self.b.entries if each.is_main and self.b.use_of(each) == self.a.use_of(entry))
        return [each for each in alike if self._may_stand_for(each.recipe.name, entry.recipe.name)]

    def _blame_constructor(self, a: Side, entry: Entry) -> None:
        """If B's raises on A's arguments, and on any others."""
        if any(each.recipe.name == a.name and each.recipe.certain for each in self.b.entries):
            try:
                Side("B", entry, entry.recipe.sizes)
            except ComponentError as stopped:
                says = f"B's {a.name} cannot be built. It raised {sentence(stopped)}"
                self._tell([Difference("raises", says, a.first.place(), raised_at(stopped.error, a.name))], None)
                for done in self.done.values():
                    done.add(a.name)

    def _tell(self, differences: list[Difference], flag: str | None) -> None:
        self.result.findings += [_finding(each, flag) for each in differences if each.identity not in self.told]
        self.told |= {each.identity for each in differences}

    def _is_built_alike(self, pair: Pair) -> bool:
        """For a B that was built in its own words. Sizes that one side fixes have to be measured."""
        a, b = pair.a, pair.b
        if a.is_trained or b.is_trained:
            return a.is_trained and b.is_trained
        return a.sizes == b.sizes and shapes(a) == shapes(b) and not (self.a.has_arguments or self.b.has_arguments)

    def _may_stand_for(self, in_b: str, in_a: str) -> bool:
        """By its name; or, if it may have been renamed, when it is not taken."""
        if in_b == in_a or _has_one(self.a, self.b):
            return True
        return in_b not in self.a.names and in_a not in self.b.names and self.renamed.get(in_b, in_a) == in_a

    def _with_counterpart(self, name: str) -> None:
        """Once for each set of sequences that B's component takes."""
        entries = [entry for entry in self.b.entries if entry.is_main and entry.recipe.name == name]
        for sequences in dict.fromkeys(frozenset(entry.sequences) for entry in entries):
            try:
                if sides := self._counterparts([entry for entry in entries if entry.sequences == sequences]):
                    for each in self._groupings(*sides):
                        self._enter(at_the_same_sizes(*each))
            except (ComponentError, Unreadable) as error:
                self.done["B"].add(name)
                self._not_compared(name, sentence(error))

    def _counterparts(self, entries: list[Entry]) -> tuple[Side, Side] | None:
        """Of the ways to use A's components and one of B's, the first two that do the same kind of work."""
        options = self._alike_in_a(entries[0])
        has_one_pair = _has_one(self.a, self.b) and any(entry.is_main for entry in options)
        in_a = [Side("A", entry, entry.recipe.sizes) for entry in options if entry.is_main or not has_one_pair]
        in_b = [Side("B", entry, entry.recipe.sizes) for entry in entries if in_a]
        fitting = [(a, b) for a in in_a for b in in_b if has_one_pair or a.name == b.name or _outline(a) == _outline(b)]
        if len(fitting) > 1:
            fitting.sort(key=lambda sides: (sides[0].name != sides[1].name, _only_one_is_causal(*sides)))
        return fitting[0] if fitting else None

    def _groupings(self, a: Side, b: Side) -> list[tuple[Side, Side]]:
        """With a key head for each query head, and with fewer, as far as both can be built so."""
        if a.is_trained and b.is_trained:
            return [(a, b)]
        ways = product(_with_grouped(a, self.a), _with_grouped(b, self.b))
        return [(one, other) for one, other in ways if one.is_grouped == other.is_grouped] or [(a, b)]

    def _alike_in_a(self, entry: Entry) -> list[Entry]:
        """A's entries with no flag that take the same sequences as this one of B's, the main ones first."""
        alike = (e for e in self.a.entries if e.sequences == entry.sequences and not e.recipe.flag)
        return sorted((e for e in alike if e.makes_masks == entry.makes_masks), key=lambda e: not e.is_main)

    def _enter(self, pair: Pair) -> Outcome:
        outcome, result, recipes = Comparison(pair).run(), self.result, (pair.a.entry.recipe, pair.b.entry.recipe)
        for difference in [each for each in outcome.differences if self._rests_on_a_guess(each, pair)]:
            outcome.differences.remove(difference)
            said = difference.says.partition(". ")[0].rstrip(".")
            outcome.obstacle = f"{said}, but one of those was a guess. Give it, as in `model.py:Class(arguments)`."
        for side in (pair.a, pair.b):
            self.done[side.letter] |= {side.name, *outcome.ran.get(side.letter, ())}
        self.flags.add((pair.b.name, recipes[1].flag))
        self._tell(outcome.differences, recipes[1].flag or recipes[0].flag)
        if pair.a.entry.is_main or pair.b.entry.is_main or not pair.is_drop_in:
            result.notes += outcome.notes
            if all(each.component != pair.b.name for each in result.errors):
                result.errors += outcome.errors
        if outcome.obstacle:
            self._not_compared(pair.b.name, outcome.obstacle)
        elif all(component.name != pair.b.name for component in result.components):
            assumed = None if recipes[0].partial else _assumed(pair)
            result.components.append(Component(pair.b.name, "compared", True, assumed=assumed))
        return outcome

    def _rests_on_a_guess(self, difference: Difference, pair: Pair) -> bool:
        """Whether one side alone has an argument for that setting with no default, so that a value was made up."""
        if difference.kind not in _SETTINGS or pair.is_drop_in:
            return False
        made_up = f"={OPTIONS[_SETTINGS[difference.kind]][0]}"
        sides = ((self.a, pair.a), (self.b, pair.b))
        return sum(not target.has_arguments and made_up in (side.entry.assumed or "") for target, side in sides) == 1

    def _not_compared(self, name: str, reason: str) -> None:
        if (component := Component(name, "unknown", False, reason)) not in self.result.components:
            self.result.components.append(component)

    def _account_for_the_rest(self) -> None:
        failed = any(not component.checked for component in self.result.components)
        for letter, other, target in (("B", "A", self.b), ("A", "B", self.a)):
            for name, reason in target.obstacles:
                if letter == "A" or name not in self.stood_in:
                    self._not_compared(name, f"In {letter}: {reason}")
            for name in () if target.is_library or failed else _left(target, self.done[letter]):
                self._not_compared(name, f"{other} has nothing that takes the same inputs as {letter}'s. {_NAME_THEM}")
        for recipe in (entry.recipe for entry in self.b.entries if entry.recipe.flag):
            if (recipe.name, recipe.flag) not in self.flags:
                self.result.notes.append(f"B's {recipe.name} was not compared with {recipe.flag}.")


def _with_grouped(side: Side, target: Target) -> Iterator[Side]:
    yield side
    if (entry := target.grouped(side.entry, side.module)) and not side.is_grouped:
        with suppress(ComponentError):
            if (grouped := Side(side.letter, entry, entry.recipe.sizes)).is_grouped:
                yield grouped


def _left(target: Target, done: set[str]) -> Iterator[str]:
    names = dict.fromkeys(entry.recipe.name for entry in target.entries if entry.is_main)
    return (name for name in names if name not in done)


def _has_one(*targets: Target) -> bool:
    mains = ({e.recipe.name for e in target.entries if e.is_main and not e.makes_masks} for target in targets)
    return all(len(names) == 1 for names in mains)


def _outline(side: Side) -> tuple[bool, bool]:
    """Whether it has an attention, and whether it has a map of a map after that, as a feed-forward network does."""
    live = side.first.graph.live
    products = list(filter(is_product, live))
    late = [node for node in live if is_dense(node) and all(map(node.follows, products))]
    return bool(products), any(late[-1].follows(node) for node in late[:-1])


def _only_one_is_causal(a: Side, b: Side) -> bool:
    """And the other cannot be told to be."""
    return any(one.is_causal and not other.is_causal and not other.told & ORDER for one, other in ((a, b), (b, a)))


def _assumed(pair: Pair) -> str | None:
    ways = {side.letter: side.entry.assumed for side in (pair.a, pair.b) if side.entry.assumed and not side.is_trained}
    if len(ways) == 2 and ways["A"] == ways["B"]:
        return ways["A"]
    return ". ".join(f"In {letter}, {way}" for letter, way in ways.items()) or None


def _finding(difference: Difference, flag: str | None) -> Finding:
    ours, says = _cited(difference.b), f"With {flag}: {difference.says}" if flag else difference.says
    return Finding(
        *("fault", difference.kind, CLAUSE, ours.component, ours.file, ours.line, says, HELP[difference.kind]),
        cell=ours.cell,
        source=ours.source,
        picture=difference.picture,
        witness=difference.witness,
        node=ours.node,
        counterpart=_cited(difference.a),
    )


def _cited(place: Place) -> Counterpart:
    if isinstance(place, NodePlace):
        file, line, source = place.located
        return Counterpart(place.component, file, line, source=source, node=place.node)
    if not (place.file and place.line):
        return Counterpart(place.component)
    file, cell, line = cite(place.file, place.line)
    return Counterpart(place.component, file, line, cell, linecache.getline(place.file, place.line).strip() or None)
