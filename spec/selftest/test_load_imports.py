"""A file that Python could not import does not pass, unless all that it lacks is a package or an older release."""

import sys

import pytest

from attnspec.loader import LoadError, opened
from load_helpers import HEAD, write
from planted import check
from records import GOOD

PROJECT = {
    "layers.py": "class Encoder: pass  # the Decoder is to come",
    "nets/__init__.py": "",
    "nets/heads.py": "",
    "plots.py": "print 1",
    "through.py": "from torch.nn import Dropuot",
    "stars.py": "from layers import *",
    "lost_stars.py": "from no_such_package import *",
    "made.py": "for name in open('names.txt'):\n    globals()[name] = 1",
    "late.py": "def setup():\n    global device\n    device = 1\nif input():\n    import os as system",
    "datasets/prepare.py": "",
}
LIBRARY = {"weighty/__init__.py": "from weighty.ops import rearrange", "weighty/ops.py": "def rearrange(): pass"}


@pytest.fixture(autouse=True)
def a_project_and_a_library(tmp_path, monkeypatch):
    write(tmp_path / "p", PROJECT)
    write(tmp_path / "site-packages", LIBRARY)
    monkeypatch.chdir(tmp_path / "p")
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    yield
    sys.modules.pop("weighty", None), sys.modules.pop("weighty.ops", None)


def load(tmp_path, line):
    write(tmp_path, {"p/model.py": HEAD + line})
    with opened("model.py") as program:
        return program


@pytest.mark.parametrize(
    ("line", "name", "said"),
    [
        ("from torch.nn import Linear, Embeding", "torch.nn.Embeding", "Did you mean `Embedding`?"),
        ("from torch.nn import MultiHeadAttention as M", "torch.nn.MultiHeadAttention", "`MultiheadAttention`"),
        ("from torch.nn import PositionalEncoding", "torch.nn.PositionalEncoding", "model.py:2"),
        ("from torch import Linear", "torch.Linear", "model.py:2"),
        ("import torch.nn.funtional as F", "torch.nn.funtional", "`functional`"),
        ("import torch.nn.Linear", "torch.nn.Linear", "model.py:2"),
        ("from torch.utlis.data import Dataset", "torch.utlis", "`utils`"),
        ("from math import sqtr", "math.sqtr", "`sqrt`"),
        ("from weighty import rearange", "weighty.rearange", "`rearrange`"),
        ("from weighty.op import *", "weighty.op", "`ops`"),
        ("from layers import Decoder", "layers.Decoder", "model.py:2"),
        ("from .layers import Encodr", "layers.Encodr", "`Encoder`"),
        ("from stars import Decoder", "stars.Decoder", "model.py:2"),
        ("from nets import head", "nets.head", "`heads`"),
        ("from nets.haeds import Head", "nets.haeds", "`heads`"),
        ("from .layer import Encoder", "layer", "`layers`"),
        ("import through", "torch.nn.Dropuot", "through.py:1"),
        ("import plots", "plots.py", "plots.py:1 has a syntax error"),
    ],
)
def test_an_import_that_cannot_work_is_reported_with_its_line(tmp_path, line, name, said):
    broken = load(tmp_path, line).broken
    assert list(broken) == [name] and said in broken[name]


@pytest.mark.parametrize(
    "line",
    [
        "import no_such_package.text",
        "from layer import Encoder",
        "from datasets import load_dataset",
        "from ...utils import logging",
        "from nets._version import version",
        "from weighty import rearrange, ops",
        "from weighty import Retired",
        "import weighty.legacy",
        "from torch.utils.tensorboard import SummaryWriter",
        "from stars import Encoder",
        "from lost_stars import anything",
        "from made import anything",
        "from late import device, system",
        "try:\n    from torch.nn import Lienar\nexcept ImportError:\n    pass",
        "if __name__ == '__main__':\n    from layers import Decoder",
    ],
)
def test_any_other_import_is_harmless_and_costs_no_import(tmp_path, line):
    assert not load(tmp_path, line).broken
    assert "weighty" not in sys.modules


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("from torch._six import inf", "torch._six"),
        ("from torch import rfft", "torch.rfft"),
        ("from torch.nn.modules.linear import _LinearWithBias", "torch.nn.modules.linear._LinearWithBias"),
        ("from torch.nn.modules.module import _T_destination", "torch.nn.modules.module._T_destination"),
        ("from collections import Iterable", "collections.Iterable"),
    ],
)
def test_a_name_that_another_release_may_have_had_is_a_note(tmp_path, line, name):
    program = load(tmp_path, line)
    [note] = program.notes
    assert not program.broken and note.startswith(f"model.py:2 imports `{name}`")


def test_a_module_that_the_import_may_not_mean_is_not_held_against_it(tmp_path):
    write(tmp_path, {"p/nets/model.py": "from layers import Decoder", "p/nets/layers.py": ""})
    with opened("nets/model.py") as program:
        assert not program.broken


def test_a_right_model_with_a_misspelt_import_is_incomplete(tmp_path):
    write(tmp_path, {"p/model.py": "from torch.nn import Sofmax\n" + GOOD})
    result = check(tmp_path / "p/model.py")
    [reason] = [component.reason for component in result.components if not component.checked]
    assert result.verdict == "incomplete" and "model.py:1" in reason


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("from no_such_package.text import X", "the package `no_such_package`, which is not installed"),
        ("from torch._six import X", "`torch._six`, which the installed `torch` lacks"),
        ("from nets.gone import X", "`nets.gone`, which the project lacks"),
        ("from .gone import X", "`.gone`, which the project lacks"),
    ],
)
def test_a_missing_module_is_told_from_a_missing_package(tmp_path, line, reason):
    assert load(tmp_path, line).entries[0].X.reason == f"it needs {reason}"


def test_a_library_that_lacks_a_package_says_to_install_it(tmp_path):
    write(tmp_path, {"site-packages/weighty/more.py": "import no_such_package"})
    with pytest.raises(LoadError, match=r"`no_such_package`.*Install it"), opened("weighty.more"):
        pass
