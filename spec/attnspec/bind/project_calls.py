"""What the project passes when it calls an instance of a class: each argument's name, and where its batch axis is."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from attnspec.bind import names
from attnspec.bind.catalogue import Definition
from attnspec.bind.usage import Step, follow, label
from attnspec.loader import Neighbours, Source, syntax
from attnspec.subject import Place

Scope = ast.Module | syntax.Function
_SAME_VALUE = ("to", "cuda", "cpu", "float", "long", "contiguous", "train", "eval")  # methods that move no axis
_SHAPE_FIRST = ("rand", "randn", "zeros", "ones", "empty")


@dataclass
class Passed:
    """One argument in a call of the project's."""

    name: str
    batch_axis: int | None  # None if the file does not show it


@dataclass
class ProjectCall:
    place: Place
    arguments: dict[int | str, Passed]  # by position or by keyword
    node: ast.Call


@dataclass
class _LoopItem:
    """An item that a `for` loop takes from the expression `of`, or a part of such an item."""

    of: ast.expr


Origin = ast.expr | _LoopItem | None  # None if it cannot be followed


def project_calls(definition: Definition) -> list[ProjectCall]:
    neighbours, name = definition.catalogue.program.neighbours, definition.name
    if not neighbours or not definition.is_module:
        return []
    spellings = (f"= {name}(", f"={name}(", f".{name}(")  # only a file with one of these is worth parsing
    sources = {id(source): source for spelling in spellings for source in neighbours.sources(mentioning=spelling)}
    return [call for source in sources.values() for call in _File(source, neighbours).calls_of(definition)]


@dataclass
class _File:
    """Follows a variable back to every value that it is given. The order of the statements plays no part."""

    source: Source
    neighbours: Neighbours

    @cached_property
    def _nodes(self) -> dict[Scope, list[ast.AST]]:
        functions = [node for node in ast.walk(self.source.tree) if isinstance(node, syntax.Function)]
        scopes: list[Scope] = [self.source.tree, *functions]
        return {scope: list(syntax.in_scope(*scope.body)) for scope in scopes}

    @cached_property
    def _calls(self) -> list[tuple[ast.Call, Scope]]:
        return [(node, scope) for scope, nodes in self._nodes.items() for node in nodes if isinstance(node, ast.Call)]

    @cached_property
    def _given(self) -> dict[tuple[str, Scope], list[Origin]]:
        """All that is assigned to each variable in each scope."""
        found: dict[tuple[str, Scope], list[Origin]] = {}
        for scope, nodes in self._nodes.items():
            given = {target: value for node in nodes for target, value in _assignments(node)}
            for store in (node for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)):
                found.setdefault((store.id, scope), []).append(given.get(store))
        return found

    @cached_property
    def _transposed_in_place(self) -> set[tuple[str | None, Scope]]:
        return {(syntax.root(c.func), scope) for c, scope in self._calls if label(c.func) in ("t_", "transpose_")}

    def calls_of(self, definition: Definition) -> Iterator[ProjectCall]:
        for call, scope in self._calls:
            callee = call.func.value if label(call.func) == "forward" and hasattr(call.func, "value") else call.func
            if isinstance(callee, ast.Name) and self._is_instance(callee, scope, definition):
                passed = {key: self._passed(value, scope) for key, value in _arguments(call).items()}
                yield ProjectCall(Place(definition.name, str(self.source.path), call.lineno), passed, call)

    def _is_instance(self, variable: ast.Name, scope: Scope, definition: Definition) -> bool:
        def builds_one(origin: Origin) -> bool:
            match origin:
                case ast.Call(ast.Name(definition.name)):
                    return self.neighbours.value(self.source, definition.name) is definition.value
                case ast.Call(ast.Attribute(ast.Name(module), definition.name)):
                    home = self.neighbours.value(self.source, module)
                    return follow(home, (Step(definition.name),)) is definition.value
            return False

        origins = list(self._origins(variable, scope))
        return bool(origins) and all(map(builds_one, origins))

    def _passed(self, argument: ast.expr, scope: Scope) -> Passed:
        axes = {self._batch_axis(origin, scope) for origin in self._origins(argument, scope)}
        return Passed(label(_unwrapped(argument)), axes.pop() if len(axes) == 1 else None)

    def _batch_axis(self, origin: Origin, scope: Scope) -> int | None:
        if isinstance(origin, _LoopItem):
            loaders = list(self._origins(origin.of, self._scope_of(origin.of)))
            return 0 if loaders and all(map(_is_a_plain_loader, loaders)) else None
        sizes = [names.is_the_batch(label(size)) for size in _shape(origin)]
        return sizes.index(True) if len(sizes) > 1 and sum(sizes) == sum(sizes[:2]) == 1 else None

    def _scope_of(self, node: ast.AST) -> Scope:
        return next(scope for scope, nodes in self._nodes.items() if node in nodes)

    def _origins(self, node: ast.expr, scope: Scope, seen: frozenset[object] = frozenset()) -> Iterator[Origin]:
        match node := _unwrapped(node):
            case ast.Name(name) if (name, scope) not in seen:
                for value, where in self._values(name, scope):
                    if isinstance(value, ast.expr):
                        yield from self._origins(value, where, seen | {(name, scope)})
                    else:
                        yield value
            case ast.Name():
                return  # the variable leads back to itself, as in `x = x.to(device)`
            case ast.Subscript(batch, ast.Constant(str())):
                yield from (each if isinstance(each, _LoopItem) else None for each in self._origins(batch, scope, seen))
            case _:
                yield node

    def _values(self, name: str, scope: Scope) -> list[tuple[Origin, Scope]]:
        """All that a variable is given, each with the scope in which to read it."""
        values = [(value, scope) for value in self._given.get((name, scope), ())]
        if (name, scope) in self._transposed_in_place:
            return [(None, scope)]
        if isinstance(scope, ast.Module):
            return values or [(None, scope)]
        if name in syntax.parameters(scope):
            return values + (self._arguments_for(name, scope) or [(None, scope)])
        return values or self._values(name, self.source.tree)

    def _arguments_for(self, parameter: str, function: syntax.Function) -> list[tuple[Origin, Scope]]:
        positions = {argument.arg: number for number, argument in enumerate(function.args.args)}
        calls = ((call, scope) for call, scope in self._calls if getattr(call.func, "id", None) == function.name)
        passed = ((_arguments(call), scope) for call, scope in calls)
        return [(given.get(parameter) or given.get(positions.get(parameter, -1)), scope) for given, scope in passed]


def _arguments(call: ast.Call) -> dict[int | str, ast.expr]:
    starred = any(isinstance(argument, ast.Starred) for argument in call.args)
    by_position: dict[int | str, ast.expr] = {} if starred else dict(enumerate(call.args))
    return by_position | {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}


def _unwrapped(node: ast.expr) -> ast.expr:
    """The expression without the moves, casts, slices and progress bars around it."""
    match node:
        case ast.Call(ast.Attribute(inner, method)) if method in _SAME_VALUE:
            return _unwrapped(inner)
        case ast.Call(callee, [inner, *_]) if label(callee) == "tqdm":
            return _unwrapped(inner)
        case ast.Subscript(inner, ast.Slice()):
            return _unwrapped(inner)
        case ast.Subscript(inner, ast.Tuple(indices)) if all(isinstance(index, ast.Slice) for index in indices):
            return _unwrapped(inner)
    return node


def _assignments(node: ast.AST) -> Iterator[tuple[ast.expr, Origin]]:
    match node:
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
            yield from zip(targets, values, strict=False)
        case ast.Assign([target], value):
            yield target, value
        case ast.For(ast.Tuple([_, target]), ast.Call(ast.Name("enumerate"), [items, *_])) | ast.For(target, items):
            yield from ((each, _LoopItem(items)) for each in getattr(target, "elts", [target]))


def _is_a_plain_loader(origin: Origin) -> bool:
    """Whether it is a DataLoader that stacks the samples itself, which it does on the first axis."""
    if not isinstance(origin, ast.Call) or label(origin.func) != "DataLoader":
        return False
    given = _arguments(origin)
    size = given.get("batch_size") or given.get(1)
    is_all_shown = len(origin.args) <= 3 and all(keyword.arg for keyword in origin.keywords)
    return is_all_shown and "collate_fn" not in given and size is not None and ast.unparse(size) not in ("None", "1")


def _shape(origin: Origin) -> list[ast.expr]:
    """The sizes in a call such as `torch.randn(...)`, which makes up a tensor on the spot."""
    match origin:
        case ast.Call(ast.Attribute(ast.Name("torch"), "randint"), [*_, ast.Tuple(sizes)]):
            return sizes
        case ast.Call(ast.Attribute(ast.Name("torch"), maker), [ast.Tuple(sizes)] | sizes) if maker in _SHAPE_FIRST:
            return sizes
    return []
