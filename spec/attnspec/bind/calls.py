"""The ways in which a built component might be called: which parameter gets which sequence, in which layout."""

import inspect
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import permutations

from torch import nn

from attnspec.bind import names
from attnspec.bind.constructors import REQUIRED, Known, options_for
from attnspec.bind.slots import annotation, is_named, parameters
from attnspec.cases import TOKENS, VECTORS, Sizes

_TOKENS = {1: [("tokens",)], 2: [("source", "tokens"), ("tokens", "memory"), ("tokens", "tokens")]}
_TOKENS[3] = [("tokens", "source", "memory"), ("source", "tokens", "tokens")]
_VECTORS = {1: [("x",)], 2: [("x", "memory"), ("x", "x")]}
_VECTORS[3] = [("x", "memory", "values"), ("x", "memory", "memory"), ("x", "x", "x")]
_SIDES = {
    **dict.fromkeys(("x", "q", "tokens"), ("query", "target")),
    **dict.fromkeys(("memory", "k"), ("key", "source")),
    **dict.fromkeys(("values", "v"), ("value",)),
    **dict.fromkeys(("source", "encoded", "encoded[0]"), ("source",)),
}
LAYOUTS = {
    "batch-first": "{}",
    "time-first": "{}.transpose(0, 1).contiguous()",
    "with its last two axes swapped": "{}.transpose(1, 2).contiguous()",
    "unbatched": "{}[0]",
}


@dataclass(frozen=True)
class Argument:
    method: str
    name: str
    required: bool
    positional: bool


@dataclass(frozen=True)
class Plan:
    """One call, or `encode` and then `decode`. A value of None leaves the argument out."""

    methods: tuple[str, ...]
    values: Mapping[Argument, str | None]
    masks: tuple[Argument, ...]
    layout: str = "batch-first"
    alternatives: Mapping[Argument, list[str]] = field(default_factory=dict)
    around: str = "{}"

    @property
    def inputs(self) -> set[str]:
        """The sequences that it passes."""
        return {
            name
            for value in self.values.values()
            for name in (*VECTORS, *TOKENS)
            if re.match(rf"{name}\b", value or "")
        }

    @property
    def needs_memory(self) -> bool:
        passed = (argument for argument, value in self.values.items() if re.match("memory|source|encoded", value or ""))
        return any(argument.required and names.side(argument.name) == "source" for argument in passed)

    def given(self, argument: Argument, value: str | None) -> "Plan":
        return replace(self, values={**self.values, argument: value})

    def body(self) -> tuple[str, ...]:
        calls = []
        for method in self.methods:
            arguments, by_name = [], False
            for argument, value in self.values.items():
                if argument.method == method:
                    by_name |= value is None or not argument.positional
                    arguments += [f"{argument.name}={value}" if by_name else value] if value else []
            calls.append(f"{method}({', '.join(arguments)})")
        return (*(f"encoded = {call}" for call in calls[:-1]), f"return {self.around.format(calls[-1])}")


@dataclass
class Signature:
    """A method's parameters, sorted by what their names and defaults suggest."""

    method: str
    arguments: list[Argument] = field(default_factory=list)
    sequences: list[Argument] = field(default_factory=list)  # required, or optional with a telling name
    masks: list[Argument] = field(default_factory=list)
    others: dict[Argument, list[str]] = field(default_factory=dict)

    @staticmethod
    def of(method: str, function: object, sizes: Sizes) -> "Signature":
        signature = Signature(method)
        found = parameters(function)
        if found and not any(map(is_named, found)):
            found = [inspect.Parameter("x", inspect.Parameter.POSITIONAL_ONLY)]
        for parameter in filter(is_named, found):
            argument = Argument(
                method, parameter.name, parameter.default is REQUIRED, parameter.kind is not parameter.KEYWORD_ONLY
            )
            signature.arguments.append(argument)
            signature._sort(argument, parameter, sizes)
        return signature

    def _sort(self, argument: Argument, parameter: inspect.Parameter, sizes: Sizes) -> None:
        name, default, hint = argument.name, parameter.default, annotation(parameter)
        role, size = names.argument(name), names.setting(name)
        number = len(self.arguments)
        if isinstance(default, bool) or hint == "bool" or (role == "flag" and "mask" not in name):
            if argument.required or re.search("causal|mask|future", name):
                self.others[argument] = [str(default is True), str(default is not True)]
        elif not argument.required and default is not None:
            if size in ("dropout", "scale", "d_k", "h") and isinstance(default, int | float):
                self.others[argument] = _sized(name, sizes)
        elif role == "mask" and number > 1 and hint != "int":
            self.masks.append(argument)
        elif number > 1 and role in _FILLERS:
            if argument.required:
                self.others[argument] = [_FILLERS[role].format(d=sizes.d_model, seed=number, of=_of(name)), "None"]
        elif (
            number > 1
            and size in _SIZED
            and not names.side(name) in ("value", "key", "query")
            or (number > 3 and size in ("d_k", "d_v", "d_model") and re.search("^d_|dim|size|depth", name))
        ):  # noqa: E713
            if argument.required:
                self.others[argument] = _sized(name, sizes)
        elif argument.required or names.side(name) or number == 1:
            self.sequences.append(argument)
        else:
            self.masks.append(argument)


_SIZED = ("dropout", "scale", "d_k", "h", "device")
_FILLERS = {
    "weight": "torch.randn({d}, {d}, generator=torch.Generator().manual_seed({seed})).div({d} ** 0.5).requires_grad_()",
    "positions": "torch.arange({of}.size(1)).expand({of}.shape[:2])",
    "segments": "torch.zeros({of}.shape[:2], dtype=torch.long)",
    "zero": "0",
    "padding": "0",
    "none": "None",
}


def _of(name: str) -> str:
    return "SOURCE" if names.side(name) == "source" else "MAIN"


def _sized(name: str, sizes: Sizes) -> list[str]:
    options = (option for option in options_for(name, Known()).options if isinstance(option, str))
    return [re.sub(r"\bs\.(\w+)", lambda match: str(getattr(sizes, match[1])), option) for option in options] + ["None"]


def _assignments(arguments: list[Argument], inputs: tuple[str, ...]) -> list[dict[Argument, str]]:
    """Every order, those that agree with the names first. Names as plain as q, k and v are taken at their word."""
    sides = [names.side(argument.name) for argument in arguments]

    def agreement(order: tuple[str, ...]) -> int:
        return sum(side in _SIDES[name] for side, name in zip(sides, order, strict=True))

    orders = sorted(dict.fromkeys(permutations(inputs)), key=agreement, reverse=True)
    plain = sorted(map(str, sides)) == ["key", "query", "value"]
    return [dict(zip(arguments, order, strict=True)) for order in orders[: 1 if plain else None]]


def _candidates(signature: Signature, tokens: bool, per_head: bool) -> Iterator[dict[Argument, str]]:
    for count in range(min(len(signature.sequences), 3), 0, -1):
        heads = [("q", "k", "v")] if count == 3 and per_head else []
        tables = (_TOKENS[count], _VECTORS[count]) if tokens else (heads + _VECTORS[count], _TOKENS[count][:1])
        for inputs in (*tables[0], *tables[1]):
            optional = not signature.sequences[count - 1].required
            if not (
                optional
                and len(set(inputs)) == 1 < count
                and ("tokens" in inputs or names.side(signature.sequences[count - 1].name) not in ("key", "value"))
            ):
                yield from _assignments(signature.sequences[:count], inputs)


def _plan(signatures: list[Signature], chosen: dict[Argument, str], layout: str) -> Plan:
    spare = [a for s in signatures for a in s.sequences if a not in chosen and a.required and not names.side(a.name)]
    masks = spare + [argument for signature in signatures for argument in signature.masks]
    others = {argument: options for signature in signatures for argument, options in signature.others.items()}
    main = next((name for name in ("tokens", "x", "q") if name in chosen.values()), "tokens")
    values: dict[Argument, str | None] = {}
    for argument in (argument for signature in signatures for argument in signature.arguments):
        if argument in chosen:
            name = chosen[argument]
            values[argument] = name if name.startswith("encoded") else LAYOUTS[layout].format(name)
        elif argument in others:
            source = "source" if "source" in chosen.values() else main
            values[argument] = others[argument][0].replace("MAIN", main).replace("SOURCE", source)
        else:
            values[argument] = "None" if argument.required else None
    return Plan(tuple(signature.method for signature in signatures), values, tuple(masks), layout, others)


def entry_points(built: object, sizes: Sizes) -> list[Signature]:
    """`forward`, or else `encode` and `decode`."""
    if not isinstance(built, nn.Module):
        method = "module" if callable(built) else "module.forward"
        return [Signature.of(method, built if callable(built) else getattr(built, "forward", None), sizes)]
    if type(built).forward is not nn.Module.forward:
        return [Signature.of("module", built.forward, sizes)]
    if type(built).__call__ is not nn.Module.__call__:
        return [Signature.of("module", built.__call__, sizes)]
    for pair in (("encode", "decode"), ("encoder", "decoder")):
        halves = [getattr(built, name, None) for name in pair]
        if all(map(callable, halves)):
            return [
                Signature.of(f"module.{name}", getattr(half, "forward", half), sizes)
                for name, half in zip(pair, halves, strict=True)
            ]
    return []


def plans(built: object, sizes: Sizes, layout: str) -> Iterator[Plan]:
    signatures = entry_points(built, sizes)
    tokens = isinstance(built, nn.Module) and any(
        isinstance(module, nn.Embedding) or "embed" in type(module).__name__.lower() for module in built.modules()
    )
    if len(signatures) == 1:
        weights = isinstance(built, nn.Module) and any(p.dim() > 1 for p in built.parameters())
        for chosen in _candidates(signatures[0], tokens, not weights and layout != "unbatched"):
            yield _plan(signatures, chosen, layout)
    elif signatures and signatures[0].sequences:
        encode, decode = signatures
        source, target = ("source", "tokens") if tokens else ("memory", "x")
        for inputs in ((target, "encoded", source), (target, "encoded"), (target, "encoded[0]")):
            if len(decode.sequences) >= len(inputs):
                for chosen in _assignments(decode.sequences[: len(inputs)], inputs):
                    yield _plan(signatures, {encode.sequences[0]: source, **chosen}, layout)
