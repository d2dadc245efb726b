"""The ways in which a built component might be called: which parameter gets which sequence, in which layout."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import permutations

from torch import nn

from attnspec.bind import names
from attnspec.bind.signatures import Argument, Signature, entry_points
from attnspec.paper.cases import TOKENS, VECTORS, Sizes

_Table = dict[int, list[tuple[str, ...]]]  # by the number of sequences
_TOKENS: _Table = {1: [("tokens",)], 2: [("source", "tokens"), ("tokens", "memory"), ("tokens", "tokens")]}
_TOKENS[3] = [("tokens", "source", "memory"), ("source", "tokens", "tokens")]
_VECTORS: _Table = {1: [("x",)], 2: [("x", "memory"), ("x", "x")]}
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
class Plan:
    """One call, or `encode` and then `decode`. A value of None leaves the argument out."""

    methods: tuple[str, ...]
    values: Mapping[Argument, str | None]
    masks: tuple[Argument, ...]
    layout: str = "batch-first"
    alternatives: Mapping[Argument, list[str | None]] = field(default_factory=dict)
    around: str = "{}"
    spare: tuple[Argument, ...] = ()  # optional, named like sequences and not given one, so they may be masks

    @property
    def inputs(self) -> set[str]:
        """The sequences that it passes."""
        passed = " ".join(value or "" for a, value in self.values.items() if a not in (*self.masks, *self.alternatives))
        return {name for name in (*VECTORS, *TOKENS) if re.search(rf"\b{name}\b", passed)}

    @property
    def needs_memory(self) -> bool:
        passed = (
            argument for argument, value in self.values.items() if re.match(r"memory|source|encoded|k\b", value or "")
        )
        return any(argument.required and names.side(argument.name) in ("source", "key") for argument in passed)

    def given(self, argument: Argument, value: str | None) -> "Plan":
        return replace(self, values={**self.values, argument: value})

    def pinned(self, values: Mapping[Argument, str]) -> "Plan":
        """With these values, and no alternative to them."""
        alternatives = {argument: each for argument, each in self.alternatives.items() if argument not in values}
        return replace(self, values={**self.values, **values}, alternatives=alternatives)

    def body(self) -> tuple[str, ...]:
        calls = [f"{method}({', '.join(self._arguments(method))})" for method in self.methods]
        return (*(f"encoded = {call}" for call in calls[:-1]), f"return {self.around.format(calls[-1])}")

    def _arguments(self, method: str) -> Iterator[str]:
        by_name = False
        for argument in dict.fromkeys(a.within or a for a in self.values if a.method == method):
            items = {a: value for a, value in self.values.items() if a.within is argument}
            value = self.values.get(argument)
            if items:
                texts = (str(text) if item.positional else f"{item.name}={text}" for item, text in items.items())
                value = argument.packed.format(", ".join(texts))
            by_name |= value is None or not argument.positional
            if value:
                yield f"{argument.name}={value}" if by_name else value


def _assignments(arguments: list[Argument], inputs: tuple[str, ...]) -> list[dict[Argument, str]]:
    """Every order, those that agree with the names first. Plain ones, as q, k, v or src, tgt, are believed."""
    sides = [names.side(argument.name) for argument in arguments]

    def agreement(order: tuple[str, ...]) -> int:
        return sum(side in _SIDES[name] for side, name in zip(sides, order, strict=True))

    orders = sorted(dict.fromkeys(permutations(inputs)), key=agreement, reverse=True)
    spelt = " ".join(sorted(names.words(argument.name) for argument in arguments))
    plain = sorted(map(str, sides)) == ["key", "query", "value"] or re.fullmatch(
        r"s(rc|ource)\w* t(gt|rg|arget)\w*", spelt
    )
    return [dict(zip(arguments, order, strict=True)) for order in orders[: 1 if plain else None]]


def _candidates(signature: Signature, tokens: bool, per_head: bool) -> Iterator[dict[Argument, str]]:
    for count in range(min(len(signature.sequences), 3), 0, -1):
        heads: list[tuple[str, ...]] = [("q", "k", "v")] if count == 3 and per_head else []
        tables = (_TOKENS[count], _VECTORS[count]) if tokens else (heads + _VECTORS[count], _TOKENS[count][:1])
        for inputs in (*tables[0], *tables[1]):
            # One input is passed twice only where a second is needed, or is to be the keys or the values.
            last = signature.sequences[count - 1]
            if (
                len(set(inputs)) > 1
                or count == 1
                or last.required
                or ("x" in inputs and names.side(last.name) in ("key", "value"))
            ):
                yield from _assignments(signature.sequences[:count], inputs)


def _plan(signatures: list[Signature], chosen: dict[Argument, str], layout: str, form: str) -> Plan:
    spare = [a for s in signatures for a in s.sequences if a not in chosen and a.required and not names.side(a.name)]
    masks = spare + [argument for signature in signatures for argument in signature.masks]
    others = {argument: options for signature in signatures for argument, options in signature.others.items()}
    main = next((name for name in ("tokens", "x", "q") if name in chosen.values()), "tokens")
    values: dict[Argument, str | None] = {}
    for argument in (argument for signature in signatures for argument in signature.arguments):
        if argument in chosen:
            name = chosen[argument]
            values[argument] = name if name.startswith("encoded") else form.format(name)
        elif argument in others:
            sourced = "source" in chosen.values() and names.side(argument.name) == "source"
            others[argument] = [
                option and option.replace("SEQUENCE", "source" if sourced else main) for option in others[argument]
            ]
            values[argument] = others[argument][0]
        else:
            values[argument] = "None" if argument.required else None
    left_out = tuple(a for signature in signatures for a in signature.sequences if values[a] is None)
    return Plan(tuple(s.method for s in signatures), values, tuple(masks), layout, others, spare=left_out)


def layouts(built: object, sizes: Sizes) -> dict[str, str]:
    """With those for a model whose inputs are narrower than it, and go through a linear map of their own."""
    linears = (
        [module for module in built.modules() if isinstance(module, nn.Linear)] if isinstance(built, nn.Module) else []
    )
    narrow = {m.in_features for m in linears if m.in_features < m.out_features == sizes.d_model}
    narrow -= {sizes.d_k, sizes.d_v}  # a `key_size` that is the width of the input has been guessed wrongly
    tables = (
        (t.shape for t in built.parameters() if not nn.parameter.is_lazy(t) and t.dim() == 2)
        if isinstance(built, nn.Module)
        else ()
    )
    one_hot = (
        {"one-hot": f"torch.nn.functional.one_hot({{}}, {sizes.vocab}).float()"}
        if any(sizes.vocab in shape for shape in tables)
        else {}
    )
    return LAYOUTS | one_hot | {f"with inputs of width {width}": f"{{}}[..., :{width}]" for width in sorted(narrow)[:1]}


def plans(built: object, sizes: Sizes, layout: str) -> Iterator[Plan]:
    signatures, form = entry_points(built, sizes), layouts(built, sizes)[layout]
    tokens = isinstance(built, nn.Module) and any(
        isinstance(module, nn.Embedding) or "embed" in type(module).__name__.lower() for module in built.modules()
    )
    if len(signatures) == 1:
        weights = isinstance(built, nn.Module) and any(
            nn.parameter.is_lazy(p) or p.dim() > 1 for p in built.parameters()
        )
        for chosen in _candidates(signatures[0], tokens, not weights and layout != "unbatched"):
            yield _plan(signatures, chosen, layout, form)
    elif signatures and signatures[0].sequences:
        encode, decode = signatures
        source, target = ("source", "tokens") if tokens else ("memory", "x")
        for inputs in ((target, "encoded", source), (target, "encoded"), (target, "encoded[0]")):
            if len(decode.sequences) >= len(inputs):
                for chosen in _assignments(decode.sequences[: len(inputs)], inputs):
                    yield _plan(signatures, {encode.sequences[0]: source, **chosen}, layout, form)
