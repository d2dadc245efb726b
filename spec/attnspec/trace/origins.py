"""Where the code makes a number, a triangle or a table of sinusoids that a run was seen to use."""

import ast
import inspect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from math import isclose

from torch import Tensor, nn

from attnspec.subject import Place
from attnspec.trace.flow import Test, call_of, matches, nearest, trail
from attnspec.trace.frames import Call
from attnspec.trace.source import methods
from attnspec.trace.syntax import Written, last_name, written_at
from attnspec.trace.tape import Node
from attnspec.trace.vocabulary import MOVES


def origin(node: Node) -> Place:
    """Where the one number that an operation takes, such as a scale or a fill, is computed.

    That is the operation's own place, unless it only reads the number from a variable or an attribute.
    """
    operands = [*node.args, *node.kwargs.values()]
    for operand in reversed(operands):
        if isinstance(operand, Node) and not operand.roots and operand.real and operand.value.numel() == 1:
            return _origin_of_tensor(operand)
        if isinstance(operand, float) or (type(operand) is int and operand <= 0):  # a positive integer is a size
            return _origin_of_number(float(operand), node)
    return node.place


def _origin_of_tensor(node: Node) -> Place:
    while node.op in MOVES and node.parents:
        node = node.parents[0]
    return _origin_of_number(node.value.flatten()[0].item(), node) if not node.parents else node.place


def _origin_of_number(number: float, user: Node) -> Place:
    call = next((call for call in user.call.chain() if call.code.co_filename == user.place.file), user.call)
    for part in _operands_at(user.place):
        value = _value_of(part.node, call)
        if isinstance(value, Tensor) and value.numel() == 1:
            value = value.item()
        if isinstance(value, int | float) and any(isclose(x, number, rel_tol=1e-6) for x in (value, -value)):
            source = trail(part)[-1]
            return user.place if source is part else source.place(user.place.component)
    return user.place


def _operands_at(place: Place) -> Iterator[Written]:
    """The parts of the expression at a place. The span of `x[i] = value` is its left side, so the rest is added."""
    written = written_at(place)
    if written:
        target = written.node
        assignments = matches(place, lambda node: isinstance(node, ast.Assign) and target in node.targets)
        yield from next(assignments, written).parts()


def _value_of(node: ast.AST, call: Call) -> object:
    """What a literal, a variable or an attribute held when the call ended. None of the user's code is run."""
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return call.frame.f_locals.get(name, call.frame.f_globals.get(name))
        case ast.Attribute(base, name):
            holder = _value_of(base, call)
            if isinstance(holder, nn.Module) and name in holder._buffers:
                return holder._buffers[name]
            return inspect.getattr_static(holder, name, None)
    return None


def triangle_behind(place: Place) -> Place | None:
    """The nearest expression that makes a triangle: by a function for that, or by comparing a row with a column."""
    is_triangular = call_of("tri", "tril", "triu", "tril_", "triu_", "tril_indices", "triu_indices")
    adds_an_axis = call_of("unsqueeze", "view")

    def makes_a_triangle(node: ast.AST) -> bool:
        match node:
            case ast.Compare(_, [ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE()], [right]):
                return isinstance(right, ast.Subscript) or adds_an_axis(right)
        return is_triangular(node)

    return nearest(place, makes_a_triangle)


@dataclass
class Formula:
    """Where each piece of a table of sinusoids is written. A piece that is not found is at the table's own place."""

    table: Place  # where the table is used
    root: object  # the model
    calls: Iterable[Call]  # of a run of it

    @cached_property
    def _starts(self) -> list[Place]:
        """The table may be made in another class or file than the one that adds it, so its sines are starts too."""
        starts = [self.table]
        for module in self.root.modules() if isinstance(self.root, nn.Module) else ():
            for file, method in methods(module):
                sines = (n for n in ast.walk(method) if isinstance(n, ast.Attribute) and n.attr == "sin")
                starts += [Place(type(module).__name__, file, node.lineno) for node in sines]
        ran = (call for call in self.calls if "sin" in call.code.co_names)
        return starts + [Place(call.name, call.code.co_filename, call.code.co_firstlineno) for call in ran]

    def _find(self, test: Test, first: Place | None = None) -> Place | None:
        starts = [first, *self._starts] if first else self._starts
        return next(filter(None, (nearest(start, test) for start in starts)), None)

    @property
    def sines(self) -> Place:
        return self._find(call_of("sin", "cos")) or self.table

    @property
    def cosines(self) -> Place:
        """Where the odd columns are filled, whether or not with cosines."""
        return self._find(lambda node: call_of("cos")(node) or _is_odd_columns(node)) or self.sines

    @property
    def exponent(self) -> Place:
        """The power that gives the frequencies."""
        return self._find(_is_power) or self.table

    @property
    def exponent_of_cosines(self) -> Place:
        return self._find(_is_power, self._find(call_of("cos"))) or self.table

    @property
    def doubling(self) -> Place:
        """The factor of 2 that is nearest to the power."""
        return nearest(self.exponent, _is_doubling) or self.exponent

    @property
    def base(self) -> Place:
        """What the power raises, or takes the logarithm of; or the constant that this is a copy of."""
        for power in matches(self.exponent, _is_power):
            if base := _base_of(power.node):
                first, *earlier = trail(power.at(base), through_calls=False)
                is_a_constant = earlier and isinstance(earlier[-1].node, ast.Constant)
                return (earlier[-1] if is_a_constant else first).place(self.table.component)
        return self.exponent


def _base_of(node: ast.AST) -> ast.expr | None:
    """The b in `b ** x`, `pow(b, x)`, `b.pow(x)`, `log(b)` or `logspace(..., base=b)`. Squares and roots have none."""
    match node:
        case ast.BinOp(base, ast.Pow(), exponent):
            return None if _is_fixed(exponent) else base
        case ast.Call(function, [base, exponent]) if last_name(function) in ("pow", "power"):
            return None if _is_fixed(exponent) else base
        case ast.Call(ast.Attribute(base, "pow"), [exponent]):
            return None if _is_fixed(exponent) else base
        case ast.Call(function, [base]) if last_name(function) == "log":
            return base
        case ast.Call(function, _, keywords) if last_name(function) == "logspace":
            return next((keyword.value for keyword in keywords if keyword.arg == "base"), None)
    return None


def _is_fixed(exponent: ast.expr) -> bool:
    return ast.unparse(exponent) in ("0.5", "-0.5", "2")


def _is_power(node: ast.AST) -> bool:
    return _base_of(node) is not None or call_of("exp", "logspace")(node)


def _is_doubling(node: ast.AST) -> bool:
    match node:
        case ast.BinOp(ast.Constant(2), ast.Mult()) | ast.BinOp(_, ast.Mult(), ast.Constant(2)):
            return True
    return False


def _is_odd_columns(node: ast.AST) -> bool:
    """`1::2`, or an index that ends in `i + 1`."""
    match node:
        case ast.Slice(ast.Constant(1), None, ast.Constant(2)):
            return True
        case ast.Subscript(_, ast.Tuple([*_, last])) | ast.Subscript(_, last):
            return isinstance(last, ast.BinOp) and isinstance(last.op, ast.Add) and ast.unparse(last.right) == "1"
    return False
