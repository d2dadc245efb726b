"""Notebooks as IPython runs them: its syntax, the files that they write, and the cells that are dropped."""

import inspect
import sys
import traceback
from pathlib import Path

import pytest

import attnspec
from attnspec.account.binder import Binder
from attnspec.loader import Absent, LoadError, cite, opened, path_of
from commands import run
from load_helpers import HEAD, notebook, tree, write
from planted import PROGRAMS, check, fully_bound
from records import BAD, GOOD

NET = HEAD + "class Net(nn.Module):\n    def forward(self):\n        return 7\n"
DIVIDES = "def f():\n    return 1 / 0\n"


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def where_it_raises(function):
    with pytest.raises(ZeroDivisionError) as raised:
        function()
    frame = traceback.extract_tb(raised.tb)[-1]
    assert frame.line == "return 1 / 0"
    return cite(frame.filename, frame.lineno)


@pytest.mark.parametrize(
    "cell",
    [
        "class C: pass\nc = C()\nc.gpu = !nvidia-smi\n" + DIVIDES,
        "found = {}\nfound['a'] = %env HOME\n" + DIVIDES,
        "torch.*norm*?\n??torch.ones\n" + DIVIDES,
        "\n\n!pip install a \\\n  b \\\n  c\nx = !ls \\\n  -l\n" + DIVIDES,
        "\n>>> def f():\n...     return 1 / 0\n",
        "In [3]: def f():\n   ...:     return 1 / 0\n",
        "\n%%time\n%%capture out\n!ls\n" + DIVIDES,
        "#@title The model\n%%capture\n" + DIVIDES,
        "%%time\n  def f():\n      return 1 / 0\n",
        "!ls\ntext = '''\x0c\u2028\n!kept\n'''\n" + DIVIDES,
        "def f():\n    !echo it's\n    return 1 / 0\n",
        "!ls\r\n" + DIVIDES.replace("\n", "\r\n"),
    ],
)
def test_what_ipython_runs_is_loaded_and_keeps_its_lines(tmp_path, cell):
    write(tmp_path, {"n.ipynb": notebook(HEAD, cell)})
    line = cell[: cell.index("1 / 0")].count("\n") + 1
    with opened("n.ipynb") as program:
        assert (program.broken, program.notes) == ({}, [])
        assert where_it_raises(program.entries[0].f) == ("n.ipynb", 3, line)


def test_what_a_shell_line_would_give_is_absent(tmp_path):
    write(tmp_path, {"n.ipynb": notebook("width = 8\nwidth = !touch ran\ndepth = %time 3 + 4")})
    with opened("n.ipynb") as program:
        assert isinstance(program.entries[0].width, Absent) and program.entries[0].depth == 7
    assert tree(tmp_path) == {"n.ipynb"}


@pytest.mark.parametrize("line", ["%run -i lib/part.py --epochs 3", '%run "./01 part.ipynb"', "%run ../part.py"])
def test_run_brings_in_the_definitions_of_a_file(tmp_path, line):
    files = {"a/lib/part.py": "X = 7", "a/01 part.ipynb": notebook("X = 7"), "part.py": "X = 7"}
    write(tmp_path, {**files, "a/n.ipynb": notebook(line, "def f(): return X")})
    with opened("a/n.ipynb") as program:
        assert program.entries[0].f() == 7


def test_a_script_exported_with_its_shell_lines_loads_with_a_note(tmp_path):
    write(tmp_path, {"model.py": "import math\n!pip install torch\n" + DIVIDES, "slip.py": "x = 1\n/abs(x)\n"})
    with opened("model.py") as program:
        assert where_it_raises(program.entries[0].f) == ("model.py", None, 4)
        assert [note.split()[0] for note in program.notes] == ["model.py:2"]
    with pytest.raises(LoadError, match=r"slip\.py:2 has a syntax error"), opened("slip.py"):
        pass


def test_plain_python_does_not_import_ipython(tmp_path):
    write(tmp_path, {"n.ipynb": notebook("x = (9\n  % 5)", "%%time\nimport part", "%%bash\nls ~"), "part.py": ""})
    code = "import attnspec, sys; print(attnspec.load('n.ipynb').x, 'IPython' in sys.modules)"
    assert run(tmp_path, sys.executable, "-c", code).stdout == "4 False\n"


@pytest.mark.parametrize(
    ("file", "statement", "use"),
    [
        ("part.py", "import part", "part.f"),
        ("'./part.py'", "from part import *", "f"),
        ("/content/part.py", "from part import f", "f"),
        ("new/sub/part.py", "import new.sub.part", "new.sub.part.f"),
        ("new/part.py", "from new import part", "part.f"),
        ("old/part.py", "from old import f", "f"),
        ("part.py", "from through import f", "f"),
        ("part.py", "%run part.py", "f"),
    ],
)
def test_a_written_file_can_be_imported_and_is_cited_by_its_cell(tmp_path, file, statement, use):
    on_disk = {"part.py": "def f(): pass", "through.py": "from part import f", "old/__init__.py": "from .part import f"}
    cells = [f"%%writefile {file}\n{DIVIDES}", statement, f"def g(): return {use}()"]
    write(tmp_path, {"n.ipynb": notebook(*cells), **on_disk})
    before = tree(tmp_path)
    with opened("n.ipynb") as program:
        assert not program.broken
        assert where_it_raises(program.entries[0].g) == ("n.ipynb", 2, 3)
    assert tree(tmp_path) == before and Path("part.py").read_text() == on_disk["part.py"]


def test_a_file_may_be_rewritten_and_appended_to_and_import_another(tmp_path):
    cells = [
        "%%writefile a.py\nold = 1",
        "%%writefile a.py\nfrom b import X\nif __name__ == '__main__':\n    X = 1",
        "%%writefile -a a.py\nclass Net:\n    value = X",
        "%%file b.py\nX = 7",
        "import a\nX = 2",
    ]
    write(tmp_path, {"n.ipynb": notebook(*cells)})
    with opened("n.ipynb") as program:
        written = program.entries[0].a
        assert written.Net.value == 7 and not hasattr(written, "old")
        assert inspect.getsource(written.Net) == "class Net:\n    value = X\n"
        path = path_of(written)
    assert attnspec.load(path).Net.value == attnspec.load("n.ipynb").Net.value == 7


def test_a_written_file_does_not_make_a_package_of_the_notebooks_folder(tmp_path):
    write(tmp_path, {"math/n.ipynb": notebook("%%writefile a.py\nfrom math import isqrt", "from a import isqrt")})
    with opened("math/n.ipynb") as program:
        assert program.entries[0].isqrt(49) == 7


def test_each_written_model_is_checked_though_nothing_imports_it(tmp_path):
    write(tmp_path, {"n.ipynb": notebook(f"%%writefile v1.py\n{BAD}", f"%%writefile v2.py\n{GOOD}", "!python v1.py")})
    with opened("n.ipynb") as program:
        write(tmp_path, {"adapter.py": fully_bound(Binder(program)).adapter()})
    for target in ("n.ipynb", "adapter.py"):
        faults = [(f.cause, f.file, f.cell, f.line) for f in check(tmp_path / target).findings if f.level == "fault"]
        assert faults == [("scale-d-model", "n.ipynb", 2, 16)]


def test_dropped_cells_that_hold_no_part_are_noted(tmp_path):
    cells = ["%%bash\necho it's", NET, "Some words", "%%writefile a.yaml\nx: 1", "%%tab all\nimport os\nSIZE = 3"]
    write(tmp_path, {"n.ipynb": notebook(*cells)})
    with opened("n.ipynb") as program:
        assert not program.broken
        assert program.notes == [
            "n.ipynb: these cells define no part and were not run: "
            "2 (%%bash), 4 (a syntax error), 5 (%%writefile), 6 (%%tab)."
        ]
        assert isinstance(program.entries[0].SIZE, Absent) and isinstance(program.entries[0].os, Absent)


@pytest.mark.parametrize(
    ("cell", "name", "obstacle"),
    [
        ("%%tab pytorch\n" + NET.replace("Net", "Other"), "Other", "cell 3 is under `%%tab`"),
        ("%%bash\ncat > m.py <<END\n" + NET.replace("Net", "Other") + "END", "Other", "cell 3 is under `%%bash`"),
        ("%%tab pytorch\nNet.forward = lambda self: 1", "n.ipynb cell 3", "cell 3 is under `%%tab`"),
        ("%%tab all\nclass Wide(Net):\n    w = nn.Linear(1, 1)", "Wide", "cell 3 is under `%%tab`"),
        (NET.replace("class Net", "clas Other"), "n.ipynb cell 3", "cell 3 line 2 has a syntax error"),
        ("%%writefile m.py\n" + NET.replace("Net", "Other") + "(", "Other", "cell 3 line 6 has a syntax error"),
    ],
)
def test_a_dropped_cell_that_may_hold_a_part_is_not_checked(tmp_path, cell, name, obstacle):
    write(tmp_path, {"n.ipynb": notebook(NET, cell)})
    with opened("n.ipynb") as program:
        assert list(program.broken) == [name] and obstacle in program.broken[name]
        assert not program.notes


def test_a_cell_of_an_unknown_type_is_not_passed_over(tmp_path):
    write(tmp_path, {"n.ipynb": notebook(NET).replace('"code"', '"python"')})
    with pytest.raises(LoadError, match=r"not a notebook in format 4 .*'python'"), opened("n.ipynb"):
        pass


def test_a_folder_finds_a_model_behind_prompts(tmp_path):
    write(tmp_path, {"n.ipynb": notebook(HEAD, ">>> class Net(nn.Module):\n...     def forward(self): pass")})
    with opened(".") as program:
        assert issubclass(program.entries[0].Net, program.entries[0].nn.Module)


def test_a_cell_is_not_blamed_for_a_definition_that_a_later_cell_replaces(tmp_path):
    later = "class Norm(nn.LayerNorm):\n    def __init__(self, d_model, eps):\n        super().__init__(d_model, eps)\n"
    write(tmp_path, {"model.ipynb": notebook((PROGRAMS / "kinds" / "translator.py").read_text("utf-8"), later)})
    result = check("model.ipynb:EncoderLayer")
    assert (result.verdict, result.findings) == ("incomplete", [])


def test_an_endless_execution_count_is_no_notebook(tmp_path):
    write(tmp_path, {"model.ipynb": notebook((NET, float("inf")))})
    with pytest.raises(LoadError, match="not a notebook"), opened("model.ipynb"):
        pass
