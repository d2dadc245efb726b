"""Projects, folders, notebooks, installed modules and adapters as targets."""

import inspect
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import torch

import attnspec
from attnspec.loader import Absent, AbsentError, LoadError, cite, find, folders, opened, path_of
from load_helpers import HEAD, notebook, tree, write

NET = HEAD + "class Net(nn.Module):\n    def forward(self):\n        return 7\n"
SCRIPT = NET + "open(__file__ + '.ran', 'w')\n"
PART = "X = int('7')\nopen(__file__ + '.ran', 'w')\n"


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def names(modules):
    return [path_of(module) for module in modules]


@pytest.mark.parametrize(
    ("statement", "use", "place"),
    [
        ("from part import X", "X", "repo/pkg/sub/part.py"),
        ("from part import *", "X", "repo/part.py"),
        ("import part", "part.X", "repo/pkg/part.py"),
        ("from .part import X", "X", "repo/pkg/sub/part.py"),
        ("from . import part", "part.X", "repo/pkg/sub/part.py"),
        ("from ..part import X", "X", "repo/pkg/part.py"),
        ("from pkg.other.part import X", "X", "repo/pkg/other/part.py"),
        ("import pkg.other.part", "pkg.other.part.X", "repo/pkg/other/part.py"),
        ("import pkg.other.part as p", "p.X", "repo/pkg/other/part.py"),
        ("from pkg.other import part", "part.X", "repo/pkg/other/part/__init__.py"),
        ("from repo.part import X", "X", "repo/part.py"),
        ("from lib.part import X", "X", "repo/src/lib/part.py"),
        ("import sys; sys.path.insert(0, '../../extra'); from part import X", "X", "repo/extra/part.py"),
        ("from tokenize import X", "X", "repo/pkg/sub/tokenize.py"),
        ("def late():\n    from part import X\n    return X", "late()", "repo/pkg/sub/part.py"),
        ("import importlib", "importlib.import_module('pkg.part').X", "repo/pkg/part.py"),
        ("import importlib", "importlib.import_module('.part', __package__).X", "repo/pkg/sub/part.py"),
    ],
)
def test_a_projects_imports_resolve_and_leave_nothing_behind(tmp_path, statement, use, place):
    write(tmp_path, {"repo/.git/HEAD": "", place: PART, "repo/pkg/sub/model.py": f"{statement}\ndef f(): return {use}"})
    files, path, tokenize = tree(tmp_path), sys.path[:], sys.modules["tokenize"]
    with opened("repo/pkg/sub/model.py") as program:
        assert program.entries[0].f() == 7
        assert place in names(program.modules) or "(" in use
        assert (sys.path, sys.modules["tokenize"]) == (path, tokenize)
    assert tree(tmp_path) == files


def test_modules_are_dropped_and_an_edited_file_is_read_again(tmp_path):
    for value in (1, 2):
        write(tmp_path, {"model.py": "from utils import f", "utils.py": f"def f(): return {value}"})
        with opened("model.py") as program:
            assert program.entries[0].f() == value
            assert str(value) in inspect.getsource(program.entries[0].f)
        assert not any(module.__name__ in sys.modules for module in program.modules)


def test_inside_a_package_an_installed_name_means_what_is_installed(tmp_path):
    write(tmp_path, {"pkg/__init__.py": "", "pkg/torch.py": "", "pkg/types.py": "", "numpy/notes.py": ""})
    write(tmp_path, {"pkg/model.py": "import torch, types, numpy"})
    with opened("pkg/model.py") as program:
        assert program.entries[0].torch is torch
        assert names(program.modules) == ["pkg/model.py"]


def test_a_package_and_a_module_in_it_may_share_a_name(tmp_path):
    files = {"net/net.py": NET, "net/part.py": PART, "net/model.py": "from net import part\nfrom net import Net"}
    write(tmp_path, files)
    with opened("net/model.py") as program:
        assert set(names(program.modules)) == set(files)
    for text, expected in (("class Net: pass", "net/net.py"), ("def net(): pass", "net")):
        write(tmp_path, {"net/net.py": text, "net/model.py": "from net import net"})
        with opened("net/model.py") as program:
            imported = program.entries[0].net
            assert (imported.__name__ if callable(imported) else path_of(imported)) == expected


def test_a_circle_through_a_packages_init_resolves(tmp_path):
    files = {
        "pkg/__init__.py": "SIZE = 7\nfrom .base import Base\nfrom .heir import Heir",
        "pkg/base.py": "from pkg import SIZE\nclass Base:\n    def f(self): return SIZE",
        "pkg/heir.py": "from .base import Base\nclass Heir(Base): pass",
    }
    write(tmp_path, files)
    with opened("pkg/base.py") as program:
        assert program.modules[1].Heir().f() == 7


def test_a_later_importer_gets_what_the_first_did_not_need(tmp_path):
    files = {
        "settings.py": "A = int('3')\nn = int('1')\nbase = int(n)\nn = int('3')\nB = base + n\nC = int('9')",
        "common.py": "from settings import *",
        "layers.py": "import common\ndef f(): return common.B",
        "model.py": "from common import A\nimport layers",
    }
    write(tmp_path, files)
    with opened("model.py") as program:
        assert program.entries[0].A + program.entries[0].layers.f() == 7
        assert isinstance(program.modules[1].C, Absent)


def test_an_unreadable_sibling_that_python_may_never_import_matters_only_if_it_holds_a_part(tmp_path):
    model = "try:\n    import plots\nexcept SyntaxError:\n    pass\nfrom layers import Net"
    write(tmp_path, {"model.py": model, "plots.py": "print 1", "layers.py": NET + "("})
    with opened("model.py") as program:
        assert list(program.broken) == ["layers.py"]
        with pytest.raises(AbsentError, match=r"layers\.py:5 has a syntax error"):
            program.entries[0].Net()


@pytest.mark.parametrize(
    ("suffix", "name", "arguments"),
    [
        ("", None, None),
        (":Net", "Net", None),
        (":Net.forward()", "Net.forward", ""),
        (":Net({1:f(2)})", "Net", "{1:f(2)}"),
    ],
)
@pytest.mark.parametrize("place", ["C:/my files/model.py", "pkg.model", "pkg"])
def test_a_target_may_name_a_class_and_its_arguments(tmp_path, place, suffix, name, arguments):
    if sys.platform == "win32":
        place = place.replace("C:", str(tmp_path))
    write(tmp_path, {place if "/" in place else "pkg/model.py": SCRIPT})
    with opened(place + suffix) as program:
        assert (program.name, program.arguments, program.entries[0].Net()()) == (name, arguments, 7)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("model.py:Nett", "model.py defines no Nett. Its classes are Net."),
        ("model.py:Net(", "not of the form"),
        ("nothing.py:Net", "no file or folder named nothing.py"),
        ("no_such.module", "no file, folder or installed module"),
        ("torch.nothing", "importing torch.nothing failed"),
        ("weights.pt", "not a .py file"),
        ("empty", "no file in empty defines"),
        ("bad.ipynb", "not a notebook"),
        ("", "no file or folder"),
    ],
)
def test_a_bad_target_says_what_is_wrong(tmp_path, target, message):
    write(tmp_path, {"model.py": NET, "weights.pt": "", "empty/a.py": "", "bad.ipynb": "<html>"})
    with pytest.raises(LoadError, match=message), opened(target):
        pass


def test_an_installed_module_is_imported_as_usual():
    with opened("torch.nn:MultiheadAttention(8, 2)") as program:
        assert program.entries == program.modules == [torch.nn]
    assert attnspec.load(path_of(torch.nn)) is torch.nn


def test_a_folder_finds_its_model_files(tmp_path):
    passed_over = ["env/lib/x.py", ".ipynb_checkpoints/x.py", "test_net.py", "build/lib/x.py"]
    write(tmp_path, {"env/pyvenv.cfg": "", **dict.fromkeys(passed_over, NET), "train.py": PART, "old.py": NET + "("})
    write(tmp_path, {"a/net.py": SCRIPT, "masks.py": "def causal_mask(n): pass", "n.ipynb": notebook(NET)})
    write(tmp_path, {"heir.py": "from a.net import Net\nclass Heir(Net):\n    def forward(self): pass"})
    with opened(".") as program:
        assert names(program.entries) == ["heir.py", "masks.py", "n.ipynb", "a/net.py"]
        assert program.entries[0].Net is program.entries[3].Net
        assert list(program.broken) == ["old.py"]


def test_a_file_among_installed_packages_imports_them_as_usual(tmp_path, monkeypatch):
    write(
        tmp_path, {"site-packages/setup.py": "", "site-packages/heavy.py": "", "site-packages/a/N.PY": "import heavy"}
    )
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    with opened("site-packages/a/N.PY") as program:
        assert program.modules == program.entries


def test_a_folder_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "MAX_FILES", 2)
    write(tmp_path, {f"{name}.py": NET for name in "abc"})
    with pytest.raises(LoadError, match="over 2 Python files"), opened("."):
        pass


def test_a_notebook_loses_its_magics_and_keeps_its_lines(tmp_path):
    cells = [
        "!pip install torch \\\n  --quiet\n%matplotlib inline\nfiles = !ls\npip install einops\ntorch.ones?\n" + HEAD,
        "%%bash\necho it's",
        "if True:\n    !echo it's (\n%time A = (9\n  % 5)\nawait download()",
        "  B = 3",
        "%run helpers.ipynb",
        "%%time\n\nclass Net(nn.Module):\n    def forward(self, x):\n        return (A + B + C) / x",
    ]
    write(tmp_path, {"n.ipynb": notebook(*cells), "helpers.ipynb": notebook("C = 7")})
    with opened("n.ipynb") as program:
        net = program.entries[0].Net()
        assert net(2) == 7
        assert inspect.getsource(type(net)).startswith("class Net")
        with pytest.raises(ZeroDivisionError) as raised:
            net(0)
        frame = traceback.extract_tb(raised.tb)[-1]
        assert (cite(frame.filename, frame.lineno), frame.line) == (("n.ipynb", 7, 5), "return (A + B + C) / x")


def test_cells_may_use_what_later_cells_define(tmp_path):
    cells = ["class Heir(Net):\n    def f(self, x=width * 2): return x + self()", "width = int(base)", NET, "base = 3"]
    write(tmp_path, {"n.ipynb": notebook(*cells)})
    with opened("n.ipynb") as program:
        assert program.entries[0].Heir().f() == 13


@pytest.mark.parametrize(
    ("counts", "winner"),
    [((None, None), 2), ((1, 2), 2), ((9, 2), 1), ((1, None), 1), ((None, 1), 2), ((3, 3), 2)],
)
def test_of_two_definitions_the_one_last_run_wins(tmp_path, counts, winner):
    cells = [(f"class Net:\n    value = {value}", count) for value, count in enumerate(counts, 1)]
    write(tmp_path, {"n.ipynb": notebook(*cells)})
    with opened("n.ipynb") as program:
        assert program.entries[0].Net.value == winner
        assert inspect.getsource(program.entries[0].Net) == cells[winner - 1][0] + "\n"


def test_a_cell_with_a_syntax_error_costs_only_its_own_definitions(tmp_path):
    cells = ["class Net(nn.Module):\n  (", NET, "some notes", "class Head(nn.Module):\n    def forward(self:\n"]
    write(tmp_path, {"n.ipynb": notebook(*cells)})
    with opened("n.ipynb") as program:
        assert program.entries[0].Net()() == 7
        assert list(program.broken) == ["Head"]
        assert "n.ipynb cell 5 line 2 has a syntax error" in program.broken["Head"]


@pytest.fixture
def offer(monkeypatch):
    monkeypatch.setitem(vars(attnspec), "component", lambda value: value)


@pytest.mark.parametrize(
    "making",
    [
        "made = attnspec.component(net)",
        "from attnspec import component as c\nmade = c(net)",
        "@attnspec.component\ndef made(): return net()",
    ],
)
def test_an_adapter_runs_whole_and_loads_the_rest_safely(tmp_path, offer, making):
    adapter = (
        "import attnspec\nfrom a import Net\nnet = Net()\nb = attnspec.load('b.py')\nn = attnspec.load('n.ipynb')\n"
    )
    write(tmp_path, {"p/a.py": SCRIPT, "p/b.py": "from a import Net", "b.py": "", "n.ipynb": notebook(NET)})
    write(tmp_path, {"p/adapter.py": adapter + making})
    with opened("p/adapter.py") as program:
        module = program.entries[0]
        assert module.made() == module.n.Net()() == 7
        assert module.b.Net is module.Net is attnspec.load("p/a.py").Net
        assert names(program.modules) == ["p/adapter.py", "p/a.py", "p/b.py", "n.ipynb"]
    assert module.b.__name__ not in sys.modules
    assert not Path("p/a.py.ran").exists()


def test_an_adapters_error_gives_its_line(tmp_path, offer):
    write(tmp_path, {"adapter.py": "import attnspec\nattnspec.component(attnspec.load('gone.py'))"})
    with pytest.raises(LoadError, match=r"adapter\.py:2: there is no file .* gone\.py"), opened("adapter.py"):
        pass


def test_a_model_that_calls_check_is_no_adapter(tmp_path):
    write(tmp_path, {"model.py": SCRIPT + "import attnspec\nattnspec.check(Net)\nresult = attnspec.check(Net)"})
    with opened("model.py") as program:
        assert isinstance(program.entries[0].result, Absent)
        assert not program.broken
    assert tree(tmp_path) == {"model.py"}


def test_a_path_outside_the_working_directory_is_cited_in_full(tmp_path):
    assert cite(str(tmp_path / "a" / "b.py"), 3) == (str(Path("a/b.py")), None, 3)
    assert cite(str(tmp_path.parent / "b.py"), 3) == (str(tmp_path.parent / "b.py"), None, 3)
    assert find(".") == (tmp_path, None, None)


def test_refusing_a_missing_target_imports_no_torch():
    code = """if True:
        import sys
        from attnspec.result import Options
        from attnspec.workers import Limits, check_all
        results = check_all(["a.py", "b.py"], Options(), Limits())
        print([result.verdict for _, result in results], "torch" in sys.modules)
    """
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert run.stdout == "['incomplete', 'incomplete'] False\n"
