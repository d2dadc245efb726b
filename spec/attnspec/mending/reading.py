"""A piece of the user's source, and the ways from it to others: around it, inside it, and back to its origins."""

import ast
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import lru_cache
from typing import Self

from attnspec.mending.splices import text_between
from attnspec.subject import Span
from attnspec.trace import flow
from attnspec.trace.syntax import Written, last_name, span_of

Node = ast.expr | ast.stmt
_LIBRARIES = {"torch", "F", "nn", "np", "math"}  # these may come in by `import *`
_COMPARISONS = {ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="}
_ONLY_LOOK = {"size", "shape", "dim", "dtype", "device"}


@lru_cache(maxsize=16)
def _parents(tree: ast.Module) -> dict[ast.AST, ast.AST]:
    return {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}


@lru_cache(maxsize=1024)
def _in_order(whole: Node) -> list[Node]:
    nodes = (node for node in ast.walk(whole) if isinstance(node, Node))
    return sorted(nodes, key=lambda node: (node.lineno, node.col_offset))


@lru_cache(maxsize=16)
def _imported(tree: ast.Module) -> dict[str, str]:
    """Each full name that the file imports, with what it is called there."""
    names: dict[str, str] = {}
    for node in ast.walk(tree):
        match node:
            case ast.Import(aliases):
                names |= {alias.name: alias.asname or alias.name for alias in aliases}
            case ast.ImportFrom(module, aliases):
                names |= {f"{module}.{alias.name}": alias.asname or alias.name for alias in aliases}
    return names


@dataclass(frozen=True)
class Reading:
    """An expression or a statement. Its `str` is its text as the user wrote it."""

    node: Node
    file: str
    tree: ast.Module  # of the whole file

    def __str__(self) -> str:
        return text_between(self.file, self.span[:2], self.span[2:])

    def at(self, node: Node) -> Self:
        return type(self)(node, self.file, self.tree)

    @property
    def span(self) -> Span:
        return span_of(self.node)

    def precedes(self, other: Self) -> bool:
        return self.span[2:] <= other.span[:2]

    @property
    def name(self) -> str:
        """`sin`, for each of `sin`, `torch.sin` and `x.sin()`; or nothing."""
        return last_name(self.node.func if isinstance(self.node, ast.Call) else self.node) or ""

    @property
    def number(self) -> float | None:
        """The value of a literal such as `-2`, `1 / 2` or `float("1e9")`."""
        match self.node:
            case ast.Constant(int(value) | float(value)) if not isinstance(value, bool):
                return value
            case ast.Call(ast.Name("float"), [ast.Constant(str(text))]):
                with suppress(ValueError):
                    return float(text)
            case ast.UnaryOp(ast.USub(), operand) if (inner := self.at(operand).number) is not None:
                return -inner
            case ast.BinOp(left, ast.Div(), right):
                top, bottom = self.at(left).number, self.at(right).number
                return top / bottom if top is not None and bottom else None
        return None

    @property
    def is_variable(self) -> bool:
        """Whether it reads a name of the user's, or an attribute of `self` that is no method."""
        match self.node:
            case ast.Name(name, ast.Load()):
                return name != "self" and not self._is_library and not self.is_called
            case ast.Attribute(ast.Name("self"), _, ast.Load()):
                return True
        return False

    @property
    def is_set(self) -> bool:
        """Whether it is on the left of an assignment, or is a loop's variable."""
        return isinstance(getattr(self.node, "ctx", None), ast.Store)

    @property
    def is_called(self) -> bool:
        return getattr(self.parent.node, "func", None) is self.node

    @property
    def _is_library(self) -> bool:
        root = str(self).partition(".")[0]
        is_dotted = all(isinstance(part.node, ast.Name | ast.Attribute) for part in self.parts())
        return is_dotted and (root in _LIBRARIES or root in _imported(self.tree).values())

    def spelt(self, full_name: str) -> str:
        """A name such as `torch.nn.ReLU`, as this file's imports have it."""
        imported = _imported(self.tree)
        known = [name for name in imported if f"{full_name}.".startswith(f"{name}.")]
        return full_name.replace(longest := max(known, key=len), imported[longest], 1) if known else full_name

    def imports(self, module: str) -> bool:
        return module in _imported(self.tree)

    # Around it.

    def ancestors(self) -> Iterator[Self]:
        """From the nearest."""
        parents = _parents(self.tree)
        node: ast.AST = self.node
        while node in parents:
            node = parents[node]
            if isinstance(node, Node):
                yield self.at(node)

    def inside(self, *kinds: type) -> Self | None:
        return next((outer for outer in self.ancestors() if isinstance(outer.node, kinds)), None)

    @property
    def parent(self) -> Self:
        """A statement at the top of the file is its own parent."""
        return next(self.ancestors(), self)

    @property
    def statement(self) -> Self:
        return next(each for each in (self, *self.ancestors()) if isinstance(each.node, ast.stmt))

    @property
    def block(self) -> list[Self]:
        """Its statement and those beside it."""
        node = self.statement.node
        fields = (value for _, value in ast.iter_fields(_parents(self.tree)[node]) if isinstance(value, list))
        return [self.at(each) for each in next(value for value in fields if node in value)]

    def in_function(self) -> list[Self]:
        """All that its function holds. Outside any function, that is the file's own statements."""
        function = self.inside(ast.FunctionDef)
        if function:
            return function.parts()
        statements = (each for each in self.tree.body if not isinstance(each, ast.FunctionDef | ast.ClassDef))
        return [part for statement in statements for part in self.at(statement).parts()]

    def in_class(self) -> list[Self]:
        holder = self.inside(ast.ClassDef)
        return holder.parts() if holder else []

    def in_file(self) -> list[Self]:
        return [part for statement in self.tree.body for part in self.at(statement).parts()]

    @property
    def is_in_a_test(self) -> bool:
        """Of an `if`, a loop or an assertion, where a comparison is of plain numbers."""
        return any(getattr(each.parent.node, "test", None) is each.node for each in (self, *self.ancestors()))

    @property
    def has_self(self) -> bool:
        functions = (outer.node for outer in self.ancestors() if isinstance(outer.node, ast.FunctionDef))
        return any(parameter.arg == "self" for function in functions for parameter in function.args.args)

    # Inside it.

    def parts(self) -> list[Self]:
        """It and all that it holds, in the order of the text, and outer ones first."""
        return [self.at(node) for node in _in_order(self.node)]

    def is_operation(self, *operators: type) -> bool:
        return isinstance(self.node, ast.BinOp) and isinstance(self.node.op, operators)

    @property
    def comparison(self) -> str:
        """Its sign, if it compares two values; or nothing."""
        match self.node:
            case ast.Compare(_, [operator]):
                return _COMPARISONS.get(type(operator), "")
        return ""

    @property
    def sides(self) -> list[Self]:
        """The two operands of an operation or a comparison; or none."""
        match self.node:
            case ast.BinOp(left, _, right) | ast.Compare(left, _, [right]):
                return [self.at(left), self.at(right)]
        return []

    @property
    def inner(self) -> Self:
        """The first thing in it: the x of `-x`, `x[i]` or `x.name`, or a statement's first expression."""
        return self.parts()[1]

    @property
    def is_negation(self) -> bool:
        return isinstance(self.node, ast.UnaryOp) and isinstance(self.node.op, ast.USub)

    @property
    def elements(self) -> list[Self]:
        """Those of a list or a tuple; or none."""
        return [self.at(each) for each in self.node.elts] if isinstance(self.node, ast.List | ast.Tuple) else []

    @property
    def target(self) -> str:
        """The name of the first thing that its statement assigns to; or nothing."""
        return next((part.name for part in self.statement.parts() if part.is_set and part.name), "")

    @property
    def first_statement(self) -> Self:
        """Of a function, after its docstring."""
        if not isinstance(self.node, ast.FunctionDef):
            return self
        return self.at(self.node.body[1 if ast.get_docstring(self.node) and self.node.body[1:] else 0])

    def is_call(self, *names: str) -> bool:
        """Of anything; or of a class of one of these names, or of such a function with an argument to work on."""
        if not isinstance(self.node, ast.Call):
            return False
        return not names or (self.name in names and (self.name[:1].isupper() or bool(self.arguments)))

    @property
    def callee(self) -> Self:
        return self.at(self.node.func) if isinstance(self.node, ast.Call) else self

    @property
    def arguments(self) -> list[Self]:
        """Those of a call that have no keyword. The x of `x.f(y)` is the first, as in `torch.f(x, y)`."""
        if not isinstance(self.node, ast.Call):
            return []
        given = [self.at(node) for node in self.node.args]
        match self.node.func:
            case ast.Attribute(holder) if ast.unparse(holder) != "self" and not self.at(holder)._is_library:
                return [self.at(holder), *given]
        return given

    @property
    def keywords(self) -> dict[str, Self]:
        given = self.node.keywords if isinstance(self.node, ast.Call) else []
        return {keyword.arg: self.at(keyword.value) for keyword in given if keyword.arg}

    def argument(self, position: int | None, *keywords: str) -> Self | None:
        if position is not None and position < len(self.arguments):
            return self.arguments[position]
        return next((value for keyword, value in self.keywords.items() if keyword in keywords), None)

    # Back to what it is made of.

    @property
    def definition(self) -> Self | None:
        """What a variable was last given: by an assignment, by a loop, or by the only call of its function."""
        around = [outer.node for outer in self.ancestors() if isinstance(outer.node, ast.FunctionDef | ast.ClassDef)]
        written = Written(self.node, self.file, tuple(reversed(around)))
        if isinstance(self.node, ast.Name) and (value := self.value_of(self.name)):
            return value
        found = flow.definition(written) or flow.argument(written)
        return self.at(found.node) if found else None

    def value_of(self, variable: str) -> Self | None:
        """What its function last assigned to a variable before it."""
        return next((store.assigned for store in reversed(self._stores()) if store.name == variable), None)

    def is_still_so_at(self, later: Self) -> bool:
        return self.value_of(self.name) == later.value_of(self.name)

    @property
    def assigned(self) -> Self | None:
        """For the left side of an assignment or a loop's variable: its value, or the whole of which that is a part."""
        match self.statement.node:
            case ast.Assign([ast.Tuple(names)], ast.Tuple(values)) if len(names) == len(values) and self.node in names:
                return self.at(values[names.index(self.node)])
            case ast.Assign(value=value) | ast.AnnAssign(value=ast.expr() as value) | ast.For(iter=value):
                return self.at(value)
            case ast.AugAssign():
                return self.statement
        return None

    def _stores(self) -> list[Self]:
        """Where its function has set a variable before it."""
        function = self.inside(ast.FunctionDef)
        nodes = _in_order(function.node) if function else [part.node for part in self.in_function()]
        stores = (self.at(node) for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
        names = (store for store in stores if store.precedes(self))
        return [name for name in names if name.statement.precedes(self) or isinstance(name.statement.node, ast.For)]

    def upstream(self) -> Iterator[Self]:
        """Its parts, then those of what they were given and of what the functions that they call return, and so on."""
        waiting, seen = deque([self]), set[Self]()
        while waiting:
            for part in waiting.popleft().parts():
                if part not in seen:
                    seen.add(part)
                    yield part
                    if part.is_variable and (definition := part.definition):
                        waiting.append(definition)
                    elif part.is_call():
                        waiting.extend(part._returned())

    def _returned(self) -> Iterator[Self]:
        nearby = self.in_class() if str(self.callee) == f"self.{self.name}" else []
        nearby += map(self.at, self.tree.body) if isinstance(self.callee.node, ast.Name) else ()
        for function in nearby:
            if isinstance(function.node, ast.FunctionDef) and function.node.name == self.name:
                yield from (part for part in function.parts() if isinstance(part.node, ast.Return))

    @property
    def built_as(self) -> str:
        """`LayerNorm`, for an attribute, or a call of one, that is set to `nn.LayerNorm(...)`; or nothing."""
        definition = self.assigned if self.is_set else self.callee.definition
        match definition and definition.node:
            case ast.GeneratorExp(each) | ast.IfExp(_, each):
                definition = self.at(each)
        return definition.name if definition and definition.is_call() else ""

    # The names that can be used here.

    @property
    def parameters(self) -> list[str]:
        function = self.inside(ast.FunctionDef)
        if not function or not isinstance(function.node, ast.FunctionDef):
            return []
        return [each.arg for each in (*function.node.args.args, *function.node.args.kwonlyargs) if each.arg != "self"]

    @property
    def variables(self) -> list[str]:
        """Its function's parameters, and what that function has set before it."""
        return list(dict.fromkeys([*self.parameters, *(store.name for store in self._stores())]))

    @property
    def attributes(self) -> dict[str, Self]:
        """What `__init__` sets on `self`, or has set by here: each as `self.name`, with its place."""
        found: dict[str, Self] = {}
        for part in self.in_class() if self.has_self else ():
            match part.node, part.inside(ast.FunctionDef):
                case ast.Attribute(ast.Name("self"), _, ast.Store()), Reading(ast.FunctionDef("__init__")) as function:
                    if function not in self.ancestors() or part.statement.precedes(self):
                        found.setdefault(str(part), part)
        return found

    def uses_of(self, name: str) -> list[Self]:
        """Where the value of a variable is used in this function, or that of `self.name` in this class."""
        parts = self.in_class() if name.startswith("self.") else self.in_function()
        reads = (part for part in parts if isinstance(getattr(part.node, "ctx", None), ast.Load))
        named = (read for read in reads if read.name == name.removeprefix("self.") and str(read) == name)
        return [read for read in named if read.parent.name not in _ONLY_LOOK]

    @property
    def unused(self) -> list[str]:
        """The variables and attributes at hand that nothing uses. Their author has most likely forgotten to."""
        names = (name for name in [*self.variables, *self.attributes] if not name.startswith("_"))
        return [name for name in names if not any(map(self._is_of_its_latest_value, self.uses_of(name)))]

    def _is_of_its_latest_value(self, use: Self) -> bool:
        return not isinstance(use.node, ast.Name) or not use.precedes(self) or use.is_still_so_at(self)

    @staticmethod
    def most_like(name: str, others: Iterable[str]) -> list[str]:
        return sorted(others, key=lambda other: -SequenceMatcher(None, name, other).ratio())

    def fresh(self, stem: str) -> str:
        """A name that its class, or else its function, does not have yet: the stem, or the stem with a number."""
        taken = {part.name for part in self.in_class() or self.in_function()}
        bare = stem.rstrip("0123456789")
        return next(name for name in (stem, *(f"{bare}{n}" for n in range(2, len(taken) + 3))) if name not in taken)
