"""What a call leaves behind: in its inputs, in its module, and so in the next call."""

import ast
from collections import Counter
from collections.abc import Iterator

import numpy as np
from torch import Tensor, nn

from attnspec.observe.members import members
from attnspec.observe.specimen import Pass, Rehearsal
from attnspec.paper.tolerance import close
from attnspec.subject import Place
from attnspec.trace.graph import array
from attnspec.trace.source import methods
from attnspec.trace.tape import Node


def writes_to(tensor: Tensor, run: Pass) -> list[Node]:
    """The operations in place on this tensor, or on any view of its memory."""
    memory = tensor.untyped_storage().data_ptr()
    return [node for node in run.tape.written if node.tensor.untyped_storage().data_ptr() == memory]


def input_writes(run: Pass) -> dict[str, Place]:
    """The inputs that hold other numbers after the call, each with the line that first writes to it."""
    changed = (name for name, tensor in run.tensors.items() if not np.array_equal(array(tensor), run.inputs[name]))
    return {name: [*writes_to(run.tensors[name], run), run.output][0].place for name in changed}


def gives_same_output(run: Pass, again: Rehearsal) -> bool:
    if again.error or len(again.results) != len(run.results):
        return False
    if run.output not in run.results:  # it returns only a loss, say
        return True
    first, second = array(run.output.value), array(again.results[run.results.index(run.output)])
    return close(second, first, 1e-3, scale=1 + np.abs(first), equal_nan=True)


def state_changed_at(run: Pass) -> Place | None:
    """The line that writes to one of the module's tensors during the call, or else one that sets an attribute."""
    tensors = (member for *_, member in members(run.module) if isinstance(member, Tensor))
    if writes := [node for tensor in tensors for node in writes_to(tensor, run)]:
        return min(writes, key=lambda node: node.number).place
    calls = (call for node in run.tape.nodes for call in node.call.chain())
    modules = dict.fromkeys(call.module for call in calls if call.module is not None)
    settings = [setting for module in modules for setting in _attribute_settings(module)]
    carried_over = [place for place, is_read in settings if is_read]
    return next(iter(carried_over or [place for place, _ in settings]), None)


def _attribute_settings(module: nn.Module) -> Iterator[tuple[Place, bool]]:
    """The lines outside `__init__` that set an attribute, each with whether its method also reads that attribute."""
    for file, method in methods(module):
        attributes = [node for node in ast.walk(method) if isinstance(node, ast.Attribute)]
        mentions = Counter(node.attr for node in attributes)
        for node in attributes:
            if isinstance(node.ctx, ast.Store) and method.name != "__init__":
                yield Place(type(module).__name__, file, node.lineno), mentions[node.attr] > 1
