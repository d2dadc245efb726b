"""Code that a run passes by: a function that has not been written, and a method whose name is misspelt."""

import ast
from difflib import get_close_matches
from types import FunctionType

from attnspec.account.mentions import named, nodes_of
from attnspec.bind.binding import Unbound
from attnspec.bind.catalogue import Definition
from attnspec.bind.usage import label

_LEAST_LIKENESS = 0.85  # `forwrad` and `_init_` reach it; `reward` and `_init` do not


def is_a_stub(function: ast.FunctionDef) -> bool:
    """Whether it can only end in NotImplementedError, or does nothing but hand on names and None."""
    nodes = [node for statement in function.body for node in ast.walk(statement)]
    match function.body[-1]:
        case ast.Raise(ast.Call(error) | (ast.Name() as error)) if label(error).startswith("NotImplemented"):
            return not any(isinstance(node, ast.Return) for node in nodes)
    idle = ast.Pass | ast.Expr | ast.Assign | ast.Return | ast.Tuple | ast.Name | ast.expr_context | ast.Constant
    has_numbers = any(isinstance(node, ast.Constant) and isinstance(node.value, int | float) for node in nodes)
    return all(isinstance(node, idle) for node in nodes) and not has_numbers


def stub(definition: Definition) -> Unbound | None:
    if definition.is_class or not any(map(is_a_stub, definition.trees)):
        return None
    raises = isinstance(definition.trees[0].body[-1], ast.Raise)
    reason = f"It has not been written: it {'raises NotImplementedError' if raises else 'computes nothing'}."
    return Unbound(definition.name, f"{reason} Finish it, or name the classes that you want checked.")


def misspelling(definition: Definition) -> Unbound | None:
    """For a module that runs its base's method, while its own has nearly that name and is used nowhere."""
    own = vars(definition.value) if definition.is_module else {}
    methods = [name for name, value in own.items() if isinstance(value, FunctionType)]
    for meant in ("__init__", "forward"):
        if meant in own:
            continue
        # A name that holds the whole word, such as `_forward`, is another method.
        for near in get_close_matches(meant, [name for name in methods if meant not in name], 1, _LEAST_LIKENESS):
            if not any(near in named(nodes_of(other)) for other in definition.catalogue.definitions.values()):
                return Unbound(definition.name, f"It has no `{meant}`. If `{near}` is meant to be that, rename it.")
    return None
