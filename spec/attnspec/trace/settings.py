"""Which setting of the user's decides something. That is evidence that it is meant.

A setting is a constructor's argument or a config's field. Most of these functions read only the source.
`settings_behind` also follows the calls of a run, and gives the values that the settings had in it.
"""

import ast
import inspect
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import NamedTuple

from torch import Tensor

from attnspec.subject import Place
from attnspec.trace.flow import call_of, definition, passed_for, statements_in, trail
from attnspec.trace.frames import Call
from attnspec.trace.source import syntax_of
from attnspec.trace.syntax import Written, everything_in, names_in, span_of, written_at

_is_cast = call_of("float", "bool", "tensor")


def setting_of_factor(place: Place) -> str | None:
    """The setting that the product or quotient at this place takes as it is, for one of its factors."""
    if not (product := written_at(place)):
        return None
    operands = (product.at(child) for child in ast.iter_child_nodes(product.node) if isinstance(child, ast.expr))
    return next(filter(None, map(_copied_setting, operands)), None)


def _copied_setting(use: Written) -> str | None:
    """The argument or field of which an expression is a plain copy. One that the caller computes does not count."""
    steps = trail(use)
    match last := steps[-1].node:
        case ast.Call(args=[value]) if _is_cast(last):
            return _copied_setting(steps[-1].at(value))
        case ast.Attribute(holder) if not names_in(holder):  # of `self` or of a library
            return None
        case _ if field := _field_read(last):
            return field[1]
        case ast.Name() | ast.Constant():
            return next((ast.unparse(step.node) for step in steps if _is_constructors_parameter(step)), None)
    return None


def _field_read(node: ast.AST) -> tuple[ast.expr, str] | None:
    """The holder and the name, in `c.name`, `c["name"]`, `c.get("name")` and `getattr(c, "name")`."""
    match node:
        case (
            ast.Attribute(holder, name)
            | ast.Subscript(holder, ast.Constant(str(name)))
            | ast.Call(ast.Attribute(holder, "get"), [ast.Constant(str(name)), *_])
            | ast.Call(ast.Name("getattr"), [holder, ast.Constant(str(name)), *_])
        ):
            return holder, name
    return None


def _is_constructors_parameter(use: Written) -> bool:
    function = use.function
    if not (function and function.name == "__init__" and isinstance(use.node, ast.Name)):
        return False
    is_parameter = any(each.arg == use.node.id for each in (*function.args.args, *function.args.kwonlyargs))
    return is_parameter and definition(use) is None


def setting_that_runs(place: Place) -> str | None:
    """The setting on which it depends whether the code at this line runs."""
    around = (choice for choice in _choices(place.file) if _covers(choice.node, place))
    return next(filter(None, map(_setting_tested, around)), None)


def setting_that_picks_the_callee(place: Place) -> str | None:
    """The setting by which the class that is called at this line is looked up in a table."""
    on_the_line = (each for each in everything_in(place.file or "") if each.node.lineno == place.line)
    for callee in (trail(each.at(each.node.func))[-1] for each in on_the_line if isinstance(each.node, ast.Call)):
        match callee.node:
            case ast.Subscript(_, key) | ast.Call(ast.Attribute(_, "get"), [key, *_]):
                return _copied_setting(callee.at(key))
    return None


def setting_that_picks_a_term(place: Place) -> str | None:
    """The setting that makes a variable of this line one tensor or another, as `skip = a if self.flag else b` does."""
    statements = [each for each in statements_in(place.file or "") if place.line in each.lines]
    for statement in statements:
        for choice in _choices(place.file):
            is_earlier = choice.around == statement.written.around and choice.node.lineno <= (place.line or 0)
            if is_earlier and _picks(choice, statement.names, place) and (setting := _setting_tested(choice)):
                return setting
    return None


def _picks(choice: Written, names: set[str], place: Place) -> bool:
    """Whether its two branches differ only in the variable that they give, to one of these names or to this line."""
    match choice.node:
        case ast.If(_, [ast.Assign([ast.Name(one)], ast.Name())], [ast.Assign([ast.Name(other)], ast.Name())]):
            return one == other and one in names
        case ast.IfExp(_, ast.Name(), ast.Name()):
            holders = (each for each in statements_in(choice.file) if choice.node.lineno in each.lines)
            return any(place.line in holder.lines or holder.defines & names for holder in holders)
    return False


def _choices(file: str | None) -> Iterator[Written]:
    return (each for each in everything_in(file or "") if isinstance(each.node, ast.If | ast.IfExp))


def _covers(node: ast.expr | ast.stmt, place: Place) -> bool:
    span = span_of(node)
    return span.line <= (place.line or 0) <= span.end_line


def _setting_tested(choice: Written) -> str | None:
    """The flag or the named option that a choice tests. A size that it compares with a number is neither."""
    match getattr(choice.node, "test", None):
        case ast.UnaryOp(ast.Not(), tested) | ast.Compare(tested, _, [ast.Constant(str() | bool())]):
            return _copied_setting(choice.at(tested))
        case ast.Name() | ast.Attribute() | ast.Subscript() as tested:
            return _copied_setting(choice.at(tested))
    return None


class Setting(NamedTuple):
    name: str
    value: object


def settings_behind(expression: Written, calls: list[Call]) -> Iterator[Setting]:
    """Values are followed back through assignments and through these calls, but not through tensors of data."""
    pending, seen = [expression], set()
    while pending:
        use = pending.pop()
        if use.node in seen:
            continue
        seen.add(use.node)
        runs = [call for call in calls if call.caller and use.function and syntax_of(call.code) is use.function]
        if any(_is_data(_value(use.node, call.frame.f_locals)) for call in runs):
            continue
        if earlier := definition(use):
            pending.append(earlier)
        elif isinstance(use.node, ast.Name):
            for call in (call for call in runs if use.node.id in call.arguments):
                if passed := _expression_passed(use, call):
                    pending.append(passed)
                else:
                    yield Setting(use.node.id, call.arguments[use.node.id])
        elif field := _field_read(use.node):
            holder, name = field
            if ast.unparse(holder) != "self":
                yield from (Setting(name, _value(use.node, call.frame.f_globals | call.arguments)) for call in runs)
        else:
            pending += map(use.at, _operands(use.node))


def _expression_passed(parameter: Written, call: Call) -> Written | None:
    """What this call passes for a parameter, unless that is left out or is a literal."""
    written = written_at(call.made_at)
    passed = written and passed_for(parameter, written)
    return passed if passed and not isinstance(passed.node, ast.Constant) else None


def _is_data(value: object) -> bool:
    return isinstance(value, Tensor) and value.numel() > 1


def _value(node: ast.AST, variables: Mapping[str, object]) -> object:
    """Of a variable or a field, and None for anything else. None of the user's code is run."""
    if isinstance(node, ast.Name):
        return variables.get(node.id)
    if not (field := _field_read(node)):
        return None
    holder, name = _value(field[0], variables), field[1]
    if isinstance(holder, dict):
        return dict.get(holder, name)
    return None if isinstance(holder, ModuleType) else inspect.getattr_static(holder, name, None)


def _operands(node: ast.AST) -> list[ast.expr]:
    """What it is computed from. That leaves out the function of a call, and the test of a conditional."""
    match node:
        case ast.Call(function, arguments, keywords):
            receivers = [function.value] if isinstance(function, ast.Attribute) else []
            return [*receivers, *arguments, *(keyword.value for keyword in keywords)]
        case ast.IfExp(_, one, other):
            return [one, other]
    return [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
