"""What can be told from a module's syntax alone: what a statement binds, changes and reads."""

import ast
import re
from collections.abc import Iterator

from attnspec.loader.absent import HOOK

Function = ast.FunctionDef | ast.AsyncFunctionDef
Definition = Function | ast.ClassDef
Import = ast.Import | ast.ImportFrom

OFFERS = {"component", "mask_builder", "unchecked", "functions", "library", "training", "decoding", "client"}
# Source that may hold something to check: a torch module, or a function for attention, masks or positions.
PART = re.compile(
    r"^\s*class\s+\w+\s*\([^)]*(Module|nn\.|PreTrainedModel)|^\s+def\s+forward\s*\("
    r"|^def\s+\w*(?i:attention|attn|sdpa|mask|position|sinusoid|pos_?enc)",
    re.MULTILINE,
)
_OWN_SCOPE = Definition | ast.Lambda | ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


def names_a_part(function: str) -> bool:
    return bool(PART.match(f"def {function}"))


def in_scope(node: ast.AST) -> Iterator[ast.AST]:
    """The node and those below it, without entering definitions or comprehensions."""
    queue = [node]
    while queue:
        yield (node := queue.pop())
        if not isinstance(node, _OWN_SCOPE):
            queue += reversed([*ast.iter_child_nodes(node)])


def root(node: ast.AST) -> str | None:
    """`a` of `a.b[0].c()`."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else None


def bound_name(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def binds(statement: ast.AST) -> set[str]:
    names = set()
    for node in in_scope(statement):
        if isinstance(node, Definition):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add(bound_name(node))
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
    return names


def stores(statement: ast.AST) -> list[ast.Attribute | ast.Subscript]:
    """The attributes and items that it assigns."""
    nodes = (node for node in in_scope(statement) if isinstance(node, ast.Attribute | ast.Subscript))
    return [node for node in nodes if isinstance(node.ctx, ast.Store)]


def patches(statement: ast.AST) -> set[str]:
    """The names on whose objects it sets something: `a.x = 1`, `a[0] = 1`, `setattr(a, "x", 1)`."""
    calls = (node for node in in_scope(statement) if isinstance(node, ast.Call) and root(node) == "setattr")
    return {
        name for node in (*stores(statement), *(arg for call in calls for arg in call.args[:1])) if (name := root(node))
    }


def bare_calls(statement: ast.AST) -> list[ast.Call]:
    """The calls that it makes for their effect."""
    values = (node.value for node in in_scope(statement) if isinstance(node, ast.Expr))
    return [value for value in values if isinstance(value, ast.Call) and root(value) != "print"]


def given(call: ast.Call) -> set[str]:
    values = (*call.args, *(keyword.value for keyword in call.keywords))
    return {name for value in values if isinstance(value, ast.Name | ast.Attribute) and (name := root(value))}


def parameters(function: Function) -> set[str]:
    return {argument.arg for argument in ast.walk(function.args) if isinstance(argument, ast.arg)}


def reads(node: ast.AST) -> set[str]:
    """The global names that it may read, now or when called."""
    names, queue = set(), [node]
    while queue:
        if isinstance(node := queue.pop(), ast.Name):
            names.add(node.id)
        elif isinstance(node, Function):
            local = parameters(node).union(*map(binds, node.body)) - declared_global(node)
            names |= set().union(*map(reads, node.body)) - local
            queue += [node.args, *node.decorator_list]
        elif isinstance(node, ast.Assign):
            queue += [node.value, *(target for target in node.targets if not isinstance(target, ast.Name))]
        else:
            queue += ast.iter_child_nodes(node)
    return names


def declared_global(function: Function) -> set[str]:
    nodes = (node for statement in function.body for node in in_scope(statement))
    return {name for node in nodes if isinstance(node, ast.Global) for name in node.names}


def has_call(node: ast.AST) -> bool:
    """Or a loop. The loader's own calls, put in by rewriting, do not count."""
    return any(isinstance(child, ast.Call | ast.While | ast.For) and root(child) != HOOK for child in ast.walk(node))


def is_main_guard(statement: ast.stmt) -> bool:
    tests = ("__name__ == '__main__'", "'__main__' == __name__")
    return isinstance(statement, ast.If) and ast.unparse(statement.test) in tests


def is_adapter(source: str, tree: ast.Module) -> bool:
    """Whether it imports attnspec and makes an offer."""
    if "attnspec" not in source:
        return False
    packages, makers, used = set(), set(), []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            packages |= {bound_name(alias) for alias in node.names if alias.name.partition(".")[0] == "attnspec"}
        elif isinstance(node, ast.ImportFrom) and (node.module or "").partition(".")[0] == "attnspec":
            makers |= {bound_name(alias) for alias in node.names if alias.name in OFFERS}
            makers |= OFFERS if node.names[0].name == "*" else set()
        elif isinstance(node, ast.Call):
            used.append(node.func)
        elif isinstance(node, Definition):
            used += node.decorator_list
    return any(
        (isinstance(node, ast.Name) and node.id in makers)
        or (isinstance(node, ast.Attribute) and node.attr in OFFERS and root(node) in packages)
        for node in used
    )


def asks_of_imports(tree: ast.Module) -> set[str]:
    """The names that a module may look up in those that it imports."""
    nodes = list(ast.walk(tree))
    names = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    names |= {node.name for node in nodes if isinstance(node, ast.alias)}
    return names | {node.id for node in nodes if isinstance(node, ast.Name)} if "*" in names else names
