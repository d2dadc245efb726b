"""How code writes a layer's norms and residual sums."""

from __future__ import annotations

import ast
import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from attnspec.mending.code import Code


def calls_a_norm(code: Code) -> bool:
    is_named_so = re.search(r"norm|(?<![a-z])ln(?![a-z])", f"{code.callee} {code.built_as}", re.I)
    return code.is_call() and bool(is_named_so and code.arguments)


def is_sum(code: Code) -> bool:
    return code.is_operation(ast.Add)


def skip_and_branch(total: Code) -> tuple[Code, Code] | None:
    """The two sides of a residual sum. The skip is the one that is a plain name, and the older if both are."""

    def age(side: Code) -> tuple[bool, int]:
        return not side.is_variable, side.definition.span.line if side.is_variable and side.definition else 0

    if not is_sum(total):
        return None
    skip, branch = sorted(total.sides, key=age)
    return (skip, branch) if skip.is_variable else None


def _inputs_of(branch: Code) -> list[str]:
    """The variables that a branch is computed from and that still hold what they did then, the nearest first."""
    reads = (part for part in branch.upstream() if str(part) in branch.variables and part in branch.in_function())
    return list(dict.fromkeys(str(read) for read in reads if read.is_variable and read.is_still_so_at(branch)))


def possible_skips(branch: Code) -> list[str]:
    """The variables that may be a branch's skip: results of earlier sums, the latest first, and then parameters."""
    inputs = _inputs_of(branch)
    untouched = [name for name in branch.parameters if not branch.value_of(name)]
    return [name for name in [*reversed(residual_sums_before(branch)), *untouched] if name in inputs]


def residual_sums_before(code: Code) -> list[str]:
    """The variables that hold the result of a residual sum here, in the order in which they got it."""
    values = {name: value for name in code.variables if (value := code.value_of(name))}
    return sorted((n for n in values if any(map(is_sum, values[n].parts()))), key=lambda name: values[name].span)
