"""Which expression raised an error, and on which values.

This is read from the traceback, since an error's wording changes between versions.
"""

import ast
import dis
import inspect
import math
import re
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from traceback import walk_tb
from types import BuiltinFunctionType, FrameType, FunctionType, MethodType

import torch
from torch import nn

from attnspec.bind.usage import NOT_THERE, Step, follow, label
from attnspec.trace.frames import is_users
from attnspec.trace.source import syntax_of
from attnspec.trace.syntax import parsed


@dataclass
class FailedStep:
    """The instruction at which one frame of a traceback stopped."""

    frame: FrameType
    offset: int

    @cached_property
    def node(self) -> ast.AST | None:
        """The expression that failed. For a loop that could not start, what it loops over."""
        code = self.frame.f_code
        line, end_line, column, end_column = next(islice(code.co_positions(), self.offset // 2, None))
        tree = syntax_of(code) or parsed(code.co_filename)  # a lambda or a comprehension has no `def`
        ending = (n for n in ast.walk(tree) if _end_of(n) == (end_line, end_column))
        around = [n for n in ending if (n.lineno, n.col_offset) <= (line, column)]  # type: ignore[attr-defined]
        match around[-1:]:
            case [ast.For(_, iterable)]:
                return iterable
            case [ast.ListComp(_, loops) | ast.GeneratorExp(_, loops)]:
                return loops[0].iter
        return around[-1] if around else None

    @property
    def tests_truth(self) -> bool:
        """Whether it asked if a value is true, as `if mask:` does."""
        step = [step for step in dis.get_instructions(self.frame.f_code) if step.offset <= self.offset][-1]
        return bool(re.search("_IF_|TO_BOOL|UNARY_NOT", step.opname)) or step.argrepr.startswith("bool(")

    def value(self, node: ast.AST | None) -> object:
        """The value of a name, an attribute or an item. Nothing is called again, so a call gives NOT_THERE."""
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                scopes = (self.frame.f_locals, self.frame.f_globals, self.frame.f_builtins)
                return next((scope[name] for scope in scopes if name in scope), NOT_THERE)
            case ast.Attribute(base, name):
                return follow(self.value(base), (Step(name),))
            case ast.Subscript(base, index) if isinstance(key := self.value(index), int | str):
                return follow(self.value(base), (Step(key, by_key=True),))  # type: ignore[arg-type]
            case ast.Call(ast.Name("super")):
                owner, instance = (self.frame.f_locals.get(name) for name in ("__class__", "self"))
                return super(owner, instance) if owner and isinstance(instance, owner) else NOT_THERE
        return NOT_THERE

    @property
    def values(self) -> list[object]:
        """The values of all the variables, attributes and items in the expression that failed."""
        parts = ast.walk(self.node or ast.Pass())
        values = (self.value(part) for part in parts if not isinstance(part, ast.Constant))
        return [value for value in values if value is not NOT_THERE]

    @property
    def has_wrong_arguments(self) -> bool:
        """Whether it is a call whose arguments do not fit the callee's parameters, in number or in name."""
        if not isinstance(call := self.node, ast.Call):
            return False
        callee = self.value(call.func)
        try:
            signature = inspect.signature(callee.forward if isinstance(callee, nn.Module) else callee)  # type: ignore[arg-type]
        except (TypeError, ValueError):  # it cannot be called, or is written in C
            return len(call.args) > _most_positional_arguments(callee)
        try:
            signature.bind(*self._positional(call), **self._named(call))
        except TypeError:
            return True
        except LookupError:
            pass
        return False

    @property
    def reads_before_any_assignment(self) -> bool:
        """Whether it reads a local variable that no path through its function can have set by then."""
        code, steps = self.frame.f_code, list(dis.get_instructions(self.frame.f_code))
        # Python 3.11 may fuse two instructions, and then blames the first for an error of the second.
        reads = [each for each in steps if each.offset >= self.offset][:2]
        name = next((n for each in reads for n in _variables(each, "LOAD") if n not in self.frame.f_locals), None)
        if name is None or name in inspect.getargs(code).args:
            return False
        is_set = any(name in _variables(each, "STORE") for each in steps if each.offset <= self.offset)
        comes_back = any(each.opcode in dis.hasjrel and each.argval <= self.offset < each.offset for each in steps)
        return not is_set and not comes_back

    def _positional(self, call: ast.Call) -> list[object]:
        spread = (self._unpacked(node.value) if isinstance(node, ast.Starred) else [node] for node in call.args)
        return [item for items in spread for item in items]

    def _named(self, call: ast.Call) -> dict[str, None]:
        return {name: None for k in call.keywords for name in ([k.arg] if k.arg else self._unpacked(k.value))}

    def _unpacked(self, node: ast.expr) -> list[str]:
        """The items behind `*node`, or the keys behind `**node`. Raises LookupError if they cannot be read."""
        if not isinstance(items := self.value(node), tuple | list | dict):
            raise LookupError(node)
        return list(items)


def _variables(instruction: dis.Instruction, action: str) -> list[str]:
    """The local variables of an instruction that does this action, "LOAD" or "STORE"."""
    if f"{action}_FAST" not in instruction.opname:
        return []
    return list(instruction.argval) if isinstance(instruction.argval, tuple) else [instruction.argval]


def _most_positional_arguments(callee: object) -> float:
    """For a function that torch has built in, by the schemas of its operator. Any other callee has no known limit."""
    name = callee.__name__ if isinstance(callee, BuiltinFunctionType) else ""
    if not name or getattr(torch, name, None) is not callee or not (operator := getattr(torch.ops.aten, name, None)):
        return math.inf
    schemas = (getattr(operator, overload)._schema for overload in operator.overloads())
    forms = [[each.type for each in schema.arguments if not each.kwarg_only] for schema in schemas]
    takes_sizes = any(torch.ListType.ofInts() in form[:1] for form in forms)  # those may be given one by one
    return math.inf if takes_sizes else max(map(len, forms))


def _end_of(node: ast.AST) -> tuple[int | None, int | None]:
    return getattr(node, "end_lineno", None), getattr(node, "end_col_offset", None)


def steps_of(error: BaseException) -> list[FailedStep]:
    """The failed step in each frame of the traceback, from the outermost."""
    steps, trace = [], error.__traceback__
    while trace:
        steps.append(FailedStep(trace.tb_frame, trace.tb_lasti))
        trace = trace.tb_next
    return steps


def users_step(error: BaseException | None) -> FailedStep | None:
    """The innermost failed step that is in the user's code."""
    steps = steps_of(error) if error else []
    return next((step for step in reversed(steps) if is_users(step.frame.f_code.co_filename)), None)


def operands(error: BaseException) -> list[object]:
    """The values in the user's expression that failed, and those that it handed to torch."""
    if not (step := users_step(error)):
        return []
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    handed = [inspect.getargvalues(frame) for frame in frames[frames.index(step.frame) + 1 :]]
    values = [*step.values, *(given.locals.get(name) for given in handed for name in given.args)]
    nested = (value for value in values if isinstance(value, tuple | list))
    return values + [item for value in nested for item in value]


def met_none(error: BaseException) -> bool:
    """Whether the user's expression had None where it may have needed a value."""
    step = users_step(error)
    if not step or not isinstance(error, TypeError | AttributeError):
        return False
    return any(value is None for value in step.values)


def may_have_met_none(error: BaseException) -> bool:
    """Whether the expression met None, or may have had it from a lookup or from one of the user's functions."""
    if not isinstance(error, TypeError | AttributeError) or not (step := users_step(error)):
        return False
    calls = [node for node in ast.walk(step.node or ast.Pass()) if isinstance(node, ast.Call) and node is not step.node]
    callees = [step.value(call.func) for call in calls]
    files = [function.__code__.co_filename for c in callees if (function := _python_function(c))]
    is_unpacking = isinstance(step.node, ast.Tuple)
    looks_up = any(label(call.func) in ("get", "pop", "getattr") for call in calls)
    return met_none(error) or is_unpacking or looks_up or any(map(is_users, files))


def _python_function(callee: object) -> FunctionType | MethodType | None:
    function = callee.forward if isinstance(callee, nn.Module) else callee
    return function if isinstance(function, FunctionType | MethodType) else None


def is_shape_clash(error: BaseException) -> bool:
    """Whether an operator such as `+` refused two tensors."""
    step = users_step(error)
    return isinstance(error, RuntimeError) and bool(step and isinstance(step.node, ast.BinOp | ast.AugAssign))


def numbers_in(error: BaseException | None) -> list[int]:
    """The whole numbers that its message shows, each once, in order. The words around them do not matter."""
    return list(dict.fromkeys(map(int, re.findall(r"(?<![a-wyz\d])\d+", str(error)))))  # 3x24 counts, float32 does not
