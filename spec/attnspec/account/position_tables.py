"""Bind what takes sizes and returns a table of positions."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, product

from attnspec.bind import names
from attnspec.bind.binding import Binding, Unbound
from attnspec.bind.catalogue import Definition
from attnspec.bind.failures import ADAPTER
from attnspec.bind.slots import REQUIRED, is_named, parameters
from attnspec.bind.trials import Bench, Guess
from attnspec.trace.tape import tensors_in

_TRIES = 40


def _role(name: str) -> str:
    if re.fullmatch(r"(seq|sequence|x|ids)(_?[qk])?", name):
        return "tokens"
    if re.search(r"(lens|lengths)$|valid_len", name):
        return "lengths"
    if name.endswith("mask"):
        return "mask"
    return names.setting(name) or ("config" if names.is_config(name) else "")


def argument_lists(function: object, options: dict[str, list[str]], otherwise: list[str]) -> Iterator[str]:
    """For the parameters that need a value. `options` has the values for each role."""
    named = (p for p in parameters(function) if is_named(p) and p.name not in ("self", "cls"))
    needed = [p.name for p in named if p.default is REQUIRED or names.setting(p.name) == "device"]
    lists = [[f"{name}={option}" for option in options.get(_role(name), otherwise)] for name in needed]
    return (", ".join(chosen) for chosen in islice(product(*lists), _TRIES))


def unbound_table(definition: Definition) -> Unbound:
    reason = "No model that was checked calls it, and no call that was tried gave a table of positions."
    return Unbound(definition.name, f"{reason} Check the model that uses it, or {ADAPTER}")


def bind_table(definition: Definition, guess: Guess, bench: Bench) -> Binding | None:
    """A function or module that returns the positions' table, from sizes, from x or from token ids."""
    length, width = ["x.size(1)", "torch.arange(x.size(1))"], ["x.size(2)"]
    function = definition.value.forward if definition.is_module else definition.value
    has_length = any(names.setting(parameter.name) == "max_len" for parameter in parameters(function))
    options = {
        "device": ['"cpu"'],
        "max_len": length,
        "N": ["10000", *length] if has_length else length,  # beside a length, `n` is the base
        "d_model": width,
        "hidden": width,
        "base": ["10000"],
    }
    inputs = ["x", "torch.ones(x.shape[:2], dtype=torch.long)", "x.transpose(0, 1)"] if definition.is_module else []
    for arguments in argument_lists(function, options, [*inputs, *length, *width]):
        table = f"torch.as_tensor(module({arguments}))"
        trial = bench.attempt(replace(guess, body=(f"return {table}, x",)))
        result = next(tensors_in([n.value for n in trial.run.results if not n.roots]), None) if trial.run else None
        sizes = guess.sizes
        if result is not None and result.is_floating_point() and result.dim() > 1 and result.shape[-1] == sizes.d_model:
            table += ".transpose(0, 1)" if result.dim() == 3 and len(result) == sizes.L else ""
            added = replace(guess, body=(f"return x + {table}[..., : x.size(1), :].to(x.dtype)",))
            if not bench.attempt(added).error and result.std() > 0:
                return Binding(added, remarks=["it returns the table"])
    return None
