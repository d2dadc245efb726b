"""Follow values back through the user's source, to statements that no tape saw, such as those of `__init__`."""

import ast
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache

from attnspec.subject import Place
from attnspec.trace.syntax import Written, everything_in, last_name, names_in, parsed, span_of

Test = Callable[[ast.AST], bool]
_MOST_HOPS = 6
_SIMPLE = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr, ast.Return)


@dataclass(eq=False)
class Statement:
    """A statement that holds no other."""

    written: Written

    @property
    def lines(self) -> range:
        span = span_of(self.written.node)
        return range(span.line, span.end_line + 1)

    @cached_property
    def names(self) -> set[str]:
        return names_in(self.written.node)

    @cached_property
    def defines(self) -> set[str]:
        """The names that it sets, fills, or passes something for."""
        names: set[str] = set()
        for node in ast.walk(self.written.node):
            match node:
                case ast.Name(name, ast.Store()) | ast.Attribute(_, name, ast.Store()) | ast.keyword(str(name)):
                    names.add(name)
                case ast.Subscript(base, _, ast.Store()) | ast.Call(ast.Attribute(base, "append")):
                    names |= names_in(base)
                case ast.Call(ast.Attribute(attr="register_buffer"), [ast.Constant(str(name)), *_]):
                    names.add(name)
        return names

    def feeds(self, other: "Statement") -> bool:
        """Whether it is in a function that `other` calls, or sets a name that `other` can see and uses."""
        function, home = self.written.function, self.written.around[:1]
        if function and function.name in other.names - {"forward", "__init__"}:
            return True
        return home in ((), other.written.around[:1]) and not self.defines.isdisjoint(other.names)


def statements_in(file: str) -> list[Statement]:
    return _statements(parsed(file), file)


def statement_at(place: Place) -> ast.AST | None:
    """The simple statement that covers this line."""
    return next((each.written.node for each in statements_in(place.file or "") if place.line in each.lines), None)


@lru_cache(maxsize=64)
def _statements(_: ast.Module, file: str) -> list[Statement]:
    """The tree is part of the cache's key, so that an edited file is read again."""
    return [Statement(each) for each in everything_in(file) if isinstance(each.node, _SIMPLE)]


def feeding(place: Place) -> Iterator[Written]:
    """The statement at a place and those that give it values, nearest first. A definition stands for its body."""
    every = statements_in(place.file or "")
    front = [each for each in every if place.line in each.lines]
    front = front or [each for each in every if any(outer.lineno == place.line for outer in each.written.around)]
    seen = set(front)
    for _ in range(_MOST_HOPS):
        yield from (statement.written for statement in front)
        front = list(dict.fromkeys(new for old in front for new in every if new not in seen and new.feeds(old)))
        seen.update(front)


def matches(place: Place, test: Test) -> Iterator[Written]:
    """The expressions that pass a test, in the statements that feed a place."""
    return (part for statement in feeding(place) for part in statement.parts() if test(part.node))


def nearest(place: Place, test: Test) -> Place | None:
    return next((part.place(place.component) for part in matches(place, test)), None)


def call_of(*names: str) -> Test:
    """A test for a call of a function, method or class of one of these names."""
    return lambda node: isinstance(node, ast.Call) and last_name(node.func) in names


def definition(use: Written) -> Written | None:
    """The expression that was last assigned to a variable, or to an attribute of `self`."""
    match use.node:
        case ast.Attribute(ast.Name("self"), name):
            found = [value for value in _assigned(use.file, f"self.{name}") if value.around[:1] == use.around[:1]]
        case ast.Name(name):
            values = list(_assigned(use.file, name))
            found = [v for v in values if v.around == use.around and span_of(v.node)[2:] <= span_of(use.node)[:2]]
            if not found and name not in _defaults(use.function):
                found = [value for value in values if not value.around]
        case _:
            return None
    return found[-1] if found else None


def _assigned(file: str, target: str) -> Iterator[Written]:
    for statement in statements_in(file):
        if target.removeprefix("self.") in statement.defines:
            pairs = _assignments(statement.written.node)
            yield from (statement.written.at(value) for name, value in pairs if name == target)


def _assignments(node: ast.AST) -> list[tuple[str, ast.expr | ast.stmt]]:
    match node:
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
            return list(zip(map(ast.unparse, targets), values, strict=True))
        case ast.Assign(targets, value):
            return [(ast.unparse(target), value) for target in targets]
        case ast.AnnAssign(target, _, ast.expr() as value):
            return [(ast.unparse(target), value)]
        case ast.AugAssign(target):
            return [(ast.unparse(target), node)]
        case ast.Expr(ast.Call(ast.Attribute(attr="register_buffer"), [ast.Constant(str(name)), value, *_])):
            return [(f"self.{name}", value)]
    return []


def argument(use: Written) -> Written | None:
    """What a parameter is given: by the only call of its function in the file, or else by its default."""
    function, defaults = use.function, _defaults(use.function)
    if not (function and isinstance(use.node, ast.Name) and use.node.id in defaults):
        return None
    callee = use.around[0].name if function.name == "__init__" else function.name
    calls = (each for each in everything_in(use.file) if call_of(callee)(each.node))
    if passed := [value for call in calls if (value := passed_for(use, call))]:
        return passed[0] if len(passed) == 1 else None
    default = defaults[use.node.id]
    return use.at(default) if default else None


def passed_for(parameter: Written, call: Written) -> Written | None:
    """What one call of a function passes for a parameter that is used in it."""
    if not isinstance(call.node, ast.Call):
        return None
    given: dict[str | None, ast.expr] = dict(zip(_defaults(parameter.function), call.node.args, strict=False))
    given |= {keyword.arg: keyword.value for keyword in call.node.keywords}
    value = given.get(ast.unparse(parameter.node))
    return call.at(value) if value else None


def _defaults(function: ast.FunctionDef | None) -> dict[str, ast.expr | None]:
    """The parameters after `self`, in order, each with its default."""
    if function is None:
        return {}
    takes = function.args
    positional = [*takes.posonlyargs, *takes.args]
    defaults = [None] * (len(positional) - len(takes.defaults)) + takes.defaults + takes.kw_defaults
    pairs = zip([*positional, *takes.kwonlyargs], defaults, strict=True)
    return {parameter.arg: default for parameter, default in pairs if parameter.arg != "self"}


def trail(use: Written, through_calls: bool = True) -> list[Written]:
    """An expression, then what it is a copy of, and so on back to the one that computes the value."""
    steps = [use]
    while len(steps) <= _MOST_HOPS:
        earlier = definition(steps[-1])
        if earlier is None and through_calls:
            earlier = argument(steps[-1])
        if earlier is None:
            break
        steps.append(earlier)
    return steps
