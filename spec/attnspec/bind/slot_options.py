"""What to pass for one setting, be it a parameter or a config's field, given its name and the value that it has."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from attnspec.bind import names
from attnspec.bind.slots import REQUIRED, Evidence, Option, Slot, Template
from attnspec.loader import Absent
from attnspec.paper.cases import Sizes

WIDTHS = ("d_model", "h", "d_k", "d_v", "d_ff")
# The sizes to try for a parameter whose name says nothing. Those that a model most needs come first.
_SIZES_FOR_UNKNOWN_NAMES = ("d_model", "h", "d_ff", "N", "vocab", "max_len", "dropout")
VOCABULARY = "attnspec.Vocabulary(s.vocab)"
NARROW_WINDOW = "3"  # a window that is wider than the sequence would hide nothing
FEWER_HEADS = "s.h // 2"
# For each meaning in `names`, the expressions to try. `s` is the small sizes.
OPTIONS: dict[str, list[Option]] = {
    "d_model": ["s.d_model", "s.d_k"],
    "hidden": ["s.d_model", "s.d_ff"],
    "d_k": ["s.d_k", "s.d_model"],
    "d_v": ["s.d_v", "s.d_model"],
    "d_ff": ["s.d_ff"],
    "h": ["s.h"],
    "kv_heads": [FEWER_HEADS, "s.h"],
    "N": ["s.N"],
    "vocab": ["s.vocab", VOCABULARY, "None"],
    "max_len": ["s.max_len"],
    "batch": ["s.B"],
    "dropout": ["s.dropout", "torch.nn.Dropout(s.dropout)"],
    "device": ['"cpu"', 'torch.device("cpu")'],
    # These are given only where there is no default.
    "scale": ["True", "s.d_k**-0.5", "s.d_k**0.5", "s.d_model**-0.5", "s.d_model**0.5"],
    "epsilon": ["1e-6"],
    "padding": ["0"],
    "marker": ["4"],
    "ratio": ["2"],
    "base": ["10000"],
    "classes": ["11"],
    "image": ["s.H", "(s.H, s.W)", "(s.C, s.H, s.W)", "28", "(1, 28, 28)", "224"],
    "patch": ["s.P", "(s.P, s.P)"],
    "patches": ["(s.H // s.P) ** 2", "s.H // s.P"],
    "grid": ["5", "(5, 5)"],
    "kernel": ["3"],
    "stride": ["1"],
    "experts": ["4"],
    "top_k": ["2"],
    "smoothing": ["0.0"],
    "activation": ['"relu"', "torch.nn.ReLU()", "torch.nn.ReLU", '"ReLU"', '"gelu"'],
    "initialiser": ["lambda _: None"],  # the weights are overwritten in any case
    "table": ["torch.randn(s.vocab, s.d_model)", "None"],
    "rate": ["1e-3"],
    "betas": ["(0.9, 0.98)"],
    "loss": ["torch.nn.CrossEntropyLoss()"],
    "path": ["None"],
    "dtype": ["torch.float32"],
}
_COUNTS = (*WIDTHS, "hidden", "kv_heads", "N", "max_len", "batch")
SIZES = (*_COUNTS, "vocab", "dropout", "device", "padding")
IMAGE_SIZES = ("image", "patch", "patches")


@dataclass
class Known:
    """A value that the code has of its own: a default, or a field of one of its configs."""

    value: object = REQUIRED
    text: Option = None  # how to pass it; None for a default

    @property
    def exists(self) -> bool:
        return self.value is not REQUIRED and not isinstance(self.value, Absent)


def project_value(known_as: list[str], project: Mapping[str, object]) -> Known:
    """The value that the project gives to the first of these names."""
    values = [project[name] for name in map(names.words, known_as) if name in project]
    return Known(values[0], repr(values[0])) if values else Known()


def with_numbers(text: str, sizes: Sizes, fields: str = r"\w+") -> str:
    """The text with `s.d_model` and the like written out as numbers."""
    return re.sub(rf"\bs\.({fields})\b", lambda match: str(getattr(sizes, match[1])), text)


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def slot_for(name: str, known: Known, hint: str = "") -> Slot:
    """A slot that starts with a small size if the name suggests one, and else with the code's own value.

    `hint` is the annotation.
    """
    if known.value is None and "Tensor" in hint:  # it takes no size, whatever it is called
        return Slot(name, [known.text], "none", Evidence.DEFAULT)
    slot = _slot_with_value(name, known) if known.exists else _slot_without_value(name, hint)
    if isinstance(known.value, bool):
        slot.other_value = str(not known.value)
    elif known.value is None and names.meaning(name) == "kv_heads":
        slot.other_value = FEWER_HEADS
    elif type(known.value) is int:
        slot.usual = known.value
    is_wide = known.value is None or (type(known.value) is int and known.value > int(NARROW_WINDOW))
    if names.may_be_a_window(name) and (is_wide or (not known.exists and slot.meaning == "max_len")):
        slot.other_value = NARROW_WINDOW
    return slot


def slot_with_project_value(name: str, known: Known, project: Mapping[str, object], hint: str = "") -> Slot:
    """The slot for a name. Where the code has no value of its own, the project's value is the first guess."""
    slot, given = slot_for(name, known, hint), project_value([name], project)
    # A table that renames fields gives each a name, and no value.
    is_a_name = isinstance(given.value, str) and (given.value == name or hint in ("int", "float", "bool"))
    if known.exists or not given.exists or is_a_name:
        return slot
    better = slot_for(name, given, hint)
    options = list(dict.fromkeys(better.options + slot.options))
    return replace(better, options=options, sure=slot.sure, evidence=slot.evidence)


def _slot_with_value(name: str, known: Known) -> Slot:
    meaning, value = names.meaning(name), known.value
    if meaning and _can_shrink(meaning, value):
        small, *others = OPTIONS[meaning]
        return Slot(name, [small, known.text, *others], meaning, _evidence_of_name(name), shrunk=True)
    others = []
    if meaning == "scale" and is_number(value):
        others = OPTIONS[meaning]
    elif isinstance(value, bool) and names.switches_causality(name):
        meaning, others = "flag", [str(not value)]
    elif value is None and meaning in ("padding", "marker", "d_model", "hidden", "d_ff", "h", "N", "experts", "top_k"):
        meaning, others = "optional", OPTIONS[meaning]  # the code may need it all the same
    else:
        meaning = "none" if value is None else None
    return Slot(name, [known.text, *others], meaning, Evidence.DEFAULT)


def _can_shrink(meaning: str, value: object) -> bool:
    """Whether we may replace this value by our own, since it is of the kind that its name suggests.

    10000 is never replaced as a length or a width: it is the sinusoids' base, whatever it is called.
    """
    if value is None or meaning == "device":
        return meaning in ("device", "d_k", "d_v", "vocab", "max_len", "base")
    if meaning == "dropout":
        return is_number(value)
    if not isinstance(value, int) or isinstance(value, bool):
        return False
    most = 96 if meaning in ("N", "h") else 1 << 20
    return meaning == "vocab" or (meaning in _COUNTS and 0 < value <= most and value != 10000)


def _slot_without_value(name: str, hint: str) -> Slot:
    meaning = names.meaning(name)
    if hint == "bool" or (names.is_flag(name) and hint != "int"):
        on = names.turns_a_part_on(name)  # with the part off, it would look missing
        return Slot(name, [str(on), str(not on), "None"], "flag", sure=False, other_value=str(not on))
    if meaning:
        return Slot(name, [*OPTIONS[meaning], *_lists_of(meaning, name, hint)], meaning, _evidence_of_name(name))
    if names.is_config(name):  # its fields are added as the code misses them
        return Slot(name, [Template("SimpleNamespace", [])], "config")
    if hint == "float":
        return Slot(name, ["s.dropout", "1.0"], "unknown", sure=False)
    sizes = [f"s.{size}" for size in _SIZES_FOR_UNKNOWN_NAMES]
    return Slot(name, [*sizes, "False", "None", VOCABULARY], "unknown", sure=False)


def _lists_of(meaning: str, name: str, hint: str) -> list[str]:
    """Options for a parameter that takes a list of sizes: the feed-forward's one hidden width, or a size per layer."""
    if not names.is_a_list_of_sizes(name) and not re.search(r"(?i)\b(list|tuple|sequence)\b", hint):
        return []
    one = ["[s.d_ff]"] if meaning in ("hidden", "d_ff") else []
    return [*one, f"[{OPTIONS[meaning][0]}] * 2"]


def _evidence_of_name(name: str) -> Evidence | None:
    """Whether the name settles the size. `hidden_size` and `input_dim` may each be one of several widths."""
    meaning = names.meaning(name)
    vague = meaning == "hidden" or (meaning == "d_model" and not names.is_surely_d_model(name))
    return Evidence.NAME if meaning in SIZES and not vague else None


def spare_sizes(slots: list[Slot]) -> list[str]:
    """The sizes that no name claims, the most needed first."""
    meanings = {"d_model" if slot.meaning == "hidden" else slot.meaning for slot in slots}
    return [f"s.{size}" for size in _SIZES_FOR_UNKNOWN_NAMES if size not in meanings]


def unknown_sizes(slots: list[Slot]) -> list[Slot]:
    """The slots whose names say nothing, and which may take a size."""
    return [slot for slot in slots if slot.meaning == "unknown" and "s.h" in slot.options]


def _fit_to_small_images(slots: list[Slot]) -> None:
    """Shrink the image and its patches together, or not at all."""
    sizes = {slot: meaning for slot in slots if (meaning := names.meaning(slot.name)) in IMAGE_SIZES}
    if {"image", "patch"} <= set(sizes.values()) and all(slot.usual or slot.meaning for slot in sizes):
        for slot in (slot for slot in sizes if not slot.meaning):
            slot.meaning, slot.shrunk = sizes[slot], True
            slot.options = [OPTIONS[str(slot.meaning)][0], *slot.options]
    if sizes:
        _take_channels_for_colours(slots)


def _take_channels_for_colours(slots: list[Slot]) -> None:
    """In an image model that is also told a width, a few `channels` are the image's colours."""
    colours = [slot for slot in slots if names.may_be_colours(slot.name) and slot.meaning in ("d_model", "unknown")]
    if any(slot.meaning in ("d_model", "hidden") for slot in slots if slot not in colours):
        for slot in (slot for slot in colours if (slot.usual or 1) <= Sizes.P):
            slot.options = slot.options[1:2] if slot.shrunk else ["s.C", "1"]
            slot.meaning, slot.shrunk, slot.sure, slot.evidence = "colours", False, True, Evidence.NAME


def reconciled(slots: list[Slot]) -> list[Slot]:
    """Make the slots agree. Beside a d_model, `hidden` is d_ff, and names that say nothing get the spare sizes."""
    _fit_to_small_images(slots)
    has_width = any(slot.meaning == "d_model" and names.is_surely_d_model(slot.name) for slot in slots)
    for slot in slots:
        if slot.meaning == "hidden" and has_width and all(other.meaning != "d_ff" for other in slots):
            slot.options = list(dict.fromkeys(["s.d_ff", *slot.options]))
    for slot, size in zip(unknown_sizes(slots), spare_sizes(slots), strict=False):
        slot.options = list(dict.fromkeys([size, *slot.options]))
    return slots
