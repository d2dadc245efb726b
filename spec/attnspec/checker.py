"""Check a subject in this process: run every clause that applies and fill the result record."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path

from attnspec.judge import findings, judge
from attnspec.loader import opened
from attnspec.result import Component, Options, Result
from attnspec.rules import catalogue
from attnspec.subject import Offer, Subject, joined

ADAPTERS = Path(__file__).parent / "adapters"
SHIPPED = {
    "attnref": sorted((ADAPTERS / "reference").glob("*.py")),
    "torch.nn:Transformer": [ADAPTERS / "torch_transformer.py"],
}


@contextmanager
def subject_of(target: str, options: Options) -> Iterator[Subject]:
    """Load a target. An adapter file gives its offers; anything else is bound."""
    with ExitStack() as stack:
        programs = [stack.enter_context(opened(str(path))) for path in SHIPPED.get(target, [target])]
        values = [value for program in programs for entry in program.entries for value in vars(entry).values()]
        offers = [value for value in values if isinstance(value, Offer)]
        if not offers:
            from attnspec.bind.program import (
                Binder,
            )  # it imports torch, which an adapter of plain functions does without

            offers = list(Binder(programs[0]).bind_all().offers())
        yield joined(offer.subject(options) for offer in offers)


def check_target(target: str, options: Options) -> Result:
    """Raises loader.LoadError if the target cannot be read."""
    with subject_of(target, options) as subject:
        return check_subject(target, subject, options)


def check_subject(target: str, subject: Subject, options: Options) -> Result:
    judgements = [
        judge(clause, getattr(import_module(clause.module), clause.test), parts)
        for clause in catalogue().values()
        if clause.selected(options.select) and not clause.needs_pytest and (parts := subject.of(str(clause.kind)))
    ]
    result = Result(target, options.strict, list(subject.components), findings(judgements))
    result.clauses = {judgement.clause.id: judgement.status for judgement in judgements if judgement.applied}
    for judgement in judgements:
        for part, reason in judgement.unchecked:
            result.components.append(Component(part.place.component, str(judgement.clause.kind), False, reason))
    return result
