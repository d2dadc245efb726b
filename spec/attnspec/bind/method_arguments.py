"""The sizes to pass to a built model's set-up methods, and to the constructors of its cache classes."""

import inspect
from collections.abc import Iterator
from itertools import islice, product

from torch import nn

from attnspec.bind import names
from attnspec.bind.slots import REQUIRED, is_named, parameters

_BY_MEANING = {
    "batch": "s.B",
    "max_len": "s.max_len",
    "device": "'cpu'",
    "dtype": "torch.float32",
    "N": "s.N",
    "d_model": "s.d_model",
    "h": "s.h",
    "kv_heads": "s.h",
    "d_k": "s.d_k",
    "d_v": "s.d_v",
}
_MOST_ARGUMENT_LISTS = 4


def required(function: object) -> list[inspect.Parameter]:
    return [each for each in parameters(function) if is_named(each) and each.default is REQUIRED]


def argument_lists(function: object, module: object) -> list[str]:
    """Texts of the arguments for a function that takes sizes, the likeliest first. Empty if it needs anything else."""
    options = [[f"{each.name}={value}" for value in _values(each.name, module)] for each in required(function)]
    return [", ".join(arguments) for arguments in islice(product(*options), _MOST_ARGUMENT_LISTS)]


def _values(name: str, module: object) -> list[str]:
    meaning = "batch" if name in ("b", "B", "batch", "max_batch") else names.meaning(name)
    if names.is_config(name):
        return [f"module.{key}" for key in getattr(module, "__dict__", ()) if names.is_config(key)]
    if meaning in ("batch", "max_len", "device", "dtype"):
        return [_BY_MEANING[meaning]]
    sizes = list(_sizes_in(module))
    same_name = [str(size) for key, size in sizes if key == name]
    meanings = ("kv_heads", "h") if meaning in ("kv_heads", "h") else (meaning,)
    same_meaning = [str(size) for each in meanings for key, size in sizes if each and names.meaning(key) == each]
    usual = [_BY_MEANING[meaning]] if meaning in _BY_MEANING else []
    return list(dict.fromkeys([*same_name, *same_meaning, *usual]))[:2]


def _sizes_in(module: object) -> Iterator[tuple[str, int]]:
    """The whole numbers that the user's modules and their configs keep."""
    for owner in module.modules() if isinstance(module, nn.Module) else ():
        if type(owner).__module__.partition(".")[0] != "torch":
            configs = (value for key, value in vars(owner).items() if names.is_config(key))
            for holder in (owner, *configs):
                yield from ((key, size) for key, size in getattr(holder, "__dict__", {}).items() if type(size) is int)
