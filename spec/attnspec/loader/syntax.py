"""What can be told from a module's syntax alone: what a statement binds, changes and reads."""

import ast
import re
from collections.abc import Iterable, Iterator

from attnspec.loader.absent import HOOK

Function = ast.FunctionDef | ast.AsyncFunctionDef
Definition = Function | ast.ClassDef
Import = ast.Import | ast.ImportFrom

OFFERS = {
    "component",
    "mask_builder",
    "rotation",
    "unchecked",
    "functions",
    "library",
    "training",
    "decoding",
    "client",
}
# Source that may hold something to check: a torch module, or a function for attention, masks or positions.
PART = re.compile(
    r"^\s*class\s+\w+\s*\([^)]*(Module|nn\.|PreTrainedModel)|^\s+def\s+forward\s*\("
    r"|^def\s+\w*(?i:attention|attn|sdpa|mask|position|sinusoid|pos_?enc)",
    re.MULTILINE,
)
_MODULE_LIKE = re.compile(r"Module|Model|\bdef forward\(|\bnn\.")
_OWN_SCOPE = Definition | ast.Lambda | ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


def names_a_part(function: str) -> bool:
    return bool(PART.match(f"def {function}"))


def may_be_module(definition: ast.ClassDef) -> bool:
    """For a class whose bases could not be loaded."""
    return bool(definition.bases and _MODULE_LIKE.search(ast.unparse(definition).partition("(")[2]))


def in_scope(*nodes: ast.AST) -> Iterator[ast.AST]:
    """The nodes and those below them, without entering definitions or comprehensions."""
    stack = list(reversed(nodes))
    while stack:
        node = stack.pop()
        yield node
        if not isinstance(node, _OWN_SCOPE):
            stack += reversed([*ast.iter_child_nodes(node)])


def root(node: ast.AST) -> str:
    """`a` of `a.b[0].c()`. It is empty if the expression does not start with a name."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""


def roots(nodes: Iterable[ast.AST]) -> set[str]:
    return set(map(root, nodes)) - {""}


def bound_name(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def binds(*statements: ast.AST) -> set[str]:
    names = set()
    for node in in_scope(*statements):
        if isinstance(node, Definition):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add(bound_name(node))
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
    return names


def stores(*statements: ast.AST) -> list[ast.Attribute | ast.Subscript]:
    """The attributes and items that they assign."""
    nodes = (node for node in in_scope(*statements) if isinstance(node, ast.Attribute | ast.Subscript))
    return [node for node in nodes if isinstance(node.ctx, ast.Store)]


def patches(*statements: ast.AST) -> set[str]:
    """The names on whose objects they set something: `a.x = 1`, `a[0] = 1`, `setattr(a, "x", 1)`."""
    calls = (node for node in in_scope(*statements) if isinstance(node, ast.Call) and root(node) == "setattr")
    return roots(stores(*statements)) | roots(call.args[0] for call in calls if call.args)


def bare_calls(*statements: ast.AST) -> list[ast.Call]:
    """The calls that they make for their effect."""
    values = (node.value for node in in_scope(*statements) if isinstance(node, ast.Expr))
    return [value for value in values if isinstance(value, ast.Call) and root(value) != "print"]


def receivers(*statements: ast.AST) -> set[str]:
    """The names whose methods they call for their effect, as in `parser.add_argument()`."""
    return roots(call for call in bare_calls(*statements) if isinstance(call.func, ast.Attribute))


def uses_sys_path(node: ast.AST) -> bool:
    paths = (each for each in ast.walk(node) if isinstance(each, ast.Attribute) and each.attr == "path")
    return any(ast.unparse(path).endswith("sys.path") for path in paths)


def parameters(function: Function) -> set[str]:
    return {argument.arg for argument in ast.walk(function.args) if isinstance(argument, ast.arg)}


def reads(node: ast.AST) -> set[str]:
    """The global names that it may read, now or when called."""
    names, queue = set(), [node]
    while queue:
        if isinstance(node := queue.pop(), ast.Name):
            names.add(node.id)
        elif isinstance(node, Function):
            local = (parameters(node) | binds(*node.body)) - declared_global(node)
            names |= set().union(*map(reads, node.body)) - local
            queue += [node.args, *node.decorator_list]
        elif isinstance(node, ast.Assign):
            queue += [node.value, *(target for target in node.targets if not isinstance(target, ast.Name))]
        else:
            queue += ast.iter_child_nodes(node)
    return names


def declared_global(function: Function) -> set[str]:
    return {name for node in in_scope(*function.body) if isinstance(node, ast.Global) for name in node.names}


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
    nodes = list(ast.walk(tree))
    called = [node.func for node in nodes if isinstance(node, ast.Call)]
    called += [decorator for node in nodes if isinstance(node, Definition) for decorator in node.decorator_list]
    packages, makers = _imported_from_attnspec(nodes)
    return any(
        (isinstance(node, ast.Name) and node.id in makers)
        or (isinstance(node, ast.Attribute) and node.attr in OFFERS and root(node) in packages)
        for node in called
    )


def _imported_from_attnspec(nodes: list[ast.AST]) -> tuple[set[str], set[str]]:
    """The module's names for the package, and for the functions that make offers."""
    packages, makers = set(), set()
    for node in nodes:
        if isinstance(node, ast.Import):
            packages |= {bound_name(alias) for alias in node.names if alias.name.partition(".")[0] == "attnspec"}
        elif isinstance(node, ast.ImportFrom) and (node.module or "").partition(".")[0] == "attnspec":
            named = {bound_name(alias) for alias in node.names if alias.name in OFFERS}
            makers |= OFFERS if node.names[0].name == "*" else named
    return packages, makers


def names_used_from_imports(tree: ast.Module) -> set[str]:
    """The names that a module may look up in those that it imports."""
    nodes = list(ast.walk(tree))
    names = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    names |= {node.name for node in nodes if isinstance(node, ast.alias)}
    if "*" in names:
        names |= {node.id for node in nodes if isinstance(node, ast.Name)}
    return names
