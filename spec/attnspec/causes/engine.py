"""Name the causes of a broken clause."""

from dataclasses import dataclass
from functools import cache

from attnspec.causes import causes
from attnspec.causes.cause import ANY_FAULT, Cause, Recogniser, Sign
from attnspec.causes.general import unexplained
from attnspec.rules import Clause
from attnspec.subject import Part


@dataclass(frozen=True)
class Diagnosis:
    cause: Cause
    sign: Sign


@cache
def recognisers(clause: str) -> list[Recogniser]:
    """In the order in which they are tried. Those of `unexplained` come last, unless they ask to go before others."""
    ordered: list[Recogniser] = []
    everyone = [cause for cause in causes().values() if cause is not unexplained] + [unexplained]
    theirs = [recogniser for cause in everyone for recogniser in cause.recognisers if clause in recogniser.clauses]
    for recogniser in sorted(theirs, key=lambda recogniser: bool(recogniser.before)):
        ahead_of = [at for at, other in enumerate(ordered) if other.cause.name in recogniser.before]
        ordered.insert(min(ahead_of, default=len(ordered)), recogniser)
    return ordered


def diagnose(clause: Clause, part: Part, measured: str) -> list[Diagnosis]:
    """`measured` is the text of the assertion that failed."""
    found: list[Diagnosis] = []
    for recogniser in recognisers(clause.id):
        seen = recogniser.recognise(part) or ()
        signs = [seen] if isinstance(seen, Sign) else list(seen)
        found += [Diagnosis(recogniser.cause, sign) for sign in signs]
        if signs and not recogniser.alongside:
            break
    return found or [Diagnosis(unexplained, _broken(clause, part, measured))]


def _broken(clause: Clause, part: Part, measured: str) -> Sign:
    says = f"breaks this rule: {clause.statement} {measured}".strip()
    return Sign(part.place, says, unless=ANY_FAULT if clause.overall else ())
