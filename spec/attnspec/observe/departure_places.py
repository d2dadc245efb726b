"""The lines that choose a cached call's positions, and that make its mask."""

import ast
from types import UnionType

from attnspec.observe.looks import Look
from attnspec.subject import Place
from attnspec.trace.flow import definition, passed_for, statements_in
from attnspec.trace.frames import Call
from attnspec.trace.graph import is_dense
from attnspec.trace.lines import Lines
from attnspec.trace.syntax import Written, everything_in, last_name, names_in, written_at
from attnspec.trace.tape import Node
from attnspec.trace.vocabulary import MOVES, ORDERINGS, TRIANGLES

_MOST_HOPS = 8


# Positions


def position_step(look: Look, operand: Node, count: int, end: int) -> Node | None:
    """The step that picks the positions which go into a query or a key, for `count` tokens that reach up to `end`."""
    marked = (node for node in look.steps_to(operand) if node.op in ("add", "mul", "sub") and not is_dense(node))
    return _step_that_picks_positions(look, [constant for node in marked for constant in node.constants], count, end)


def bias_position_step(look: Look, count: int, end: int) -> Node | None:
    """The step that picks the positions for a bias on the scores, as ALiBi has."""
    constants = (constant for node in look.score_steps if node.op in ("add", "sub") for constant in node.constants)
    return _step_that_picks_positions(look, [each for each in constants if len(each.value.unique()) > 2], count, end)


def _step_that_picks_positions(look: Look, constants: list[Node], count: int, end: int) -> Node | None:
    """The step that most likely picks the positions in these constants.

    A range of `count` numbers comes first, then a slice of a table, and then any other whole numbers.
    """
    making = [node for node in _steps_that_make(look, constants) if node.place.file]
    one_each = [node for node in reversed(making) if node.value.numel() == count]
    ranges = [node for node in one_each if node.op in ("arange", "tensor", "full")]
    slices = [node for node in making if node.op == "getitem" and _takes_rows(node, count, end)]
    numbers = [node for node in one_each if not node.real and (node.op not in MOVES or _is_a_slice(node))]
    longer = [node for node in making if node.op == "arange" and node.value.numel() >= end]
    return next(iter(ranges + slices + numbers + longer), None)


def _is_a_slice(node: Node) -> bool:
    return node.op == "getitem" and node.value.numel() < node.parents[0].value.numel()


def _steps_that_make(look: Look, constants: list[Node]) -> list[Node]:
    return [node for node in look.tape.nodes if not node.roots and any(each.follows(node) for each in constants)]


def _takes_rows(node: Node, count: int, end: int) -> bool:
    """Whether it cuts an axis that has room for all the positions down to `count`."""
    table, kept = node.parents[0].value.numel(), node.value.numel()
    is_sliced = kept < table and len(node.parents) == 1
    return is_sliced and any(side >= end and table * count == kept * side for side in node.parents[0].shape)


def offset_at(node: Node) -> Place:
    """Where a slice's or a range's offset is worked out, if that is a variable. Otherwise the step's own line."""
    written = written_at(node.place)
    offset = written and _offset_in(written.node)
    if not written or not offset:
        return node.place
    call = next((call for call in node.call.chain() if call.code.co_filename == written.file), node.call)
    return _computed_at(written.at(offset), call) or node.place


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


def _computed_at(use: Written, call: Call) -> Place | None:
    """Follow a variable back through assignments and calls, to the line that computes it or fails to pass it."""
    for _ in range(_MOST_HOPS):
        if isinstance(use.node, ast.IfExp):  # one of the two is the 0 of a call without a cache
            use = use.at(use.node.orelse if isinstance(use.node.body, ast.Constant) else use.node.body)
        if isinstance(use.node, ast.Attribute):
            return attribute_set_at(use.file, use.node.attr) or use.place(call.name)
        if not isinstance(use.node, ast.Name):
            return use.place(call.name)
        variable = use.node.id
        if earlier := definition(use):
            use = earlier
            continue
        written = written_at(call.made_at)
        if variable not in call.arguments or not call.caller or not written:
            return None
        if not (passed := passed_for(use, written)):
            return call.made_at
        use, call = passed, call.caller
    return None


def attribute_set_at(file: str, attribute: str) -> Place | None:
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
    """The line in a loop that says which tokens to pass to the model's call at `line`, or else that line itself."""
    call = written_at(line)
    given = call.node.args[:1] if call and isinstance(call.node, ast.Call) else []
    chosen = definition(call.at(given[0])) if call and given else None
    loop = _innermost(line, ast.For | ast.While)
    if not chosen or not loop or chosen.node.lineno < (loop.line or 0) or names_in(given[0]) <= names_in(chosen.node):
        return line  # they come from before the loop, or that line only adds the new token to the others
    return chosen.place(line.component)


# Masks


def mask_step(look: Look) -> Node | None:
    """The last step of the user's that shapes its mask: a triangle, a comparison or a slice."""

    def shapes_the_mask(node: Node) -> bool:
        return bool(node.place.file) and not node.learned and (_is_a_slice(node) or node.op in TRIANGLES | ORDERINGS)

    making = _steps_that_make(look, [constant for node in look.score_steps for constant in node.constants])
    return next(filter(shapes_the_mask, reversed(making)), None)


def mask_at(look: Look, whole: Look, lines: Lines) -> Place | None:
    """Where an attention's mask is made. If it has none, where it leaves out the mask that the whole pass has."""
    if made := mask_step(look):
        return _is_causal_set_at(made.place) or made.place
    if not (usual := mask_step(whole)):
        return look.mix.node.place
    applied = next(node for node in whole.score_steps if node.follows(usual))
    reached = {node.place for node in look.tape.nodes[look.since : look.mix.node.number + 1]}
    is_made_outside = usual.call is not applied.call and applied.call not in usual.call.chain()
    if is_made_outside and any(node.place == usual.place for node in look.tape.nodes[: look.mix.node.number]):
        reached.add(usual.place)
    skipped = next((node.place for node in (usual, applied) if node.place not in reached), None)
    if not skipped or (skipped.file, skipped.line) in lines.ran:
        return _is_causal_set_at(usual.place) or (skipped and _innermost(skipped, ast.If)) or usual.place
    return _innermost(skipped, ast.If) or skipped


def _is_causal_set_at(place: Place) -> Place | None:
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
