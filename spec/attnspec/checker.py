"""Check a subject in this process: run every clause that applies and fill the result record."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import ModuleType

import numpy as np

from attnspec.account.inventory import Inventory
from attnspec.loader import LoadError, Program, cite, find, opened
from attnspec.loader.errors import NothingToLoad, Unparsable
from attnspec.loader.frameworks import is_graph
from attnspec.parts.required import Requirement, Sighting
from attnspec.result import Component, Options, Presence, Result, ShapeTable
from attnspec.rules import catalogue
from attnspec.subject import TORCH_KINDS, Subject, joined
from attnspec.verify.findings import findings
from attnspec.verify.judge import Judgement, judge_all
from attnspec.verify.readings import Reading, best_readings

OnProgress = Callable[[Result], None] | None
Readings = Callable[[Inventory, Options, Callable[[], None]], Iterator[Reading]]

ADAPTERS = Path(__file__).parent / "adapters"
SHIPPED = {
    "attnref": sorted((ADAPTERS / "reference").glob("*.py")),
    "torch.nn:Transformer": [ADAPTERS / "torch_transformer.py"],
}


def warm() -> None:
    """Import what a check of torch code needs, so that forked workers share it."""
    import_module("attnspec.account.binder")
    import_module("attnspec.adapter")
    for clause in catalogue().values():
        if clause.kind in TORCH_KINDS and not clause.needs_pytest:
            import_module(clause.module)


@contextmanager
def quietly() -> Iterator[None]:
    """Wrong guesses and probes with NaN would fill the screen with warnings."""
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        yield


@contextmanager
def inventory_of(target: str) -> Iterator[Inventory]:
    """Load a target. Raises loader.LoadError."""
    with ExitStack() as stack, quietly():
        if target not in SHIPPED and is_graph(find(target)[0]):
            yield Inventory([_graph_as_adapter(target)])
        else:
            yield Inventory([stack.enter_context(opened(str(path))) for path in SHIPPED.get(target, [target])])


def _graph_as_adapter(target: str) -> Program:
    path, name, _ = find(target)
    if name:
        raise LoadError(f"an ONNX file is checked whole, so leave out `:{name}`.")
    adapter = ModuleType("adapter")
    vars(adapter).update(model=import_module("attnspec.exported.offers").offer_of(Path(path)))
    return Program([adapter], [adapter])


def home_of(subject: object) -> ModuleType:
    """The module that defines a class or a function, or an instance's class."""
    return sys.modules.get(subject.__module__) or ModuleType(subject.__module__)


def inventory_around(subject: object) -> Inventory:
    """Of a class, a function or an instance that is loaded already."""
    home = home_of(subject)
    return Inventory([Program([home], [home])], instance=subject)


@contextmanager
def subject_of(target: str, options: Options) -> Iterator[Subject]:
    with inventory_of(target) as inventory:
        subject = joined(reading.subject for reading in best_readings(inventory.offers(), options))
        yield joined([subject, _requirements(options, subject.components, _sightings(subject))])


def readings_in_turn(inventory: Inventory, options: Options, before_each: Callable[[], None]) -> Iterator[Reading]:
    return best_readings(inventory.offers(before_each), options)


def check_target(
    target: str, options: Options, on_progress: OnProgress = None, readings: Readings = readings_in_turn
) -> Result:
    """`on_progress` gets what there is so far after each component, for a run that may be stopped."""
    with inventory_of(target) as inventory:
        return check_inventory(target, inventory, options, on_progress, readings)


def check_or_explain(target: str, options: Options, on_progress: OnProgress = None, **how: Readings) -> Result:
    """As `check_target`, with a result too for a target that does not parse or holds nothing."""
    try:
        return check_target(target, options, on_progress, **how)
    except Unparsable as error:
        return replace(Result.unchecked(target, options, str(error)), obstacle="unparsable")
    except NothingToLoad as error:
        verdict = Verdict(target, options)
        verdict.judge_requirements()
        return replace(verdict.result(), reason=str(error), obstacle="empty")


def check_inventory(
    target: str,
    inventory: Inventory,
    options: Options,
    on_progress: OnProgress = None,
    readings: Readings = readings_in_turn,
) -> Result:
    verdict = Verdict(target, options)

    def report_progress() -> None:
        if on_progress:
            on_progress(replace(verdict.result(), reason=inventory.unreached()))

    offers = []
    for reading in readings(inventory, options, report_progress):
        verdict.add(reading.subject, reading.judgements)
        offers.append(reading.offer)
    for loss in inventory.own_losses(offers):
        verdict.add(loss, judge_all(loss, options.select))
    verdict.judge_requirements()
    result = verdict.result()
    result.notes += inventory.notes()
    if result.verdict != "pass":
        result.obstacle = inventory.obstacle() or (None if result.components else "empty")
    result.not_run, result.not_covered = inventory.not_run(), inventory.not_covered()
    if advice := inventory.advice_to_export():
        if not result.clauses:
            return Result.unchecked(target, options, f"It is not torch code. {advice}")
        if not inventory.program.name:  # a helper in NumPy was checked, and the model was not
            result.components = [component for component in result.components if component.checked]
            result.reason = f"Its model is not torch code. {advice}"
    return result


def check_subject(target: str, subject: Subject, options: Options) -> Result:
    verdict = Verdict(target, options)
    verdict.add(subject, judge_all(subject, options.select))
    return verdict.result()


class Verdict:
    """The judgements on a target's components, which come in one by one."""

    def __init__(self, target: str, options: Options) -> None:
        self.target, self.options = target, options
        self.judgements = {id_: Judgement(clause) for id_, clause in catalogue().items()}
        self.seen = Subject()  # without its parts, which hold their tapes
        self.kinds: set[str] = set()
        self.sightings: list[Sighting] = []
        self.required: dict[str, Presence] = dict.fromkeys(options.require, "not checked")

    def add(self, subject: Subject, judgements: list[Judgement]) -> None:
        for judgement in judgements:
            self.judgements[judgement.clause.id].add(judgement)
        self.kinds |= {kind for kind, _ in subject.parts}
        self.sightings += _sightings(subject)
        self.seen = joined([self.seen, replace(subject, parts=[], flagged=[], shapes=cited(subject.shapes))])

    def judge_requirements(self) -> None:
        """Once all the components are in. What is required holds whichever clauses are selected."""
        subject = _requirements(self.options, self.seen.components, self.sightings)
        self.required = {part.kind: part.presence for _, part in subject.parts if isinstance(part, Requirement)}
        self.add(subject, judge_all(subject, ()))

    def result(self) -> Result:
        seen, judgements = self.seen, self.judgements.values()
        stopped = [Component(p.place.component, "unknown", False, why) for j in judgements for p, why in j.unchecked]
        result = Result(self.target, self.options.strict, _merged(seen.components + stopped), findings(judgements))
        result.clauses = {judgement.clause.id: judgement.status for judgement in judgements if judgement.applied}
        result.shapes = list({table.component: table for table in reversed(seen.shapes)}.values())[::-1]
        result.notes = list(dict.fromkeys([*seen.notes, *(note for j in judgements for note in j.notes)]))
        result.pictures = list({picture.title: picture for picture in reversed(seen.pictures)}.values())[::-1]
        result.required = self.required
        self._say_what_type_ran(result)
        return result

    def _say_what_type_ran(self, result: Result) -> None:
        options = self.options
        if (options.dtype or options.device != "cpu") and "run" in self.kinds:
            asked = f"{options.dtype or 'float32'} on {options.device}"
            if "passed" in (status for id_, status in result.clauses.items() if id_.startswith("kernel.")):
                result.notes.append(f"The kernel clauses ran in {asked}; the others in float32 on the CPU.")
            elif "kernel" not in self.kinds:
                result.reason = f"It has no plain attention to run in {asked}. Offer a kernel: see docs/functions.md."


def _sightings(subject: Subject) -> list[Sighting]:
    return [part for part in subject.of("sighting") if isinstance(part, Sighting)]


def _requirements(options: Options, components: list[Component], sightings: list[Sighting]) -> Subject:
    unseen = [component.name for component in _merged(components) if component.kind == "unknown"]
    asked = [Requirement(kind, options.by_hand, sightings, unseen) for kind in options.require]
    loans = (loan for requirement in asked if requirement.presence == "present" for loan in requirement.loans)
    notes = [f"{loan.place.cited} uses `{loan.lender}`, beside code that is written by hand." for loan in loans]
    return Subject(parts=[("requirement", requirement) for requirement in asked], notes=notes)


def cited(tables: list[ShapeTable]) -> list[ShapeTable]:
    """Each class's first table, with its lines as a report gives them."""
    firsts = {table.component: table for table in reversed(tables)}
    for table in firsts.values():
        for number, stage in enumerate(table.stages):
            if stage.file and stage.line:
                file, cell, line = cite(stage.file, stage.line)
                table.stages[number] = replace(stage, file=file, cell=cell, line=line)
    return list(firsts.values())[::-1]


def _merged(components: list[Component]) -> list[Component]:
    """One entry for each name, which is checked only if every run of it was."""
    merged: dict[str, Component] = {}
    for component in components:
        first = merged.setdefault(component.name, replace(component))
        first.checked &= component.checked
        first.kind = component.kind if first.kind == "unknown" else first.kind
        first.reason, first.assumed = first.reason or component.reason, first.assumed or component.assumed
    return list(merged.values())
