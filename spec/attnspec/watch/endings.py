"""End a script's loops early, so that what comes after them runs too."""

import ast
from collections.abc import Iterable, Iterator
from functools import reduce
from typing import Any, NamedTuple

from attnspec.watch.places import frames
from attnspec.watch.watcher import Watcher

NAME = "__attnspec_loops__"  # of the `Loops` among the builtins
UPDATES = 3
_BACKWARDS = 256  # with no update, however many are accumulated
_PASSES = 8  # of a loop that neither trains nor decodes one sentence
_TOKENS = 40  # enough to pass the context of a small model
# Where the trainers of libraries keep their own switches, from `self`: Hugging Face's, Lightning's and Ignite's.
_SWITCHES = ("control.should_training_stop", "should_stop", "should_terminate")


class _Counts(NamedTuple):
    updates: int
    backwards: int
    passes: int
    steps: int
    linked: int


class Loops:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self.has_ended_any = False
        self._at_last_switch = 0  # updates

    def _counts(self) -> _Counts:
        watcher = self._watcher
        updating, steps = watcher.updating, watcher.steps
        return _Counts(updating.count, updating.backwards, watcher.passes, steps.count, steps.linked)

    def rounds(self) -> Iterator[bool]:
        """True for each round that a loop may still make. It always makes two, to show what one leaves to the next."""
        start, done = self._counts(), 0
        while done < 2 or (now := self._counts()) == start or not _is_enough(start, now, done):
            yield True
            done += 1

    def over(self, items: Iterable[Any]) -> Iterator[Any]:
        """For a `for` loop."""
        rounds = self.rounds()
        for item in items:
            if not next(rounds, False):
                self.has_ended_any = True
                return
            yield item

    def goes_on(self, rounds: Iterator[bool]) -> bool:
        """For a `while` loop."""
        is_allowed = next(rounds, False)
        self.has_ended_any |= not is_allowed
        return is_allowed

    def stop_trainers(self) -> None:
        """A library's loop is not rewritten, and is asked to stop."""
        if self._watcher.updating.count < self._at_last_switch + UPDATES:
            return
        self._at_last_switch = self._watcher.updating.count
        for frame in frames():
            if "self" in frame.f_code.co_varnames[:1]:
                for switch in _SWITCHES:
                    *path, name = switch.split(".")
                    holder = reduce(lambda owner, key: _own(owner).get(key), path, frame.f_locals.get("self"))
                    if _own(holder).get(name) is False:
                        setattr(holder, name, True)
                        self.has_ended_any = True


def _own(holder: object) -> dict[str, Any]:
    return getattr(holder, "__dict__", {})


def _is_enough(start: _Counts, now: _Counts, rounds: int) -> bool:
    done = _Counts(*(after - before for before, after in zip(start, now, strict=True)))
    if done.updates or done.backwards:
        return done.updates >= UPDATES or done.backwards >= _BACKWARDS
    decodes_one_sentence = done.linked and done.steps - done.linked <= 1
    return rounds >= _TOKENS if decodes_one_sentence else done.passes >= _PASSES


class _Rewriter(ast.NodeTransformer):
    """A loop that calls nothing cannot run a model, and one in `forward` or in a generator is not ours to end."""

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        is_generator = any(isinstance(inner, ast.Yield | ast.YieldFrom) for inner in ast.walk(node))
        return node if node.name == "forward" or is_generator else self.generic_visit(node)

    def visit_For(self, node: ast.For) -> ast.AST:
        if _calls(node.body):
            node.iter = _ours("over", node.iter, node.iter)
        return self.generic_visit(node)

    def visit_ListComp(self, node: ast.ListComp) -> ast.AST:
        first = node.generators[0]
        if _calls([node.elt]) and not first.is_async:
            first.iter = _ours("over", first.iter, first.iter)
        return self.generic_visit(node)

    def visit_While(self, node: ast.While) -> ast.AST | list[ast.AST]:
        self.generic_visit(node)
        if not _calls(node.body):
            return node
        name = f"__rounds_{node.lineno}__"
        start = ast.Assign([ast.Name(name, ast.Store())], _ours("rounds", node.test))
        node.test = ast.BoolOp(ast.And(), [node.test, _ours("goes_on", node.test, ast.Name(name, ast.Load()))])
        return [ast.copy_location(start, node), node]


def _calls(body: Iterable[ast.AST]) -> bool:
    return any(isinstance(inner, ast.Call) for node in body for inner in ast.walk(node))


def _ours(method: str, at: ast.expr, *arguments: ast.expr) -> ast.expr:
    function = ast.Attribute(ast.Name(NAME, ast.Load()), method, ast.Load())
    return ast.copy_location(ast.Call(function, list(arguments), []), at)


def with_endings(tree: ast.Module) -> ast.Module:
    """Every line stays where it was."""
    rewritten: ast.Module = ast.fix_missing_locations(_Rewriter().visit(tree))
    return rewritten
