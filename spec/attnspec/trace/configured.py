"""Whether a constructor's argument or a config's field decides something. That is evidence that it is meant."""

import ast
from collections.abc import Iterator

from attnspec.subject import Place
from attnspec.trace.flow import call_of, definition, statements_in, trail
from attnspec.trace.syntax import Written, everything_in, names_in, span_of, written_at

_is_cast = call_of("float", "bool", "tensor")


def setting_of_factor(place: Place) -> str | None:
    """The setting that the product or quotient at this place takes as it is, for one of its factors."""
    if not (product := written_at(place)):
        return None
    operands = (product.at(child) for child in ast.iter_child_nodes(product.node) if isinstance(child, ast.expr))
    return next(filter(None, map(setting_behind, operands)), None)


def setting_behind(use: Written) -> str | None:
    """The argument or field of which an expression is a plain copy. One that the caller computes is none."""
    steps = trail(use)
    match last := steps[-1].node:
        case ast.Call(args=[value]) if _is_cast(last):
            return setting_behind(steps[-1].at(value))
        case ast.Attribute(holder) if not names_in(holder):  # of `self` or of a library
            return None
        case _ if field := field_read(last):
            return field[1]
        case ast.Name() | ast.Constant():
            return next((ast.unparse(step.node) for step in steps if _is_constructors_parameter(step)), None)
    return None


def field_read(node: ast.AST) -> tuple[ast.expr, str] | None:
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
            return setting_behind(choice.at(tested))
        case ast.Name() | ast.Attribute() | ast.Subscript() as tested:
            return setting_behind(choice.at(tested))
    return None
