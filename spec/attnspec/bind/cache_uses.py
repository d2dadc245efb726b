"""The ways in which a model's cache may be meant to be called. Names give the first guesses, and running decides."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice, product
from typing import Literal

from torch import nn

from attnspec.bind import names
from attnspec.bind.calls import Plan
from attnspec.bind.catalogue import Catalogue, Definition
from attnspec.bind.method_arguments import argument_lists
from attnspec.bind.signatures import Argument
from attnspec.observe.decoders import STEP_INPUTS
from attnspec.paper.cases import INPUTS

# What a parameter takes: the cache, a flag that turns it on, the first new token's position, or all their positions.
Role = Literal["cache", "switch", "start", "positions"]

_START = r"start|offset|^(step|pos|t0?|cur\w*_pos|time_?step|n_past)$|(past|cache)\w*_(len|length|pos|index|idx)$"
_POSITIONS = r"cache_position|input_pos"
_NOT_FOR_A_CACHE = r"label|target|embed|^(return|need|output)_(?!.*(cache|kv|state|past))|verbose|train|causal|debug"
_EARLIER_SEGMENTS = r"mem|history|prev|state"
_MOST_FORMS = 9
_ROLES_TO_GUESS: tuple[Role, ...] = ("cache", "switch", "start")
_POSITIONS_PER_SAMPLE = "positions.expand(len(SEQUENCE), -1)"
_FORMS_BY_ROLE: dict[Role, list[str]] = {
    "switch": ["True", "start > 0", "start == 0"],
    "start": ["start", "positions", "start or None"],
    "positions": ["positions", _POSITIONS_PER_SAMPLE, "start"],
}


@dataclass
class Controls:
    """The parameters that may control a cache: those to which the bound call gives nothing, or only a constant."""

    plan: Plan
    roles: dict[Argument, Role] = field(default_factory=dict)  # for the parameters whose names tell their role
    unknown: list[Argument] = field(default_factory=list)

    def __post_init__(self) -> None:
        for argument, value in self.plan.values.items():
            is_constant = value in (None, "None", "False", "True", "0") or "arange" in str(value)
            if not is_constant:
                continue
            if role := _role(argument):
                self.roles[argument] = role
            elif _may_be_a_control(argument):
                self.unknown.append(argument)

    def having(self, role: Role) -> list[Argument]:
        return [argument for argument, its_role in self.roles.items() if its_role == role]

    def _is_a_flag(self, argument: Argument) -> bool:
        return argument.flag is not None or self.plan.values[argument] in ("False", "True")

    def readings(self) -> Iterator[dict[Argument, Role]]:
        """Ways to assign the roles: by the names alone, then with a guess for one unknown parameter, then for two."""
        yield self.roles
        free = [role for role in _ROLES_TO_GUESS if role == "switch" or not self.having(role)]
        guesses = [(a, role) for a in self.unknown for role in free if (role == "switch") == self._is_a_flag(a)]
        yield from (self.roles | {argument: role} for argument, role in guesses)
        for (one, first), (other, second) in product(guesses, repeat=2):
            if one is not other and first < second:
                yield self.roles | {one: first, other: second}


def _role(argument: Argument) -> Role | None:
    name = names.words(argument.name)
    if argument.flag is not None or names.meaning_in_call(name) == "flag":
        return "switch" if names.is_about_a_cache(name) else None
    if re.search(_POSITIONS, name):
        return "positions"
    if re.search(_START, name):
        return "start"
    if names.meaning_in_call(name) == "positions":
        return "positions"
    return "cache" if names.is_about_a_cache(name) and names.meaning_in_call(name) != "mask" else None


def _may_be_a_control(argument: Argument) -> bool:
    name = names.words(argument.name)
    is_known = names.meaning_in_call(name) in ("mask", "segments", "padding") or names.side(name) or name == "y"
    return not is_known and not argument.within and not re.search(_NOT_FOR_A_CACHE, name)


@dataclass(frozen=True)
class StepCall:
    """One guess at the call that makes one step of decoding."""

    text: str
    is_complete: bool  # it leaves out nothing that the code may need, so a wrong result may be called a fault
    takes_chunks: bool = True  # a step after the prompt may hold several new tokens


def step_calls(controls: Controls, roles: dict[Argument, Role]) -> Iterator[StepCall]:
    """The guesses at a step's call, with each form of the positions and the switches.

    Last come those that leave something out or turn it off.
    """
    plan, caches = controls.plan, [argument for argument, role in roles.items() if role == "cache"]
    held = {argument: f"cache[{number}]" if len(caches) > 1 else "cache" for number, argument in enumerate(caches)}
    others = {argument: _forms(argument, role) for argument, role in roles.items() if role != "cache"}
    forms = islice(product(*others.values()), _MOST_FORMS)
    given = [plan.pinned(held | dict(zip(others, values, strict=True))) for values in forms]
    # Which of two caches goes where is a guess, and a memory of earlier segments need not equal a whole pass.
    is_a_memory = any(re.search(_EARLIER_SEGMENTS, argument.name) for argument in caches)
    is_complete = roles == controls.roles and len(caches) < 2 and not is_a_memory
    yield from (StepCall(call_text(each), is_complete) for each in given)

    for each in given[:3]:
        yield from (StepCall(text, is_complete=False, takes_chunks=False) for text in _other_conventions(each, roles))


def _other_conventions(plan: Plan, roles: dict[Argument, Role]) -> Iterator[str]:
    """What a caller may be meant to do in a step: pass no mask, no causal flag, no positions, or all tokens so far."""
    usual = call_text(plan)
    masks = [a for a in plan.masks if a not in roles and plan.values[a] not in (None, "None")]
    flags = [a for a, value in plan.values.items() if names.says_causal(a.name) and (a.flag or value == "True")]
    if masks or flags:
        unmasked = call_text(plan.pinned(dict.fromkeys(masks, "None") | dict.fromkeys(flags, "False")))
        yield f"{unmasked} if start else {usual}"
        yield unmasked
    if optional := [argument for argument, role in roles.items() if role == "positions" and not argument.required]:
        yield call_text(plan.pinned(dict.fromkeys(optional, "None")))
    if "tokens" in plan.inputs:
        yield re.sub(_variable("tokens"), "so_far", usual)


def _variable(name: str) -> str:
    """A pattern for the name as a variable, and not as an attribute or a keyword."""
    return rf"(?<![\w.]){name}\b(?!=)"


def function_text(body: str) -> str:
    """A lambda that asks for the inputs which its body names."""
    asked = [name for name in (*STEP_INPUTS, *INPUTS) if re.search(_variable(name), body)]
    return f"lambda {', '.join(['module', *asked])}: {body}"


def _forms(argument: Argument, role: Role) -> list[str]:
    if role == "positions" and argument.name.endswith("ids"):
        return [_POSITIONS_PER_SAMPLE, "positions"]
    return _FORMS_BY_ROLE[role]


def call_text(plan: Plan) -> str:
    """The plan's calls as one expression."""
    *earlier, last = plan.body()
    text = last.removeprefix("return ").replace("SEQUENCE", "tokens" if "tokens" in plan.inputs else "x")
    for line in earlier:
        text = re.sub(_variable("encoded"), line.removeprefix("encoded = "), text)
    return text


def empty_caches(module: object, catalogue: Catalogue, count: int) -> list[str]:
    """Expressions for an empty cache, for `count` parameters that take a cache."""
    if count > 1:
        return [f"[None] * {count}"]
    inside = module.named_modules() if isinstance(module, nn.Module) else []
    path, stack = next((each for each in inside if isinstance(each[1], nn.ModuleList)), ("", range(2)))
    layers = f"module.{path}" if all(map(str.isidentifier, path.split("."))) else f"range({len(stack)})"
    classes = filter(_may_be_a_cache, catalogue.definitions.values())
    own = [f"{each.text}({given})" for each in classes for given in argument_lists(each.value, module)]
    single = ["None", *own, "{}", "[]"]
    return [*single, *(f"[{one} for _ in {layers}]" for one in single)]


def _may_be_a_cache(definition: Definition) -> bool:
    is_named_so = re.search(r"cache|(^|_)kv|inference", names.words(definition.name))
    return bool(definition.is_class and is_named_so) and not any(part.has_attention for part in definition.reach)
