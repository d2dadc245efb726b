"""What code mentions, by its syntax tree. This is all that can be known of code that has not run."""

import ast
from collections.abc import Iterable
from weakref import WeakKeyDictionary

from attnspec.bind.catalogue import Definition
from attnspec.bind.usage import label

MASKED_FILLS = {"masked_fill", "masked_fill_"}
_NODES: WeakKeyDictionary[Definition, list[ast.AST]] = WeakKeyDictionary()


def nodes_of(definition: Definition) -> list[ast.AST]:
    """Every node in the bodies of its functions."""
    if definition not in _NODES:
        statements = (statement for tree in definition.trees for statement in tree.body)
        _NODES[definition] = [node for statement in statements for node in ast.walk(statement)]
    return _NODES[definition]


def named(nodes: Iterable[ast.AST]) -> set[str]:
    """The names of the variables and attributes among these nodes."""
    return {label(node) for node in nodes if isinstance(node, ast.Name | ast.Attribute)}


def called(nodes: Iterable[ast.AST]) -> set[str]:
    """The last name of each thing that is called: `softmax` for `F.softmax(x)`."""
    return {label(node.func) for node in nodes if isinstance(node, ast.Call)}


def torch_layers(definitions: Iterable[Definition]) -> set[str]:
    """The classes that they take from `torch.nn`."""
    found = set()
    for definition in definitions:
        attributes = (node for node in nodes_of(definition) if isinstance(node, ast.Attribute))
        found |= {node.attr for node in attributes if label(node.value) == "nn" and node.attr[0].isupper()}
        values = (scope.get(name) for scope, name in definition.globals)
        found |= {v.__name__ for v in values if type(v) is type and v.__module__.startswith("torch.nn.")}
    return found
