"""Bind the functions and methods that make masks for a caller to pass in."""

import ast
import linecache
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from types import FunctionType
from typing import Any

import numpy as np
from torch import Tensor

from attnspec.account import candidates
from attnspec.account.arguments import argument_lists
from attnspec.account.ledger import Ledger
from attnspec.account.mentions import MASKED_FILLS, called, named, nodes_of
from attnspec.account.passed_masks import as_the_project_calls
from attnspec.account.unwritten import stub
from attnspec.bind.binding import Binding, Unbound
from attnspec.bind.catalogue import Catalogue, Definition
from attnspec.bind.certain_crashes import uses_an_unknown_name
from attnspec.bind.failures import ADAPTER_HINT, as_crash, stopped_by
from attnspec.bind.global_values import global_values
from attnspec.bind.traits import holds_attention
from attnspec.bind.trials import Bench, Guess, Trial
from attnspec.loader.modules import in_site_packages
from attnspec.observe.builders import read_builder
from attnspec.observe.scores import Scores
from attnspec.paper.cases import Sizes
from attnspec.paper.masks import is_causal_or_padding, other_triangle
from attnspec.paper.oracle import Array
from attnspec.trace.graph import array
from attnspec.trace.syntax import parsed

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


def bind_builders_beside(model: Definition, ledger: Ledger, scope: dict[str, Any]) -> None:
    """For a model that a running Python hands over, if its caller passes it masks: those of its notebook or module."""
    calls = [each for each in ledger.reported if isinstance(each, Binding) and not each.options.get("partial")]
    takes_masks = any(call.polarities and "tokens" in call.guess.inputs for call in calls)
    if not takes_masks or any(in_site_packages(function.__code__.co_filename) for function in model.functions):
        return
    every = ledger.catalogue.definitions.values()
    functions = [each for each in every if not each.is_class and not stub(each)]
    has_rival = any(each.is_module and holds_attention(each) and each not in ledger.covered for each in every)
    bind_mask_builders([model, *functions], ledger, scope, may_be_for_another=has_rival)


def bind_mask_builders(
    asked: list[Definition], ledger: Ledger, scope: dict[str, Any], may_be_for_another: bool = False
) -> None:
    """Those that a model calls are left out, since it was checked with the masks that they make."""
    models = [each for each in ledger.reported if isinstance(each, Binding) and not each.options.get("partial")]
    polarities = {keeps for model in models for keeps in model.polarities if not may_be_for_another}
    builders = [each for each in _builders(asked, models, scope) if each.function.__code__ not in ledger.fully_checked]
    for builder in builders:
        is_handed_on = len(polarities) == 1 and not _may_be_inverted(builder.function.__name__, ledger.catalogue)
        for binding in builder.bindings(next(iter(polarities)) if is_handed_on else None):
            if binding.guess in builder.inverted:
                binding.options["read_at"] = _mask_applied_at(models, builder.bench)
            ledger.reported.append(binding)
            ledger.add_checked_lines(builder.bench.coverage_of(binding.guess).lines)
    ledger.reported += _models_with_built_masks(models, builders, ledger)
    _report_failures(builders, ledger)


def _report_failures(builders: list["_Builder"], ledger: Ledger) -> None:
    for builder in {each.function: each for each in builders}.values():  # one that failed may have run inside another
        is_owed = builder.function.__code__ not in ledger.fully_checked and candidates.must_be_checked(builder.function)
        if is_owed and (outcome := builder.failure()):
            ledger.reported.append(outcome)


def _models_with_built_masks(models: list[Binding], builders: list["_Builder"], ledger: Ledger) -> list[Binding]:
    """Each model again, called with the builders' masks as its project calls it."""
    shapes = {(b.function.__name__, number): shape for b in builders for number, shape in b.shapes.items()}
    if not shapes or not (neighbours := ledger.catalogue.program.neighbours):
        return []
    return list(filter(None, (as_the_project_calls(model, shapes, neighbours) for model in models)))


def _mask_applied_at(models: list[Binding], bench: Bench) -> str | None:
    """The other line that could be mended, when a builder and an attention disagree on what True means."""
    for model in (model for model in models if model.polarities):
        for site in bench.attempt(model.guess, "masked", {}).sites or ():
            if maskings := Scores(site).maskings:
                return maskings[-1].place.cited
    return None


@dataclass
class _Builder:
    function: FunctionType
    guess: Guess  # builds the module that it is a method of, or just names it
    callee: str
    bench: Bench
    trials: list[Trial] = field(default_factory=list)
    shapes: dict[int, tuple[int, ...]] = field(default_factory=dict)  # of the masks that it returns, by their places
    inverted: list[Guess] = field(default_factory=list)  # the calls whose mask has the wrong polarity

    def _attempt(self, expression: str, padding: int | None = None) -> Trial:
        guess = replace(self.guess, body=(f"return {expression}",))
        if padding is None:
            return self.bench.attempt(guess)
        return self.bench.attempt(guess, "masked", {"tokens": padding})

    def _note(self, trial: Trial) -> None:
        """Of those that raised, only the one that got furthest is kept, since a tape may be large."""
        failed = [each for each in (*self.trials, trial) if each.error]
        self.trials = [each for each in (*self.trials, trial) if not each.error]
        self.trials += [max(failed, key=_steps)] if failed else []

    def bindings(self, true_keeps: bool | None) -> list[Binding]:
        """One for each mask that it returns. `true_keeps` is what True must mean in them, or None if that is open."""
        for arguments in argument_lists(self.function, _ARGUMENTS, _OTHERWISE):
            call = f"{self.callee}({arguments})"
            self._note(trial := self._attempt(call))
            if not trial.run or trial.run.error or not trial.guess.inputs:
                continue
            if {"keep", "causal"} & set(trial.guess.inputs):  # it converts a mask
                true_keeps = None
            padding = trial.run.padding().get("tokens", 0)
            returns_several = self._attempt(f"{call}.shape").error
            items = [f"{call}[{number}]" for number in range(4)] if returns_several else [call]
            if found := [binding for item in items if (binding := self._binding(item, padding, true_keeps))]:
                self.shapes = {number: result.shape for number, result in enumerate(trial.run.results)}
                return found
        return []

    def _binding(self, expression: str, padding: int, true_keeps: bool | None) -> Binding | None:
        """The arguments were guessed, so a result that is like no mask at all is no evidence of anything."""
        run = self._attempt(f"torch.as_tensor({expression})", padding).run
        if not run or not run.results:
            return None
        visible = _as_visible_keys(expression, array(run.results[0].value), self.guess.sizes, true_keeps)
        trial = self._attempt(f"torch.as_tensor({visible})", padding) if visible else None
        if not trial or not trial.run or trial.error:
            return None
        mask = read_builder(trial.run)
        is_right, is_inverted = (is_causal_or_padding(grid, mask.keep) for grid in (mask.allows, ~mask.allows))
        if is_inverted:
            self.inverted.append(trial.guess)
        if is_right or is_inverted or other_triangle(mask.allows[0]):
            return Binding(trial.guess, "mask_builder", {"padding": padding})
        return None

    def failure(self) -> Binding | Unbound | None:
        """None if what it returns shows that it is something else than a mask builder."""
        runs = [trial.run for trial in self.trials if trial.run and not trial.run.error]
        if any(run.results and all(_is_no_mask(node.value) for node in run.results) for run in runs):
            return None
        name, remedy = self.guess.name, f"To check it, {ADAPTER_HINT}"
        if runs:
            return Unbound(name, f"It ran, but returned no mask that is causal or hides padding. {remedy}")
        best = max(self.trials, key=_steps)
        assert best.error
        if uses_an_unknown_name(best.error):
            return as_crash(best.guess, best.error)
        return Unbound(name, f"The best guess, {Binding(best.guess).assumed}, {stopped_by(best.error, remedy)}")


def _is_no_mask(value: Tensor) -> bool:
    """A mask has two values at most, and is no single number, as a loss is."""
    return len(value.unique()) > 2 or (value.dim() == 0 and value.is_floating_point())


def _steps(trial: Trial) -> int:
    return len(trial.run.tape.nodes) if trial.run else 0


def _builders(asked: list[Definition], models: list[Binding], scope: dict[str, Any]) -> Iterator[_Builder]:
    """The plain functions, and the methods of bound models that those do not call themselves."""
    for definition in asked:
        owner = next((model.guess for model in models if model.guess.name == definition.name), None)
        for function, tree in definition.trees_by_function.items():
            name = function.__name__
            if name in ("__init__", "forward") or not candidates.may_build_a_mask(tree):
                continue
            if not definition.is_class and not definition.has_attention:
                guess = Guess(name, definition.text, overrides=tuple(global_values(definition).needed))
                yield _Builder(function, guess, "module", Bench(scope))
            elif owner and name not in called(nodes_of(definition)):
                guess = replace(owner, name=f"{definition.name}.{name}")
                yield _Builder(function, guess, f"module.{name}", Bench(scope))


def _as_visible_keys(call: str, mask: Array, sizes: Sizes, true_keeps: bool | None) -> str | None:
    """An expression that is True where a query may see a key; None if this is no mask."""
    if mask.shape == (sizes.B, sizes.L, 1):  # it marks the padding, to clear those positions
        call, mask, true_keeps = f"{call}[..., 0]", mask[..., 0], None
    if mask.shape == (sizes.B, sizes.L):
        call, mask = f"{call}[:, None]", mask[:, None]
    is_a_grid = mask.ndim <= 4 and mask.shape[-2:] in ((1, sizes.L), (sizes.L, sizes.L))
    if not is_a_grid or (mask.ndim > 2 and len(mask) not in (1, sizes.B)) or len(np.unique(mask)) != 2:
        return None
    if mask.min() < 0:  # it is added to the scores
        return f"{call} == 0"
    if true_keeps is None:  # the last query may always see the first key
        true_keeps = bool(mask.reshape(-1, *mask.shape[-2:])[0, -1, 0])
    return f"{call} != 0" if true_keeps else f"{call} == 0"


def _may_be_inverted(builder: str, catalogue: Catalogue) -> bool:
    """Whether a caller may change the result before an attention gets it. If so, its polarity proves nothing."""
    if builder.startswith("_"):
        return True
    files = {function.__code__.co_filename for d in catalogue.definitions.values() for function in d.functions}
    files |= {getattr(module, "__file__", None) or "" for module in catalogue.modules}
    if not catalogue.program.neighbours:  # in a running notebook, any cell may be the caller
        files |= {name for name, entry in linecache.cache.items() if len(entry) > 1 and entry[1] is None}
    return any(_inverts_result_of(builder, parsed(file)) for file in files)


def _inverts_result_of(builder: str, file: ast.Module) -> bool:
    """In the statement that calls it; or later, through a variable, other than to fill the scores."""
    simple = [node for node in ast.walk(file) if isinstance(node, ast.Assign | ast.Return | ast.Expr)]
    holders: set[str] = set()
    for statement in simple:
        nodes = list(ast.walk(statement))
        if builder in called(nodes):
            if any(map(_inverted, nodes)) or named(nodes) & {*MASKED_FILLS, "where", "T", "mT", "transpose"}:
                return True
            targets = statement.targets if isinstance(statement, ast.Assign) else []
            holders |= named(node for target in targets for node in ast.walk(target))
    later = (statement for statement in simple if holders and not MASKED_FILLS & called(ast.walk(statement)))
    operands = (_inverted(node) for statement in later for node in ast.walk(statement))
    return bool(holders & named(filter(None, operands)))


def _inverted(node: ast.AST) -> ast.expr | None:
    """The operand of an expression that may swap True and False."""
    match node:
        case (
            ast.UnaryOp(ast.Invert(), operand)
            | ast.BinOp(ast.Constant(1), ast.Sub(), operand)
            | ast.Compare(operand, [ast.Eq()], [ast.Constant(0)])
            | ast.Compare(operand, [ast.NotEq()])
            | ast.Call(ast.Attribute(_, "logical_not"), [operand])
            | ast.Call(ast.Attribute(operand, "logical_not" | "logical_not_" | "eq"))
        ):
            return operand
    return None
