"""Whether code uses a model to predict the next token. If so it must be causal, whatever it is called."""

import ast
from collections.abc import Iterator

from attnspec.bind.catalogue import Definition
from attnspec.bind.usage import label
from attnspec.huggingface.models import generates
from attnspec.observe.specimen import Pass
from attnspec.trace.syntax import names_in

_TOKEN_PICKERS = {"multinomial", "argmax"}
JOINS = {"cat", "concat", "concatenate"}


def predicts_next_token(model: Definition, run: Pass) -> bool:
    """Whether the model generates text itself, or returns logits in a project that generates or shifts its labels."""
    if generates(run.module) or any(_runs_self(loop) for tree in model.trees for loop in _generating_loops(tree)):
        return True
    if not _scores_words(run):
        return False
    code: list[ast.AST] = [*model.trees, *_code_around(model)]
    return any(any(_generating_loops(tree)) or _shifts_by_one(tree) for tree in code)


def _called(tree: ast.AST) -> set[str]:
    return {label(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call)}


def _generating_loops(tree: ast.AST) -> Iterator[ast.AST]:
    """The loops that pick a token and join it to a sequence."""
    loops = (node for node in ast.walk(tree) if isinstance(node, ast.For | ast.While))
    picking = (loop for loop in loops if _called(loop) & _TOKEN_PICKERS)
    return (loop for loop in picking if _grows_a_sequence(loop) or _feeds_back_a_list(loop))


def _grows_a_sequence(loop: ast.AST) -> bool:
    """Whether a variable is joined to something and stored under its own name, as in `x = cat([x, new])`."""
    for node in ast.walk(loop):
        match node:
            case ast.Assign([target], ast.Call(join, [ast.List(items) | ast.Tuple(items), *_])) if items:
                if label(join) in JOINS and ast.unparse(target) in ast.unparse(items[0]):
                    return True
    return False


def _feeds_back_a_list(loop: ast.AST) -> bool:
    """Whether it appends to a list, and makes a model's input of that list."""
    appended, converted, passed = set(), {}, set()
    for node in ast.walk(loop):
        match node:
            case ast.Call(ast.Attribute(ast.Name(name), "append")):
                appended.add(name)
            case ast.Assign([ast.Name(name)], value) if _called(value) & {"tensor", "LongTensor"}:
                converted[name] = {label(part) for part in ast.walk(value)}
            case ast.Call(callee, [ast.Name(name), *_]) if label(callee) in ("self", "forward", "model"):
                passed.add(name)
    return any(appended & converted.get(name, set()) for name in passed)


def _runs_self(loop: ast.AST) -> bool:
    return bool(_called(loop) & {"self", "forward"})


def _scores_words(run: Pass) -> bool:
    """Whether it returns, for each position, a score for each row of its table of tokens."""
    tables = (parent for lookup in run.tape.lookups for parent in lookup.constants if parent.real)
    words = {table.shape[0] for table in tables if len(table.shape) == 2}
    positions = run.inputs["tokens"].size
    return any(result.value.numel() == positions * count for result in run.results for count in words)


def _code_around(model: Definition) -> Iterator[ast.AST]:
    """The project's files that name the model, and the definitions that they use.

    A file that also uses another model of tokens is left out, since its loops and labels may be for that one.
    """
    neighbours = model.catalogue.program.neighbours
    if not neighbours:
        return
    parts = {part.name for part in model.reach}
    nodes = (node for source in neighbours.sources() for node in ast.walk(source.tree))
    classes = [node for node in nodes if isinstance(node, ast.ClassDef) and node.name not in parts]
    others = {other.name for other in classes if _called(other) & {"Embedding", model.name}}
    outermost = (node for source in neighbours.sources() for node in source.tree.body)
    definitions = [n for n in outermost if isinstance(n, ast.ClassDef | ast.FunctionDef) and n.name not in parts]
    for source in neighbours.sources(mentioning=model.name):
        own = {node.name for node in ast.walk(source.tree) if isinstance(node, ast.ClassDef | ast.FunctionDef)}
        used: list[ast.AST] = [source.tree]
        for tree in used:  # it also visits what it adds
            named = names_in(tree) - own
            used += [each for each in definitions if each.name in named and each not in used]
        if not others & own.union(*map(names_in, used)):
            yield from used


def _shifts_by_one(tree: ast.AST) -> bool:
    """Whether it takes two slices of one value, the second a step later: `[:-1]` and `[1:]`, or from i and i + 1."""
    operands = {id(n) for op in ast.walk(tree) if isinstance(op, ast.BinOp | ast.Compare) for n in ast.walk(op)}
    starts: set[tuple[str, str]] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Subscript) and id(node) not in operands:  # a difference of neighbours is no label
            last = node.slice.elts[-1] if isinstance(node.slice, ast.Tuple) and node.slice.elts else node.slice
            if isinstance(last, ast.Slice) and not last.step:
                starts.add((ast.unparse(node.value), ast.unparse(last.lower or last)))
    return any((value, "1" if start == ":-1" else f"{start} + 1") in starts for value, start in starts)
