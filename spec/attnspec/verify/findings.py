"""Turn diagnoses into findings, one for each mistake."""

import linecache
from collections.abc import Iterable

from attnspec.causes.cause import ANY_FAULT, Diagnosis
from attnspec.causes.general import unexplained
from attnspec.loader import cite
from attnspec.parts.graphs import NodePlace
from attnspec.result import Finding
from attnspec.rules import Clause
from attnspec.verify import waivers
from attnspec.verify.judge import Judgement

_LEVELS = ("fault", "hazard", "variant")
_INDEPENDENT_TOPICS = ("gateway", "config")  # their rules do not follow from each other, so each is reported


def standing(judgements: Iterable[Judgement]) -> list[tuple[Clause, Diagnosis]]:
    """The diagnoses that no other fault explains."""
    pairs = [(judgement.clause, diagnosis) for judgement in judgements for diagnosis in judgement.diagnoses]
    faults = [d for _, d in pairs if d.level == "fault" and d.sign.unless != ANY_FAULT]
    return [(clause, found) for clause, found in pairs if not any(_explains(fault, found) for fault in faults)]


def findings(judgements: Iterable[Judgement]) -> list[Finding]:
    unique: dict[object, Finding] = {}
    for clause, diagnosis in standing(judgements):
        found = _finding(clause, diagnosis)
        unique.setdefault(_identity(clause, found), found)
    kept = _without_vaguer_twins(list(unique.values()))
    return sorted(kept, key=lambda f: (_LEVELS.index(f.level), f.file or "", f.cell or 0, f.line or 0))


def _explains(fault: Diagnosis, other: Diagnosis) -> bool:
    if other.sign.unless == ANY_FAULT:
        return True
    if other.cause.name in fault.sign.unless:  # or each would hide the other
        return False
    return fault.cause.name in other.sign.unless or other.cause.name in fault.cause.explains


def _identity(clause: Clause, found: Finding) -> object:
    """A fault is one mistake on one line. A variant or a hazard is said once for a component."""
    where = (found.file, found.cell, found.line) if found.level == "fault" and found.line else found.component
    is_about_its_rule = clause.topic in _INDEPENDENT_TOPICS and clause.statement in found.message
    return found.cause, where, clause.id if is_about_its_rule else None


def _without_vaguer_twins(found: list[Finding]) -> list[Finding]:
    """Leave out `unexplained` on a line that has a fault with a name."""
    named = {(f.file, f.cell, f.line) for f in found if f.line and f.level == "fault" and f.cause != unexplained.name}
    return [f for f in found if f.cause != unexplained.name or (f.file, f.cell, f.line) not in named]


def _finding(clause: Clause, diagnosis: Diagnosis) -> Finding:
    cause, place = diagnosis.cause, diagnosis.sign.place
    found = Finding(
        diagnosis.level, cause.name, clause.id, place.component, None, None, _message(diagnosis), cause.help
    )
    found.picture, found.witness = diagnosis.sign.picture, diagnosis.witness
    if isinstance(place, NodePlace):
        _cite_node(found, place, diagnosis)
    elif place.file and place.line:
        found.file, found.cell, found.line = cite(place.file, place.line)
        found.traced = place.file, place.line, place.span
        line = linecache.getline(place.file, place.line)
        found.source = line.strip() or None
        found.waived = waivers.reason_on(line, cause.name) if cause.waivable_in_code else None
        if found.waived is None and cause.waivable_in_code:
            found.help += waivers.advice_on(line, cause.name) or _published(diagnosis)
    return found


def _cite_node(found: Finding, place: NodePlace, diagnosis: Diagnosis) -> None:
    cause, found.node = diagnosis.cause, place.node
    found.file, found.line, found.source = place.located
    found.waived = waivers.reason_on(found.source or "", cause.name) if cause.waivable_in_code else None
    if found.waived is None and _published(diagnosis):
        found.help += f" If you mean it, as in {cause.published}, waive it under [tool.attnspec]."


def _message(diagnosis: Diagnosis) -> str:
    sign, witness = diagnosis.sign, diagnosis.witness
    at_node = f", at {sign.place.cited}," if isinstance(sign.place, NodePlace) else ""
    sentences = [f"{sign.place.component}{at_node} {sign.says}"]
    if diagnosis.flag:
        sentences.insert(0, f"With {diagnosis.flag},")
    if diagnosis.meant:
        sentences.append(f"That is taken to be meant, since {diagnosis.meant}.")
    elif witness and sign.experiment and witness.moved is not None:
        sentences.append(witness.experiment)
    return " ".join(sentences)


def _published(diagnosis: Diagnosis) -> str:
    cause = diagnosis.cause
    if not cause.published or diagnosis.level != "fault" or diagnosis.sign.is_never_meant:
        return ""
    return f" If you mean it, as in {cause.published}, add `{waivers.comment_for(cause.name)}` to this line."
