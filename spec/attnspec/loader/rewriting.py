"""Rewrite a class or function so that no default, annotation, decorator, base or class attribute can stop it.

Each such expression becomes a call back into the loader, which tries it and supplies a stand-in where it fails.
Function bodies and line numbers are left as they are.
"""

import ast
import builtins
import copy
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FunctionType

from attnspec.loader.absent import HOOK, Absent, AbsentError
from attnspec.loader.errors import Failed, our_code, users_code
from attnspec.loader.evaluator import Evaluator, Namespace
from attnspec.loader.syntax import Definition, binds, has_call, in_scope, may_be_module

# These keep the meaning, take seconds, and hide the operations from the trace. They are left off.
_COMPILERS = re.compile(r"(torch\.)?(jit\.(script|script_method)|compiler\.disable|_dynamo\.\w+)|torch\.compile")
_PLAIN_TYPES = {"int", "float", "bool", "str"}


class Rewriter:
    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator, self._globals = evaluator, evaluator.scope.globals
        self._callbacks: list[Callable[[Namespace], object]] = []
        evaluator.scope[HOOK] = self._call_back

    def _call_back(self, number: int) -> object:
        """The rewritten code calls this, by the name HOOK."""
        local = sys._getframe(1).f_locals
        with our_code():
            return self._callbacks[number](local)

    def _call_of(self, callback: Callable[[Namespace], object], replacing: ast.AST) -> ast.expr:
        """An expression that calls the callback with the namespace in which it is evaluated."""
        self._callbacks.append(callback)
        call = ast.Call(ast.Name(HOOK, ast.Load()), [ast.Constant(len(self._callbacks) - 1)], [])
        return ast.fix_missing_locations(ast.copy_location(call, replacing))

    def _or_absent(self, node: ast.expr, name: str, may_build: bool = True) -> ast.expr:
        """The expression, changed to give an Absent of this name where it fails."""
        if isinstance(node, ast.Constant | ast.Lambda):
            return node
        node = self.entry_by_entry(node, may_build)
        return self._call_of(partial(self._evaluator.value, node, name, may_build=may_build), node)

    def entry_by_entry(self, node: ast.expr, may_build: bool) -> ast.expr:
        """Let `{"vocab": len(chars), "width": 64}` and `Config(vocab=len(chars))` lose one entry, and not all."""
        if isinstance(node, ast.Call) and node.args and _is_compiler(node):
            return node.args[0]
        node = copy.copy(node)
        if isinstance(node, ast.Dict):
            node.values = [
                self._or_absent(value, str(key.value), may_build) if isinstance(key, ast.Constant) else value
                for key, value in zip(node.keys, node.values, strict=True)
            ]
        elif isinstance(node, ast.Call):
            node.keywords = [copy.copy(keyword) for keyword in node.keywords]
            for keyword in node.keywords:
                if keyword.arg:
                    keyword.value = self._or_absent(keyword.value, keyword.arg, may_build)
        return node

    def definition(self, original: Definition) -> Definition:
        node: Definition = copy.copy(original)
        node.decorator_list = [self._call_of(partial(self._decorator, each), each) for each in node.decorator_list]
        if isinstance(node, ast.ClassDef):
            heir = copy.copy(node)
            node.bases = [
                base if isinstance(base, ast.Starred) else self._call_of(partial(self._base, base, heir), base)
                for base in node.bases
            ]
            node.body = [self._member(statement) for statement in node.body]
        else:
            node.args = self._signature(node.args)
            node.returns = node.returns and self._annotation(node.returns)
        return node

    def _signature(self, node: ast.arguments) -> ast.arguments:
        last_positional = [*node.posonlyargs, *node.args][-len(node.defaults) :]
        positional = zip(last_positional, node.defaults, strict=False)
        by_keyword = zip(node.kwonlyargs, node.kw_defaults, strict=True)
        return ast.arguments(
            posonlyargs=[self._parameter(each) for each in node.posonlyargs],
            args=[self._parameter(each) for each in node.args],
            vararg=node.vararg and self._parameter(node.vararg),
            kwonlyargs=[self._parameter(each) for each in node.kwonlyargs],
            kwarg=node.kwarg and self._parameter(node.kwarg),
            defaults=[self._or_absent(default, each.arg) for each, default in positional],
            kw_defaults=[default and self._or_absent(default, each.arg) for each, default in by_keyword],
        )

    def _parameter(self, node: ast.arg) -> ast.arg:
        return ast.copy_location(ast.arg(node.arg, node.annotation and self._annotation(node.annotation)), node)

    def _member(self, node: ast.stmt) -> ast.stmt:
        """A statement of a class body."""
        if isinstance(node, Definition):
            return self.definition(node)
        node = copy.copy(node)
        if isinstance(node, ast.AnnAssign):
            node.annotation = self._annotation(node.annotation)
            node.value = node.value and self._or_absent(node.value, ast.unparse(node.target))
        elif isinstance(node, ast.Assign) and all(isinstance(target, ast.Name) for target in node.targets):
            node.value = self._or_absent(node.value, ast.unparse(node.targets[0]))
        elif not any(isinstance(child, Definition) for child in in_scope(node)) and not _does_nothing(node):
            return ast.copy_location(ast.Expr(self._call_of(partial(self._run_member, node), node)), node)
        return node

    def _annotation(self, node: ast.expr) -> ast.expr:
        """As it is where it can be evaluated with what is loaded already, and otherwise as text."""
        if self._evaluator.future_flags or isinstance(node, ast.Constant) or getattr(node, "id", None) in _PLAIN_TYPES:
            return node
        if not has_call(node):
            loaded = {**self._globals, "__builtins__": builtins}
            with suppress(Failed), users_code():
                if not isinstance(eval(self._evaluator.compiled(node), loaded), Absent):
                    return node
        return ast.copy_location(ast.Constant(ast.unparse(node)), node)

    # The callbacks.

    def _run_member(self, node: ast.stmt, local: Namespace) -> None:
        try:
            self._evaluator.run(node, local, may_build=True)
        except Failed as failed:
            local.update({name: self._evaluator.absent(name, node, failed.error) for name in binds(node)})

    def _base(self, node: ast.expr, heir: ast.ClassDef, local: Namespace) -> object:
        """A base class whose package is missing is replaced, by a torch module if it may have been one."""
        base = self._evaluator.value(node, ast.unparse(node), local, any_package=True)
        if not isinstance(base, Absent):
            return base
        if base.package is None:
            raise AbsentError(base)
        if len(heir.bases) > 1 and not re.search("Module|Model$", base.name):
            return type("Mixin", (), {})
        if not may_be_module(heir):
            return type("Base", (), {})
        from attnspec.loader.missing_bases import stand_in

        return stand_in(base)

    def _decorator(self, node: ast.expr, local: Namespace) -> object:
        """A decorator whose package is missing is left off."""
        if _is_compiler(node):
            return _unchanged
        decorator = self._evaluator.value(node, ast.unparse(node), local, any_package=True)
        if isinstance(decorator, Absent) and decorator.package:
            is_top_level = local is self._globals
            return (lambda decorated: self._attach_if_method(node, decorated)) if is_top_level else _unchanged
        if isinstance(decorator, FunctionType) and decorator.__module__ != "dataclasses":
            return lambda decorated: self._evaluator.decorate(decorator, decorated)
        return decorator

    def _attach_if_method(self, decorator: ast.expr, function: object) -> object:
        """A decorated function of `self` outside a class is a method: `@add_to_class(Model)`, or `self: Model`."""
        if isinstance(function, FunctionType) and function.__code__.co_varnames[:1] == ("self",):
            named = [self._globals.get(node.id) for node in ast.walk(decorator) if isinstance(node, ast.Name)]
            for owner in (*named, function.__annotations__.get("self")):
                if isinstance(owner, type):
                    setattr(owner, function.__name__, function)
        return function


def _is_compiler(node: ast.expr) -> bool:
    """Or a call of one."""
    return bool(_COMPILERS.fullmatch(ast.unparse(node.func if isinstance(node, ast.Call) else node)))


def _unchanged(decorated: object) -> object:
    return decorated


def _does_nothing(node: ast.stmt) -> bool:
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))
