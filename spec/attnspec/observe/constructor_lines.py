"""Lines to mend that ran when the model was built, and that no recorded pass therefore shows."""

import ast

from torch import nn

from attnspec.observe.sites import Site
from attnspec.subject import Place
from attnspec.trace.flow import call_of, definition, nearest
from attnspec.trace.frames import Call, is_users
from attnspec.trace.origins import origin
from attnspec.trace.source import assignment, methods
from attnspec.trace.syntax import Written, everything_in, last_name, written_at
from attnspec.trace.tape import Node

_is_sequential, _is_linear_map = call_of("Sequential"), call_of("Linear", "Conv1d")
_takes_batch_first = call_of("MultiheadAttention", "TransformerEncoderLayer", "TransformerDecoderLayer", "Transformer")


def module_built_at(call: Call, otherwise: Place) -> Place:
    """Where the called module, or a list that holds it, is made an attribute of one of its callers."""
    for holder in (outer.module for outer in call.chain() if outer.module is not None):
        for name, child in holder.named_children():
            if any(module is call.module for module in child.modules()):
                return assignment(holder, name, otherwise)
    return otherwise


def layout_set_at(site: Site) -> Place:
    """Where torch's attention is built, with or without `batch_first`; or where the user's makes its scores."""
    scores = site.products[0]
    owner = scores.call.owner()
    if is_users(owner.code.co_filename):
        return scores.place
    made_by_the_user = next(c for c in owner.chain() if not c.caller or is_users(c.caller.code.co_filename))
    stored = module_built_at(made_by_the_user, scores.place)
    return nearest(stored, _takes_batch_first) or stored


def network_built_at(network: nn.Sequential, call: Call, otherwise: Place) -> Place:
    """Where the steps of a feed-forward network that is an `nn.Sequential` are listed."""
    if subclass := next(methods(network), None):
        file, method = subclass
        last_statement = Place(call.name, file, method.body[-1].lineno)
        return nearest(last_statement, _is_linear_map) or last_statement
    stored = module_built_at(call, otherwise)
    # It may be handed to its layer from anywhere, so a file's only such list is taken to be it.
    lists = [each for each in everything_in(stored.file or "") if _lists_linear_maps(each)]
    if len(lists) == 1:
        return lists[0].place(stored.component)
    return nearest(stored, _is_sequential) or stored


def _lists_linear_maps(written: Written) -> bool:
    return _is_sequential(written.node) and sum(_is_linear_map(part.node) for part in written.parts()) > 1


def factor_set_at(scaling: Node) -> Place:
    """Where a multiplication's factor is computed, or is made out of a size, as in `self.scale = d_model`."""
    if (place := origin(scaling)) != scaling.place or not (product := written_at(place)):
        return place
    for operand in _operands(product.node):
        value = definition(product.at(operand)) if isinstance(operand, ast.Attribute) else None
        if value and last_name(value.node) != last_name(operand) and _is_only_a_factor(product.at(operand)):
            return value.place(place.component)
    return place


def _operands(node: ast.AST) -> list[ast.expr]:
    is_scaling = isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult | ast.Div)
    return [child for child in ast.iter_child_nodes(node) if is_scaling and isinstance(child, ast.expr)]


def _is_only_a_factor(attribute: Written) -> bool:
    """Whether its class only multiplies and divides by it, so that it can be changed where it is set."""
    nodes = list(ast.walk(attribute.around[0]))
    operands = {operand for node in nodes for operand in _operands(node)}
    reads = (node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load))
    return all(node in operands for node in reads if node.attr == last_name(attribute.node))
