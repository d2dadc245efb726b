"""Name the causes of a broken clause."""

from dataclasses import replace
from functools import cache

from attnspec.causes import causes
from attnspec.causes.cause import ANY_FAULT, FITTERS, Cause, Diagnosis, Fitter, Recogniser, Sign
from attnspec.causes.general import unexplained
from attnspec.rules import Clause
from attnspec.subject import Part


@cache
def recognisers(clause: str) -> list[Recogniser]:
    """A clause's recognisers, in the order in which they are tried.

    Those of `unexplained` come last, unless they ask to go before others.
    """
    all_causes = [cause for cause in causes().values() if cause is not unexplained] + [unexplained]
    declared = [recogniser for cause in all_causes for recogniser in cause.recognisers if clause in recogniser.clauses]
    ordered = [recogniser for recogniser in declared if not recogniser.before]
    for recogniser in (recogniser for recogniser in declared if recogniser.before):
        ahead_of = [at for at, other in enumerate(ordered) if other.cause.name in recogniser.before]
        ordered.insert(min(ahead_of, default=len(ordered)), recogniser)
    return ordered


def _fitter(clause: str) -> Fitter | None:
    causes()  # imports the modules that declare them
    return FITTERS.get(clause)


def causes_of(clause: str) -> list[Cause]:
    """The causes that this clause can name, other than `unexplained`."""
    fitter = _fitter(clause)
    formulas = fitter.formulas if fitter else ()
    fitted = [cause for cause in causes().values() if any(formula in formulas for formula, _ in cause.deviations)]
    recognised = [recogniser.cause for recogniser in recognisers(clause) if recogniser.cause is not unexplained]
    return list(dict.fromkeys(fitted + recognised))


def diagnose(clause: Clause, part: Part, measured: str) -> list[Diagnosis]:
    """The causes for a part that broke this clause. `measured` is the text of the assertion that failed."""
    if (fitter := _fitter(clause.id)) and (fitted := fitter.fit(part)):
        return fitted
    found: list[Diagnosis] = []
    for recogniser in recognisers(clause.id):
        seen = recogniser.recognise(part) or ()
        signs = [seen] if isinstance(seen, Sign) else list(seen)
        if recogniser.cause is unexplained and measured:
            signs = [replace(sign, says=f"{sign.says} {measured}") for sign in signs]
        found += [Diagnosis(recogniser.cause, sign) for sign in signs]
        if signs and not recogniser.alongside:
            break
    return found or [Diagnosis(unexplained, _broken_rule_sign(clause, part, measured))]


def _broken_rule_sign(clause: Clause, part: Part, measured: str) -> Sign:
    says = f"breaks this rule: {clause.statement} {measured}".strip()
    return Sign(part.place, says, unless=ANY_FAULT if clause.overall else ())
