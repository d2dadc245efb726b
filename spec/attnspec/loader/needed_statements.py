"""Which of a module's top-level statements its definitions, its importers or the binder can need."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from attnspec.loader import syntax
from attnspec.loader.syntax import Definition, Function, Import, binds, patches, reads, root

_CONFIG = re.compile(r"conf|cfg|args|param|hp|opt(s|ions?)?$|settings|flags|namespace|dict$", re.IGNORECASE)


class _Effects(NamedTuple):
    """What calling a function does with global names."""

    read: set[str]
    patched: set[str]  # it sets an attribute or an item of the object
    altered: set[str]  # it calls a method for its effect, or assigns the name


class NeededStatements:
    """Worked out on first use, as most model files have nothing at top level to ask about."""

    def __init__(self, tree: ast.Module) -> None:
        self._statements = [node for node in syntax.in_scope(tree) if isinstance(node, ast.stmt)]
        self._functions = {node.name: node for node in self._statements if isinstance(node, Function)}
        self._imported = binds(*(node for node in self._statements if isinstance(node, Import)))
        self._effects_of = cache(self._effects)
        self._inputs: dict[str, set[str]] | None = None  # for each name, those that it is computed from
        self._needed: set[str] = set()
        self._unfollowed: list[str] = []  # needed names whose inputs are not yet in `_needed`

    def add(self, names: Iterable[str]) -> None:
        self._unfollowed += names

    def includes(self, statement: ast.stmt) -> bool:
        """One that changes an object always counts, since that object may go by other names too."""
        if self._inputs is None:
            self._inputs = self._survey()
        while self._unfollowed:
            if (name := self._unfollowed.pop()) not in self._needed:
                self._needed.add(name)
                self.add(self._inputs.get(name, ()))
        return bool(self._changes_an_object(statement) or _may_set(statement) & self._needed)

    def patched(self, statement: ast.stmt) -> set[str]:
        """The names on whose objects it surely sets something, itself or through this module's functions."""
        names = patches(statement).union(*(effects.patched for effects in self._effects_of_calls(statement)))
        for call in syntax.bare_calls(statement):
            if function := self._functions.get(root(call)):
                given = dict(zip((parameter.arg for parameter in function.args.args), call.args, strict=False))
                given |= {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
                names |= {root(given[name]) for name in patches(*function.body) & given.keys()}
        return names

    def _survey(self) -> dict[str, set[str]]:
        """Add the names that the module itself needs, and give the inputs of every name."""
        records = {node.name for node in self._statements if isinstance(node, ast.ClassDef) and _is_record(node)}
        inputs: dict[str, set[str]] = defaultdict(set)
        for node in self._statements:
            if isinstance(node, Definition):
                self.add(reads(node) | {node.name})
            elif isinstance(node, ast.If):
                self.add(reads(node.test))
            elif not isinstance(node, Import | ast.Try):
                read = reads(node)
                for name in _may_set(node):
                    inputs[name] |= read
                if self._changes_an_object(node) or syntax.uses_sys_path(node):
                    self.add(read)
                if _holds_config(node, records):
                    self.add(binds(node))
        return inputs

    def _changes_an_object(self, statement: ast.stmt) -> bool:
        """A package's own function, such as torch.manual_seed, changes none of the module's."""
        if patches(statement) or syntax.receivers(statement) - self._imported:
            return True
        return any(effects.patched or effects.altered for effects in self._effects_of_calls(statement))

    def _effects_of_calls(self, statement: ast.stmt) -> list[_Effects]:
        """Those of each function of this module that it may call, however indirectly."""
        called = {root(node) for node in ast.walk(statement) if isinstance(node, ast.Call)}
        names = list(called & self._functions.keys())
        for name in names:
            names += (self._effects_of(name).read & self._functions.keys()).difference(names)
        return [self._effects_of(name) for name in names]

    def _effects(self, name: str) -> _Effects:
        function = self._functions[name]
        read = reads(function)
        receivers = (syntax.receivers(*function.body) - self._imported) & read
        return _Effects(read, patches(*function.body) & read, receivers | syntax.declared_global(function))


def _may_set(statement: ast.stmt) -> set[str]:
    """The names that it binds, and those that it hands to a call, as in `nn.init.normal_(table)` or `patch(Model)`."""
    calls = syntax.bare_calls(statement)
    given = [value for call in calls for value in (*call.args, *(keyword.value for keyword in call.keywords))]
    return binds(statement) | syntax.roots(value for value in given if isinstance(value, ast.Name | ast.Attribute))


def _is_record(definition: ast.ClassDef) -> bool:
    return all(node.name in ("__init__", "__post_init__") for node in definition.body if isinstance(node, Function))


def _holds_config(statement: ast.stmt, records: set[str]) -> bool:
    if not isinstance(statement, ast.Assign | ast.AnnAssign):
        return False
    value = statement.value
    maker = ast.unparse(value.func).rpartition(".")[2] if isinstance(value, ast.Call) else ""
    return isinstance(value, ast.Dict) or maker in records or any(map(_CONFIG.search, [maker, *binds(statement)]))
