"""Bind the functions that take no sequence of vectors: mask builders, and tables of positions."""

import ast
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, product
from types import FunctionType

import numpy as np

from attnspec.bind import names
from attnspec.bind.catalogue import Catalogue, Definition
from attnspec.bind.script import Binding
from attnspec.bind.settings import REQUIRED
from attnspec.bind.slots import is_named, parameters
from attnspec.bind.trials import Bench, Guess
from attnspec.diagnose.masks import is_valid, triangle
from attnspec.observe.builders import read_builder
from attnspec.observe.source import parsed
from attnspec.observe.tape import tensors_in
from attnspec.oracle import Array

_TURNED = r"~|== ?(0|False)|!=|logical_not|1(\.0?)? ?-|\.eq\(|masked_fill|where|\.m?T\b|transpose"
_TRIES = 24


def _arguments(function: object, options: dict[str, list[str]], otherwise: list[str]) -> Iterator[str]:
    required = [
        p
        for p in parameters(function)
        if is_named(p)
        and p.name not in ("self", "cls")
        and (p.default is REQUIRED or names.setting(p.name) == "device")
    ]
    lists = []
    for parameter in required:
        role = (
            "tokens"
            if re.fullmatch(r"(seq|sequence|x|ids)(_?[qk])?", parameter.name)
            else names.setting(parameter.name)
        )
        lists.append([f"{parameter.name}={option}" for option in options.get(role or "", otherwise)])
    return (", ".join(chosen) for chosen in islice(product(*lists), _TRIES))


def bind_builder(
    function: FunctionType, guess: Guess, callee: str, bench: Bench, catalogue: Catalogue, polarities: set[bool]
) -> Iterator[Binding]:
    """`polarities` says whether True keeps, for each mask that the program's attentions take."""
    length = ["tokens.size(1)", "tokens"]
    options = {"device": ['"cpu"'], "padding": ["0"], "max_len": length, "N": length, "d_model": length, "h": ["1"]}
    for_callers = not function.__name__.startswith("_") and not _is_turned(function, catalogue)
    keeps = polarities.copy().pop() if len(polarities) == 1 and for_callers else None
    for arguments in _arguments(function, options, length[::-1]):
        call = f"{callee}({arguments})"
        trial = bench.attempt(replace(guess, body=(f"return {call}",)))
        if trial.error or not trial.run or "tokens" not in trial.guess.inputs:
            continue
        padding, sizes = trial.run.padding().get("tokens", 0), guess.sizes
        for picked in (call, *(f"{call}[{number}]" for number in range(4))):
            body = f"return torch.as_tensor({picked})"  # it raises for a tuple, whose items are then tried
            run = bench.attempt(replace(guess, body=(body,)), "masked", {"tokens": padding}).run
            read = run and run.results and _reading(picked, run.results[0].value.numpy(), sizes.B, sizes.L, keeps)
            if read and _is_recognisable(bench, replace(guess, body=(f"return torch.as_tensor({read})",)), padding):
                yield Binding(
                    replace(guess, body=(f"return torch.as_tensor({read})",)), "mask_builder", {"padding": padding}
                )
            if run and run.results and picked is call:
                break
        return


def _is_recognisable(bench: Bench, guess: Guess, padding: int) -> bool:
    """The arguments were guessed, so a result that is like no mask at all is no evidence of anything."""
    run = bench.attempt(guess, "masked", {"tokens": padding}).run
    builder = run and read_builder(run)
    return bool(
        builder
        and (is_valid(builder, builder.allows) or is_valid(builder, ~builder.allows) or triangle(builder.allows[0]))
    )


def _reading(call: str, mask: Array, batch: int, length: int, keeps: bool | None) -> str | None:
    """An expression that is True where a query may see a key; None if this is no mask."""
    if mask.shape == (batch, length):
        call, mask = f"{call}[:, None]", mask[:, None]
    if (
        not 2 <= mask.ndim <= 4
        or mask.shape[-1] != length
        or mask.shape[-2] not in (1, length)
        or len(np.unique(mask)) != 2
    ):
        return None
    if mask.ndim > 2 and len(mask) not in (1, batch):
        return None
    if mask.min() < 0:
        return f"{call} == 0"
    corner = mask.reshape(-1, *mask.shape[-2:])[0, -1, 0]  # the last query may always see the first key
    return f"{call} != 0" if (corner if keeps is None else keeps) else f"{call} == 0"


def _is_turned(function: FunctionType, catalogue: Catalogue) -> bool:
    """Whether a caller may change the result before an attention gets it. If so, its polarity proves nothing."""
    for module in catalogue.modules:
        files = {f.__code__.co_filename for d in catalogue.definitions.values() for f in d.functions}
        for file in files | {getattr(module, "__file__", None) or ""}:
            lines = [
                ast.unparse(n) for n in ast.walk(parsed(file)) if isinstance(n, ast.Assign | ast.Return | ast.Expr)
            ]
            uses = [line for line in lines if f"{function.__name__}(" in line]
            held = [name for line in uses if " = " in line for name in re.findall(r"\w+", line.partition(" = ")[0])]
            later = (rf"(~|1 - |logical_not\(){name}\b|\b{name}( == |\.logical_not|\.eq)" for name in held)
            if any(re.search(_TURNED, line) for line in uses) or any(
                re.search(p, line) and "masked_fill" not in line for p in later for line in lines
            ):
                return True
    return False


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
    for arguments in _arguments(function, options, [*inputs, *length, *width]):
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
