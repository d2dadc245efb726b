"""Check a subject in this process: run every clause that applies and fill the result record."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import numpy as np

from attnspec.judge import findings, judge
from attnspec.loader import cite, opened
from attnspec.result import Component, Options, Result, ShapeTable
from attnspec.rules import catalogue
from attnspec.subject import TORCH_KINDS, Offer, Subject, joined

ADAPTERS = Path(__file__).parent / "adapters"
SHIPPED = {
    "attnref": sorted((ADAPTERS / "reference").glob("*.py")),
    "torch.nn:Transformer": [ADAPTERS / "torch_transformer.py"],
}


def warm() -> None:
    """Import what a check of torch code needs, so that forked workers share it."""
    import_module("attnspec.bind.program")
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
def offers_of(target: str) -> Iterator[list[Offer]]:
    """Load a target. An adapter file gives its offers; anything else is bound. Raises loader.LoadError."""
    with ExitStack() as stack, quietly():
        programs = [stack.enter_context(opened(str(path))) for path in SHIPPED.get(target, [target])]
        values = [value for program in programs for entry in program.entries for value in vars(entry).values()]
        offers = [value for value in values if isinstance(value, Offer)]
        if not offers:
            from attnspec.bind.program import Binder  # it needs torch, which an adapter of plain functions does not

            offers = list(Binder(programs[0]).bind_all().offers())
        yield offers


@contextmanager
def subject_of(target: str, options: Options) -> Iterator[Subject]:
    with offers_of(target) as offers:
        yield joined(offer.subject(options) for offer in offers)


def check_target(target: str, options: Options, on_progress: Callable[[Result], None] | None = None) -> Result:
    with subject_of(target, options) as subject:
        return check_subject(target, subject, options)


def check_subject(target: str, subject: Subject, options: Options) -> Result:
    judgements = [
        judge(clause, getattr(import_module(clause.module), clause.test), parts)
        for clause in catalogue().values()
        if clause.selected(options.select) and not clause.needs_pytest and (parts := subject.of(str(clause.kind)))
    ]
    stopped = [Component(p.place.component, "unknown", False, why) for j in judgements for p, why in j.unchecked]
    result = Result(target, options.strict, _merged(subject.components + stopped), findings(judgements))
    result.clauses = {judgement.clause.id: judgement.status for judgement in judgements if judgement.applied}
    result.shapes, result.notes = cited(subject.shapes), list(dict.fromkeys(subject.notes))
    result.pictures = list({picture.title: picture for picture in reversed(subject.pictures)}.values())[::-1]
    if (options.dtype or options.device != "cpu") and subject.of("run"):
        asked = f"{options.dtype or 'float32'} on {options.device}"
        if "passed" in (status for id_, status in result.clauses.items() if id_.startswith("kernel.")):
            result.notes.append(f"The kernel clauses ran in {asked}; the others in float32 on the CPU.")
        elif not subject.of("kernel"):
            result.reason = f"It has no plain attention to run in {asked}. Offer a kernel: see docs/porting.md."
    return result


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
