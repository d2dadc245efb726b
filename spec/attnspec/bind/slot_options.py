"""What to pass for one setting, be it a parameter or a config's field, given its name and the value that it has."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from attnspec.bind import names
from attnspec.bind.slots import REQUIRED, Option, Slot, Template
from attnspec.loader import Absent

WIDTHS = ("d_model", "h", "d_k", "d_v", "d_ff")
GUESSES = ("d_model", "h", "d_ff", "N", "vocab", "max_len", "dropout")
VOCABULARY = "attnspec.Vocabulary(s.vocab)"
FEWER_HEADS = "s.h // 2"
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


@dataclass
class Known:
    """A value that the code has of its own: a default, or a field of one of its configs."""

    value: object = REQUIRED
    text: Option = None


def stated_for(known_as: list[str], stated: Mapping[str, object]) -> Known:
    values = [stated[name] for name in map(names.words, known_as) if name in stated]
    return Known(values[0], repr(values[0])) if values else Known()


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _is_replaceable(role: str, value: object) -> bool:
    """Whether a value is of the kind that its name suggests. 10000 is the sinusoids' base, whatever it is called."""
    if value is None or role == "device":
        return role in ("device", "d_k", "d_v", "vocab", "max_len", "base")
    if not isinstance(value, int) or isinstance(value, bool) or role not in (*_COUNTS, "vocab"):
        return role == "dropout" and is_number(value)
    return role == "vocab" or (0 < value <= (96 if role in ("N", "h") else 1 << 20) and value != 10000)


def slot_for(name: str, known: Known, hint: str = "") -> Slot:
    """The small size if the name suggests one, and else what the code has."""
    slot = _slot_for(name, known, hint)
    if isinstance(known.value, bool):
        slot.turned = str(not known.value)
    elif slot.role == "flag":
        slot.turned = str(slot.options[1])
    elif known.value is None and names.setting(name) == "kv_heads":
        slot.turned = FEWER_HEADS
    elif type(known.value) is int:
        slot.usual = known.value
    return slot


def _slot_for(name: str, known: Known, hint: str) -> Slot:
    role, value = names.setting(name), known.value
    if value is not REQUIRED and not isinstance(value, Absent):
        if role and _is_replaceable(role, value):
            return Slot(name, [OPTIONS[role][0], known.text, *OPTIONS[role][1:]], role, own=True)
        if role == "scale" and is_number(value):
            return Slot(name, [known.text, *OPTIONS[role]], role)
        if isinstance(value, bool) and names.switches_causality(name):
            return Slot(name, [known.text, str(not value)], "flag")
        if value is None and role in ("padding", "marker", "d_model", "hidden", "d_ff", "h", "N"):  # it may be needed
            return Slot(name, [known.text, *OPTIONS[role]], "optional")
        options = [known.text, "s.h"] if value == 1 and not role else [known.text]
        return Slot(name, options, "none" if value is None else None)
    if hint == "bool" or (names.is_flag(name) and hint != "int"):
        # Turning a part on cannot make it look missing; a cache or a fast path is better left off.
        on = bool(re.search("causal|^(is|use|has|with|apply|add)_(?!.*(cache|flash|check|moe|cuda|gpu))", name))
        return Slot(name, [str(on), str(not on), "None"], "flag", sure=False)
    if names.is_config(name) and not role:  # its fields are added as the code misses them
        return Slot(name, [Template("SimpleNamespace", [])], "config")
    if role:
        several = re.search(r"(size|dim|width|len|length)s$|_list$|_per_layer$", names.words(name))
        return Slot(name, [*OPTIONS[role], *[f"[{OPTIONS[role][0]}] * 2"] * bool(several)], role)
    guesses: list[Option] = [f"s.{guess}" for guess in GUESSES]
    return Slot(
        name,
        ["s.dropout", "1.0"] if hint == "float" else [*guesses, "False", "None", VOCABULARY],
        "unknown",
        sure=False,
    )


def spare_sizes(slots: list[Slot]) -> list[str]:
    """The sizes that no name claims, the most needed first."""
    roles = {"d_model" if slot.role == "hidden" else slot.role for slot in slots}
    return [f"s.{guess}" for guess in GUESSES if guess not in roles]


def nameless(slots: list[Slot]) -> list[Slot]:
    return [slot for slot in slots if slot.role == "unknown" and "s.h" in slot.options]


def reconciled(slots: list[Slot]) -> list[Slot]:
    """Tell `hidden` from d_model, and hand the spare sizes to the names that say nothing."""
    has_width = any(slot.role == "d_model" and names.is_surely_d_model(slot.name) for slot in slots)
    for slot in slots:
        if slot.role == "hidden" and has_width and all(other.role != "d_ff" for other in slots):
            slot.options = list(dict.fromkeys(["s.d_ff", *slot.options]))
    for slot, guess in zip(nameless(slots), spare_sizes(slots), strict=False):
        slot.options = list(dict.fromkeys([guess, *slot.options]))
    return slots
