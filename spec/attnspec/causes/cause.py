"""A cause, and the two ways in which one is recognised.

Where a part can be looked into, a *recogniser* reads its measurements. Where only its outputs are known, a *deviation*
says what the paper's formula becomes with the mistake in it, and a *fitter* finds those that give the same outputs.
"""

import sys
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from attnspec.result import Level, Picture, Witness
from attnspec.subject import Place

if TYPE_CHECKING:
    from attnspec.mending.code import Code, Edit

ANY_FAULT = ("*",)


@dataclass(frozen=True)
class Sign:
    """What a recogniser saw. `says` completes a sentence that begins with the component's name."""

    place: Place
    says: str
    picture: Picture | None = None
    unless: tuple[str, ...] = ()  # faults that would explain this sign away, or ANY_FAULT
    # For a fault. Both are called only once the sign has been seen, so a correct model pays nothing for them.
    experiment: Callable[[], Witness | None] | None = None  # the fault is dropped if this moves nothing
    meant: Callable[[], str | None] | None = None  # for a published departure, the evidence that it is meant
    is_never_meant: bool = False  # no published model has this form of the cause, so it is always a fault


Recognise = Callable[[Any], Sign | Iterable[Sign] | None]
R = TypeVar("R", bound=Recognise)
Mend = Callable[["Code"], Iterable["Edit"]]


@dataclass(frozen=True)
class Recogniser:
    cause: "Cause"
    clauses: tuple[str, ...]
    recognise: Recognise
    before: tuple[str, ...]
    alongside: bool


@dataclass(frozen=True, eq=False)
class Deviation:
    """The oracle with some of its steps replaced. With no cause, it is a choice that the paper leaves open."""

    cause: str | None
    says: str
    steps: dict[str, Any]


@dataclass(frozen=True)
class Family:
    """Deviations that differ by one positive number, which is measured when no listed deviation fits."""

    member: Callable[[float], Deviation]
    low: float
    high: float


@dataclass(eq=False)
class Cause:
    """A mistake, variant or hazard: its words, and the ways in which it is recognised and mended."""

    name: str
    level: Level
    _: KW_ONLY
    summary: str
    help: str
    wrong: str = ""  # for a variant, the variant's code
    right: str = ""
    defect: bool = False  # nobody means it, so it counts even where a flag asks for it
    published: str = ""  # for a departure, the models that do it on purpose; with evidence of that it is a variant
    explains: tuple[str, ...] = ()  # causes that follow from this one, and are not reported beside it
    worsens: tuple[str, ...] = ()  # faults that do more harm once this one is mended, so they must be mended with it
    waivable_in_code: bool = True  # by a comment, which anyone who edits the code can write
    recognisers: list[Recogniser] = field(default_factory=list, repr=False)
    deviations: list[tuple[str, Deviation | Family]] = field(default_factory=list, repr=False)
    mends: list[Mend] = field(default_factory=list, repr=False)

    def __post_init__(self) -> None:
        declaration = sys._getframe(2)  # the caller of __init__
        self.written_at = declaration.f_code.co_filename, declaration.f_lineno

    def recogniser(self, *clauses: str, before: tuple[str, ...] = (), alongside: bool = False) -> Callable[[R], R]:
        """Declare a function that gets a part which broke one of these clauses, and returns its signs of this cause.

        A clause's recognisers are tried in the order in which their causes are written, and the first that sees a sign
        ends the search. `before` names causes to go ahead of. With `alongside`, the search goes on after a sign.
        """

        def declare(recognise: R) -> R:
            self.recognisers.append(Recogniser(self, clauses, recognise, before, alongside))
            return recognise

        return declare

    def mend(self, propose: Mend) -> Mend:
        """Declare a function that gets the code at a fault, and proposes edits, the likeliest to be meant first.

        It runs none of the code and may guess, since an edit is offered only once the edited code has been checked.
        """
        self.mends.append(propose)
        return propose

    def deviation(self, formula: str, says: str, **steps: Any) -> None:
        """Declare which of the oracle's steps this mistake replaces, in the formula that has those steps."""
        self.deviations.append((formula, Deviation(self.name, says, steps)))

    def family(
        self, formula: str, member: Callable[[float], tuple[str, dict[str, Any]]], low: float, high: float
    ) -> None:
        """Declare a deviation for each number from `low` to `high`. `member` gives its words and its steps."""
        self.deviations.append((formula, Family(lambda number: Deviation(self.name, *member(number)), low, high)))


@dataclass(frozen=True)
class Diagnosis:
    """A cause that was recognised, with its sign and the evidence that was gathered for it."""

    cause: Cause
    sign: Sign
    flag: str | None = None  # the flag, if it was seen only with one that is not the default
    witness: Witness | None = None
    meant: str | None = None  # why a departure is taken to be meant

    @property
    def level(self) -> Level:
        return "variant" if self.meant else self.cause.level


Fit = Callable[[Any], list[Diagnosis]]


@dataclass(frozen=True)
class Fitter:
    fit: Fit
    formulas: tuple[str, ...]


FITTERS: dict[str, Fitter] = {}  # by clause


def fitter(*clauses: str, formulas: tuple[str, ...]) -> Callable[[Fit], Fit]:
    """Declare a function that gets a part which broke one of these clauses, and names the deviations that it has.

    They are deviations of these formulas, of whatever cause. If it names none, the clause's recognisers are tried.
    """

    def declare(fit: Fit) -> Fit:
        FITTERS.update(dict.fromkeys(clauses, Fitter(fit, formulas)))
        return fit

    return declare
