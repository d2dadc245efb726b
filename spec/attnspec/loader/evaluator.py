"""Run single statements and expressions in one of the user's modules, under the work guard."""

import ast
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from types import CodeType
from typing import Any

from attnspec.loader.absent import HOOK, Absent, as_absent_error
from attnspec.loader.errors import Failed, Refused, one_line, users_code
from attnspec.loader.scope import Scope
from attnspec.loader.syntax import has_call
from attnspec.loader.work_guard import Guard, under

Namespace = dict[str, Any]
Code = ast.stmt | ast.expr


class Evaluator:
    """`any_package` and `may_build` are the permissions of a Guard."""

    def __init__(self, scope: Scope, folder: Path) -> None:
        self.scope, self._folder = scope, folder
        self.future_flags = 0  # set by `from __future__ import annotations`

    def compiled(self, node: Code) -> CodeType:
        tree, mode = (ast.Expression(node), "eval") if isinstance(node, ast.expr) else (ast.Module([node], []), "exec")
        with warnings.catch_warnings(action="ignore"):
            code: CodeType = compile(tree, str(self.scope.source.path), mode, self.future_flags, dont_inherit=True)
        return code

    def run(
        self, node: Code, local: Namespace | None = None, any_package: bool = False, may_build: bool = False
    ) -> Any:
        """`local` is the namespace of a class body. Raises Failed."""
        guard = under(Guard(self._folder, any_package, may_build)) if has_call(node) else nullcontext()
        with users_code():
            code = self.compiled(node)
            with self.scope.taking_paths(), guard:
                return eval(code, self.scope.globals, local)

    def value(self, node: ast.expr, name: str, local: Namespace | None = None, **permissions: bool) -> Any:
        """The expression's value, or else an Absent of this name."""
        try:
            return self.run(node, local, **permissions)
        except Failed as failed:
            return self.absent(name, node, failed.error)

    def decorate(self, decorator: Callable[[object], object], decorated: object) -> object:
        """A library's decorator may call any package. The user's own is held to the usual ones."""
        is_from_a_library = HOOK not in getattr(decorator, "__builtins__", ())
        with under(Guard(self._folder, any_package=is_from_a_library, may_build=True)):
            return decorator(decorated)

    def absent(self, name: str, node: Code, error: BaseException) -> Absent:
        """What stands for a name that the code would have set, had the error not stopped it."""
        if cause := as_absent_error(error):
            return cause.absent.renamed(name)
        what = f"was not run, as {error}" if isinstance(error, Refused) else f"failed with {one_line(error)}"
        return Absent(name, f"{self.scope.source.where(node.lineno)} {what}")
