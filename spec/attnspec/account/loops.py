"""Find the code's own decoding loops for a model, and a call on which each runs."""

import ast
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from attnspec.account.ledger import Ledger
from attnspec.account.mentions import called
from attnspec.account.uncovered import losses_and_loops, scopes
from attnspec.bind.cache_uses import function_text
from attnspec.bind.calls import Plan
from attnspec.bind.catalogue import Definition
from attnspec.bind.decoding_loops import loop_calls, takes_the_model
from attnspec.bind.set_up import reset_call, reset_methods, set_up_calls
from attnspec.bind.slot_options import with_numbers
from attnspec.bind.slots import annotation, parameters
from attnspec.bind.trials import Bench
from attnspec.errors import describe
from attnspec.loader import syntax
from attnspec.observe.decoders import Decoder, DecoderError, Instance
from attnspec.observe.generation import Generation, LanguageModel
from attnspec.paper.cases import Sizes
from attnspec.trace.frames import raised_at
from attnspec.trace.lines import Lines

_MOST_LOOPS = 3
_NAMED_A_LOOP = r"generat|sampl|decod|complet"


@dataclass
class LoopSearch:
    definition: Definition
    module: object  # an instance of it, which is only looked at
    plan: Plan
    ledger: Ledger

    @cached_property
    def candidates(self) -> list[list[str]]:
        """For each method or function that looks like a loop, the calls to try."""
        if self.plan.inputs != {"tokens"} or len(self.plan.methods) > 1:
            return []
        found = []
        for function, tree in self.definition.trees_by_function.items():
            method = getattr(self.module, function.__name__, None)
            if function.__name__ != "forward" and callable(method) and _is_a_loop(tree):
                found.append(
                    list(loop_calls(f"module.{function.__name__}", parameters(method), self.plan, self.module))
                )
        for other in self.ledger.catalogue.asked():
            if not other.is_class and any(map(_is_a_loop, other.trees)) and self._is_for_this_model(other):
                found.append(list(loop_calls(other.text, other.parameters, self.plan, self.module)))
        return [calls for calls in found if calls][:_MOST_LOOPS]

    def _is_for_this_model(self, function: Definition) -> bool:
        """By the annotation of its parameter, or since the program has no other model of tokens."""
        taking = next(filter(takes_the_model, function.parameters), None)
        if not taking or self.definition.name in re.findall(r"\w+", annotation(taking)):
            return bool(taking)
        modules = (each for each in self.ledger.catalogue.definitions.values() if each.is_module)
        others = (module for module in modules if module not in self.definition.reach)
        return not any("Embedding(" in part.source for other in others for part in other.reach)

    def runs(self, bench: Bench, instance: Instance, whole: Decoder) -> dict[str, Generation]:
        """Those that can be judged, each under the text of its call."""
        try:
            model = LanguageModel(instance, whole)
        except DecoderError:
            return {}
        texts = ([function_text(self._prepared(call, instance.sizes)) for call in calls] for calls in self.candidates)
        return dict(filter(None, (self._first_run(model, bench, each) for each in texts)))

    def _first_run(self, model: LanguageModel, bench: Bench, texts: list[str]) -> tuple[str, Generation] | None:
        error = None
        for text in texts:
            with suppress(DecoderError):
                with Lines().noting() as lines:
                    run = Generation(model, bench.evaluate(text))
                if run.can_be_judged():
                    self.ledger.lines.add(lines)
                    return text, run
                error = error or (run.raised if len(run.calls) > 1 else None)
        if error:
            at, why = raised_at(error, self.definition.name).cited, describe(error).rstrip(".")
            self.ledger.notes.append(f"A decoding loop was not checked: after its first step it raised {why}, at {at}.")
        return None

    def _prepared(self, call: str, sizes: Sizes) -> str:
        """After the set-up, unless a loop does that; and after the reset, if the project's scripts do that."""
        first = [with_numbers(each, replace(sizes, B=1)) for each in set_up_calls(self.module)[:1]]
        first = [each for each in first if not self._is_called_by_a_loop(each)]
        if (resets := reset_methods(self.module)) and not self._called_by_scripts().isdisjoint(resets):
            first.append(reset_call(resets))
        return f"({', '.join([*first, call])})[-1]" if first else call

    def _is_called_by_a_loop(self, call: str) -> bool:
        name = call.removeprefix("module.").partition("(")[0]
        trees = (tree for each in self.ledger.catalogue.definitions.values() for tree in each.trees)
        return any(_is_a_loop(tree) and name in called(ast.walk(tree)) for tree in trees)

    def _called_by_scripts(self) -> set[str]:
        """The names that the project calls outside the model's classes, and outside the target's decoding loops."""
        own, entries = {part.name for part in self.definition.reach}, self._entries
        outside = (scope for file in entries for scope in scopes(file) if scope.name.partition(".")[0] not in own)
        bodies = [scope.body for scope in outside if not _has_a_decoding_loop(scope.body)]
        nodes = [node for body in bodies for statement in body for node in syntax.in_scope(statement)]
        return called([*nodes, *(node for tree in self._other_files() for node in ast.walk(tree))])

    @property
    def _entries(self) -> set[str]:
        return {str(entry.__file__) for entry in self.ledger.catalogue.program.entries}

    def _other_files(self) -> Iterator[ast.Module]:
        """Those of the project that mention the model."""
        neighbours = self.ledger.catalogue.program.neighbours
        sources = neighbours.sources(mentioning=self.definition.name) if neighbours else ()
        return (source.tree for source in sources if str(source.path) not in self._entries)

    def project_decodes(self) -> bool:
        """Whether there is a decoding loop anywhere near, whether or not it can be called."""
        functions = (n for tree in self._other_files() for n in ast.walk(tree) if isinstance(n, ast.FunctionDef))
        bodies = [scope.body for file in self._entries for scope in scopes(file)]
        return any(map(_has_a_decoding_loop, bodies)) or any(map(_is_a_loop, functions))


def _has_a_decoding_loop(body: list[ast.stmt]) -> bool:
    return any(kind == "decoding loop" for kind, _ in losses_and_loops(body))


def _is_a_loop(function: ast.FunctionDef) -> bool:
    """By its look, or by its name if it has a loop at all."""
    if not any(isinstance(node, ast.For | ast.While) for node in ast.walk(function)):
        return False
    kinds = {kind for kind, _ in losses_and_loops(function.body)}
    return kinds == {"decoding loop"} or (not kinds and bool(re.search(_NAMED_A_LOOP, function.name)))
