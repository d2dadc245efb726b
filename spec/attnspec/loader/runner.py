"""Run one module's top level a statement at a time: every definition, and only the assignments that are needed."""

import __future__

import ast
import copy
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from types import FunctionType, ModuleType
from typing import NamedTuple

from attnspec.loader import syntax
from attnspec.loader.absent import Absent, as_absent_error
from attnspec.loader.errors import Failed, Refused, our_code, users_code
from attnspec.loader.evaluator import Evaluator, Namespace
from attnspec.loader.import_statements import run_import
from attnspec.loader.needed_statements import NeededStatements
from attnspec.loader.rewriting import Rewriter
from attnspec.loader.scope import Scope
from attnspec.loader.work_guard import under

_NEVER_RUN = ast.Assert | ast.Raise | ast.Delete | ast.Pass | ast.Global
_PIPELINE_BASE = re.compile(r"Data|Collator|Tokeniz|Trainer|Callback")


class _Skipped(NamedTuple):
    """What it takes to run a statement later, as it would have run in its place."""

    inputs: Namespace  # the values that it would have read
    outputs: dict[str, Absent]  # what stands for the names that it sets


class Runner:
    def __init__(self, scope: Scope, folder: Path) -> None:
        self.broken: dict[str, str] = {}  # the parts that could not be defined, and why
        self.classes: dict[str, ast.ClassDef] = {}  # the statement that last defined each
        self._scope, self._source, self._globals = scope, scope.source, scope.globals
        self._evaluator = Evaluator(scope, folder)
        self._rewriter = Rewriter(self._evaluator)
        self._needed = NeededStatements(scope.source.tree)
        self._unreached = dict.fromkeys(scope.source.tree.body)
        self._main_block: list[ast.stmt] = []
        self._protected: set[str] = set()  # while the `__main__` block runs, the names that it may not touch
        self._skipped: dict[ast.stmt, _Skipped] = {}
        self._late_values: dict[Absent, object] = {}  # for the outputs of skipped statements that ran after all
        scope.run_ahead = self._run_ahead

    # The whole module.

    def run(self) -> None:
        for node in self._source.tree.body:
            if node in self._unreached:
                del self._unreached[node]
                self._statement(node)
        self._globals.update({name: Absent(name, reason) for name, reason in self._source.lost.names.items()})
        self.broken |= self._source.lost.parts

    def run_main(self) -> None:
        """Add the names that are set only under `if __name__ == "__main__"`."""
        present = {name for name, value in self._globals.items() if not isinstance(value, Absent)}
        self._protected = present.union(self._scope.deferred)
        while self._main_block:
            self._statement(self._main_block.pop(0))
        self._protected = set()

    def provide(self, names: Iterable[str]) -> dict[Absent, object]:
        """Run the skipped statements that these names need. Gives the true value of each of their stand-ins."""
        self._needed.add(names)
        due = {node: self._skipped.pop(node) for node in list(self._skipped) if self._needed.includes(node)}
        for node, (inputs, outputs) in due.items():
            present = {name: self._globals[name] for name in (*inputs, *outputs)}
            self._globals.update(with_late_values(inputs, self._late_values))
            self._statement(node)
            self._late_values.update({absent: self._globals[name] for name, absent in outputs.items()})
            self._globals.update(with_late_values(present, self._late_values))
        return self._late_values

    def _run_ahead(self, name: str) -> None:
        """Run now the later statement that defines a name: cells are out of order, or imports go in a circle."""
        with under(None), our_code():
            if node := next((node for node in self._binders.get(name, ()) if node in self._unreached), None):
                del self._unreached[node]
                self._statement(node)

    @cached_property
    def _binders(self) -> dict[str, list[ast.stmt]]:
        binders = defaultdict(list)
        for node in self._unreached:
            for name in syntax.binds(node):
                binders[name].append(node)
        return binders

    # Statements. With `in_try`, a failure is raised too, so that the user's own fallback runs.

    def _block(self, nodes: Iterable[ast.stmt], in_try: bool) -> None:
        for node in nodes:
            self._statement(node, in_try)

    def _statement(self, node: ast.stmt, in_try: bool = False) -> None:
        try:
            self._dispatch(node, in_try)
        except Failed as failed:
            if not isinstance(node, ast.If | ast.Try):  # their statements have seen to their own names
                self._give_up(node, failed.error)
            python_would_raise = isinstance(failed.error, Exception) and not as_absent_error(failed.error)
            if in_try and python_would_raise:
                raise

    def _dispatch(self, node: ast.stmt, in_try: bool) -> None:
        match node:
            case ast.If():
                self._if(node, in_try)
            case ast.Try():
                self._try(node, in_try)
            case ast.With():
                self._with(node, in_try)
            case ast.ImportFrom("__future__", aliases):
                if any(alias.name == "annotations" for alias in aliases):
                    self._evaluator.future_flags = __future__.annotations.compiler_flag
            case ast.Import() | ast.ImportFrom():
                with users_code():
                    run_import(self._scope, node, in_try, self._protected)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                self._definition(node)
            case ast.Expr() if not syntax.bare_calls(node):
                pass
            case _ if not isinstance(node, _NEVER_RUN):
                self._run_if_needed(node, in_try)

    def _if(self, node: ast.If, in_try: bool) -> None:
        if not syntax.is_main_guard(node):
            self._branch(node, in_try)
        elif self._source.is_notebook:
            self._block(node.body, in_try)
        else:
            self._main_block += node.body
            self._block(node.orelse, in_try)

    def _branch(self, node: ast.If, in_try: bool) -> None:
        try:  # with `not`, the user's own frame asks for the truth, and an Absent can refuse
            is_false = self._evaluator.run(ast.copy_location(ast.UnaryOp(ast.Not(), node.test), node.test))
        except Failed as failed:
            self._undecided(node, failed.error)
        else:
            self._block(node.orelse if is_false else node.body, in_try)

    def _undecided(self, node: ast.If, error: BaseException) -> None:
        """With no way to tell the branch, a definition or an import runs only if nothing else has its name."""
        in_both = syntax.binds(*node.body) & syntax.binds(*node.orelse)
        for child in (*node.body, *node.orelse):
            is_contested = any(name in in_both or name in self._globals for name in syntax.binds(child))
            if isinstance(child, syntax.Definition | syntax.Import) and not is_contested:
                self._statement(child)
            else:
                self._give_up(child, error)

    def _try(self, node: ast.Try, in_try: bool) -> None:
        try:
            self._block(node.body, in_try=True)
        except Failed as failed:
            for name in syntax.binds(*node.body).difference(self._globals, self._scope.deferred, self._scope):
                self._globals[name] = self._evaluator.absent(name, node, failed.error)
            if handler := next((each for each in node.handlers if self._catches(each, failed.error)), None):
                self._block(handler.body, in_try)
        else:
            self._block(node.orelse, in_try)
        self._block(node.finalbody, in_try)

    def _catches(self, handler: ast.ExceptHandler, error: BaseException) -> bool:
        named = self._evaluator.value(handler.type, "") if handler.type else Exception
        kinds = named if isinstance(named, tuple) else (named,)
        return any(kind is each for kind in kinds for each in type(error).__mro__)

    def _with(self, node: ast.With, in_try: bool) -> None:
        """Whole if it can be, as when it reads a config; otherwise its body alone."""
        try:
            if any(isinstance(child, syntax.Definition | syntax.Import) for child in syntax.in_scope(node)):
                raise Failed(Refused("it holds definitions"))
            if syntax.binds(node) & self._protected:
                raise Failed(Refused("it would replace a value"))
            self._run_if_needed(node, in_try)
        except Failed as failed:
            if in_try and isinstance(failed.error, OSError):
                raise
            for name in syntax.binds(*node.items) - self._protected:
                self._globals[name] = self._evaluator.absent(name, node, failed.error)
            self._block(node.body, in_try)

    # Classes and functions.

    def _definition(self, node: syntax.Definition) -> None:
        if node.name in self._protected:
            return
        if isinstance(node, ast.ClassDef) and self._can_wait(node):
            self._globals.pop(node.name, None)
            self._scope.deferred[node.name] = partial(self._define_late, node)
        else:
            self._define(node)

    def _can_wait(self, node: ast.ClassDef) -> bool:
        """A class for data or training is not worth importing its base's package for, until it is used."""
        unloaded = self._scope.deferred.keys() - self._globals.keys()
        bases = (ast.unparse(base) for base in node.bases if syntax.root(base) in unloaded)
        return any(map(_PIPELINE_BASE.search, bases)) and not syntax.may_be_module(node)

    def _define(self, node: syntax.Definition) -> None:
        with under(None):
            rewritten = self._rewriter.definition(node)
            with users_code():
                exec(self._evaluator.compiled(rewritten), self._globals)
        self.broken.pop(node.name, None)
        if isinstance(node, ast.ClassDef):
            self.classes[node.name] = node

    def _define_late(self, node: ast.ClassDef) -> object:
        try:
            self._define(node)
        except Failed as failed:
            return self._evaluator.absent(node.name, node, failed.error)
        return self._globals[node.name]

    # Assignments, calls and loops.

    def _run_if_needed(self, node: ast.stmt, in_try: bool) -> None:
        if (syntax.binds(node) | syntax.patches(node)) & self._protected:
            return
        self._refuse_changes_to_libraries(node)
        if not self._is_needed(node):
            self._skip(node)
        elif isinstance(node, ast.AnnAssign):
            if node.value:
                self._run_if_needed(ast.copy_location(ast.Assign([node.target], node.value), node), in_try)
        else:
            if isinstance(node, ast.Assign) and not in_try:
                node = copy.copy(node)
                node.value = self._rewriter.entry_by_entry(node.value, may_build=False)
            self._evaluator.run(node)

    def _refuse_changes_to_libraries(self, node: ast.stmt) -> None:
        for target in syntax.stores(node):
            if self._scope.is_library(syntax.root(target)) and not syntax.uses_sys_path(target):
                if ast.unparse(target).startswith(("torch.", "nn.", "F.")) and self._assigns_code(node):
                    self.broken[ast.unparse(target)] = f"{self._source.where(node.lineno)} patches torch itself"
                raise Failed(Refused("it changes a library's settings"))

    def _assigns_code(self, node: ast.stmt) -> bool:
        value = getattr(node, "value", None)
        if isinstance(value, ast.Name):
            return isinstance(self._globals.get(value.id), type | FunctionType)
        return isinstance(value, ast.Lambda)

    def _is_needed(self, node: ast.stmt) -> bool:
        receivers = syntax.receivers(node) & self._globals.keys()
        may_change_an_object = not all(map(self._scope.is_library, receivers))
        return self._is_free(node) or may_change_an_object or syntax.uses_sys_path(node) or self._needed.includes(node)

    def _is_free(self, node: ast.stmt) -> bool:
        """Whether it calls nothing, imports no package by reading its name, and has all its inputs."""
        if syntax.has_call(node):
            return False
        inputs = syntax.reads(node)
        return not any(name in self._scope.deferred or isinstance(self._globals.get(name), Absent) for name in inputs)

    def _skip(self, node: ast.stmt) -> None:
        inputs = {name: self._globals[name] for name in syntax.reads(node) & self._globals.keys()}
        self._give_up(node, Refused("no definition needs it"))
        held = {name: self._globals.get(name) for name in syntax.binds(node)}
        if outputs := {name: value for name, value in held.items() if isinstance(value, Absent)}:
            self._skipped[node] = _Skipped(inputs, outputs)

    # A statement that did not run. No stale value may be checked in place of what it would have set.

    def _give_up(self, node: ast.stmt, error: BaseException) -> None:
        if isinstance(node, syntax.Import):
            return
        absent = partial(self._evaluator.absent, node=node, error=error)
        for name in syntax.binds(node) - self._protected:
            self._lose_name(node, absent(name))
        for name in self._needed.patched(node) - self._protected:
            self._note_lost_patch(absent(name))
        for target in syntax.stores(node):
            self._lose_member(target, absent(ast.unparse(target)))

    def _lose_name(self, node: ast.stmt, absent: Absent) -> None:
        name = absent.name
        defined = [each for each in syntax.in_scope(node) if isinstance(each, syntax.Definition) and each.name == name]
        if defined:
            is_module = isinstance(defined[-1], ast.ClassDef) and syntax.may_be_module(defined[-1])
            if is_module or (isinstance(node, syntax.Function) and syntax.names_a_part(name)):
                self.broken[name] = absent.reason
        elif isinstance(self._globals.get(name), type | FunctionType | ModuleType):
            if not _wraps(node, name):
                return  # `attention = Attention()` in a demonstration does not cost the function of that name
            self._note_lost_patch(absent)
        self._globals[name] = absent

    def _note_lost_patch(self, absent: Absent) -> None:
        name = absent.name
        if self._scope.is_projects(name) and (hasattr(self._globals[name], "forward") or syntax.names_a_part(name)):
            self.broken[name] = f"it is changed later, and {absent.reason}"

    def _lose_member(self, target: ast.Attribute | ast.Subscript, absent: Absent) -> None:
        name = syntax.root(target)
        if name in self._protected or name not in self._globals or self._scope.is_library(name):
            return
        owner = self._evaluator.value(target.value, name)
        if isinstance(owner, Absent):
            return
        if isinstance(target, ast.Attribute):
            with suppress(Failed), users_code():
                setattr(owner, target.attr, absent)
        elif isinstance(owner, dict) and isinstance(target.slice, ast.Constant):
            owner[target.slice.value] = absent
        elif owner is self._globals[name]:  # a table that was left half filled
            self._globals[name] = absent.renamed(name)


def with_late_values(names: Namespace, late: dict[Absent, object]) -> Namespace:
    return {name: late.get(value, value) if isinstance(value, Absent) else value for name, value in names.items()}


def _wraps(node: ast.stmt, name: str) -> bool:
    """As in `attention = decorate(attention)`."""
    given = (value for call in ast.walk(node) if isinstance(call, ast.Call) for value in call.args)
    return isinstance(node, ast.Assign) and any(isinstance(value, ast.Name) and value.id == name for value in given)
