"""The definitions in a program, what each one refers to, and how an adapter would write its name."""

import ast
import dis
import inspect
import keyword
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import nn
from torch.autograd import Function

from attnspec.bind import names
from attnspec.bind.project_values import ProjectValues, project_values
from attnspec.bind.slots import parameters
from attnspec.bind.usage import looped_over, switches
from attnspec.loader import Absent, Program
from attnspec.paper.cases import INPUTS
from attnspec.trace.source import functions_of, syntax_of

_TORCH_ATTENTIONS = (nn.MultiheadAttention, nn.Transformer, nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
# An adapter uses these names itself, so they cannot be aliases of the user's modules.
_TAKEN = {"s", "module", "encoded", "torch", "attnspec", "nn", "copy", "instance", *INPUTS}
_ATTENTION = r"scaled_dot_product_attention\(|MultiheadAttention\(|nn\.Transformer"
_PRODUCT = r"matmul|bmm|einsum| @ "
_SINUSOIDS = r"(?s)^(?=.*\bsin\()(?=.*\bcos\()"


@dataclass(eq=False)
class Definition:
    """One class or function of the user's."""

    name: str
    value: Any
    text: str  # an expression for it
    catalogue: "Catalogue" = field(repr=False)

    @property
    def is_class(self) -> bool:
        return isinstance(self.value, type)

    @property
    def is_module(self) -> bool:
        return self.is_class and issubclass(self.value, nn.Module)

    @cached_property
    def functions(self) -> list[FunctionType]:
        return list(functions_of(self.value)) if self.is_class else [inspect.unwrap(self.value)]

    @cached_property
    def parameters(self) -> list[inspect.Parameter]:
        """The parameters of the function, or of the class's constructor."""
        if not self.is_class:
            return parameters(self.value)
        return [] if self.value.__init__ is object.__init__ else parameters(self.value.__init__)[1:]

    @cached_property
    def trees_by_function(self) -> dict[FunctionType, ast.FunctionDef]:
        return {function: tree for function in self.functions if (tree := syntax_of(function))}

    @property
    def trees(self) -> list[ast.FunctionDef]:
        return list(self.trees_by_function.values())

    @cached_property
    def source(self) -> str:
        """Its code, without comments and docstrings."""
        bodies = (tree.body[bool(ast.get_docstring(tree)) :] for tree in self.trees)
        return "\n".join(ast.unparse(statement) for body in bodies for statement in body)

    @cached_property
    def globals(self) -> list[tuple[dict[str, Any], str]]:
        """The global names that its code reads, each with its namespace."""
        return [(f.__globals__, name) for f in self.functions for name in _global_names(f.__code__)]

    @cached_property
    def refers_to(self) -> list["Definition"]:
        values = [scope.get(name) for scope, name in self.globals]
        attributes = {node.attr for tree in self.trees for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
        modules = [value for value in values if any(value is module for module in self.catalogue.modules)]
        values += [vars(module).get(name) for module in modules for name in attributes]
        values += list(self.value.__mro__) if self.is_class else []
        values += [inner for _, inner in _inner_classes(self.value)]
        found = (self.catalogue.definitions.get(id(value)) for value in values)
        return [other for other in dict.fromkeys(found) if other and other is not self]

    @cached_property
    def reach(self) -> list["Definition"]:
        """This definition, and all that it refers to, however indirectly."""
        reach = [self]
        for definition in reach:
            reach += [other for other in definition.refers_to if other not in reach]
        return reach

    @cached_property
    def has_attention(self) -> bool:
        """Whether its own code looks like an attention: it has a softmax and two products, or uses torch's."""
        if (self.is_class and issubclass(self.value, _TORCH_ATTENTIONS)) or re.search(_ATTENTION, self.source):
            return True
        has_softmax_or_name = re.search(r"(?i)softm(ax|in)|exp2?\(", self.source) or names.is_about_attention(self.name)
        products = len(re.findall(rf"{_PRODUCT}|\.(?:sum|mean)\(", self.source))
        has_matrices = re.search(f"{_PRODUCT}|Linear", self.source)
        return bool(has_softmax_or_name and products > 1 and has_matrices and not names.says_loss(self.name))

    @cached_property
    def has_sinusoids(self) -> bool:
        return bool(re.search(_SINUSOIDS, self.source))

    @property
    def lacks_globals(self) -> bool:
        return any(isinstance(scope.get(name), Absent) for scope, name in self.globals)


def trees_of(definitions: Iterable[Definition]) -> list[ast.FunctionDef]:
    return [tree for definition in definitions for tree in definition.trees]


def _global_names(code: CodeType) -> Iterator[str]:
    yield from {step.argval: None for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


def _static_methods(value: object) -> list[tuple[str, FunctionType]]:
    """The static methods of a class that is no module. Such a class is a namespace, and they may be factories."""
    members = vars(value).items() if isinstance(value, type) and not issubclass(value, nn.Module | Function) else ()
    functions = ((name, member.__func__) for name, member in members if isinstance(member, staticmethod))
    return [(name, function) for name, function in functions if isinstance(function, FunctionType)]


def _inner_classes(value: object) -> list[tuple[str, type]]:
    if not isinstance(value, type):
        return []
    classes = ((name, member) for name, member in vars(value).items() if issubclass(type(member), type))
    return [(name, inner) for name, inner in classes if inner.__qualname__ == f"{value.__qualname__}.{name}"]


def _with_members(path: str, value: object) -> Iterator[tuple[str, object]]:
    """The value, and the static methods and classes inside it, each with its dotted name."""
    yield path, value
    for name, member in (*_static_methods(value), *_inner_classes(value)):
        yield from _with_members(f"{path}.{name}", member)


def _is_defined_in(module: ModuleType, value: object) -> bool:
    """Whether it is a function or class of this module, or of one in this package."""
    is_definition = type(value) is FunctionType or issubclass(type(value), type)
    return is_definition and f"{getattr(value, '__module__', '')}.".startswith(f"{module.__name__}.")


class Catalogue:
    """All the classes and functions of a program, by the `id` of each."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.modules: list[ModuleType] = []
        self.aliases: dict[str, ModuleType] = {}
        self.definitions: dict[int, Definition] = {}
        self._add_modules(program.modules)

    def _add_modules(self, modules: list[ModuleType]) -> None:
        for module in modules:
            alias = self._free_alias(module)
            self.aliases[alias] = module
            self.modules.append(module)
            for name, value in list(vars(module).items()):
                if _is_defined_in(module, value):
                    for path, member in _with_members(name, value):
                        self.add(path.rpartition(".")[2], member, f"{alias}.{path}")

    def _free_alias(self, module: ModuleType) -> str:
        """A name for this module in an adapter, which nothing else has yet."""
        stem = re.sub(r"\W|^(?=\d)", "_", module.__name__.rpartition(".")[2])
        stem = re.sub(r"(__\d+)+$", "", stem).strip("_").lower()
        alias = stem if stem.isidentifier() else "code"
        while alias in self.aliases or alias in _TAKEN or keyword.iskeyword(alias):
            alias += "_"
        return alias

    @cached_property
    def project_values(self) -> ProjectValues:
        return project_values(self.program.neighbours) if self.program.neighbours else {}

    @cached_property
    def _switches(self) -> set[str]:
        return switches(trees_of(self.definitions.values()))

    @cached_property
    def _lists(self) -> set[str]:
        return looped_over(trees_of(self.definitions.values()))

    def hint_for(self, name: str) -> str:
        """A hint for a name with no annotation: "list" if the code loops over it, "bool" if it only tests it."""
        if names.meaning(name) in ("d_model", "hidden", "d_ff") and name in self._lists:
            return "list"
        return "bool" if names.meaning(name) is None and name in self._switches else ""

    def definition_of(self, value: type | FunctionType) -> Definition | None:
        """The definition of a class or function, even one in a file of the project that the target does not import."""
        if id(value) not in self.definitions and self.program.neighbours:
            self._add_modules([m for m in self.program.neighbours.modules(value.__module__) if m not in self.modules])
        return self.definitions.get(id(value))

    def add(self, name: str, value: object, text: str) -> Definition:
        return self.definitions.setdefault(id(value), Definition(name, value, text, self))

    def alias_of(self, scope: dict[str, Any]) -> str | None:
        return next((alias for alias, module in self.aliases.items() if vars(module) is scope), None)

    def configs(self) -> Iterator[tuple[str, object]]:
        """Every global that could be a config, with an expression for it."""
        for alias, module in self.aliases.items():
            for name, value in vars(module).items():
                own = id(value) in self.definitions or id(type(value)) in self.definitions
                plain = type(value) is dict or type(value).__name__ in ("Namespace", "SimpleNamespace")
                if (own or plain) and not name.startswith("__") and not isinstance(value, FunctionType):
                    yield f"{alias}.{name}", value

    def asked(self) -> list[Definition]:
        """The definitions in the target's own files. If those hold no module, the ones that the files import."""
        held = (value for entry in self.program.entries for value in vars(entry).values())
        members = (member for value in held if id(value) in self.definitions for _, member in _with_members("", value))
        found = list(dict.fromkeys(self.definitions[id(member)] for member in members))
        own_prefixes = tuple(f"{self.alias_of(vars(entry))}." for entry in self.program.entries)
        own = [definition for definition in found if definition.text.startswith(own_prefixes)]
        every = list(self.definitions.values())  # after a plain `import model`, the file holds none of its names
        return next((some for some in (own, found) if any(d.is_module or d.has_attention for d in some)), every)
