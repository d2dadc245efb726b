"""What a call leaves behind: in its inputs, in its module, and so in the next call."""

import ast
from collections import Counter
from collections.abc import Iterator

import numpy as np
from torch import Tensor, nn

from attnspec.observe.members import members, tensor_members
from attnspec.observe.specimen import Pass, UnrecordedCall
from attnspec.paper.tolerance import close
from attnspec.subject import Place
from attnspec.trace.errors import Unreadable
from attnspec.trace.graph import array
from attnspec.trace.source import methods
from attnspec.trace.tape import Node


def writes_to(tensor: Tensor, run: Pass) -> list[Node]:
    """The operations in place on this tensor, or on any view of its memory."""
    memory = tensor.untyped_storage().data_ptr()
    return [node for node in run.tape.written if node.tensor.untyped_storage().data_ptr() == memory]


def _is_held(tensor: Tensor, run: Pass) -> bool:
    return any(member is tensor for *_, member in members(run.module))


def _gradient_targets(tensor: Tensor) -> set[int]:
    """The ids of the tensors that a gradient on this one would end in."""
    pending, seen = [tensor.grad_fn], set()
    while pending:
        if (step := pending.pop()) is not None and step not in seen:
            seen.add(step)
            pending += [earlier for earlier, _ in step.next_functions]
    return {id(step.variable) for step in seen if hasattr(step, "variable")}


def is_left_by_a_call(node: Node, run: Pass) -> bool:
    """Whether a tensor that takes gradients is a result, as a cache is, and no weight that training would miss.

    A stored `nn.Parameter(w) * 0.1` counts as a weight: it comes from no registered one, and no call changes it.
    """
    tensor = node.tensor
    if tensor.is_leaf or not isinstance(run.module, nn.Module):
        return False
    reaches_a_parameter = not _gradient_targets(tensor).isdisjoint(map(id, run.module.parameters()))
    return reaches_a_parameter or bool(writes_to(tensor, run)) or not _is_held(tensor, run)


def refuse_leftovers(run: Pass) -> None:
    """A result that other code has left in a global or a class attribute is an input that the call did not give."""
    for node in run.tape.nodes:
        is_foreign = node.op == "leaf" and node.tracked and not node.tensor.is_leaf and not _is_held(node.tensor, run)
        if is_foreign and isinstance(run.module, nn.Module) and not state_changed_at(run):
            raise Unreadable(f"the line {node.place.cited} reads a tensor that some other call has left behind")


def keeps_activations(run: Pass) -> bool:
    """Whether the call stores, in its module, a value that it computed from its input. It must be the latest call."""
    held = tensor_members(run.module)
    return any(node.roots for tensor in held for node in (*run.tape.known(tensor), *writes_to(tensor, run)))


def resetting_method(run: Pass) -> str | None:
    """A method that the call does not run, and that sets an attribute which the call sets and reads."""
    ran = {call.code.co_name for call in run.tape.stack.calls}
    for module in dict.fromkeys(call.module for call in run.tape.stack.calls if call.module is not None):
        own = [method for _, method in methods(module) if method.name != "__init__"]
        running = [method for method in own if method.name in ran]
        carried = _attributes(running, ast.Store) & _attributes(running, ast.Load)
        for method in own:
            if method not in running and carried & _attributes([method], ast.Store):
                return method.name
    return None


def _attributes(functions: list[ast.FunctionDef], use: type[ast.expr_context]) -> set[str]:
    nodes = (node for function in functions for node in ast.walk(function))
    return {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, use)}


def input_writes(run: Pass) -> dict[str, Place]:
    """The inputs that hold other numbers after the call, each with the line that first writes to it."""
    changed = (name for name, tensor in run.tensors.items() if not np.array_equal(array(tensor), run.inputs[name]))
    return {name: [*writes_to(run.tensors[name], run), run.output][0].place for name in changed}


def gives_same_output(run: Pass, again: UnrecordedCall) -> bool:
    if again.error or len(again.results) != len(run.results):
        return False
    if run.output not in run.results:  # it returns only a loss, say
        return True
    first, second = array(run.output.value), array(again.results[run.results.index(run.output)])
    return close(second, first, 1e-3, scale=1 + np.abs(first), equal_nan=True)


def output_difference(run: Pass, again: UnrecordedCall) -> float:
    """How far a later call's output lies from the first, relative to its size.

    NaN if the later call fails, or gives another shape.
    """
    if again.error or len(again.results) != len(run.results) or run.output not in run.results:
        return np.nan
    first, second = array(run.output.value), array(again.results[run.results.index(run.output)])
    return float(np.linalg.norm(second - first) / np.linalg.norm(first)) if first.shape == second.shape else np.nan


def state_changed_at(run: Pass) -> Place | None:
    """The line that writes to one of the module's tensors during the call, or else one that sets an attribute."""
    if writes := [node for tensor in tensor_members(run.module) for node in writes_to(tensor, run)]:
        return min(writes, key=lambda node: node.number).place
    calls = (call for node in run.tape.nodes for call in node.call.chain())
    modules = dict.fromkeys(call.module for call in calls if call.module is not None)
    assignments = [each for module in modules for each in _attribute_assignments(module)]
    carried_over = [place for place, is_read in assignments if is_read]
    return next(iter(carried_over or [place for place, _ in assignments]), None)


def _attribute_assignments(module: nn.Module) -> Iterator[tuple[Place, bool]]:
    """The lines outside `__init__` that set an attribute, each with whether its method also reads that attribute."""
    for file, method in methods(module):
        attributes = [node for node in ast.walk(method) if isinstance(node, ast.Attribute)]
        mentions = Counter(node.attr for node in attributes)
        for node in attributes:
            if isinstance(node.ctx, ast.Store) and method.name != "__init__":
                yield Place(type(module).__name__, file, node.lineno), mentions[node.attr] > 1
