"""The lines that store a cached call's keys and values, change them, or share them between layers."""

import ast
from collections.abc import Iterator

import numpy as np
from torch import Tensor, nn

from attnspec.observe.departure_places import attribute_set_at
from attnspec.observe.looks import Look
from attnspec.observe.snapshots import tensors_held
from attnspec.paper.oracle import Array
from attnspec.subject import Place
from attnspec.trace.frames import Call, common
from attnspec.trace.graph import array, is_dense
from attnspec.trace.lines import Lines
from attnspec.trace.source import syntax_of, text_at
from attnspec.trace.syntax import everything_in, last_name, names_in, written_at
from attnspec.trace.tape import Node
from attnspec.trace.vocabulary import MOVES

_WRITES = ("setitem", "overwrite", "index_copy", "index_put", "scatter")
_CHANGES_NO_NUMBER = MOVES | set(_WRITES)


def _earlier_forms(operand: Node) -> list[Node]:
    """The operand and the values of which it is only a rearrangement, the latest first."""
    found = [operand]
    for node in found:
        if node.op in _CHANGES_NO_NUMBER:
            found += [parent for parent in node.live_parents if parent not in found]
    return sorted(found, key=lambda node: -node.number)


def cut_at(operand: Node, row: Array) -> Node | None:
    """The write or slice that takes this row out, on its way to the operand."""

    def holds(node: Node) -> bool:
        numbers = array(node.value).reshape(-1, 1)
        return bool(np.isclose(numbers[numbers[:, 0] != 0], row, rtol=1e-4, atol=1e-6).any(axis=0).all())

    steps = (node for node in _earlier_forms(operand) if node.op in _CHANGES_NO_NUMBER)
    return next((node for node in steps if any(map(holds, node.live_parents)) and not holds(node)), None)


def changed_at(look: Look, operand: Node, lines: Lines) -> Place | None:
    """The line that changes cached rows after they are joined to the new ones. Otherwise the line that stores them."""
    made = look.steps_to(operand)
    joins = [node for node in made if any(parent.number < look.since for parent in node.live_parents)]
    joins = [node for node in joins if node.op in ("cat", *_WRITES) and not is_dense(node)]
    if not joins:
        return stored_at(look, lines)
    later = [node for node in made if node.follows(joins[-1]) and node.op not in _CHANGES_NO_NUMBER]
    if later:
        return later[0].call.line_in(common(later[0].call, look.mix.node.call), later[0].place)
    is_old_first = joins[-1].live_parents[0].number < look.since
    return stored_at(look, lines) if is_old_first and joins[-1].op == "cat" else joins[-1].place


def _place_of(statement: ast.stmt, call: Call) -> Place:
    return Place(call.name, call.code.co_filename, statement.lineno)


def stored_at(look: Look, lines: Lines) -> Place | None:
    """The line that has run, and that puts keys or values where they outlive the attention's call."""
    stores = (_place_of(statement, call) for call, statement in _stores(look, lines))
    return next(stores, None) or _returned_at(look.call, lines)


def _stores(look: Look, lines: Lines) -> Iterator[tuple[Call, ast.stmt]]:
    for call in (call for call in look.tape.stack.calls if look.call in call.chain()):
        yield from ((call, each) for each in _statements_run(call, lines) if _stores_a_tensor(each, call))


def _statements_run(call: Call, lines: Lines) -> list[ast.stmt]:
    nodes = ast.walk(syntax_of(call.code) or ast.Pass())
    simple = (node for node in nodes if isinstance(node, ast.Assign | ast.Expr | ast.Return))
    ran = (node for node in simple if (call.code.co_filename, node.lineno) in lines.ran)
    return sorted(ran, key=lambda node: node.lineno)


def _stores_a_tensor(statement: ast.stmt, call: Call) -> bool:
    """Whether it puts a variable that holds a tensor into an attribute, or into a container that is no tensor."""
    variables = call.frame.f_locals

    def is_no_tensor(holder: ast.AST) -> bool:
        return not isinstance(variables.get(ast.unparse(holder)), Tensor)

    match statement:
        case ast.Assign(targets, value):
            parts = (part for target in targets for part in getattr(target, "elts", [target]))
            stores = any(isinstance(part, ast.Subscript | ast.Attribute) and is_no_tensor(part.value) for part in parts)
        case ast.Expr(ast.Call(ast.Attribute(holder, "append" | "extend" | "update")) as value):
            stores = is_no_tensor(holder)
        case _:
            return False
    names = (node.id for node in ast.walk(value) if isinstance(node, ast.Name))
    return stores and any(isinstance(variables.get(name), Tensor) for name in names)


def _returned_at(call: Call, lines: Lines) -> Place | None:
    """Where the pair that a call returns beside its output is made."""
    statements = _statements_run(call, lines)
    match statements:
        case [*_, ast.Return(ast.Tuple([_, *_, last])) as returned]:
            name = last_name(last)
            is_a_container = isinstance(call.frame.f_locals.get(name or ""), tuple | list | dict)
            if not isinstance(last, ast.Tuple) and not is_a_container:
                return None
            making = [s for s in statements if isinstance(s, ast.Assign) and last_name(s.targets[0]) == name]
            return _place_of(making[-1] if name and making else returned, call)
    return None


def shared_at(look: Look, other: Look, lines: Lines) -> Place | None:
    """The line that makes two layers share a cache: it repeats one object, hands it to both, or uses one index."""
    if found := _repeated_at(look.call, lines) or _kept_by_both(look.call, other.call):
        return found
    holders = (
        call
        for call in look.call.chain()
        if call.module is not None and other.call.module in set(call.module.modules())
    )
    line = look.mix.node.call.line_in(next(holders, common(look.call, other.call)), look.mix.node.place)
    store = next(_stores(look, lines), None)
    if not store:
        return line
    call, statement = store
    written = written_at(line)
    is_picked_by_caller = written and any(isinstance(node, ast.Subscript) for node in ast.walk(written.node))
    if not is_picked_by_caller and _is_indexed(statement):
        return call.line_in(common(call, look.mix.node.call), _place_of(statement, call))
    return line


def _kept_by_both(one: Call, other: Call) -> Place | None:
    """The line that gives two modules the same holder of tensors."""
    theirs = _holders_in(other.module)
    names = [name for name, value in _holders_in(one.module).items() if theirs.get(name) is value]
    return attribute_set_at(one.code.co_filename, names[0]) if names and one.module is not other.module else None


def _holders_in(module: nn.Module | None) -> dict[str, object]:
    """The attributes and submodules of a module that hold a batch of rows."""
    members = {**vars(module), **module._modules, **module._buffers} if module else {}
    return {name: held for name, held in members.items() if any(t.dim() > 2 for t in tensors_held(held))}


def _repeated_at(call: Call, lines: Lines) -> Place | None:
    """Where a list is made of one object over and over: in this run, or for a module around this call."""
    files = dict.fromkeys(each.code.co_filename for each in call.chain() if each.caller)
    found = [each for file in files for each in everything_in(file) if _is_repetition(each.node)]
    made = [each for each in found if (each.file, each.node.lineno) in lines.ran]
    for module in (each.module for each in call.chain() if each.module is not None):
        repeating = {
            name for name, value in vars(module).items() if isinstance(value, list) and _holds_one_item_twice(value)
        }
        made += [each for each in found if any(name in text_at(each.place("")) for name in repeating)]
    return made[0].place(call.name) if made else None


def _holds_one_item_twice(items: list[object]) -> bool:
    holders = [id(item) for item in items if tensors_held(item)]
    return len(set(holders)) < len(holders)


def _is_repetition(node: ast.AST) -> bool:
    """Whether it is `[item] * n` or `[item for _ in ...]`, with an item that can be changed."""
    match node:
        case ast.BinOp(ast.List([item]), ast.Mult()):
            return not isinstance(item, ast.Constant | ast.Tuple)
        case ast.ListComp(ast.Name(item), [ast.comprehension(target)]):
            return item not in names_in(target)
    return False


def _is_indexed(statement: ast.stmt) -> bool:
    """Whether it stores by a number or a variable, as `keys[layer] = k` does, and not by a name."""
    targets = (n for n in ast.walk(statement) if isinstance(n, ast.Subscript) and isinstance(n.ctx, ast.Store))
    return any(not isinstance(getattr(target.slice, "value", None), str) for target in targets)
