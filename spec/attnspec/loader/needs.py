"""Which of a module's top-level statements its definitions, its importers or the binder can need."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

from attnspec.loader.syntax import (
    Definition,
    Function,
    Import,
    bare_calls,
    binds,
    declared_global,
    given,
    in_scope,
    patches,
    reads,
    root,
)

_CONFIG = re.compile(r"conf|cfg|args|param|hp|opt(s|ions?)?$|settings|flags|namespace|dict$", re.IGNORECASE)


class Needs:
    """Worked out on first use, as most model files have nothing at top level to ask about."""

    def __init__(self, tree: ast.Module) -> None:
        self._statements = [node for node in in_scope(tree) if isinstance(node, ast.stmt)]
        self._functions = {node.name: node for node in self._statements if isinstance(node, Function)}
        self._imported = set().union(*(binds(node) for node in self._statements if isinstance(node, Import)))
        self._facts: dict[str, tuple[set[str], set[str], set[str]]] = {}
        self._inputs: dict[str, set[str]] = defaultdict(set)
        self._names: set[str] = set()
        self._asked: set[str] = set()

    def ask(self, names: Iterable[str]) -> None:
        self._asked.update(names)

    def includes(self, statement: ast.stmt) -> bool:
        """One that changes an object always counts, since that object may go by other names too."""
        queue = [*self._asked, *self._seeds] if self._asked or not self._names else []
        self._asked = set()
        while queue:
            if (name := queue.pop()) not in self._names:
                self._names.add(name)
                queue += self._inputs.get(name, ())
        return bool(self._changed(statement) or (binds(statement) | self._handed_over(statement)) & self._names)

    def patched(self, statement: ast.stmt) -> set[str]:
        """The names on whose objects it surely sets something, itself or through this module's functions."""
        names = patches(statement).union(*(facts[0] for facts in self._reached(statement)))
        for call in bare_calls(statement):
            if function := self._functions.get(root(call) or ""):
                values = dict(zip((argument.arg for argument in function.args.args), call.args, strict=False))
                values |= {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
                names |= {root(values[name]) or "" for name in _patched_by(function) & values.keys()}
        return names

    @cached_property
    def _seeds(self) -> set[str]:
        classes = {node.name for node in self._statements if isinstance(node, ast.ClassDef) and _is_record(node)}
        seeds = set()
        for node in self._statements:
            if isinstance(node, Definition):
                seeds |= reads(node) | {node.name}
            elif isinstance(node, ast.If):
                seeds |= reads(node.test)
            elif not isinstance(node, Import | ast.Try):
                inputs = reads(node)
                for name in binds(node) | self._handed_over(node):
                    self._inputs[name] |= inputs
                if self._changed(node) or ast.unparse(node).startswith("sys.path"):
                    seeds |= inputs
            if isinstance(node, ast.Assign | ast.AnnAssign) and _holds_config(node, classes):
                seeds |= binds(node)
        return seeds

    def _handed_over(self, statement: ast.stmt) -> set[str]:
        """As in `nn.init.normal_(table)` or `patch(Model)`."""
        return set().union(*map(given, bare_calls(statement)))

    def _changed(self, statement: ast.stmt) -> set[str]:
        through_calls = (patched | others for patched, others, _ in self._reached(statement))
        return patches(statement).union(self._receivers(statement), *through_calls)

    def _receivers(self, statement: ast.stmt) -> set[str]:
        """As in `parser.add_argument()`. A package's own function, such as torch.manual_seed, sets nothing of ours."""
        methods = (call for call in bare_calls(statement) if isinstance(call.func, ast.Attribute))
        return {name for call in methods if (name := root(call))} - self._imported

    def _reached(self, statement: ast.stmt) -> list[tuple[set[str], set[str], set[str]]]:
        """For each function here that it may call: the globals which that patches, alters otherwise, and reads."""
        called = (root(node) for node in ast.walk(statement) if isinstance(node, ast.Call))
        names = list({name for name in called if name in self._functions})
        for name in names:
            if name not in self._facts:
                function = self._functions[name]
                used = reads(function)
                altered = set().union(*map(self._receivers, function.body)) & used | declared_global(function)
                self._facts[name] = _patched_by(function) & used, altered, used
            names += (self._facts[name][2] & self._functions.keys()).difference(names)
        return [self._facts[name] for name in names]


def _patched_by(function: Function) -> set[str]:
    return set().union(*map(patches, function.body))


def _is_record(definition: ast.ClassDef) -> bool:
    return all(node.name in ("__init__", "__post_init__") for node in definition.body if isinstance(node, Function))


def _holds_config(statement: ast.Assign | ast.AnnAssign, classes: set[str]) -> bool:
    value = statement.value
    maker = ast.unparse(value.func).rpartition(".")[2] if isinstance(value, ast.Call) else ""
    return isinstance(value, ast.Dict) or maker in classes or any(map(_CONFIG.search, [maker, *binds(statement)]))
