"""What a definition's name and source suggest about it, before it is run."""

import re
from difflib import get_close_matches

from attnspec.bind import names
from attnspec.bind.catalogue import Definition
from attnspec.bind.slots import Slot
from attnspec.bind.usage import kept_as

SIDE_EFFECTS = (
    r"\.backward\(|\.step\(|\bopen\(|\.fit\(|DataLoader|load_dataset|download|from_pretrained|input\(|\.save\(|plt\."
)
_SYSTEM = r"\b(os|shutil|subprocess|pickle|requests|urllib)\b|\b(Popen|run|rmtree|Path|load)\w*\(|read_|write_|unlink"


def has_side_effects(definition: Definition) -> bool:
    """Whether calling it may read data, train or touch the system.

    Modules count as safe, since building one does not run its methods for training or saving.
    """
    plain = (other for other in definition.reach if not other.is_module)
    return not definition.is_module and any(re.search(f"{SIDE_EFFECTS}|{_SYSTEM}", other.source) for other in plain)


def holds_attention(definition: Definition) -> bool:
    return any(other.has_attention for other in definition.reach)


def is_named_a_part(definition: Definition) -> bool:
    only_wraps = names.is_a_wrapper(definition.name) and not re.search("mean|std|Linear", definition.source)
    return names.is_a_small_part(definition.name) and not only_wraps


def is_called(definition: Definition, name: str) -> bool:
    """Whether the code uses a parameter as a module."""
    kept = rf"self\.({'|'.join(kept_as(definition.trees, {name}))})"
    uses = (
        rf"{kept}(\(|\.forward)",  # calls it
        rf" in (enumerate\()?{kept}\b",  # loops over it
        rf"\(x, {kept}\)",  # hands it to a residual connection
        rf"(copy|clones?\w*|Sequential|\bc)\({name}\b|\[{name}(\]| for )",  # copies it, or puts it in a list
    )
    return bool(re.search("|".join(uses), definition.source))


def takes_parts(definition: Definition, slots: list[Slot]) -> bool:
    return any(
        slot.meaning == "part" or (None not in slot.options and is_called(definition, slot.name))
        for slot in slots
        if slot.meaning not in ("dropout", "activation")
    )


def misspelt_forward(definition: Definition) -> str | None:
    return next(iter(get_close_matches("forward", [function.__name__ for function in definition.functions], 1)), None)
