"""What can be told from a module's syntax alone: what a statement binds and reads, and which names are needed."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
Import = ast.Import | ast.ImportFrom

OFFERS = {"component", "mask_builder", "functions", "library", "training", "decoding", "client"}
# Source that may hold something to check: a torch module, or a function for attention, masks or positions.
PART = re.compile(
    r"^\s*class\s+\w+\s*\([^)]*(Module|nn\.|PreTrainedModel)|^\s+def\s+forward\s*\("
    r"|^def\s+\w*(?i:attention|attn|sdpa|mask|position|sinusoid|pos_?enc)",
    re.MULTILINE,
)
_CONFIG = re.compile(r"conf|cfg|args|param|hp|opt(s|ions?)?$|settings|flags|namespace|dict$", re.IGNORECASE)
_OWN_SCOPE = Definition | ast.Lambda | ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


def in_scope(node: ast.AST) -> Iterator[ast.AST]:
    """The node and those below it, without entering definitions or comprehensions."""
    yield node
    if not isinstance(node, _OWN_SCOPE):
        for child in ast.iter_child_nodes(node):
            yield from in_scope(child)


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


def changes(statement: ast.AST) -> set[str]:
    """The names whose objects it may alter: `a.x = 1`, `a.update()`, `fill(a)`."""
    altered: list[ast.AST] = [*stores(statement)]
    for node in in_scope(statement):
        if isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call) and root(call) != "print":
            given = [*call.args, *(keyword.value for keyword in call.keywords)]
            altered += [call.func] if isinstance(call.func, ast.Attribute) else []
            altered += [value for value in given if isinstance(value, ast.Name | ast.Attribute)]
    return {name for node in altered if (name := root(node))}


def reads(node: ast.AST) -> set[str]:
    """The global names that it may read, now or when called."""
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Load) else set()
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        local = {argument.arg for argument in ast.walk(node.args) if isinstance(argument, ast.arg)}
        local = local.union(*map(binds, node.body)) - declared_global(node)
        return set().union(*map(reads, node.body)) - local | set().union(*map(reads, [node.args, *node.decorator_list]))
    return set().union(*map(reads, ast.iter_child_nodes(node)))


def declared_global(function: ast.FunctionDef | ast.AsyncFunctionDef) -> set[str]:
    nodes = (node for statement in function.body for node in in_scope(statement))
    return {name for node in nodes if isinstance(node, ast.Global) for name in node.names}


def has_call(node: ast.AST) -> bool:
    return any(isinstance(child, ast.Call | ast.While | ast.For) for child in ast.walk(node))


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
    return names | reads(tree) if "*" in names else names


class Needs:
    """The top-level names that a module's definitions, its importers or the binder can need."""

    def __init__(self, tree: ast.Module) -> None:
        self.names: set[str] = set()
        self._inputs: dict[str, set[str]] = defaultdict(set)
        nodes = [node for node in in_scope(tree) if isinstance(node, ast.stmt)]
        definitions = [node for node in nodes if isinstance(node, Definition)]
        classes = {node.name for node in definitions if isinstance(node, ast.ClassDef)}
        # What a call of each function would set for the rest of the module.
        self._sets = {
            node.name: declared_global(node) | set().union(*map(changes, node.body)) & reads(node)
            for node in definitions
            if not isinstance(node, ast.ClassDef)
        }
        seeds = {node.name for node in definitions}.union(*map(reads, definitions))
        for node in nodes:
            if isinstance(node, ast.If):
                seeds |= reads(node.test)
            elif not isinstance(node, Definition | Import | ast.Try):
                for name in self.affected(node):
                    self._inputs[name] |= reads(node)
            if isinstance(node, ast.Assign | ast.AnnAssign) and _holds_config(node, classes):
                seeds |= binds(node)
        self.add({"sys", *seeds})

    def affected(self, statement: ast.stmt) -> set[str]:
        calls = (node.value for node in in_scope(statement) if isinstance(node, ast.Expr))
        called = [self._sets.get(root(call) or "", set()) for call in calls if isinstance(call, ast.Call)]
        return binds(statement).union(changes(statement), *called)

    def add(self, names: Iterable[str]) -> None:
        queue = list(names)
        while queue:
            if (name := queue.pop()) not in self.names:
                self.names.add(name)
                queue += self._inputs.get(name, ())


def _holds_config(statement: ast.Assign | ast.AnnAssign, classes: set[str]) -> bool:
    value = statement.value
    maker = ast.unparse(value.func).rpartition(".")[2] if isinstance(value, ast.Call) else ""
    return isinstance(value, ast.Dict) or maker in classes or any(map(_CONFIG.search, [maker, *binds(statement)]))
