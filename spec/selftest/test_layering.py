"""Imports run downward, and a command imports only what it needs."""

import ast
import graphlib
import sys
from collections import defaultdict
from importlib.util import resolve_name

import pytest

from commands import ROOT, run
from planted import PROGRAMS

# From the top. A name may import those in later rows, and none in its own row or above.
LAYERS = [
    {"__main__"},
    {"cli", "adapters", "plugin", "interactive", "user_suite", "pages"},
    {"mending"},
    {"workers", "report", "submissions"},
    {"running", "comparison"},
    {"checker", "settings"},
    {"account", "exported"},
    {"clauses", "bind", "verify"},
    {"watch"},
    {"decoder_offer"},
    {"adapter"},
    {"observe", "loops", "gateway", "huggingface"},
    {"porting"},
    {"causes", "trace", "callables"},
    {"parts"},
    {"paper", "rules"},
    {"subject"},
    {"result", "loader", "__init__"},
    {"confinement"},
    {"errors"},
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer}


def imported(path, root):
    """Every dotted name that a file imports: at its top, in a function, or by `import_module` with a literal."""
    package = ".".join(path.relative_to(root).parent.parts)
    running = [s for s in ast.parse(path.read_bytes()).body if not ast.unparse(s).startswith("if TYPE_CHECKING")]
    for node in ast.walk(ast.Module(running, [])):
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module, names, level):
                yield from (f"{resolve_name('.' * level + (module or ''), package)}.{alias.name}" for alias in names)
            case ast.Call(ast.Name("import_module"), [ast.Constant(str(name))]):
                yield name


def imports(root, package):
    """What each module or subpackage at the top of a package imports."""
    found = defaultdict(set)
    for path in (root / package).rglob("*.py"):
        found[path.relative_to(root / package).parts[0].removesuffix(".py")] |= set(imported(path, root))
    return dict(found)


def within(package, names):
    return {name.split(".")[1] for name in names if name.startswith(f"{package}.")}


def packages(names):
    return {name.partition(".")[0] for name in names} - sys.stdlib_module_names


SPEC, REFERENCE = imports(ROOT / "spec", "attnspec"), imports(ROOT / "impl", "attnref")


def test_every_module_has_its_layer():
    assert SPEC.keys() == DEPTH.keys()


@pytest.mark.parametrize("name", sorted(SPEC))
def test_imports_run_downward(name):
    assert {other for other in within("attnspec", SPEC[name]) - {name} if DEPTH[other] <= DEPTH[name]} == set()


def test_no_module_imports_one_that_imports_it():
    root = ROOT / "spec"
    paths = {".".join(p.relative_to(root).with_suffix("").parts): p for p in (root / "attnspec").rglob("*.py")}
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}

    def module(name):
        return name if name in paths else name.rpartition(".")[0]

    graph = {name: set(map(module, imported(path, root))) & paths.keys() for name, path in paths.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == paths.keys()


def test_the_clauses_import_no_cause():
    assert "causes" not in within("attnspec", SPEC["clauses"])


def test_the_clauses_reach_no_observer_or_binder_even_through_others():
    reached = {"clauses"}
    for layer in LAYERS:
        reached.update(*(within("attnspec", SPEC[name]) for name in layer & reached))
    assert "paper" in reached and not reached & {"observe", "bind", "adapter", "adapters", "cli"}


def test_only_the_commands_and_the_adapters_import_the_reference():
    assert {name for name in SPEC if "attnref" in packages(SPEC[name])} == {"cli", "adapters"}


def test_the_oracle_and_the_reference_share_nothing():
    assert packages(imported(ROOT / "spec/attnspec/paper/oracle.py", ROOT / "spec")) == {"numpy"}
    assert not packages(set().union(*REFERENCE.values())) & {"attnspec", "attnspec_fixtures"}
    assert packages(REFERENCE["model"]) == {"torch", "attnref"}


def test_the_reference_has_no_cycle():
    graph = {name: within("attnref", names) & REFERENCE.keys() for name, names in REFERENCE.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == REFERENCE.keys()


def test_the_fixtures_are_data():
    assert imports(ROOT / "fixtures", "attnspec_fixtures") == {"__init__": set()}


def loaded_by(code):
    done = run(ROOT, sys.executable, "-c", f"import sys\ntry:\n    {code}\nfinally:\n    print(*sys.modules)")
    assert done.returncode == 0, done.stderr
    return set(done.stdout.splitlines()[-1].split())


@pytest.mark.parametrize(
    "line", ["--help", "check --help", "bind --help", "shapes --help", "explain", "explain attention.scale"]
)
def test_help_and_explain_import_no_torch(line):
    loaded = loaded_by(f"from attnspec.cli import main; sys.exit(main({line.split()}))")
    assert "attnspec.cli" in loaded and not loaded & {"torch", "openai", "pytest"}


def test_a_model_check_imports_no_test_runner_or_client():
    model = str(PROGRAMS / "models" / "tutorial.py")
    loaded = loaded_by(
        "from attnspec.cli.check import Options; from attnspec.checker import check_target, warm; warm();"
        f" assert check_target({model!r}, Options()).verdict == 'pass'"
    )
    assert not loaded & {"openai", "httpx2", "responses", "pytest", "hypothesis", "syrupy", "attnref", "torch._dynamo"}
