"""Tell work that has not been finished from work that is wrong."""

import ast

from attnspec.account import candidates
from attnspec.account.ledger import Ledger
from attnspec.account.unwritten import is_a_stub, stub
from attnspec.bind.catalogue import Definition
from attnspec.bind.usage import label


def is_unfinished(asked: list[Definition], ledger: Ledger) -> bool:
    """Whether something that could not be run has a gap that was left for its author to fill."""
    failed = [definition for definition in ledger.failed if definition not in ledger.covered]
    has_stub = any(candidates.is_named_for_a_part(definition) and stub(definition) for definition in asked)
    used = {part for definition in failed for part in definition.reach if part not in ledger.covered}
    return has_stub or any(_has_gap(part) for part in used if not _is_a_base(part))


def _is_a_base(definition: Definition) -> bool:
    return definition.is_class and bool(type.__subclasses__(definition.value))


def _has_gap(definition: Definition) -> bool:
    for function in definition.trees:
        is_a_setter = function.name == "__init__" and not isinstance(function.body[-1], ast.Pass)
        if (is_a_stub(function) and not is_a_setter) or any(map(_is_a_placeholder, function.body)):
            return True
    return False


def _is_a_placeholder(statement: ast.stmt) -> bool:
    """`raise NotImplementedError` under no condition, `...`, or `x = ...`."""
    match statement:
        case ast.Raise(ast.Call(error) | (ast.Name() as error)):
            return label(error).startswith("NotImplemented")
        case ast.Expr(ast.Constant(value)) | ast.Assign(_, ast.Constant(value)) | ast.Return(ast.Constant(value)):
            return value is ...
    return False
