"""A call with open choices: each argument has a short list of expressions, the likeliest first."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import combinations, product

REQUIRED = inspect.Parameter.empty
Choice = Mapping["Slot", "Option"]


@dataclass(eq=False)
class Slot:
    name: str
    options: list["Option"]
    role: str | None = None
    sure: bool = True  # the first option is no mere guess
    positional: bool = False
    own: bool = False  # the second option is the value that the code has for it
    turned: str | None = None  # for a flag, its other value
    usual: int | None = None  # for a size, the code's own

    def text(self, choice: Choice) -> str | None:
        option = choice.get(self, self.options[0])
        return option.text(choice) if isinstance(option, Template) else option


@dataclass(eq=False)
class Template:
    callee: str
    slots: list[Slot]
    given: list[str] = field(default_factory=list)  # positional arguments that are settled
    form: str = "{}"

    def text(self, choice: Choice) -> str:
        arguments = list(self.given)
        for slot in self.slots:
            if (value := slot.text(choice)) is not None:
                arguments.append(value if slot.positional else f"{slot.name}={value}")
        return self.form.format(f"{self.callee}({', '.join(arguments)})")

    def all_slots(self) -> list[Slot]:
        """Its own, and those of the calls that are its arguments' first options."""
        found = []
        for slot in self.slots:
            found += [slot, *(slot.options[0].all_slots() if isinstance(slot.options[0], Template) else ())]
        return list(dict.fromkeys(found))

    def choices(self, most: int) -> Iterator[Choice]:
        """The first options; then those that differ from them in one place, in two, and so on."""
        open_ = [slot for slot in self.all_slots() if len(slot.options) > 1]
        open_.sort(key=lambda slot: slot.sure)
        for count in range(min(most, len(open_)) + 1):
            for slots in combinations(open_, count):
                for options in product(*(slot.options[1:] for slot in slots)):
                    yield dict(zip(slots, options, strict=True))


@dataclass(eq=False)
class Phrase(Template):
    """Any other expression. Its `form` has a field for each slot."""

    def text(self, choice: Choice) -> str:
        return self.form.format(*(slot.text(choice) for slot in self.slots))


Option = str | Template | None  # None leaves the argument out


def parameters(function: object) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return []


def is_named(parameter: inspect.Parameter) -> bool:
    return parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)


def annotation(parameter: inspect.Parameter) -> str:
    hint = parameter.annotation
    return "" if hint is parameter.empty else hint.__name__ if isinstance(hint, type) else str(hint)
