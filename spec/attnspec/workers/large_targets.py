"""Check a target of many files on all the cores: its worker loads it once, and forks for each definition.

The forks of one round start from the same ledger, and their results are entered in a fixed order. So the verdict does
not depend on the number of cores, or on which fork ends first.
"""

import copy
import io
import marshal
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from types import CodeType
from typing import Any, NamedTuple

from attnspec.account.binder import Binder
from attnspec.account.candidates import is_factory
from attnspec.account.inventory import Inventory
from attnspec.account.ledger import Outcome
from attnspec.account.turns import Step, Test, Turns
from attnspec.bind.binding import Binding, Unbound
from attnspec.bind.catalogue import Definition
from attnspec.causes import causes
from attnspec.causes.cause import Cause, Diagnosis
from attnspec.checker import readings_in_turn
from attnspec.parts.required import Sighting
from attnspec.result import Options
from attnspec.subject import Place, Subject
from attnspec.trace.lines import Lines
from attnspec.verify.judge import Judgement
from attnspec.verify.readings import Reading, best_readings
from attnspec.workers.child import delegating
from attnspec.workers.outcome import Stopped

MANY_FILES = 12  # that define a module

Pool = Callable[[Callable[[str], bytes], list[str]], Iterator[tuple[int, bytes | Stopped]]]
Judged = tuple[Subject, list[Judgement]]


def readings(pool: Pool, inventory: Inventory, options: Options, before_each: Callable[[], None]) -> Iterator[Reading]:
    """Of each offer, in the ledger's order. What the forks have not judged is judged here."""
    if inventory.adapted or not _is_large(inventory.binder):
        yield from readings_in_turn(inventory, options, before_each)
        return
    turns = inventory.binder.turns = _SideBySide(pool, inventory.binder, options)
    for number, offer in enumerate(inventory.offers(before_each)):
        if judged := turns.judged.pop(number, None):
            yield Reading(offer, *judged)
        else:
            yield from best_readings(iter([offer]), options)


def _is_large(binder: Binder) -> bool:
    modules = () if binder.is_named else (each for each in binder.catalogue.asked() if each.is_module)
    return len({module.value.__module__ for module in modules}) >= MANY_FILES


class _Share(NamedTuple):
    """What one fork found."""

    entries: dict[str, Any]  # the ledger's fields, with only what is new in its lists and dicts
    inner_parts: dict[Definition, bool]
    judged: list[Judged]  # one for each new entry of `reported`


class _SideBySide(Turns):
    def __init__(self, pool: Pool, binder: Binder, options: Options) -> None:
        self._pool, self._binder, self._ledger, self._options = pool, binder, binder.ledger, options
        self.judged: dict[int, Judged] = {}  # by the outcome's place in the ledger

    def next_of(self, waiting: list[Definition]) -> list[Definition]:
        """Those that no earlier one is built from, since its run may cover them."""
        ready, inside = [], set[Definition]()
        for definition in waiting:
            if definition not in inside:
                ready.append(definition)
            if definition not in self._ledger.covered and (definition.is_module or is_factory(definition)):
                inside.update(definition.reach)
        return ready

    def take(self, step: Step, definitions: list[Definition], needs_a_run: Test) -> Iterator[Definition]:
        needed = list(filter(needs_a_run, definitions))
        yield from (definition for definition in definitions if definition not in needed)
        work = partial(self._work, step, needed, needs_a_run, _copied(vars(self._ledger)))
        with delegating():
            outcomes = _in_order(self._pool(work, [str(number) for number in range(len(needed))]))
            for definition, outcome in zip(needed, outcomes, strict=True):
                if needs_a_run(definition):  # or an earlier one of this round has done its work
                    self._enter(definition, outcome)
                yield definition

    def _work(
        self, step: Step, needed: list[Definition], needs_a_run: Test, start: dict[str, Any], which: str
    ) -> bytes:
        """In the fork."""
        definition, ledger = needed[int(which)], self._ledger
        if not needs_a_run(definition):
            return b""
        known = set(ledger.catalogue.definitions.values())
        vars(ledger).update(_copied(start))
        step(definition)
        fresh = ledger.reported[len(start["reported"]) :]
        judged = list(map(_judged, best_readings(map(self._binder.offer_for, fresh), self._options)))
        entries = {name: _new_in(value, start[name]) for name, value in vars(ledger).items() if name != "catalogue"}
        entries["reported"] = list(map(_without_search, fresh))
        pickled = io.BytesIO()
        _Pickler(pickled, known).dump(_Share(entries, self._binder.examiner.inner_parts, judged))
        return pickled.getvalue()

    def _enter(self, definition: Definition, outcome: bytes | Stopped) -> None:
        ledger = self._ledger
        if isinstance(outcome, Stopped):
            ledger.reported.append(Unbound(definition.name, outcome.reason))
            return
        if not outcome:
            return
        share: _Share = _Unpickler(io.BytesIO(outcome), ledger.catalogue.definitions).load()
        self.judged.update(enumerate(share.judged, len(ledger.reported)))
        _add(self._binder.examiner.inner_parts, share.inner_parts)
        for name, new in share.entries.items():
            _add(getattr(ledger, name), new)


def _in_order(outcomes: Iterator[tuple[int, bytes | Stopped]]) -> Iterator[bytes | Stopped]:
    early, due = {}, 0
    for index, outcome in outcomes:
        early[index] = outcome
        while due in early:
            yield early.pop(due)
            due += 1


# A ledger's fields are lists, sets, dicts and Lines.


def _copied(fields: dict[str, Any]) -> dict[str, Any]:
    lines = {name: Lines(**_copied(vars(value))) for name, value in fields.items() if isinstance(value, Lines)}
    return {name: copy.copy(value) for name, value in fields.items() if name != "catalogue"} | lines


def _new_in(value: Any, start: Any) -> Any:
    if isinstance(value, list):
        return value[len(start) :]
    if isinstance(value, dict):
        return {key: item for key, item in value.items() if key not in start}
    return value


def _add(field: Any, new: Any) -> None:
    """None stands for a definition that only the fork has loaded."""
    if isinstance(field, list):
        field += filter(None, new)
    elif isinstance(field, dict):
        field.update({key: item for key, item in new.items() if key})
    elif isinstance(field, set):
        field |= new - {None}
    else:
        field.add(new)


# What holds a tape, a module or a closure stays behind in the fork.


@dataclass
class _JudgedPart:
    place: Place


def _judged(reading: Reading) -> Judged:
    subject = reading.subject
    parts = [(kind, part if isinstance(part, Sighting) else _JudgedPart(part.place)) for kind, part in subject.parts]
    judgements = [
        replace(
            judgement,
            diagnoses=list(map(_weighed, judgement.diagnoses)),
            unchecked=[(_JudgedPart(part.place), why) for part, why in judgement.unchecked],
        )
        for judgement in reading.judgements
    ]
    return replace(subject, parts=list(parts), flagged=[]), judgements


def _weighed(diagnosis: Diagnosis) -> Diagnosis:
    """Its experiment has been made, and the witness says what came of it."""
    sign = replace(diagnosis.sign, meant=None, experiment=_made if diagnosis.sign.experiment else None)
    return replace(diagnosis, sign=sign)


def _made() -> None:
    return None


def _without_search(outcome: Outcome) -> Outcome:
    return replace(outcome, search=None, picks={}) if isinstance(outcome, Binding) else outcome


class _Pickler(pickle.Pickler):
    """The parent has the same definitions and causes, so it is only told which."""

    def __init__(self, file: io.BytesIO, known: set[Definition]) -> None:
        super().__init__(file)
        self._known = known

    def persistent_id(self, value: object) -> tuple[str, object] | None:
        if isinstance(value, Definition):
            return "definition", id(value.value) if value in self._known else None
        if isinstance(value, Cause):
            return "cause", value.name
        if isinstance(value, CodeType):  # these compare by their contents
            return "code", marshal.dumps(value)
        return None


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, definitions: dict[int, Definition]) -> None:
        super().__init__(file)
        self._loaders: dict[str, Callable[[Any], object]] = {
            "definition": definitions.get,
            "cause": causes().get,
            "code": marshal.loads,
        }

    def persistent_load(self, reference: tuple[str, object]) -> object:
        kind, key = reference
        return self._loaders[kind](key)
