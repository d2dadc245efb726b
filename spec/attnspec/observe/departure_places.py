"""The lines that choose a cached call's positions, make its mask, and store its keys and values."""

import ast
from collections.abc import Iterator
from types import UnionType

import numpy as np
from torch import Tensor, nn

from attnspec.observe.looks import Look
from attnspec.observe.snapshots import tensors_held
from attnspec.paper.oracle import Array
from attnspec.subject import Place
from attnspec.trace.flow import definition, passed_for, statements_in
from attnspec.trace.frames import Call, common
from attnspec.trace.graph import array, is_dense
from attnspec.trace.lines import Lines
from attnspec.trace.source import syntax_of, text_at
from attnspec.trace.syntax import Written, everything_in, last_name, names_in, written_at
from attnspec.trace.tape import Node
from attnspec.trace.vocabulary import MOVES, ORDERINGS, TRIANGLES

_MOST_HOPS = 8
_WRITES = ("setitem", "overwrite", "index_copy", "index_put", "scatter")  # they move numbers, too


# Positions


def positions_chosen(look: Look, operand: Node, count: int, end: int) -> Node | None:
    """The step that picks the positions which go into a query or a key, for `count` tokens that reach up to `end`."""
    steps = [node for node in look.tape.nodes[look.since :] if node.roots and operand.follows(node)]
    marked = (node for node in steps if node.op in ("add", "mul", "sub") and not is_dense(node))
    return _chooser(look, [constant for node in marked for constant in node.constants], count, end)


def bias_chosen(look: Look, count: int, end: int) -> Node | None:
    """The same for a bias on the scores, as ALiBi has."""
    constants = (constant for node in look.score_steps if node.op in ("add", "sub") for constant in node.constants)
    return _chooser(look, [each for each in constants if len(each.value.unique()) > 2], count, end)


def _chooser(look: Look, constants: list[Node], count: int, end: int) -> Node | None:
    """The last range of `count` numbers that they are made of; or a slice of a table; or any other whole numbers."""
    making = [node for node in _making(look, constants) if node.place.file]
    one_each = [node for node in reversed(making) if node.value.numel() == count]
    ranges = [node for node in one_each if node.op in ("arange", "tensor", "full")]
    slices = [node for node in making if node.op == "getitem" and _takes_rows(node, count, end)]
    numbers = [node for node in one_each if not node.real and (node.op not in MOVES or _is_a_slice(node))]
    longer = [node for node in making if node.op == "arange" and node.value.numel() >= end]
    return next(iter(ranges + slices + numbers + longer), None)


def _is_a_slice(node: Node) -> bool:
    return node.op == "getitem" and node.value.numel() < node.parents[0].value.numel()


def _making(look: Look, constants: list[Node]) -> list[Node]:
    return [node for node in look.tape.nodes if not node.roots and any(each.follows(node) for each in constants)]


def _takes_rows(node: Node, count: int, end: int) -> bool:
    """Whether it cuts an axis that has room for all the positions down to `count`."""
    table, kept = node.parents[0].value.numel(), node.value.numel()
    is_sliced = kept < table and len(node.parents) == 1
    return is_sliced and any(side >= end and table * count == kept * side for side in node.parents[0].shape)


def offset_at(node: Node) -> Place:
    """Where the offset of a slice or a range is worked out, if it reads that from a variable. Else its own line."""
    written = written_at(node.place)
    offset = written and _offset_in(written.node)
    if not written or not offset:
        return node.place
    call = next((call for call in node.call.chain() if call.code.co_filename == written.file), node.call)
    return _origin(written.at(offset), call) or node.place


def _offset_in(node: ast.AST) -> ast.expr | None:
    match node:
        case ast.Call(function, [first, _, *_]) if last_name(function) == "arange":
            return first if isinstance(first, ast.Name | ast.Attribute) else None
        case ast.Subscript(_, index):
            slices = [part for part in ast.walk(index) if isinstance(part, ast.Slice)]
            starts = [part.lower for part in slices if isinstance(part.lower, ast.Name | ast.Attribute)]
            counters = [part.upper for part in slices if not part.lower and isinstance(part.upper, ast.Attribute)]
            return next(iter([*starts, *counters]), None)
    return None


def _origin(use: Written, call: Call) -> Place | None:
    """Follow a variable back through assignments and calls, to the line that computes it or fails to pass it."""
    for _ in range(_MOST_HOPS):
        if isinstance(use.node, ast.IfExp):  # one of the two is the 0 of a call without a cache
            use = use.at(use.node.orelse if isinstance(use.node.body, ast.Constant) else use.node.body)
        if isinstance(use.node, ast.Attribute):
            return _set_at(use.file, use.node.attr) or use.place(call.name)
        if not isinstance(use.node, ast.Name):
            return use.place(call.name)
        variable = use.node.id
        if earlier := definition(use):
            use = earlier
            continue
        site = written_at(call.made_at)
        if variable not in call.arguments or not call.caller or not site:
            return None
        if not (passed := passed_for(use, site)):
            return call.made_at
        use, call = passed, call.caller
    return None


def _set_at(file: str, attribute: str) -> Place | None:
    """The line that sets an attribute to anything but a constant."""
    for statement in statements_in(file):
        match statement.written.node:
            case ast.AugAssign(ast.Attribute(attr=name)) if name == attribute:
                return statement.written.place(attribute)
            case ast.Assign([ast.Attribute(attr=name)], value) if name == attribute:
                if not isinstance(value, ast.Constant):
                    return statement.written.place(attribute)
    return None


def are_in_one_function(one: Place, other: Place) -> bool:
    first, second = written_at(one), written_at(other)
    return bool(first and second and first.function is second.function)


def tokens_chosen_at(line: Place) -> Place:
    """For a loop's call of the model: the line just before it that says which tokens to pass, or else its own."""
    call = written_at(line)
    given = call.node.args[:1] if call and isinstance(call.node, ast.Call) else []
    chosen = definition(call.at(given[0])) if call and given else None
    loop = _innermost(line, ast.For | ast.While)
    if not chosen or not loop or chosen.node.lineno < (loop.line or 0) or names_in(given[0]) <= names_in(chosen.node):
        return line  # they come from before the loop, or that line only adds the new token to the others
    return chosen.place(line.component)


# Masks


def mask_made(look: Look) -> Node | None:
    """The last step of the user's that shapes its mask: a triangle, a comparison or a slice."""

    def shapes(node: Node) -> bool:
        return bool(node.place.file) and not node.learned and (_is_a_slice(node) or node.op in TRIANGLES | ORDERINGS)

    making = _making(look, [constant for node in look.score_steps for constant in node.constants])
    return next(filter(shapes, reversed(making)), None)


def mask_at(look: Look, whole: Look, lines: Lines) -> Place | None:
    """Where its mask is made. If it has none, where it leaves out the mask that the whole pass has."""
    if made := mask_made(look):
        return _flag_at(made.place) or made.place
    if not (usual := mask_made(whole)):
        return look.mix.node.place
    applied = next(node for node in whole.score_steps if node.follows(usual))
    reached = {node.place for node in look.tape.nodes[look.since : look.mix.node.number + 1]}
    is_made_outside = usual.call is not applied.call and applied.call not in usual.call.chain()
    if is_made_outside and any(node.place == usual.place for node in look.tape.nodes[: look.mix.node.number]):
        reached.add(usual.place)
    skipped = next((node.place for node in (usual, applied) if node.place not in reached), None)
    if not skipped or (skipped.file, skipped.line) in lines.ran:
        return _flag_at(usual.place) or (skipped and _innermost(skipped, ast.If)) or usual.place
    return _innermost(skipped, ast.If) or skipped


def _flag_at(place: Place) -> Place | None:
    """For a call of torch's attention, where its `is_causal` is decided."""
    written = written_at(place)
    if not written or not isinstance(written.node, ast.Call):
        return None
    flags = [written.at(keyword.value) for keyword in written.node.keywords if keyword.arg == "is_causal"]
    decided = flags and isinstance(flags[0].node, ast.Name) and definition(flags[0])
    return (decided or flags[0]).place(place.component) if flags else None


def _innermost(place: Place, kind: type | UnionType) -> Place | None:
    """The first line of the innermost statement of this kind that holds a line."""
    branches = (each for each in everything_in(place.file or "") if isinstance(each.node, kind))
    around = [each for each in branches if each.node.lineno < (place.line or 0) <= (each.node.end_lineno or 0)]
    return around[-1].place(place.component) if around else None


# Keys and values


def _carriers(operand: Node) -> list[Node]:
    """It and the values that it is only a rearrangement of, from the latest."""
    found = [operand]
    for node in found:
        if node.op in MOVES or node.op in _WRITES:
            found += [parent for parent in node.live_parents if parent not in found]
    return sorted(found, key=lambda node: -node.number)


def cut_at(operand: Node, row: Array) -> Node | None:
    """The write or slice that takes this row out, on its way to the operand."""

    def holds(node: Node) -> bool:
        numbers = array(node.value).reshape(-1, 1)
        return bool(np.isclose(numbers[numbers[:, 0] != 0], row, rtol=1e-4, atol=1e-6).any(axis=0).all())

    steps = (node for node in _carriers(operand) if node.op in MOVES or node.op in _WRITES)
    return next((node for node in steps if any(map(holds, node.live_parents)) and not holds(node)), None)


def changed_at(look: Look, operand: Node, lines: Lines) -> Place | None:
    """Where cached rows are computed on after they have been joined to the new ones; or else where they are kept."""
    made = [node for node in look.tape.nodes[look.since :] if node.roots and operand.follows(node)]
    joins = [node for node in made if any(parent.number < look.since for parent in node.live_parents)]
    joins = [node for node in joins if node.op in ("cat", *_WRITES) and not is_dense(node)]
    if not joins:
        return stored_at(look, lines)
    later = [node for node in made if node.follows(joins[-1]) and node.op not in (*MOVES, *_WRITES)]
    if later:
        return _line_in(common(later[0].call, look.mix.node.call), later[0].call, later[0].place)
    is_old_first = joins[-1].live_parents[0].number < look.since
    return stored_at(look, lines) if is_old_first and joins[-1].op == "cat" else joins[-1].place


def _line_in(outer: Call, inner: Call, otherwise: Place) -> Place:
    """The line of the outer call's own function that leads to the inner one, unless they are the same."""
    return next((call.made_at for call in inner.chain() if call.caller is outer), otherwise)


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

    def outlives(holder: ast.AST) -> bool:
        return not isinstance(variables.get(ast.unparse(holder)), Tensor)

    match statement:
        case ast.Assign(targets, value):
            parts = (part for target in targets for part in getattr(target, "elts", [target]))
            stores = any(isinstance(part, ast.Subscript | ast.Attribute) and outlives(part.value) for part in parts)
        case ast.Expr(ast.Call(ast.Attribute(holder, "append" | "extend" | "update")) as value):
            stores = outlives(holder)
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
            if not isinstance(last, ast.Tuple) and not isinstance(
                call.frame.f_locals.get(name or ""), tuple | list | dict
            ):
                return None
            making = [s for s in statements if isinstance(s, ast.Assign) and last_name(s.targets[0]) == name]
            return _place_of(making[-1] if name and making else returned, call)
    return None


def shared_at(look: Look, other: Look, lines: Lines) -> Place | None:
    """Where one object is repeated for all layers, is handed to two of them, or is indexed alike by both."""
    if found := _repeated_at(look.call, lines) or _kept_by_both(look.call, other.call):
        return found
    holders = (
        call
        for call in look.call.chain()
        if call.module is not None and other.call.module in set(call.module.modules())
    )
    site = _line_in(next(holders, common(look.call, other.call)), look.mix.node.call, look.mix.node.place)
    store = next(_stores(look, lines), None)
    if not store:
        return site
    call, statement = store
    written = written_at(site)
    is_picked_by_caller = written and any(isinstance(node, ast.Subscript) for node in ast.walk(written.node))
    if not is_picked_by_caller and _is_indexed(statement):
        return _line_in(common(call, look.mix.node.call), call, _place_of(statement, call))
    return site


def _kept_by_both(one: Call, other: Call) -> Place | None:
    """The line that gives two modules the same holder of tensors."""
    theirs = _holders_in(other.module)
    names = [name for name, value in _holders_in(one.module).items() if theirs.get(name) is value]
    return _set_at(one.code.co_filename, names[0]) if names and one.module is not other.module else None


def _holders_in(module: nn.Module | None) -> dict[str, object]:
    """Its attributes and submodules that hold a batch of rows."""
    members = {**vars(module), **module._modules, **module._buffers} if module else {}
    return {name: held for name, held in members.items() if any(t.dim() > 2 for t in tensors_held(held))}


def _repeated_at(call: Call, lines: Lines) -> Place | None:
    """A list of one object over and over: one that the run has made, or else one that a module around it holds."""
    files = dict.fromkeys(each.code.co_filename for each in call.chain() if each.caller)
    found = [each for file in files for each in everything_in(file) if _is_repetition(each.node)]
    made = [each for each in found if (each.file, each.node.lineno) in lines.ran]
    for module in (each.module for each in call.chain() if each.module is not None):
        repeating = {name for name, value in vars(module).items() if isinstance(value, list) and _repeats(value)}
        made += [each for each in found if any(name in text_at(each.place("")) for name in repeating)]
    return made[0].place(call.name) if made else None


def _repeats(items: list[object]) -> bool:
    holders = [id(item) for item in items if tensors_held(item)]
    return len(set(holders)) < len(holders)


def _is_repetition(node: ast.AST) -> bool:
    """`[item] * n` or `[item for _ in ...]`, of something that can be changed."""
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
