"""A constructor call with blanks. Each argument is a slot, with a short list of expressions to try in it."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import combinations, product

REQUIRED = inspect.Parameter.empty
Picks = Mapping["Slot", "Option"]  # the slots that take another option than their first


class Evidence(StrEnum):
    """Why a value is more than a guess."""

    NAME = "a plain name"
    DEFAULT = "the code's own default"
    PROJECT = "the project's own call"


@dataclass(eq=False)
class Slot:
    """One argument, with the expressions to try for it.

    Its `meaning` is a result of `names.meaning`, or one of these:

        "flag"          True or False
        "part"          a module that we build
        "project part"  a module that is built as the project builds it
        "config"        an object or a dict of settings
        "kind"          one of a few strings, or a member of an enum
        "spread"        a dict that the code passes on with `**`
        "shape"         a tuple of the input's sizes
        "colours"       the number of an image's channels
        "optional"      a size that is None by default, and that the code may need all the same
        "none"          any other value that is None by default
        "unknown"       nothing shows what it takes
    """

    name: str
    options: list["Option"]  # the likeliest first
    meaning: str | None = None
    evidence: Evidence | None = None  # for the first option
    sure: bool = True  # it is known what kind of value it takes
    positional: bool = False
    shrunk: bool = False  # the first option is a small size, and the second is the code's own
    other_value: str | None = None  # another value worth checking: a flag's opposite, fewer heads, a narrow window
    usual: int | None = None  # for a size, the code's own

    def text(self, picks: Picks) -> str | None:
        option = picks.get(self, self.options[0])
        return option.text(picks) if isinstance(option, Template) else option

    def others(self, picks: Picks) -> list["Option"]:
        return [option for option in self.options if option != picks.get(self, self.options[0])]


@dataclass(eq=False)
class Template:
    """A call whose arguments are slots."""

    callee: str
    slots: list[Slot]
    given: list[str] = field(default_factory=list)  # the arguments that the user typed
    form: str = "{}"  # the expression around the call

    def text(self, picks: Picks) -> str:
        arguments = list(self.given)
        for slot in self.slots:
            if (value := slot.text(picks)) is not None:
                arguments.append(value if slot.positional else f"{slot.name}={value}")
        return self.form.format(f"{self.callee}({', '.join(arguments)})")

    def all_slots(self) -> list[Slot]:
        """Its own slots, and those of the calls that are its arguments' first options."""
        found = []
        for slot in self.slots:
            found += [slot, *(slot.options[0].all_slots() if isinstance(slot.options[0], Template) else ())]
        return list(dict.fromkeys(found))


@dataclass(eq=False)
class Phrase(Template):
    """An expression of any shape, such as a list or a sum. Its `form` has a `{}` for each slot."""

    def text(self, picks: Picks) -> str:
        return self.form.format(*(slot.text(picks) for slot in self.slots))


Option = str | Template | None  # None leaves the argument out


def combined_picks(slots: list[Slot], most: int) -> Iterator[Picks]:
    """All ways to change one slot, then two, and so on up to `most`."""
    changeable = sorted((slot for slot in slots if len(slot.options) > 1), key=lambda slot: slot.sure)
    for count in range(1, most + 1):
        for changed in combinations(changeable, count):
            for options in product(*(slot.options[1:] for slot in changed)):
                yield dict(zip(changed, options, strict=True))


def parameters(function: object) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return []


def is_named(parameter: inspect.Parameter) -> bool:
    return parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)


def annotation(parameter: inspect.Parameter) -> str:
    hint = parameter.annotation
    if hint is parameter.empty:
        return ""
    return hint.__name__ if isinstance(hint, type) else str(hint)
