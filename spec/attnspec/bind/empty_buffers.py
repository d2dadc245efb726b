"""Whether an error comes from a buffer that is registered as None, and that nothing ever fills."""

import ast

from torch import nn

from attnspec.bind.catalogue import Catalogue
from attnspec.bind.failed_steps import FailedStep, users_step
from attnspec.bind.usage import label
from attnspec.trace.syntax import parsed

_SETTERS = ("register_buffer", "setattr", "__setattr__")  # these take the name as a string
_TABLES = ("_buffers", "__dict__")


def uses_an_empty_buffer(error: BaseException, catalogue: Catalogue) -> bool:
    step = users_step(error)
    if not step or not isinstance(error, AttributeError | TypeError):
        return False
    buffers = (node.attr for node in _operands(step) if isinstance(node, ast.Attribute) and _is_empty(step, node))
    return any(not _may_be_filled(name, step, catalogue) for name in buffers)


def _operands(step: FailedStep) -> list[ast.expr]:
    """The parts of the failed expression that cannot be None."""
    match step.node:
        case ast.Attribute(base) | ast.Subscript(base):
            return [base]
        case ast.BinOp(left, _, right):
            return [left, right]
    return []


def _is_empty(step: FailedStep, node: ast.Attribute) -> bool:
    owner = step.value(node.value)
    return isinstance(owner, nn.Module) and node.attr in owner._buffers and owner._buffers[node.attr] is None


def _may_be_filled(name: str, step: FailedStep, catalogue: Catalogue) -> bool:
    trees: list[ast.AST] = [tree for definition in catalogue.definitions.values() for tree in definition.trees]
    trees.append(parsed(step.frame.f_code.co_filename))
    if neighbours := catalogue.program.neighbours:
        trees += [source.tree for source in neighbours.sources(mentioning=name)]
    return any(_may_fill(node, name) for tree in trees for node in ast.walk(tree))


def _may_fill(node: ast.AST, name: str) -> bool:
    match node:
        case ast.Attribute(_, attribute, context):
            return attribute in _TABLES or (attribute == name and isinstance(context, ast.Store))
        case ast.Call(callee, arguments, keywords) if label(callee) in _SETTERS:
            given = [*arguments, *(keyword.value for keyword in keywords)]
            literals = [each.value for each in given if isinstance(each, ast.Constant)]
            is_for_another_name = any(isinstance(value, str) and value != name for value in literals)
            return None not in literals and not is_for_another_name
    return False
