"""Bind the functions and methods that make masks for a caller to pass in."""

import ast
import re
from collections.abc import Iterator
from dataclasses import replace
from types import FunctionType
from typing import Any

import numpy as np

from attnspec.account import candidates
from attnspec.account.ledger import Ledger
from attnspec.account.position_tables import argument_lists
from attnspec.bind.binding import Binding, Unbound
from attnspec.bind.catalogue import Catalogue, Definition
from attnspec.bind.failures import ADAPTER, stopped_by
from attnspec.bind.global_values import global_values
from attnspec.bind.trials import Bench, Guess, Trial
from attnspec.diagnose.masks import is_valid, triangle
from attnspec.observe.builders import read_builder
from attnspec.paper.oracle import Array
from attnspec.trace.graph import array
from attnspec.trace.source import parsed

_TURNED = r"~|== ?(0|False)|!=|logical_not|1(\.0?)? ?-|\.eq\(|masked_fill|where|\.m?T\b|transpose"
_LENGTH = ["tokens.size(1)", "tokens"]
_ARGUMENTS = {
    **dict.fromkeys(("max_len", "N", "d_model", "d_k", "d_v", "hidden"), _LENGTH),
    "device": ['"cpu"'],
    "padding": ["0"],
    "h": ["1"],
    "batch": ["tokens.size(0)"],
    "dtype": ["torch.float32"],
    "lengths": ["lengths", *_LENGTH],
    "mask": ["keep", "causal", "torch.where(keep, 0.0, -torch.inf)"],
    "config": ['SimpleNamespace(device="cpu", pad_idx=0, src_pad=0, trg_pad=0)'],
}
_OTHERWISE = ["tokens", "tokens.size(1)", "tokens.T", "x", "lengths"]


def bind_builders(asked: list[Definition], ledger: Ledger, scope: dict[str, Any]) -> None:
    outer = [b for b in ledger.bound if isinstance(b, Binding) and not b.options.get("partial")]
    polarities = {keeps for binding in outer for keeps in binding.keeps}
    entered = set(ledger.judged)  # by the models, which are checked with the masks that they make
    failed: dict[FunctionType, Unbound] = {}
    for function, guess, callee in _builders(asked, outer):
        if function.__code__ not in entered:
            search = _Search(function, guess, callee, Bench(scope))
            found = search.bindings(_polarity(function, ledger.catalogue, polarities))
            ledger.bound += found
            for binding in found:
                ledger.take_lines(search.bench.tour(binding.guess).lines)
            if not found and candidates.must_be_accounted_for(function) and (unbound := search.failure()):
                failed[function] = unbound
    ledger.bound += [unbound for function, unbound in failed.items() if function.__code__ not in ledger.judged]


def _builders(asked: list[Definition], outer: list[Binding]) -> Iterator[tuple[FunctionType, Guess, str]]:
    """Each with the guess that builds its owner, and the way to call it on that."""
    for definition in asked:
        owner = next((binding.guess for binding in outer if binding.guess.name == definition.name), None)
        for function, tree in definition.trees_by_function.items():
            name = function.__name__
            if name in ("__init__", "forward") or not candidates.is_mask_builder(name, ast.unparse(tree)):
                continue
            if not definition.is_class and not definition.has_attention:
                yield function, Guess(name, definition.text, settings=tuple(global_values(definition).needed)), "module"
            elif owner and f".{name}(" not in definition.source:
                yield function, replace(owner, name=f"{definition.name}.{name}"), f"module.{name}"


def _polarity(function: FunctionType, catalogue: Catalogue, polarities: set[bool]) -> bool | None:
    """Whether True must keep a key, as in the masks that the program's attentions take. None if that is open."""
    for_callers = not function.__name__.startswith("_") and not _is_turned(function, catalogue)
    return next(iter(polarities)) if len(polarities) == 1 and for_callers else None


class _Search:
    def __init__(self, function: FunctionType, guess: Guess, callee: str, bench: Bench) -> None:
        self.function, self.guess, self.callee, self.bench = function, guess, callee, bench
        self.trials: list[Trial] = []

    def _attempt(self, expression: str, padding: int | None = None) -> Trial:
        guess = replace(self.guess, body=(f"return {expression}",))
        return (
            self.bench.attempt(guess) if padding is None else self.bench.attempt(guess, "masked", {"tokens": padding})
        )

    def bindings(self, keeps: bool | None) -> list[Binding]:
        """For the first arguments that give a mask: one for each mask that it returns."""
        for arguments in argument_lists(self.function, _ARGUMENTS, _OTHERWISE):
            call = f"{self.callee}({arguments})"
            self.trials.append(trial := self._attempt(call))
            if trial.run and not trial.run.error and trial.guess.inputs:
                keeps = None if {"keep", "causal"} & set(trial.guess.inputs) else keeps  # it converts a mask
                padding = trial.run.padding().get("tokens", 0)
                items = [f"{call}[{number}]" for number in range(4)] if self._attempt(f"{call}.shape").error else [call]
                if found := [binding for item in items if (binding := self._binding(item, padding, keeps))]:
                    return found
        return []

    def _binding(self, expression: str, padding: int, keeps: bool | None) -> Binding | None:
        """The arguments were guessed, so a result that is like no mask at all is no evidence of anything."""
        run, sizes = self._attempt(f"torch.as_tensor({expression})", padding).run, self.guess.sizes
        read = run and run.results and _reading(expression, array(run.results[0].value), sizes.B, sizes.L, keeps)
        trial = self._attempt(f"torch.as_tensor({read})", padding) if read else None
        if not trial or not trial.run or trial.error:
            return None
        mask = read_builder(trial.run)
        if is_valid(mask, mask.allows) or is_valid(mask, ~mask.allows) or triangle(mask.allows[0]):
            return Binding(trial.guess, "mask_builder", {"padding": padding})
        return None

    def failure(self) -> Unbound | None:
        """None if it returns tensors with more than two values, and so is something else than a mask builder."""
        runs = [trial.run for trial in self.trials if trial.run and not trial.run.error]
        values = [[len(node.value.unique()) for node in run.results] for run in runs]
        if any(counts and min(counts) > 2 for counts in values):
            return None
        name, remedy = self.guess.name, f"To check it, {ADAPTER}"
        if runs:
            return Unbound(name, f"It ran, but returned no mask that is causal or hides padding. {remedy}")
        best = max(self.trials, key=lambda trial: len(trial.run.tape.nodes) if trial.run else 0)
        assert best.error
        return Unbound(name, f"The best guess, {Binding(best.guess).assumed}, {stopped_by(best.error, remedy)}")


def _reading(call: str, mask: Array, batch: int, length: int, keeps: bool | None) -> str | None:
    """An expression that is True where a query may see a key; None if this is no mask."""
    if mask.shape == (batch, length, 1):  # it marks the padding, to clear those positions
        call, mask, keeps = f"{call}[..., 0]", mask[..., 0], None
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
