"""How source code uses a name: the fields that it reads, and the strings that it expects."""

import ast
from functools import lru_cache
from typing import NamedTuple

from attnspec.loader import Absent


class Step(NamedTuple):
    name: str
    by_key: bool = False  # `config["name"]`, and not `config.name`


Path = tuple[Step, ...]  # from a config to a value in it
_MAY_READ = (ast.Name, ast.Attribute, ast.Subscript, ast.Call, ast.Assign)
NOT_THERE = Absent("a field", "the config has none of that name")


def _nodes(trees: list[ast.FunctionDef]) -> list[ast.AST]:
    return [node for tree in trees for node in _walked(tree)]


@lru_cache(maxsize=1024)
def _walked(tree: ast.FunctionDef) -> list[ast.AST]:
    return list(ast.walk(tree))


def paths(trees: list[ast.FunctionDef], roots: set[str]) -> list[Path]:
    """What the code reads from a config that goes by one of these names: `cfg.a.b`, `self.cfg["a"]`, `cfg.get("a")`."""
    return list(_paths(tuple(trees), frozenset(roots)))


@lru_cache(maxsize=1024)
def _paths(trees: tuple[ast.FunctionDef, ...], roots: frozenset[str]) -> list[Path]:
    sections: dict[str, Path] = {}  # the variables and attributes that hold a part of it

    def path(node: ast.AST) -> Path | None:
        match node:
            case ast.Name() | ast.Attribute(ast.Name("self")) if sections and ast.unparse(node) in sections:
                return sections[ast.unparse(node)]
            case ast.Name(name) | ast.Attribute(ast.Name("self"), name) if name in roots:
                return ()
            case ast.Subscript(base, ast.Constant(str(key))):
                step = Step(key, by_key=True)
            case ast.Call(ast.Attribute(base, "get" | "pop"), [ast.Constant(str(key)), *_]):
                step = Step(key, by_key=True)
            case ast.Call(ast.Name("getattr"), [base, ast.Constant(str(key)), *_]):
                step = Step(key)
            case ast.Attribute(base, key, ast.Load()) if key not in ("get", "pop"):
                step = Step(key)
            case _:
                return None
        start = path(base)
        return None if start is None else (*start, step)

    nodes = [node for node in _nodes(list(trees)) if isinstance(node, _MAY_READ)]
    indexed = {ast.unparse(node.value) for node in nodes if isinstance(node, ast.Subscript) and label(node)}
    for node in nodes:
        match node:
            case ast.Assign([target], value) if (name := ast.unparse(target)) in indexed - roots:
                if section := path(value):
                    sections[name] = section
    return list(dict.fromkeys(filter(None, map(path, nodes))))


def switches(trees: list[ast.FunctionDef]) -> set[str]:
    """The names whose truth the code tests, and that it never computes with, calls or looks into."""
    tested: list[ast.expr] = []
    used: list[ast.expr] = []
    for node in _nodes(trees):
        match node:
            case ast.If(test) | ast.IfExp(test) | ast.UnaryOp(ast.Not(), test):
                tested += test.values if isinstance(test, ast.BoolOp) else [test]
            case ast.Compare(subject, _, [ast.Constant(bool())]):
                tested.append(subject)
            case ast.Compare(left, _, [right, *_]) | ast.BinOp(left, _, right):
                used += [left, right]
            case ast.Attribute(base) | ast.Subscript(base) | ast.For(_, base) | ast.Call(ast.Name("range"), [base]):
                used.append(base)
            case ast.Call(ast.Attribute(ast.Name("nn" | "torch" | "F")), arguments):
                used += arguments
            case ast.Call(callee):
                used.append(callee)
    return set(map(label, tested)) - set(map(label, used))


def looped_over(trees: list[ast.FunctionDef]) -> set[str]:
    """The names whose items the code goes through."""
    found: list[ast.expr] = []
    for node in _nodes(trees):
        match node:
            case ast.For(_, items) | ast.comprehension(_, items) | ast.Starred(items):
                found.append(items)
            case ast.Call(ast.Name("enumerate" | "zip" | "len" | "list"), arguments):
                found += arguments
    return set(map(label, found))


def item_count(trees: list[ast.FunctionDef], name: str) -> int:
    """How many items the code takes from a name, by unpacking it or by fixed indices. 0 if it takes none."""
    counts = [0]
    for node in _nodes(trees):
        match node:
            case ast.Assign([ast.Tuple(targets)], value) if _is_variable(value, name):
                counts.append(len(targets))
            case ast.Subscript(base, ast.Constant(int(index))) if _is_variable(base, name):
                counts.append(index + 1)
            case ast.Subscript(base, ast.UnaryOp(ast.USub(), ast.Constant(int(back)))) if _is_variable(base, name):
                counts.append(back)
    return max(counts)


def _is_variable(node: ast.expr, name: str) -> bool:
    return ast.unparse(node) in (name, f"self.{name}")


def kept_as(trees: list[ast.FunctionDef], variables: set[str]) -> set[str]:
    """These names, and the attributes in which the code keeps their values."""
    kept = set(variables)
    for node in _nodes(trees):
        match node:
            case ast.Assign([ast.Attribute(_, attribute), *_], ast.Name(name)) if name in variables:
                kept.add(attribute)
    return kept


def expected_strings(name: str, trees: list[ast.FunctionDef]) -> list[str]:
    """The reprs of the strings with which the code compares a name, or among which it looks that name up."""
    found: list[ast.AST] = []
    for node in _nodes(trees):
        match node:
            case ast.Compare(subject, _, values) if label(subject) == name:
                found += (part for value in values for part in ast.walk(value) if not isinstance(value, ast.Subscript))
            case ast.Subscript(ast.Dict(keys), subject) if label(subject) == name:
                found += filter(None, keys)
            case ast.Match(subject, cases) if label(subject) == name:
                found += (part for case in cases for part in ast.walk(case.pattern))
    strings = (node.value for node in found if isinstance(node, ast.Constant) and isinstance(node.value, str))
    return list(map(repr, dict.fromkeys(strings)))


def follow(value: object, path: Path) -> object:
    """The value at a path, or an Absent."""
    for name, by_key in path:
        if isinstance(value, Absent):
            break
        try:
            value = value[name] if by_key else getattr(value, name)  # type: ignore[index]
        except Exception:  # the object is the user's, and may raise anything
            return NOT_THERE
    return value


def written(path: Path) -> str:
    """A path as Python: `.name["key"]`."""
    return "".join(f"[{name!r}]" if by_key else f".{name}" for name, by_key in path)


def label(node: ast.AST) -> str:
    """The name that an expression goes by: `b` for `a.b`, `a["b"]`, `a.get("b")` and `a.b()`."""
    match node:
        case ast.Call(ast.Attribute(_, "get" | "pop" | "getint" | "getfloat"), [ast.Constant(str(name)), *_]):
            return name
        case ast.Name(name) | ast.Attribute(_, name) | ast.Subscript(_, ast.Constant(str(name))):
            return name
        case ast.Call(ast.Name("len")):
            return "vocab_size"  # a `len(...)` that is passed to a model is nearly always its vocabulary's
        case ast.Call(ast.Name("int" | "float" | "bool"), [inner]) | ast.Call(ast.Attribute() as inner, []):
            return label(inner)
    return ""
