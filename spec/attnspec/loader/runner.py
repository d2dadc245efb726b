"""Run one module's top level a statement at a time: every definition, and only the assignments that are needed."""

import __future__

import ast
import copy
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from functools import cached_property, partial
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from attnspec.loader import syntax
from attnspec.loader.absent import HOOK, Absent, AbsentError, one_line
from attnspec.loader.definitions import Namespace, Rewriter, is_pipeline, may_be_module
from attnspec.loader.guard import Guard, Refused, under
from attnspec.loader.imports import run_import
from attnspec.loader.needs import Needs
from attnspec.loader.scope import Scope
from attnspec.loader.sources import Source

Failure = (Exception, Refused, SystemExit)
_NOT_RUN = ast.Assert | ast.Raise | ast.Delete | ast.Pass | ast.Global


class Runner:
    def __init__(self, source: Source, scope: Scope, folder: Path) -> None:
        self.source, self.scope, self.folder = source, scope, folder
        self.globals = scope.globals
        self.flags = 0
        self.broken: dict[str, str] = {}
        self.classes: dict[str, ast.ClassDef] = {}  # the statement that last defined each
        self._needs = Needs(source.tree)
        self._rewriter = Rewriter(self)
        self._ahead = dict.fromkeys(source.tree.body)
        self._mains: list[ast.stmt] = []
        self._settled: set[str] = set()  # names that the `__main__` block may not touch
        # Each statement that was passed over, with what it would have read and what stands for its names.
        self._skipped: dict[ast.stmt, tuple[Namespace, dict[str, Absent]]] = {}
        self._awaited: dict[Absent, object] = {}  # the values that came later for such stand-ins
        scope[HOOK] = self

    # Called from the rewritten code.

    def fill(self, slot: int) -> object:
        return self._rewriter.slots[slot](sys._getframe(1).f_locals)

    # The whole module.

    def run(self) -> None:
        for node in self.source.tree.body:
            if node in self._ahead:
                del self._ahead[node]
                self._statement(node)
        self.globals.update({name: Absent(name, reason) for name, reason in self.source.lost.names.items()})
        self.broken |= self.source.lost.parts

    def run_main(self) -> None:
        """Add the names that are set only under `if __name__ == "__main__"`."""
        present = {name for name, value in self.globals.items() if not isinstance(value, Absent)}
        self._settled = present.union(self.scope.deferred)
        while self._mains:
            self._statement(self._mains.pop(0))
        self._settled = set()

    def want(self, names: Iterable[str]) -> dict[Absent, object]:
        """Another module asks for these. What is needed after all runs now, on the values that it had then."""
        self._needs.ask(names)
        due = {node: self._skipped.pop(node) for node in list(self._skipped) if self._needs.includes(node)}
        for node, (inputs, stand_ins) in due.items():
            present = {name: self.globals[name] for name in (*inputs, *stand_ins)}
            self.globals.update({name: self._arrived(value) for name, value in inputs.items()})
            self._statement(node)
            self._awaited.update({value: self.globals[name] for name, value in stand_ins.items()})
            self.globals.update({name: self._arrived(value) for name, value in present.items()})
        return self._awaited

    def _arrived(self, value: object) -> object:
        return self._awaited.get(value, value) if isinstance(value, Absent) else value

    def run_ahead(self, name: str) -> None:
        """Run now the later statement that defines a name: cells are out of order, or imports go in a circle."""
        with under(None):
            if node := next((node for node in self._binders.get(name, ()) if node in self._ahead), None):
                del self._ahead[node]
                self._statement(node)

    @cached_property
    def _binders(self) -> dict[str, list[ast.stmt]]:
        binders = defaultdict(list)
        for node in self._ahead:
            for name in syntax.binds(node):
                binders[name].append(node)
        return binders

    # Running code.

    def compiled(self, node: ast.stmt | ast.expr) -> CodeType:
        tree, mode = (ast.Expression(node), "eval") if isinstance(node, ast.expr) else (ast.Module([node], []), "exec")
        with warnings.catch_warnings(action="ignore"):
            code: CodeType = compile(tree, str(self.source.path), mode, self.flags, dont_inherit=True)
        return code

    def _execute(
        self, node: ast.stmt | ast.expr, local: Namespace, any_package: bool = False, may_build: bool = False
    ) -> Any:
        code = self.compiled(node)
        guard = under(Guard(self.folder, any_package, may_build)) if syntax.has_call(node) else nullcontext()
        with self.scope.taking_paths(), guard:
            return eval(code, self.globals, local)

    def value(
        self, node: ast.expr, name: str, local: Namespace, any_package: bool = False, may_build: bool = False
    ) -> Any:
        try:
            return self._execute(node, local, any_package, may_build)
        except Failure as error:
            return self._absent(name, node, error)

    def call(self, decorator: Callable[[object], object], decorated: object) -> object:
        with under(Guard(self.folder, any_package=HOOK not in getattr(decorator, "__builtins__", ()), may_build=True)):
            return decorator(decorated)

    def member(self, node: ast.stmt, local: Namespace) -> None:
        """A statement in a class body that is neither a definition nor a plain assignment."""
        try:
            self._execute(node, local, may_build=True)
        except Failure as error:
            local.update({name: self._absent(name, node, error) for name in syntax.binds(node)})

    def _absent(self, name: str, node: ast.stmt | ast.expr, error: BaseException) -> Absent:
        if isinstance(error, AbsentError):
            return Absent(name, error.absent.reason, error.absent.package)
        what = f"was not run, as {error}" if isinstance(error, Refused) else f"failed with {one_line(error)}"
        return Absent(name, f"{self.source.where(node.lineno)} {what}")

    # Statements. Inside a `try`, what Python would raise is raised, so that the user's own fallback runs.

    def _block(self, nodes: Iterable[ast.stmt], trying: bool = False) -> None:
        for node in nodes:
            self._statement(node, trying)

    def _statement(self, node: ast.stmt, trying: bool = False) -> None:
        try:
            if isinstance(node, ast.If):
                self._if(node, trying)
            elif isinstance(node, ast.Try):
                self._try(node, trying)
            elif isinstance(node, ast.ImportFrom) and node.module == "__future__":
                if any(alias.name == "annotations" for alias in node.names):
                    self.flags = __future__.annotations.compiler_flag
            elif isinstance(node, syntax.Import):
                run_import(self.scope, node, trying, self._settled)
            elif isinstance(node, syntax.Definition):
                self._define(node)
            elif isinstance(node, ast.With):
                self._with(node, trying)
            elif syntax.bare_calls(node) if isinstance(node, ast.Expr) else not isinstance(node, _NOT_RUN):
                self._assign(node, trying)
        except Failure as error:
            if not isinstance(node, ast.If | ast.Try):
                self._give_up(node, error)
            if trying and isinstance(error, Exception) and not isinstance(error, AbsentError):
                raise

    def _if(self, node: ast.If, trying: bool) -> None:
        if syntax.is_main_guard(node):
            if not self.source.is_notebook:
                self._mains += node.body
            self._block(node.body if self.source.is_notebook else node.orelse, trying)
            return
        try:
            taken = self._execute(ast.copy_location(ast.UnaryOp(ast.Not(), node.test), node.test), self.globals)
        except Failure as error:
            self._undecided(node, error)
        else:
            self._block(node.orelse if taken else node.body, trying)

    def _undecided(self, node: ast.If, error: BaseException) -> None:
        """With no way to tell the branch, only what has no rival is defined."""
        rivals = set().union(*map(syntax.binds, node.body)) & set().union(*map(syntax.binds, node.orelse))
        for child in (*node.body, *node.orelse):
            if isinstance(child, syntax.Definition | syntax.Import) and not syntax.binds(child) & {
                *rivals,
                *self.globals,
            }:
                self._statement(child)
            elif not isinstance(child, syntax.Import) or syntax.binds(child) & rivals:
                self._give_up(child, error)

    def _try(self, node: ast.Try, trying: bool) -> None:
        try:
            self._block(node.body, trying=True)
        except Exception as error:
            for name in set().union(*map(syntax.binds, node.body)):
                if name not in self.globals and name not in self.scope.deferred and name not in self.scope:
                    self.globals[name] = self._absent(name, node, error)
            for handler in node.handlers:
                caught = self.value(handler.type, "", self.globals) if handler.type else Exception
                if isinstance(caught, type | tuple) and isinstance(error, caught):
                    self._block(handler.body, trying)
                    break
        else:
            self._block(node.orelse, trying)
        self._block(node.finalbody, trying)

    def _with(self, node: ast.With, trying: bool) -> None:
        """Whole if it can be, as when it reads a config; otherwise its body alone."""
        try:
            if any(isinstance(child, syntax.Definition | syntax.Import) for child in syntax.in_scope(node)):
                raise Refused("it holds definitions")
            if syntax.binds(node) & self._settled:
                raise Refused("it would replace a value")
            self._assign(node, trying)
        except Failure as error:
            if trying and isinstance(error, OSError):
                raise
            for name in set().union(*map(syntax.binds, node.items)) - self._settled:
                self.globals[name] = self._absent(name, node, error)
            self._block(node.body, trying)

    def _define(self, node: syntax.Definition, at_once: bool = False) -> None:
        if node.name in self._settled:
            return
        if at_once or not is_pipeline(node, self.scope.deferred.keys() - self.globals.keys()):
            with under(None):
                exec(self.compiled(self._rewriter.definition(node)), self.globals)
            self.broken.pop(node.name, None)
            if isinstance(node, ast.ClassDef):
                self.classes[node.name] = node
        else:
            self.globals.pop(node.name, None)
            self.scope.deferred[node.name] = partial(self._define_late, node)

    def _define_late(self, node: syntax.Definition) -> object:
        try:
            self._define(node, at_once=True)
        except Failure as error:
            return self._absent(node.name, node, error)
        return self.globals[node.name]

    def _is_needed(self, node: ast.stmt) -> bool:
        if not syntax.has_call(node):  # it costs nothing, unless it would import a package or lacks a value
            inputs = syntax.reads(node)
            held = (self.globals.get(name) for name in inputs)
            if not inputs & self.scope.deferred.keys() and not any(isinstance(value, Absent) for value in held):
                return True
        receivers = (
            syntax.root(call) or "" for call in syntax.bare_calls(node) if isinstance(call.func, ast.Attribute)
        )
        if any(name in self.globals and not self.scope.is_library(name) for name in receivers):
            return True
        return "sys.path" in ast.unparse(node) or self._needs.includes(node)

    def _assign(self, node: ast.stmt, trying: bool) -> None:
        if (syntax.binds(node) | syntax.patches(node)) & self._settled:
            return
        for target in syntax.stores(node):
            if self.scope.is_library(syntax.root(target) or "") and not ast.unparse(target).startswith("sys.path"):
                if ast.unparse(target).startswith(("torch.", "nn.", "F.")) and self._assigns_code(node):
                    self.broken[ast.unparse(target)] = f"{self.source.where(node.lineno)} patches torch itself"
                raise Refused("it changes a library's settings")
        if not self._is_needed(node):
            self._skip(node)
        elif isinstance(node, ast.AnnAssign):
            if node.value:
                self._assign(ast.copy_location(ast.Assign([node.target], node.value), node), trying)
        else:
            if isinstance(node, ast.Assign) and not trying:
                node = copy.copy(node)
                node.value = self._rewriter.entries(node.value, may_build=False)
            self._execute(node, self.globals)

    def _skip(self, node: ast.stmt) -> None:
        inputs = {name: self.globals[name] for name in syntax.reads(node) & self.globals.keys()}
        self._give_up(node, Refused("no definition needs it"))
        held = {name: self.globals.get(name) for name in syntax.binds(node)}
        if stand_ins := {name: value for name, value in held.items() if isinstance(value, Absent)}:
            self._skipped[node] = inputs, stand_ins

    def _assigns_code(self, node: ast.stmt) -> bool:
        value = getattr(node, "value", node)
        return isinstance(value, ast.Lambda) or isinstance(
            self.globals.get(getattr(value, "id", "")), type | FunctionType
        )

    def _give_up(self, node: ast.stmt, error: BaseException) -> None:
        """Make Absent whatever the statement would have set, so that no stale value is checked in its place."""
        if isinstance(node, syntax.Import):
            return
        defined = {child.name: child for child in syntax.in_scope(node) if isinstance(child, syntax.Definition)}
        for name in syntax.binds(node) - self._settled:
            held, absent = self.globals.get(name), self._absent(name, node, error)
            if child := defined.get(name):
                is_part = child is node and syntax.names_a_part(name)
                if may_be_module(child) if isinstance(child, ast.ClassDef) else is_part:
                    self.broken[name] = absent.reason
            elif isinstance(held, type | FunctionType | ModuleType):
                if not _wraps(node, name):
                    continue  # `attention = Attention()` in a demonstration does not cost the function of that name
                self._break(name, absent)
            self.globals[name] = absent
        for name in self._needs.patched(node) - self._settled:
            self._break(name, self._absent(name, node, error))
        for target in syntax.stores(node):
            self._spoil(target, self._absent(ast.unparse(target), node, error))

    def _break(self, name: str, absent: Absent) -> None:
        held = self.globals.get(name)
        if self.scope.is_projects(name) and (hasattr(held, "forward") or syntax.names_a_part(name)):
            self.broken[name] = f"it is changed later, and {absent.reason}"

    def _spoil(self, target: ast.Attribute | ast.Subscript, absent: Absent) -> None:
        name = syntax.root(target) or ""
        if name in self._settled or name not in self.globals or self.scope.is_library(name):
            return
        owner = self.value(target.value, name, self.globals)
        if isinstance(target, ast.Attribute) and not isinstance(owner, Absent):
            with suppress(*Failure):
                setattr(owner, target.attr, absent)
        elif isinstance(owner, dict) and isinstance(target, ast.Subscript) and isinstance(target.slice, ast.Constant):
            owner[target.slice.value] = absent
        elif owner is self.globals[name] and not isinstance(owner, Absent):  # a table that was left half filled
            self.globals[name] = Absent(name, absent.reason, absent.package)


def _wraps(node: ast.stmt, name: str) -> bool:
    """As in `attention = decorate(attention)`."""
    given = (value for call in ast.walk(node) if isinstance(call, ast.Call) for value in call.args)
    return isinstance(node, ast.Assign) and any(isinstance(value, ast.Name) and value.id == name for value in given)
