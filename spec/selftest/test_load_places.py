"""What is loaded rests on the files alone: not on the working directory, nor on how the target is named."""

import os
import sys
from contextlib import chdir
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import attnspec
from attnspec.loader import Absent, LoadError, find, folders, opened, path_of
from attnspec.loader.project_folder import project_folder
from load_helpers import HEAD, notebook, tree, write
from planted import check, reported
from records import GOOD

NET = HEAD + "class Net(nn.Module):\n    def forward(self):\n        return 7\n"
RUNS = "open(__file__ + '.ran', 'w')\n"
links = pytest.mark.skipif(sys.platform == "win32", reason="needs links and modes")


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, "p/nets"),
        ({"p/requirements.txt": ""}, "p"),
        ({"p/nets/__init__.py": ""}, "p"),
        ({"p/train.py": "from nets.model import Net"}, "p"),
        ({"p/train.py": "from nets import (\n    losses,\n    model as m,\n)"}, "p"),
        ({"p/scripts/train.py": "import os, nets.model as m"}, "p"),
        ({"p/train.ipynb": notebook("from nets.model import *")}, "p"),
        ({"p/train.py": "import sys\nsys.path.append('nets')\nfrom model import Net"}, "p"),
        ({"p/train.py": "from nets.whole import Whole", "p/nets/whole.py": "from .model import Net"}, "p"),
        ({"p/nets/whole.py": "from nets.model import Net"}, "p"),
        ({"p/other/train.py": "import nets.whole", "p/other/nets/whole.py": "", "p/nets/whole.py": ""}, "p/nets"),
        ({"p/nets/run.py": "import sys\nsys.path.append('/opt/nets/lib')\nimport model"}, "p/nets"),
        ({"p/other/run.py": "import sys, model\nsys.path.append('/opt/nets/lib')"}, "p/nets"),
        ({"run.py": "import p.nets.model"}, "."),
        ({"p/nets/model.py": "from utils.masks import causal", "p/utils/masks.py": ""}, "p"),
        ({"p/nets/model.py": "from ..sizes import WIDTH", "p/sizes.py": ""}, "p"),
        ({"p/nets/model.py": "open('configs/base.json')", "p/configs/base.json": ""}, "p"),
        ({"p/nets/model.py": "open('../base.yaml')", "p/base.yaml": ""}, "p"),
        ({"p/nets/model.py": "import sizes", "p/nets/sizes.py": "", "p/sizes.py": ""}, "p/nets"),
        ({"p/nets/model.py": "import random", "p/random.py": ""}, "p/nets"),
        ({"p/other/train.py": "from model import Net  # nets", "p/other/model.py": ""}, "p/nets"),
        ({"p/grade.py": "import model", "p/train.py": "import nets.models"}, "p/nets"),
        ({"p/other/train.py": "import nets.model", "p/other/.git/HEAD": ""}, "p/nets"),
    ],
)
def test_a_project_reaches_as_far_as_its_files_are_tied_to_the_target(tmp_path, files, expected):
    write(tmp_path, {"p/nets/model.py": NET, **files})
    assert project_folder(tmp_path / "p/nets/model.py") == tmp_path / expected


@links
def test_a_folder_that_everyone_shares_is_no_project(tmp_path):
    write(tmp_path, {"p/model.py": "open('config.json')", "config.json": "", "run.py": "import p.model"})
    tmp_path.chmod(0o1777)
    assert project_folder(tmp_path / "p/model.py") == tmp_path / "p"


def test_a_source_folder_belongs_to_the_project_that_imports_from_it(tmp_path):
    write(tmp_path, {"p/src/pkg/__init__.py": "", "p/src/pkg/model.py": NET, "p/train.py": "from pkg import Net"})
    assert project_folder(tmp_path / "p/src/pkg/model.py") == tmp_path / "p"


@pytest.mark.parametrize("marker", ["README", ".git/HEAD"])
def test_a_submission_takes_nothing_from_the_others(tmp_path, marker):
    theirs = {"bo/train.py": "import model", "bo/helpers.py": "X = 1", "bo/sizes.yaml": "width: 1", "bo/model.py": NET}
    own = {"ann/model.py": NET + "from helpers import X", "ann/train.py": "import model"}
    write(tmp_path, {marker: "", **theirs, **own})
    with opened("ann/model.py") as program:
        assert isinstance(program.entries[0].X, Absent)
        assert {source.path.parent.name for source in program.neighbours.sources()} == {"ann"}
        assert not list(program.neighbours.configs())


MODEL = """
    import json
    from sizes import WIDTH
    with open("config.json") as file:
        DEPTH = json.load(file)["depth"]
    class Net:
        def forward(self):
            return WIDTH, DEPTH
"""
OPTIONAL = {
    "p/.git/HEAD": "",
    "p/nets/__init__.py": "",
    "p/sizes.py": "WIDTH = 1",
    "p/nets/sizes.py": "WIDTH = 2",
    "p/lib/sizes.py": "WIDTH = 3",
    "p/config.json": '{"depth": 1}',
    "p/nets/config.json": '{"depth": 2}',
    "p/train.py": "from nets.model import Net",
    "p/scripts/run.py": "import nets.model",
}
ELSEWHERE = {"away/sizes.py": "WIDTH = 9", "away/config.json": '{"depth": 9}', "away/train.py": "import model"}
SPELLINGS = [
    str,
    os.path.relpath,
    lambda path: os.path.join(".", os.path.relpath(path)) + "/",
    lambda path: f"{path.parent}/../{path.parent.name}/{path.name}",
    lambda path: os.path.relpath(str(path).replace("/p/", "/away/to-project/")),
    lambda path: str(path).replace("/p/nets", "/away/to-nets"),
    lambda path: str(path).replace("/p/nets", "/away/to-nets/../nets"),
]


def all_that_a_verdict_rests_on(target):
    with opened(target) as program:
        values = [None if isinstance(value, Absent) else value for value in program.entries[0].Net().forward()]
        around = [source.path for source in program.neighbours.sources()], list(program.neighbours.configs())
        return values, [module.__file__ for module in program.modules], around, len(program.broken)


@links
@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    st.sets(st.sampled_from(sorted(OPTIONAL))),
    st.sampled_from(["p/nets/model.py", "p/nets"]),
    st.sampled_from([".", "p", "p/nets", "away"]),
    st.sampled_from(SPELLINGS),
)
def test_neither_the_working_directory_nor_the_spelling_matters(tmp_path_factory, present, target, start, spell):
    top = tmp_path_factory.mktemp("places") / "top"
    write(top, {"p/nets/model.py": MODEL, **ELSEWHERE, **{name: OPTIONAL[name] for name in present}})
    (top / "away/to-project").symlink_to(top / "p")
    (top / "away/to-nets").symlink_to(top / "p/nets")
    expected = all_that_a_verdict_rests_on(str(top / target))
    with chdir(top / start):
        assert all_that_a_verdict_rests_on(spell(top / target)) == expected


def test_a_fault_that_needs_the_training_script_is_found_from_anywhere(tmp_path):
    model = GOOD.replace("n_heads):", "n_heads, style):").replace("math.sqrt(self.d_k)", "self.scale")
    model = model.replace("        self.w_q,", "        self.scale = dict(wide=d_model**0.5)[style]\n        self.w_q,")
    script = "from nets.model import Attention\nAttention(512, 8, 'wide')"
    write(tmp_path, {"p/nets/model.py": model, "p/train.py": script, "away/empty": ""})
    for start in ("p", "away"):
        with chdir(tmp_path / start):
            assert reported(check(tmp_path / "p/nets/model.py"), "fault") == ["scale-d-model"]


def test_an_adapter_finds_a_path_from_its_projects_root_anywhere(tmp_path):
    adapter = "import attnspec\nnet = attnspec.load('model.py')\nrest = attnspec.unchecked('a', 'b')"
    write(tmp_path, {"p/.git/HEAD": "", "p/model.py": NET, "p/checks/adapter.py": adapter, "model.py": ""})
    with opened("p/checks/adapter.py") as program:
        assert program.entries[0].net.Net()() == 7


@pytest.mark.parametrize("name", ["mine.model", "mine", "loose.inner.model", "alone"])
@pytest.mark.parametrize("folder", ["src", "my-packages"])
def test_a_module_name_runs_no_script(tmp_path, monkeypatch, folder, name):
    files = dict.fromkeys(["mine/model.py", "loose/inner/model.py", "alone.py"], NET + RUNS)
    write(tmp_path / folder, {**files, "mine/__init__.py": "from .model import Net\n" + RUNS})
    monkeypatch.syspath_prepend(tmp_path / folder)
    before = tree(tmp_path)
    with opened(f"{name}:Net") as program:
        assert program.entries[0].Net()() == 7
    assert attnspec.load(name).Net()() == 7
    with pytest.raises(LoadError, match=r"no Python file for mine\.gone"):
        find("mine.gone")
    assert tree(tmp_path) == before and name not in sys.modules


def test_load_takes_a_module_name_under_the_working_directory(tmp_path):
    write(tmp_path, {"mine/model.py": NET + RUNS})
    assert attnspec.load("mine.model").Net()() == 7
    assert not Path("mine/model.py.ran").exists()


@links
def test_a_link_in_site_packages_does_not_make_a_script_a_library(tmp_path, monkeypatch):
    write(tmp_path, {"src/mine/__init__.py": NET, "site-packages/theirs/__init__.py": NET})
    (tmp_path / "site-packages/mine").symlink_to(tmp_path / "src/mine")
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    assert (find("mine")[0], find("theirs")[0]) == (tmp_path / "src/mine/__init__.py", "theirs")


@links
def test_a_folder_follows_links_without_going_round_or_up(tmp_path):
    write(tmp_path, {"p/sizes.py": "X = 7", "p/own/a.py": NET, "kept/b.py": NET + "from sizes import X", "c.py": NET})
    for link, place in {"p/models": "kept", "p/again": "p/own", "kept/back": "p", "p/up": ".", "p/gone": "x"}.items():
        (tmp_path / link).symlink_to(tmp_path / place)
    with opened("p") as program:
        assert [path_of(entry) for entry in program.entries] == ["p/own/a.py", "kept/b.py"]
        assert program.entries[1].X == 7
        assert program.notes == [f"{Path('p/gone')} is a link that leads nowhere."]


@links
def test_the_limits_hold_behind_a_link(tmp_path, monkeypatch):
    write(tmp_path, {"p/a.py": NET, **{f"images/{number}/0.png": "" for number in range(9)}})
    (tmp_path / "p/data").symlink_to(tmp_path / "images")
    monkeypatch.setattr(folders, "MAX_LINKED", 12)
    with opened("p") as program:
        assert len(program.entries) == 1 and "taken for data" in program.notes[0]
    write(tmp_path, {"images/b.py": NET})
    with pytest.raises(LoadError, match="over 12 files and folders"), opened("p"):
        pass
    monkeypatch.setattr(folders, "MAX_LINKED", 99)
    monkeypatch.setattr(folders, "MAX_FILES", 1)
    with pytest.raises(LoadError, match="over 1 Python files"), opened("p"):
        pass
