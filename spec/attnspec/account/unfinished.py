"""Tell work that has not been finished from work that is wrong."""

import ast

from attnspec.account import candidates
from attnspec.account.ledger import Ledger
from attnspec.account.mentions import nodes_of, torch_layers
from attnspec.account.unwritten import is_a_stub, stub
from attnspec.bind.catalogue import Definition
from attnspec.bind.usage import label


def is_unfinished(asked: list[Definition], ledger: Ledger) -> bool:
    """Whether a part has a gap that was left for its author to fill. A base class leaves its gaps to its subclasses."""
    failed = [definition for definition in ledger.failed if definition not in ledger.covered]
    stopped = {part for definition in failed for part in definition.reach if part not in ledger.covered}
    has_idle_part = any(_is_idle(definition) for definition in asked if not _is_a_base(definition))
    return has_idle_part or any(_has_gap(part) for part in stopped if not _is_a_base(part))


def _is_a_base(definition: Definition) -> bool:
    return definition.is_class and bool(type.__subclasses__(definition.value))


def _is_idle(definition: Definition) -> bool:
    """A function for a part that computes nothing, or a module that builds layers and uses none."""
    if not definition.is_module:
        return candidates.is_named_for_a_part(definition) and bool(stub(definition))
    has_idle_forward = any(function.name == "forward" and is_a_stub(function) for function in definition.trees)
    return has_idle_forward and bool(torch_layers(definition.reach))


def _has_gap(definition: Definition) -> bool:
    for function in definition.trees:
        is_a_setter = function.name == "__init__" and not isinstance(function.body[-1], ast.Pass)
        if is_a_stub(function) and not is_a_setter:
            return True
        if any(_is_a_placeholder(statement, definition) for statement in function.body):
            return True
    return False


def _is_a_placeholder(statement: ast.stmt, definition: Definition) -> bool:
    """`raise NotImplementedError`, `...`, `x = ...`, or `x = None` where nothing gives x a value."""
    match statement:
        case ast.Raise(ast.Call(error) | (ast.Name() as error)):
            return label(error).startswith("NotImplemented")
        case ast.Assign([target], ast.Constant(None)):
            return _stays_none(target, definition)
        case ast.Expr(ast.Constant(value)) | ast.Assign(_, ast.Constant(value)) | ast.Return(ast.Constant(value)):
            return value is ...
    return False


def _stays_none(target: ast.expr, definition: Definition) -> bool:
    """It is read, is never tested for None, and is set again only from itself."""
    text, nodes = ast.unparse(target), nodes_of(definition)

    def mentions(*roots: ast.AST) -> list[ast.Name | ast.Attribute]:
        inside = (node for root in roots for node in ast.walk(root) if isinstance(node, ast.Name | ast.Attribute))
        return [node for node in inside if ast.unparse(node) == text]

    assignments = (node for node in nodes if isinstance(node, ast.Assign) and mentions(*node.targets))
    is_set = any(ast.unparse(each.value) != "None" and not mentions(each.value) for each in assignments)
    is_tested = any(mentions(node.test) for node in nodes if isinstance(node, ast.If | ast.IfExp))
    return any(isinstance(node.ctx, ast.Load) for node in mentions(*definition.trees)) and not (is_set or is_tested)
