"""Masks and caches that no run gave a value, so that the lines for them never ran."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType

from attnspec.account.mentions import MASKED_FILLS, called
from attnspec.account.uncovered import losses_and_loops
from attnspec.account.unrun import has_run
from attnspec.bind import names
from attnspec.bind.binding import Unbound
from attnspec.bind.catalogue import Definition
from attnspec.bind.next_tokens import JOINS
from attnspec.bind.usage import label
from attnspec.loader import syntax
from attnspec.loader.sources import place
from attnspec.trace.lines import Lines

_ADVICE = {
    "mask": "Pass it in an adapter: see docs/adapters.md.",
    "cache": "Say how it is called in an adapter: see docs/modern.md.",
}


def unexercised(definition: Definition, lines: Lines) -> Unbound | None:
    """For the first such mask or cache. Code that did not run can be told only by its look."""
    for function in _entered(definition, lines):
        for kind, name, first in (*function.unused_parameters(), *function.unused_holders()):
            at = place(function.code.co_filename, first.lineno)
            reason = f"No call that was tried gave it the {kind} `{name}`, so {at} never ran. {_ADVICE[kind]}"
            return Unbound(definition.name, reason)
    return None


def looked_for_an_input(definition: Definition, lines: Lines, usual: Lines) -> bool:
    """Whether these lines read an optional input that was left out, such as features to join on.

    A parameter that has a value in the usual run was not left out by us. To hand one on as that run does is no use.
    """
    for function in (each for part in definition.reach for each in _entered(part, lines)):
        handed_on = function.arguments_on(usual)
        variables = (node for node in ast.walk(function.tree) if isinstance(node, ast.Name) and node not in handed_on)
        read = {node.id for node in variables if (function.code.co_filename, node.lineno) in lines.ran}
        never_given = (name for name in function.never_given() if (function.code, name) not in usual.given)
        left_out = [name for name in never_given if name in read and not function.is_switched_off(name)]
        if any(not names.is_a_mask(name) and not names.is_about_a_cache(name) for name in left_out):
            return True
    return False


@dataclass
class _Function:
    code: CodeType
    tree: ast.FunctionDef
    lines: Lines

    def never_given(self) -> list[str]:
        """The parameters that were always None, False or 0."""
        parameters = self.code.co_varnames[: self.code.co_argcount + self.code.co_kwonlyargcount]
        return sorted(name for name in parameters if (self.code, name) not in self.lines.given)

    def arguments_on(self, lines: Lines) -> set[ast.expr]:
        """The arguments of its calls on these lines."""
        calls = (node for node in ast.walk(self.tree) if isinstance(node, ast.Call))
        ran = (call for call in calls if (self.code.co_filename, call.lineno) in lines.ran)
        return {argument for call in ran for argument in (*call.args, *(keyword.value for keyword in call.keywords))}

    def is_switched_off(self, name: str) -> bool:
        return (self.code, name) in self.lines.off

    def unused_parameters(self) -> Iterator[tuple[str, str, ast.stmt]]:
        """Each with its kind, and the first statement that waits for it."""
        for name in self.never_given():
            tests = (branch for branch in self._branches() if name in syntax.reads(branch.test))
            waiting = [s for branch in tests for block in (branch.body, branch.orelse) for s in self._skipped(block)]
            if not waiting:
                continue
            uses = (node for statement in waiting for node in ast.walk(statement) if isinstance(node, ast.Call))
            fills = MASKED_FILLS & called(call for call in uses if name in syntax.reads(call))
            if names.is_about_a_cache(name):
                yield "cache", name, waiting[0]
            elif (fills or _is_named_a_mask(name)) and not self.is_switched_off(name):
                yield "mask", name, waiting[0]

    def unused_holders(self) -> Iterator[tuple[str, str, ast.stmt]]:
        """The same for attributes and for the items of `**kwargs`, which no call is given."""
        for branch in self._branches():
            for holder, block in _presence_tests(branch):
                waiting = self._skipped(block)
                if waiting and self._is_out_of_reach(holder) and (kind := _kind_of_holder(holder, waiting, self.tree)):
                    yield kind, ast.unparse(holder), waiting[0]

    def _branches(self) -> list[ast.If]:
        ifs = (node for node in ast.walk(self.tree) if isinstance(node, ast.If))
        return [branch for branch in ifs if has_run(branch, self.code.co_filename, self.lines)]

    def _skipped(self, block: list[ast.stmt]) -> list[ast.stmt]:
        """The block, if it did not run, does more than refuse, and is no loss or loop."""
        if not block or isinstance(block[-1], ast.Raise) or has_run(block[0], self.code.co_filename, self.lines):
            return []
        return [] if any(losses_and_loops(block)) else block

    def _is_out_of_reach(self, holder: ast.expr) -> bool:
        """Whether it is an attribute, an item of `**kwargs`, or a variable that is set from one of those."""
        sources = {"self", self.tree.args.kwarg.arg} if self.tree.args.kwarg else {"self"}
        assignments = (node for node in ast.walk(self.tree) if isinstance(node, ast.Assign))
        copies = (syntax.binds(node) for node in assignments if syntax.root(node.value) in sources - {"self"})
        return syntax.root(holder) in sources.union(*copies)


def _entered(definition: Definition, lines: Lines) -> list[_Function]:
    functions = (_Function(function.__code__, tree, lines) for function, tree in definition.trees_by_function.items())
    return [each for each in functions if each.code in lines.entered and each.code.co_name != "__init__"]


def _is_named_a_mask(name: str) -> bool:
    return "mask" in name.lower() and names.is_a_mask(name)


def _presence_tests(branch: ast.If) -> Iterator[tuple[ast.expr, list[ast.stmt]]]:
    """Each value whose presence the branch tests, with the block for when it is there."""
    match branch.test:
        case ast.Compare(holder, [ast.IsNot()], [ast.Constant(None)]):
            yield holder, branch.body
        case ast.Compare(holder, [ast.Is()], [ast.Constant(None)]):
            yield holder, branch.orelse
        case ast.Compare(ast.Constant(str()) as key, [ast.In()], [ast.Name() as keywords]):
            yield ast.Subscript(keywords, key), branch.body


def _kind_of_holder(holder: ast.expr, waiting: list[ast.stmt], function: ast.FunctionDef) -> str | None:
    """A mask is named as one, or alone picks the cells to fill. A cache is joined to new values, and stored."""
    text = ast.unparse(holder)
    if _is_named_a_mask(label(holder)):
        return "mask"
    is_stored = any(ast.unparse(target) == text for statement in function.body for target in syntax.stores(statement))
    for call in (node for statement in waiting for node in ast.walk(statement) if isinstance(node, ast.Call)):
        inside = list(ast.walk(call.args[0])) if call.args else []
        if not any(isinstance(node, type(holder)) and ast.unparse(node) == text for node in inside):
            continue
        if label(call.func) in MASKED_FILLS and syntax.reads(call.args[0]) == syntax.reads(holder):
            return "mask"
        if label(call.func) in JOINS and (is_stored or names.is_about_a_cache(label(holder))):
            return "cache"
    return None
