"""What loading runs, and what it leaves alone."""

import dataclasses
import inspect
import re
import sys
import traceback

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from attnspec.loader import Absent, AbsentError, LoadError, as_absent_error, opened
from attnspec.loader.errors import InternalError
from load_helpers import HEAD, loaded, tree, write

USES_X = "\nclass Net(nn.Module):\n    def forward(self):\n        return X\n"

HARMLESS = {
    "arithmetic": "a = 3\nb, c = a * 2, 1\nX = b + c",
    "augmented": "X = 3\nX += 4",
    "annotated": "X: int = int(math.sqrt(49))",
    "dict": "C = {}\nC['a'] = 3\nC.update(b=4)\nX = C['a'] + C['b']",
    "dataclass": "from dataclasses import dataclass\n@dataclass\nclass C:\n    a: int = 1\nc = C()\nc.a = 7\nX = c.a",
    "namedtuple": "from collections import namedtuple\nC = namedtuple('C', 'a')\nX = C(7).a",
    "function": "def get():\n    print('hello')\n    return {'a': 7}\nX = get()['a']",
    "tensor": "m = torch.ones(3, 3).tril()\nm[0, 2] = 1\nX = int(m.sum())",
    "tensor sent to a GPU": "X = int(torch.ones(7).cuda().to('cuda:0').sum())",
    "loop": "t = torch.zeros(7)\nfor i in range(7):\n    t[i] = 1\nX = int(t.sum())",
    "device": "d = torch.device('cuda' if torch.cuda.is_available() else 'cpu')\nX = 7 if d.type else 0",
    "if": "big = False\nif big:\n    X = 1\nelse:\n    X = 7",
    "try": "try:\n    from no_such_package import fast\n    X = 1\nexcept ImportError:\n    X = 7",
    "try of a removed name": "try:\n    from torch.nn import Gone\nexcept ImportError:\n    X = 7\nelse:\n    X = 1",
    "main": "if __name__ == '__main__':\n    a = 3\n    X = a + 4\n    train()",
    "main does not override": "X = 7\nif __name__ == '__main__':\n    X = 1",
    "global": "def setup():\n    global X\n    X = 7\nsetup()",
    "argparse": "import argparse\np = argparse.ArgumentParser()\np.add_argument('data')\n"
    "p.add_argument('--out', required=True)\np.add_argument('--x', type=int, default='7')\nX = p.parse_args().x",
    "argparse in a class": "import argparse\nclass H:\n    p = argparse.ArgumentParser()\n"
    "    p.add_argument('--x', default=7)\nX = H().p.parse_args().x",
    "json": "import json\nwith open('config.json') as f:\n    X = json.load(f)['x']",
    "json by __file__": "import json, pathlib\nX = json.loads(pathlib.Path(__file__).with_name('config.json')"
    ".read_text())['x']",
    "beside a data file": "with open('data.txt') as f:\n    text = f.read()\n    X = 7",
    "beside a lost entry": "C = dict(vocab=len(open('data.txt').read()), x=7)\nX = C['x']",
    "environment": "import os\nX = int(os.environ.get('NO_SUCH_VARIABLE', 7))",
    "after a path that is absent": "import sys\nroot = input()\nsys.path.append(root)\nfrom math import isqrt\n"
    "X = isqrt(49)",
    "handler that is absent": "from no_such_package import Slow\ntry:\n    X = 1 / 0\nexcept (Slow, ArithmeticError):\n"
    "    X = 7",
    "shadowed builtin": "from statistics import median as max\nX = max([1, 7, 9])",
}
WORK = {
    "data file": "X = open('data.txt').read()",
    "data file by path": "import pathlib\nX = pathlib.Path(__file__).with_name('data.txt').read_text()",
    "write": "X = open(__file__ + '.log', 'w')",
    "checkpoint": "def f():\n    torch.save(1, __file__ + '.pt')\nX = f()",
    "folder": "import os\nX = os.makedirs(__file__ + '.d')",
    "socket": "import socket\nX = socket.socket()",
    "program": "import os\nX = os.system(f'touch {__file__}.ran')",
    "sleep": "import time\nX = time.sleep(600)",
    "input": "X = input()",
    "exit": "import sys\nX = sys.exit(1)",
    "hard exit": "import os\nX = os._exit(1)",
    "endless": "def f():\n    while True:\n        pass\nX = f()",
    "retries": "import time\ndef f():\n    while True:\n        try:\n            return open('data.txt')\n"
    "        except:\n            time.sleep(600)\nX = f()",
    "module": "class M(nn.Module):\n    pass\nX = M()",
    "optimiser": "X = torch.optim.SGD(nn.Linear(1, 1).parameters())",
    "large tensor": "X = torch.randn(100_000, 100_000)",
    "torch's settings": "def f():\n    torch.set_default_dtype(torch.float64)\nX = f()",
    "stale value": "X = 1\nX = len(open('data.txt').read())",
    "undecided": "if open('data.txt').read():\n    X = 1\nelse:\n    X = 2",
    "half-filled table": "X = torch.zeros(3)\nX[1:] = torch.load('table.pt')",
    "error": "X = 1 / 0",
}
FILES = {"config.json": '{"x": 7}', "data.txt": "abc"}


@pytest.mark.parametrize("code", HARMLESS.values(), ids=HARMLESS)
def test_a_harmless_statement_is_run(tmp_path, capfd, code):
    with loaded(tmp_path, code + USES_X, FILES) as module:
        assert module.Net()() == 7
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("code", WORK.values(), ids=WORK)
def test_work_is_not_done_and_its_name_says_why(tmp_path, code):
    with loaded(tmp_path, code + USES_X, FILES) as module:
        assert isinstance(module.X, Absent)
        assert "model.py:" in module.X.reason
    assert tree(tmp_path) == {"model.py", *FILES}
    assert torch.get_default_dtype() == torch.float32


def test_what_no_definition_needs_is_not_run_but_configs_are(tmp_path):
    code = """
        def train():
            return [0.5]
        history = train()
        GPT_CONFIG = {"width": int("8")}
        torch.manual_seed(1234)
        torch.backends.cudnn.benchmark = True
        assert False
        while True:
            print("epoch")
    """
    with loaded(tmp_path, code) as module:
        assert isinstance(module.history, Absent)
        assert module.GPT_CONFIG == {"width": 8}
    assert torch.initial_seed() != 1234
    assert not torch.backends.cudnn.benchmark


def test_a_demonstration_does_not_cost_a_definition_its_name(tmp_path):
    code = "def attention(x): return 7\nclass Head(nn.Module): pass\nattention = Head()\nHead = Head()"
    with loaded(tmp_path, code) as module:
        assert module.attention(0) == 7
        assert isinstance(module.Head, type)


def absent_error_of(function):
    with pytest.raises((AbsentError, TypeError)) as raised:
        function()
    return as_absent_error(raised.value)


def test_absent_values_do_not_stop_a_definition(tmp_path):
    code = """
        from dataclasses import dataclass
        chars = sorted(open("data.txt").read())
        @dataclass
        class Config:
            vocab: int = len(chars)
            width: int = 8
            depth: int = width // 4
        config = Config(depth=3)
        config.pad = chars.index(" ")
        class Net(nn.Module):
            size = len(chars)
            print(size)
            def __init__(self, vocab=len(chars) + 1, *, pad=config.pad, width=config.width):
                super().__init__()
                self.table = nn.Embedding(vocab, width)
    """
    with loaded(tmp_path, code, FILES) as module:
        assert dataclasses.astuple(module.config)[1:] == (8, 3)
        assert all(isinstance(value, Absent) for value in (module.config.vocab, module.config.pad, module.Net.size))
        assert module.Net(5).table.weight.shape == (5, 8)
        error = absent_error_of(module.Net)
        assert re.search(r"`vocab`.*model.py:\d+ was not run, as it reads data.txt", str(error))
        assert error.absent is inspect.signature(module.Net).parameters["vocab"].default


@pytest.mark.parametrize(
    "use",
    [
        *("X + 1", "2 * X", "X[0]", "X()", "X.shape", "not X", "len(X)", "range(X)", "X < 1", "X == 'pre'", "X != 1"),
        *("{'a': 1}.get(X)", "list(X)", "torch.ones(2) * X", "torch.ones(2).to(X)", "torch.zeros(2, X)"),
        *("torch.cat([torch.ones(1), X])", "nn.Linear(X, 2)", "nn.LayerNorm(X)", "nn.Dropout(X)", "math.sqrt(X)"),
    ],
)
def test_a_real_use_of_an_absent_raises(tmp_path, use):
    with loaded(tmp_path, f"X = input()\ndef f(): return {use}\ndef g(): return f'{{X:,d}}'") as module:
        assert "X" in module.g()
        assert module.X not in (None, 1)  # the checker may compare
        assert absent_error_of(module.f).absent is module.X


def test_an_absent_size_is_known_though_a_library_replaces_its_error(tmp_path):
    code = """
        X = input()
        def g(): return torch.empty((X, 2))
        def h():
            try: torch.zeros(2, X)
            except Exception: pass
            return torch.zeros(2, 0.5)
    """
    with loaded(tmp_path, code) as module:
        assert absent_error_of(module.g).absent is module.X
        assert absent_error_of(module.h) is None


PATCHES = {
    "assignment": "def forward(self): return 7\nNet.forward = forward",
    "setattr": "setattr(Net, 'forward', lambda self: 7)",
    "loop": "for cls in [Net]:\n    cls.forward = lambda self: 7",
    "function": "def patch():\n    Net.forward = lambda self: 7\npatch()",
    "function of the class": "def patch(cls):\n    cls.forward = lambda self: 7\npatch(Net)",
    "decorator": "def add(c):\n    return lambda f: setattr(c, f.__name__, f)\n@add(Net)\ndef forward(self): return 7",
    "missing decorator": "from no_d2l import torch as d2l\n@d2l.add_to_class(Net)\ndef forward(self): return 7",
    "missing patch": "from no_fastcore import patch\n@patch\ndef forward(self: Net): return 7",
    "subclass": "class Net(Net):\n    def forward(self): return super().forward() + 6",
    "compiled": "@torch.jit.script\ndef f(): return 7\nf = torch.compile(f)\nNet.forward = lambda self: f()",
}


@pytest.mark.parametrize("patch", PATCHES.values(), ids=PATCHES)
def test_a_patch_to_a_class_is_applied(tmp_path, patch):
    with loaded(tmp_path, f"class Net(nn.Module):\n    def forward(self): return 1\n{patch}") as module:
        assert module.Net()() == 7


@pytest.mark.parametrize(
    "patch",
    [
        "Net.forward = eval(open('data.txt').read())",
        "setattr(Net, 'forward', eval(open('data.txt').read()))",
        "if open('data.txt').read():\n    Net.forward = lambda self: 7",
        "def wrap(cls): return open('data.txt')\nNet = wrap(Net)",
        "class Net(Unknown):\n    def forward(self): return 7",
        "if input():\n    class Net(nn.Module):\n        def forward(self): return 7",
    ],
)
def test_a_patch_that_cannot_be_applied_leaves_the_class_broken(tmp_path, patch):
    write(tmp_path, {"model.py": f"{HEAD}class Net(nn.Module):\n    def forward(self): return 1\n{patch}", **FILES})
    with opened(str(tmp_path / "model.py")) as program:
        assert list(program.broken) == ["Net"]


def test_a_script_that_only_uses_a_class_leaves_it_whole(tmp_path):
    code = """
        class Net(nn.Module):
            def forward(self): return 7
        def train(cls, options):
            options.model = cls()
        train(Net, None)
        for line in open("data.txt"):
            def show_attention(): pass
    """
    with loaded(tmp_path, code, FILES) as module:
        assert module.Net()() == 7


def test_a_patch_to_torch_is_reported_and_not_applied(tmp_path):
    write(tmp_path, {"model.py": HEAD + "torch.nn.functional.softmax = lambda x, dim: x"})
    softmax = torch.nn.functional.softmax
    with opened(str(tmp_path / "model.py")) as program:
        assert "patches torch" in program.broken["torch.nn.functional.softmax"]
        assert torch.nn.functional.softmax is softmax


def test_missing_packages_are_no_obstacle_until_used(tmp_path):
    code = """
        import no_plots.pyplot as plt
        import no_lightning as pl
        from no_types import Float, checked
        from no_text.data import Dataset
        from torch.nn.modules import Removed
        plt.style.use("dark")
        class Corpus(Dataset):
            pass
        class Net(pl.LightningModule):
            def __init__(self, width: int = 3):
                super().__init__()
                self.save_hyperparameters()
                self.accuracy = pl.metrics.Accuracy(task="binary")
                self.linear = nn.Linear(self.hparams.width, 2)
            @checked(strict=True)
            def forward(self, x: Float[torch.Tensor, "b d"]) -> Removed:
                return self.linear(x.to(self.device))
            def draw(self):
                plt.plot(torch.ones(3))
    """
    with loaded(tmp_path, code) as module:
        assert module.Net()(torch.ones(3)).shape == (2,)
        assert not issubclass(module.Corpus, torch.nn.Module)
        assert inspect.signature(module.Net).parameters["width"].annotation is int
        with pytest.raises(AbsentError, match="no_plots"):
            module.Net().draw()
        with pytest.raises(AbsentError, match="no_lightning"):
            module.Net().accuracy(1)


def test_a_name_from_a_missing_star_import_names_the_package(tmp_path):
    code = "from no_helpers import *\ndef f(): return helper()"
    with loaded(tmp_path, code) as module, pytest.raises(AbsentError, match="no_helpers"):
        module.f()


def test_an_installed_package_is_imported_only_when_touched(tmp_path, monkeypatch):
    write(tmp_path, {"site-packages/heavy/__init__.py": "class Thing: pass", "site-packages/heavy/sub.py": "X = 7"})
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    code = """
        import heavy
        import heavy.sub
        import heavy.sub as sub
        from heavy import Thing
        from common import *
        from common import Again
        from heavy import Thing as Collator
        tokenizer = Thing()
        config = dict(collate=Thing)
        class Masker(Collator):
            pass
        def f(x: Thing = None):
            return tokenizer, Thing, Again, Other, heavy.sub.X, sub.X
    """
    try:
        with loaded(tmp_path / "a", code, {"common.py": "from heavy import Thing as Other, Thing as Again"}) as module:
            assert "heavy" not in sys.modules
            assert module.f()[1:] == (*[sys.modules["heavy"].Thing] * 3, 7, 7)
            assert issubclass(module.Masker, module.Thing)
    finally:
        sys.modules.pop("heavy", None), sys.modules.pop("heavy.sub", None)


def test_source_and_tracebacks_agree_for_a_class_defined_twice(tmp_path):
    code = "class Net(nn.Module):\n    pass\n\nclass Net(nn.Module):\n    def forward(self, x=int('1')):\n        1 / 0"
    with loaded(tmp_path, code) as module:
        lines, start = inspect.getsourcelines(module.Net)
        with pytest.raises(ZeroDivisionError) as raised:
            module.Net()()
        frame = traceback.extract_tb(raised.tb)[-1]
        assert lines[frame.lineno - start].strip() == frame.line == "1 / 0"


@pytest.mark.parametrize("step", ["runner.Runner._is_needed", "rewriting.may_be_module", "scope.locate"])
def test_a_bug_in_the_loader_is_not_taken_for_the_users(tmp_path, monkeypatch, step):
    monkeypatch.setattr(f"attnspec.loader.{step}", lambda *args, **kwargs: 1 / 0)
    part = "from no_such_package import Base\nclass Net(Base): pass\nX = 7"
    code = "try:\n    import part\nexcept Exception:\n    pass"
    ours = pytest.raises(InternalError, match="internal error in attnspec: ZeroDivisionError")
    with ours, loaded(tmp_path, code, {"part.py": part}):
        pass


TEXT = "# 注意力\nclass Net:\n    name = '注意'\n"


@pytest.mark.parametrize(
    "data",
    [TEXT.encode("utf-8-sig"), TEXT.replace("\n", "\r\n").encode(), ("# coding: gbk\n" + TEXT).encode("gbk")],
    ids=["bom", "crlf", "cookie"],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, data):
    (tmp_path / "model.py").write_bytes(data)
    with opened(str(tmp_path / "model.py")) as program:
        assert inspect.getsource(program.entries[0].Net) == "class Net:\n    name = '注意'\n"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (TEXT.encode("gbk"), "UTF-8"),
        (TEXT.encode("utf-16"), "UTF-8"),
        (b"x = 1\ndef f(:\n", "model.py:2 has a syntax error"),
        (b"x = 1\0\n", r"model\.py(:1)? [^:]*: .*null bytes"),
        (b"#" * 5_000_001, "limit of 5 MB"),
    ],
    ids=["gbk", "utf-16", "syntax", "null", "size"],
)
def test_an_unreadable_file_gets_its_cause(tmp_path, data, cause):
    (tmp_path / "model.py").write_bytes(data)
    with pytest.raises(LoadError, match=cause), opened(str(tmp_path / "model.py")):
        pass


NAMES = st.sampled_from("abcd")
STATEMENTS = st.builds(
    str.format,
    st.sampled_from(
        [
            "{0} = max({1}, {2}) + 1",
            "{0} += {1}",
            "{0}, {1} = {2}, abs({0})",
            "box['k'] = int({0}) + box['k']",
            "box.update(k={0})",
            "alias['k'] = abs({0})",
            "{0} = box.get('k')",
            "{0} = bump()",
            "bump()",
            "if {0} > {1}:\n    {2} = int({0}) * 2",
            "for {0} in range(3):\n    {1} += {2}",
            "try:\n    {0} = int(9 / ({1} - {2}))\nexcept ZeroDivisionError:\n    {0} = 5",
        ]
    ),
    NAMES,
    NAMES,
    NAMES,
)


@given(st.lists(STATEMENTS, max_size=8), NAMES)
def test_harmless_code_gives_the_values_that_python_gives(tmp_path_factory, statements, name):
    start = ["a, b, c, d = 1, 2, 3, 4", "box = {'k': 1}", "alias = box", "def bump():\n    box['k'] += 1\n    return 2"]
    code = "\n".join([*start, *statements, f"def f(): return {name}, box"])
    expected = {}
    exec(code, expected)
    with loaded(tmp_path_factory.mktemp("script"), code) as module:
        assert module.f() == expected["f"]()
