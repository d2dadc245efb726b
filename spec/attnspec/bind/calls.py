"""The ways in which a built component might be called: which parameter gets which sequence, in which layout."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import permutations

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from attnspec.bind import names
from attnspec.bind.signatures import Argument, Signature, entry_points
from attnspec.paper.cases import INPUTS, Sizes

USUAL_LAYOUT = "batch-first"
TIME_FIRST = "time-first"
UNBATCHED = "unbatched"
_TRANSPOSED = {
    TIME_FIRST: "{}.transpose(0, 1).contiguous()",
    "with its last two axes swapped": "{}.transpose(1, 2).contiguous()",
}
IMAGE_LAYOUT = "images"
CHANNELS_LAST = "images with the channels last"
VECTOR_LAYOUT = "one vector for each sample"
FRAME_LAYOUTS = {
    "frames": "{}",
    "frames with the features first": "{}.transpose(1, 2).contiguous()",
    "time-first frames": _TRANSPOSED[TIME_FIRST],
}
_SIGNAL_LAYOUTS = {
    IMAGE_LAYOUT: "{}",
    CHANNELS_LAST: "{}.permute(0, 2, 3, 1).contiguous()",
    **FRAME_LAYOUTS,
    VECTOR_LAYOUT: "{}[:, 0]",
}
# The inputs to try, by the number of parameters that take a sequence.
_TOKENS: dict[int, list[tuple[str, ...]]] = {
    1: [("tokens",)],
    2: [("source", "tokens"), ("tokens", "memory"), ("tokens", "tokens")],
    3: [
        ("tokens", "source", "memory"),
        ("source", "tokens", "tokens"),
        ("source", "source", "tokens"),
        ("tokens",) * 3,
    ],
}
_VECTORS: dict[int, list[tuple[str, ...]]] = {
    1: [("x",)],
    2: [("x", "memory"), ("x", "x")],
    3: [("x", "memory", "values"), ("x", "memory", "memory"), ("x", "x", "x")],
}
# For each input, what `names.side` may say of the parameter that takes it. `encoded` is what `encode` returned.
_SIDES = {
    **dict.fromkeys(("x", "q", "tokens", "images", "frames"), ("query", "target")),
    **dict.fromkeys(("memory", "k"), ("key", "source")),
    **dict.fromkeys(("values", "v"), ("value",)),
    **dict.fromkeys(("source", "source_images", "source_frames", "encoded", "encoded[0]"), ("source",)),
}


@dataclass(frozen=True)
class Plan:
    """Which expression each parameter gets, in one call or in a call of `encode` and then one of `decode`."""

    methods: tuple[str, ...]
    layout: str
    values: Mapping[Argument, str | None]  # the expression for each argument; None leaves it out
    sequences: Mapping[Argument, str]  # which input each of these arguments gets
    masks: tuple[Argument, ...]
    spare: tuple[Argument, ...]  # optional parameters that got no sequence, and so may be masks
    options: Mapping[Argument, list[str | None]]  # the values to try for the other arguments
    around: str = "{}"  # wraps the last call, as "module.project({})" does

    @property
    def inputs(self) -> set[str]:
        return set(self.sequences.values()) & set(INPUTS)

    @property
    def is_transposed(self) -> bool:
        return self.layout.startswith(tuple(_TRANSPOSED))

    @property
    def needs_memory(self) -> bool:
        """Whether the second sequence goes to a parameter that is required and is named for it."""
        takers = (argument for argument, name in self.sequences.items() if "source" in _SIDES[name])
        return any(argument.required and names.side(argument.name) in ("source", "key") for argument in takers)

    @property
    def passes_masks(self) -> bool:
        return any(self.values[argument] not in (None, "None") for argument in self.masks)

    @property
    def unknowns(self) -> list[Argument]:
        """The parameters that are passed a mask or None only because nothing shows what they take."""
        passed = (argument for argument in (*self.masks, *self.spare) if self.values[argument])
        return [a for a in passed if names.meaning_in_call(a.name) != "mask" and not a.passed_as]

    def given(self, argument: Argument, value: str | None) -> "Plan":
        return replace(self, values={**self.values, argument: value})

    def pinned(self, values: Mapping[Argument, str]) -> "Plan":
        """This plan with these values fixed, so that no other options are tried for them."""
        options = {argument: each for argument, each in self.options.items() if argument not in values}
        return replace(self, values={**self.values, **values}, options=options)

    def without(self, unread: list[Argument]) -> "Plan":
        """This plan with these sequences left out."""
        sequences = {argument: name for argument, name in self.sequences.items() if argument not in unread}
        return replace(self, sequences=sequences, values={**self.values, **dict.fromkeys(unread)})

    def without_masks(self) -> "Plan":
        return self.pinned(dict.fromkeys(self.masks, "None"))

    def body(self) -> tuple[str, ...]:
        calls = [f"{method}({', '.join(self._arguments(method))})" for method in self.methods]
        return (*(f"encoded = {call}" for call in calls[:-1]), f"return {self.around.format(calls[-1])}")

    def _arguments(self, method: str) -> Iterator[str]:
        """The text of each argument. They are passed by position until one is left out, and by name after that."""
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


def layouts(built: object, sizes: Sizes) -> dict[str, str]:
    """The forms in which a component may take its inputs, each with the expression that converts an input."""
    found = {USUAL_LAYOUT: "{}", **_TRANSPOSED, UNBATCHED: "{}[0]"}
    if any(not is_lazy(weight) and weight.dim() == 2 and sizes.vocab in weight.shape for weight in _weights(built)):
        found["one-hot"] = f"torch.nn.functional.one_hot({{}}, {sizes.vocab}).float()"
    for width in _narrow_widths(built, sizes)[:1]:
        found[f"with inputs of width {width}"] = narrow = f"{{}}[..., :{width}]"
        found[f"{TIME_FIRST}, with inputs of width {width}"] = _TRANSPOSED[TIME_FIRST].format(narrow)
    return found


def _narrow_widths(built: object, sizes: Sizes) -> list[int]:
    """The widths of inputs that the component maps up to d_model by a linear map.

    A map from d_k or d_v is left out: it means that a size was guessed wrongly.
    """
    linears = (module for module in _modules(built) if isinstance(module, nn.Linear))
    narrow = {linear.in_features for linear in linears if linear.in_features < linear.out_features == sizes.d_model}
    return sorted(narrow - {sizes.d_k, sizes.d_v})


def _modules(built: object) -> list[nn.Module]:
    return list(built.modules()) if isinstance(built, nn.Module) else []


def _weights(built: object) -> list[Tensor]:
    return list(built.parameters()) if isinstance(built, nn.Module) else []


def plans(built: object, sizes: Sizes, layout: str) -> Iterator[Plan]:
    """The plans for one layout: the likeliest first, and those with more inputs before those with fewer."""
    signatures = entry_points(built, sizes)
    embeds = any(isinstance(m, nn.Embedding) or names.says_embedding(type(m).__name__) for m in _modules(built))
    if layout in _SIGNAL_LAYOUTS:
        return _with_signals(signatures, embeds, layout)
    form = layouts(built, sizes)[layout]
    if len(signatures) == 1:
        has_matrices = any(is_lazy(weight) or weight.dim() > 1 for weight in _weights(built))
        assignments = _for_one_method(signatures[0], embeds, per_head=not has_matrices and layout != UNBATCHED)
    else:
        assignments = _for_two_halves(*signatures, embeds=embeds)
    widths = _narrow_widths(built, sizes) if layout == USUAL_LAYOUT else []
    return (_with_widths(_plan(signatures, sequences, layout, form), widths) for sequences in assignments)


def _with_signals(signatures: list[Signature], embeds: bool, layout: str) -> Iterator[Plan]:
    """The plans for images or frames. Beside tokens they are the source, and otherwise the main sequence."""
    signal, first = "images" if layout in (IMAGE_LAYOUT, CHANNELS_LAST) else "frames", signatures[0].sequences
    assignments: list[dict[Argument, str]] = []
    if len(signatures) == 2:
        as_tokens = _for_two_halves(*signatures, embeds=True) if embeds else ()
        assignments += [each | {first[0]: f"source_{signal}"} for each in as_tokens if len(each) == 3]
    else:
        if len(first) > 1 and embeds:
            assignments += _orders(first[:2], (f"source_{signal}", "tokens"))
        if first and layout != VECTOR_LAYOUT:
            assignments.append({first[0]: signal})
    for sequences in assignments:
        plan = _plan(signatures, sequences, layout, _TRANSPOSED[TIME_FIRST] if TIME_FIRST in layout else "{}")
        taker = next(argument for argument, name in sequences.items() if name.endswith(signal))
        yield plan.given(taker, _SIGNAL_LAYOUTS[layout].format(sequences[taker]))


def _with_widths(plan: Plan, widths: list[int]) -> Plan:
    """Add these widths as options for each sequence.

    Series that run side by side, such as states and rewards, may each have a width of their own.
    """
    if not widths or len(plan.sequences) < 2 or plan.inputs != {"x"}:
        return plan
    forms: list[str | None] = ["x", *(f"x[..., :{width}]" for width in widths)]
    return replace(plan, options={**plan.options, **dict.fromkeys(plan.sequences, forms)})


def _for_one_method(signature: Signature, embeds: bool, per_head: bool) -> Iterator[dict[Argument, str]]:
    """Ways to give inputs to the parameters. With `per_head`, it may take q, k and v already split into heads."""
    for count in range(min(len(signature.sequences), 3), 0, -1):
        arguments = signature.sequences[:count]
        heads = [("q", "k", "v")] if count == 3 and per_head else []
        likely = [*_TOKENS[count], *_VECTORS[count]] if embeds else [*heads, *_VECTORS[count], _TOKENS[count][0]]
        for inputs in likely:
            # Repeat one input only if the last parameter is required, or is named for the keys or the values.
            repeats, last = count > 1 and len(set(inputs)) == 1, arguments[-1]
            if not repeats or last.required or ("x" in inputs and names.side(last.name) in ("key", "value")):
                yield from _orders(arguments, inputs)
    if embeds and len(signature.sequences) > 1 and not signature.sequences[1].required:
        yield dict.fromkeys(signature.sequences[:2], "tokens")  # the second may be labels that it needs


def _for_two_halves(encode: Signature, decode: Signature, *, embeds: bool) -> Iterator[dict[Argument, str]]:
    source, target = ("source", "tokens") if embeds else ("memory", "x")
    for inputs in ((target, "encoded", source), (target, "encoded"), (target, "encoded[0]")):
        if encode.sequences and len(decode.sequences) >= len(inputs):
            for order in _orders(decode.sequences[: len(inputs)], inputs):
                yield {encode.sequences[0]: source, **order}


def _orders(arguments: list[Argument], inputs: tuple[str, ...]) -> list[dict[Argument, str]]:
    """Every way to give the inputs to the arguments, those that agree with the names first.

    If the names leave no doubt, there is only the first.
    """

    def agreement(order: tuple[str, ...]) -> int:
        return sum(names.side(argument.name) in _SIDES[name] for argument, name in zip(arguments, order, strict=True))

    orders = sorted(dict.fromkeys(permutations(inputs)), key=agreement, reverse=True)
    if names_settle_order(arguments):
        orders = orders[:1]
    return [dict(zip(arguments, order, strict=True)) for order in orders]


def names_settle_order(arguments: list[Argument]) -> bool:
    """Whether the names leave no doubt: src and tgt, or any two of query, key and value among three."""
    spelt = sorted(names.words(argument.name) for argument in arguments)
    if len(spelt) == 2:
        return names.is_plainly_the_source(spelt[0]) and names.is_plainly_the_target(spelt[1])
    meanings = [side for side in map(names.side, spelt) if side in ("query", "key", "value")]
    return len(set(meanings)) == len(meanings) > 1


def _plan(signatures: list[Signature], sequences: dict[Argument, str], layout: str, form: str) -> Plan:
    """The plan that passes these sequences. Masks start as None, and the other arguments at their first options."""
    options = {
        a: _with_sequence_named(a, each, sequences) for signature in signatures for a, each in signature.others.items()
    }
    values = {a: "None" if a.required else None for signature in signatures for a in signature.arguments}
    values |= {argument: form.format(name) if name in INPUTS else name for argument, name in sequences.items()}
    values |= {argument: each[0] for argument, each in options.items()}
    masks, spare = _masks_and_spares(signatures, sequences)
    return Plan(tuple(s.method for s in signatures), layout, values, sequences, tuple(masks), tuple(spare), options)


def _masks_and_spares(
    signatures: list[Signature], sequences: dict[Argument, str]
) -> tuple[list[Argument], list[Argument]]:
    """The plan's `masks` and `spare`.

    A required parameter that got no sequence counts as a mask, unless its name says which sequence it wants.
    """
    unused = [a for signature in signatures for a in signature.sequences if a not in sequences]
    masks = [argument for argument in unused if argument.required and not names.side(argument.name)]
    masks += [argument for signature in signatures for argument in signature.masks]
    return masks, [argument for argument in unused if not argument.required]


def _with_sequence_named(
    argument: Argument, options: list[str | None], sequences: dict[Argument, str]
) -> list[str | None]:
    """The options, with SEQUENCE replaced by the name of the input that the argument goes with."""
    own = ["source"] if names.side(argument.name) == "source" else []
    sequence = next((name for name in (*own, "tokens", "x", "q", "frames") if name in sequences.values()), "tokens")
    return [option and option.replace("SEQUENCE", sequence) for option in options]
