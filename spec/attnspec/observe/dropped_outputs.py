"""The line to mend when a stack computes its output, and the code goes on from an earlier value."""

import ast
from dataclasses import replace

from torch import Tensor

from attnspec.observe.specimen import Pass
from attnspec.subject import Place
from attnspec.trace.flow import statement_at
from attnspec.trace.frames import Call
from attnspec.trace.syntax import names_in
from attnspec.trace.tape import Node


def stale_value(run: Pass, lost: Node) -> Node | None:
    """The last sequence that both the lost value and the output are computed from."""
    shared = (node for node in reversed(run.graph.live) if lost.follows(node) and run.output.follows(node))
    return next((node for node in shared if node.roots <= lost.roots and node.shape == lost.shape), None)


def lost_at(run: Pass, lost: Node, stale: Node, maker: Call) -> Place | None:
    """Go outward from the call that made a value, to the line that discards it or takes the stale one in its place."""
    reader = next((node for node in stale.children if node.number > lost.number and run.output.follows(node)), None)
    for call in maker.chain():
        if reader and call in reader.call.chain():
            return reader.call.line_in(call, reader.place)
        if _returns(call, stale):
            return replace(call.place(), span=None)
        if isinstance(statement_at(call.made_at), ast.Expr):
            return call.made_at
    return None


def _returns(call: Call, node: Node) -> bool:
    """Whether a call that has ended did so by returning a variable that holds this value."""
    statement = statement_at(call.place()) if call.caller else None
    if not isinstance(statement, ast.Return):
        return False
    values = (call.frame.f_locals.get(name) for name in names_in(statement))
    return any(isinstance(value, Tensor) and value is node.tensor for value in values)
