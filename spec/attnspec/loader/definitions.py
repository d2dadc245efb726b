"""Rewrite a class or function so that no default, annotation, decorator, base or class attribute can stop it.

Each such expression becomes a call back into the loader, which tries it and supplies a stand-in where it fails.
Function bodies and line numbers are left as they are.
"""

import ast
import builtins
import copy
import re
from collections.abc import Callable
from types import FunctionType
from typing import TYPE_CHECKING, Any

from attnspec.loader.absent import HOOK, Absent, AbsentError
from attnspec.loader.syntax import Definition, has_call, in_scope, root

if TYPE_CHECKING:
    from attnspec.loader.runner import Runner

Namespace = dict[str, Any]
# These keep the meaning, take seconds, and hide the operations from the trace.
_COMPILERS = re.compile(r"(torch\.)?(jit\.(script|script_method)|compiler\.disable|_dynamo\.\w+)|torch\.compile")
_PLAIN_TYPES = {"int", "float", "bool", "str"}
_PIPELINE = re.compile(r"Data|Collator|Tokeniz|Trainer|Callback")
_MODULE_LIKE = re.compile(r"Module|Model|\bdef forward\(|\bnn\.")


def may_be_module(definition: ast.ClassDef) -> bool:
    return bool(definition.bases and _MODULE_LIKE.search(ast.unparse(definition).partition("(")[2]))


def is_pipeline(definition: Definition, unloaded: set[str]) -> bool:
    """A class for data or training, not worth importing its base's package for until it is used."""
    if not isinstance(definition, ast.ClassDef) or may_be_module(definition):
        return False
    return any(root(base) in unloaded and _PIPELINE.search(ast.unparse(base)) for base in definition.bases)


class Rewriter:
    def __init__(self, runner: "Runner") -> None:
        self.runner = runner
        self.slots: list[Callable[[Namespace], object]] = []

    def _slot(self, node: ast.AST, fill: Callable[[Namespace], object]) -> ast.expr:
        self.slots.append(fill)
        call = ast.parse(f"{HOOK}.fill({len(self.slots) - 1})", mode="eval").body
        for part in ast.walk(call):
            ast.copy_location(part, node)
        return call

    def value(self, node: ast.expr, name: str, may_build: bool = True) -> ast.expr:
        if isinstance(node, ast.Constant | ast.Lambda):
            return node
        node = self.entries(node, may_build)
        return self._slot(node, lambda local: self.runner.value(node, name, local, may_build=may_build))

    def entries(self, node: ast.expr, may_build: bool) -> ast.expr:
        """Let `{"vocab": len(chars), "width": 64}` and `Config(vocab=len(chars))` lose one entry, and not all."""
        if isinstance(node, ast.Call) and node.args and _COMPILERS.fullmatch(ast.unparse(node.func)):
            return node.args[0]
        node = copy.copy(node)
        if isinstance(node, ast.Dict):
            node.values = [
                self.value(value, str(key.value), may_build) if isinstance(key, ast.Constant) else value
                for key, value in zip(node.keys, node.values, strict=True)
            ]
        elif isinstance(node, ast.Call):
            node.keywords = [copy.copy(keyword) for keyword in node.keywords]
            for keyword in node.keywords:
                keyword.value = self.value(keyword.value, keyword.arg, may_build) if keyword.arg else keyword.value
        return node

    def definition(self, node: Definition) -> Definition:
        original, node = node, copy.copy(node)
        node.decorator_list = [self._decorator(decorator) for decorator in node.decorator_list]
        if isinstance(node, ast.ClassDef):
            assert isinstance(original, ast.ClassDef)
            node.bases = [self._base(base, original) for base in node.bases]
            node.body = [member for statement in node.body for member in self._member(statement)]
            return node
        node.args = arguments = copy.copy(node.args)
        positional = [*arguments.posonlyargs, *arguments.args]
        pairs = zip(positional[len(positional) - len(arguments.defaults) :], arguments.defaults, strict=True)
        arguments.defaults = [self.value(default, argument.arg) for argument, default in pairs]
        arguments.kw_defaults = [
            default and self.value(default, argument.arg)
            for argument, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
        ]
        for group in ("posonlyargs", "args", "kwonlyargs"):
            setattr(arguments, group, [self._argument(argument) for argument in getattr(arguments, group)])
        arguments.vararg = arguments.vararg and self._argument(arguments.vararg)
        arguments.kwarg = arguments.kwarg and self._argument(arguments.kwarg)
        node.returns = node.returns and self._annotation(node.returns)
        return node

    def _argument(self, node: ast.arg) -> ast.arg:
        return (
            ast.copy_location(ast.arg(node.arg, self._annotation(node.annotation)), node) if node.annotation else node
        )

    def _member(self, node: ast.stmt) -> list[ast.stmt]:
        if isinstance(node, Definition):
            return [self.definition(node)]
        node = copy.copy(node)
        if isinstance(node, ast.AnnAssign):
            node.annotation = self._annotation(node.annotation)
            node.value = node.value and self.value(node.value, ast.unparse(node.target))
        elif isinstance(node, ast.Assign) and all(isinstance(target, ast.Name) for target in node.targets):
            node.value = self.value(node.value, ast.unparse(node.targets[0]))
        elif not any(isinstance(child, Definition) for child in in_scope(node)) and not _is_text(node):
            return [ast.copy_location(ast.Expr(self._slot(node, lambda local: self.runner.member(node, local))), node)]
        return [node]

    def _annotation(self, node: ast.expr) -> ast.expr:
        """As it is where it can be evaluated with what is loaded already, and otherwise as text."""
        if self.runner.flags or isinstance(node, ast.Constant) or getattr(node, "id", None) in _PLAIN_TYPES:
            return node
        try:
            known = {**self.runner.globals, "__builtins__": builtins}
            if not has_call(node) and not isinstance(eval(self.runner.compiled(node), known), Absent):
                return node
        except Exception:
            pass
        return ast.copy_location(ast.Constant(ast.unparse(node)), node)

    def _base(self, node: ast.expr, heir: ast.ClassDef) -> ast.expr:
        def fill(local: Namespace) -> object:
            base = self.runner.value(node, ast.unparse(node), local, any_package=True)
            if not isinstance(base, Absent):
                return base
            if base.package is None:
                raise AbsentError(base)
            if len(heir.bases) > 1 and not re.search("Module|Model$", base.name):
                return type("Mixin", (), {})
            if not may_be_module(heir):
                return type("Base", (), {})
            from attnspec.loader.torch_side import stand_in

            return stand_in(base)

        return node if isinstance(node, ast.Starred) else self._slot(node, fill)

    def _decorator(self, node: ast.expr) -> ast.expr:
        def fill(local: Namespace) -> object:
            if _COMPILERS.fullmatch(ast.unparse(node.func if isinstance(node, ast.Call) else node)):
                return lambda decorated: decorated
            decorator = self.runner.value(node, ast.unparse(node), local, any_package=True)
            if isinstance(decorator, Absent) and decorator.package:
                return lambda decorated: self._attach(decorated, node) if local is self.runner.globals else decorated
            if isinstance(decorator, FunctionType) and decorator.__module__ != "dataclasses":
                return lambda decorated: self.runner.call(decorator, decorated)
            return decorator

        return self._slot(node, fill)

    def _attach(self, function: object, decorator: ast.expr) -> object:
        """A decorated function of `self` is a method: `@add_to_class(Model)`, or `@patch` on `self: Model`."""
        if isinstance(function, FunctionType) and function.__code__.co_varnames[:1] == ("self",):
            named = [self.runner.globals.get(node.id) for node in ast.walk(decorator) if isinstance(node, ast.Name)]
            for owner in (*named, function.__annotations__.get("self")):
                if isinstance(owner, type):
                    setattr(owner, function.__name__, function)
        return function


def _is_text(node: ast.stmt) -> bool:
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))
