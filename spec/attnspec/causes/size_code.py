"""How code writes the number of heads, a head's width, and a square root."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from attnspec.mending.code import Code

HEAD_WIDTH = re.compile(
    r"(self\.)?_?((d|dim)_?(k|qk|kq|h|head|keys?)|(head|key|qk|k)s?_?(dim|size|width)|\w*per_head)", re.I
)
_HEAD_COUNT = re.compile(r"(self\.)?(h|\w*heads?(_?(count|num))?)", re.I)


def head_counts(code: Code) -> list[str]:
    names = [*code.variables, *code.attributes, *(str(part) for part in code.in_function() if part.is_variable)]
    return [name for name in dict.fromkeys(names) if _HEAD_COUNT.fullmatch(name)]


def head_widths(code: Code) -> Iterator[str]:
    """The ways to write d_k here. A global counts only if the class uses it, since a notebook has many stale ones."""
    yield from _names_for_d_k(code)
    parts = code.in_function()
    prefers_size = sum(part.is_call("size") for part in parts) > sum(part.name == "shape" for part in parts)
    for name in sorted(name for name in code.variables if re.fullmatch("k|keys?|q|query|queries", name, re.I))[:2]:
        yield f"{name}.size(-1)" if prefers_size else f"{name}.shape[-1]"
    if code.number is None and not isinstance(code.node, ast.BinOp):
        yield from (f"{code} // {count}" for count in head_counts(code))


def _names_for_d_k(code: Code) -> Iterator[str]:
    """The names that read like d_k, and then the attributes that are set by a floor division."""
    plain_names = (part for part in code.in_class() if isinstance(part.node, ast.Name) and part.is_variable)
    used_globals = [part.name for part in plain_names if part.name not in part.variables]
    names = [*code.variables, *code.attributes, *used_globals]
    yield from (name for name in dict.fromkeys(names) if HEAD_WIDTH.fullmatch(name))
    quotients = [part for part in code.in_class() if part.is_operation(ast.FloorDiv)]
    yield from (name for name, place in code.attributes.items() if place.assigned in quotients)


def root_of(code: Code, number: str) -> str:
    """The text of a square root, with `math.sqrt` if the file imports `math`."""
    if code.imports("math"):
        return f"{code.spelt('math.sqrt')}({number})"
    return f"({number}) ** 0.5" if " " in number else f"{number} ** 0.5"


def under_the_root(code: Code) -> Code | None:
    """The x in `sqrt(x)`, `x ** -0.5` or `sqrt(torch.tensor([x]))`."""
    if not code.is_call("sqrt", "rsqrt", "pow") and not code.is_operation(ast.Pow):
        return None
    inner = (code.arguments or code.sides)[0]
    while inner.is_call("tensor", "Tensor", "FloatTensor", "float") or inner.elements:
        inner = (inner.arguments or inner.elements or [inner.callee])[0]
    return inner


def square_roots_at(code: Code) -> list[Code]:
    """The square roots in this code, and in the definitions of the variables that it multiplies or divides by."""
    factors = (part for part in code.parts() if part.is_variable and part.parent.is_operation(ast.Mult, ast.Div))
    definitions = (factor.definition for factor in factors if factor.definition)
    # A factor that comes from a product of matrices is the scores, and not their scale.
    numbers = [each for each in definitions if not any(map(is_matrix_product, each.upstream()))]
    return [part for each in (code, *numbers) for part in each.parts() if under_the_root(part)]


def is_matrix_product(code: Code) -> bool:
    return code.is_operation(ast.MatMult) or code.is_call("matmul", "bmm", "mm", "einsum")
