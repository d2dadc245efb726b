"""A binding knows which of its choices are guesses, and what else runs in the place of each."""

from contextlib import contextmanager

import pytest

from attnspec.account.binder import Binder
from attnspec.bind.binding import Unbound
from attnspec.bind.choices import alternatives, choices
from attnspec.bind.slots import Evidence
from attnspec.bind.trials import Bench
from attnspec.loader import opened
from planted import fully_bound

ATTENTION = """
import torch
from torch import nn

class Attention(nn.Module):
    def __init__(self, d_model, use_root):
        super().__init__()
        self.w_q, self.w_k, self.w_v = (nn.Linear(d_model, d_model) for _ in range(3))
        self.use_root = use_root

    def forward(self, query, key, value, mask=None):
        scores = self.w_q(query) @ self.w_k(key).mT / (query.size(-1) ** 0.5 if self.use_root else 1)
        if mask is not None:
            scores = scores.masked_fill(mask == 0, -1e9)
        return scores.softmax(-1) @ self.w_v(value)
"""
UNNAMED = ATTENTION.replace("query", "first").replace("key", "second").replace("value", "third")
TIME_FIRST = """
from torch import nn

class Attention(nn.Module):
    def __init__(self, d_model, n_heads):
        super().__init__()
        self.inner = nn.MultiheadAttention(d_model, n_heads)

    def forward(self, x):
        return self.inner(x, x, x)[0]
"""


@contextmanager
def bound(folder, source):
    (folder / "model.py").write_text(source, "utf-8")
    with opened(str(folder / "model.py")) as program:
        yield fully_bound(Binder(program)).bindings[0]


def by_name(binding):
    return {choice.name: choice for choice in choices(binding)}


def test_plain_names_settle_a_choice_and_a_flag_with_no_default_is_a_guess(tmp_path):
    with bound(tmp_path, ATTENTION) as binding:
        found = by_name(binding)
        assert found["d_model"].evidence == found["inputs"].evidence == Evidence.NAME
        assert (found["use_root"].value, found["use_root"].evidence) == ("True", None)
        other = found["use_root"].alternatives[0].binding
        assert other.text("check") == binding.text("check").replace("use_root=True", "use_root=False")


def test_the_projects_own_call_settles_a_flag(tmp_path):
    (tmp_path / "train.py").write_text("from model import Attention\nmodel = Attention(64, False)\n", "utf-8")
    with bound(tmp_path, ATTENTION) as binding:
        flag = by_name(binding)["use_root"]
        assert (flag.value, flag.evidence) == ("False", Evidence.PROJECT)
        assert "use_root" not in {choice.name for choice, _ in alternatives(binding)}


def test_inputs_with_no_telling_names_can_be_exchanged_where_that_runs(tmp_path):
    with bound(tmp_path, UNNAMED) as binding:
        inputs = by_name(binding)["inputs"]
        assert (inputs.value, inputs.evidence) == ("first=x, second=memory, third=values", None)
        assert [other.value for other in inputs.alternatives] == ["first=x, second=values, third=memory"]


def test_a_masks_other_forms_come_after_those_that_hide_the_right_cells(tmp_path):
    with bound(tmp_path, ATTENTION) as binding:
        ranked = [other for _, other in alternatives(binding)]
        values, good = [other.value for other in ranked], [other.is_as_good for other in ranked]
        assert values.index("memory_mask.float()") < values.index("~memory_mask")
        assert good == sorted(good, reverse=True)
        assert "mask: True hides" in ranked[values.index("~memory_mask")].binding.assumed


def test_a_layout_is_open_if_another_runs_and_a_value_is_settled_if_no_other_does(tmp_path):
    with bound(tmp_path, TIME_FIRST.replace("d_model", "hidden")) as binding:
        found = by_name(binding)
        assert (found["layout"].value, found["layout"].evidence) == ("time-first", None)
        assert "batch-first" in [other.value for other in found["layout"].alternatives]
        assert not found["hidden"].alternatives


def test_only_the_choices_that_are_asked_about_are_run(tmp_path, monkeypatch):
    with bound(tmp_path, ATTENTION) as binding:
        calls, attempt = set(), Bench.attempt
        monkeypatch.setattr(Bench, "attempt", lambda self, g, *rest: calls.add(g.body) or attempt(self, g, *rest))
        assert len(list(choices(binding))) == 5
        assert not calls
        choice, _ = next(alternatives(binding))
        assert (choice.name, calls) == ("use_root", {binding.guess.body})


@pytest.fixture
def reworded_errors(monkeypatch):
    attempt = Bench.attempt

    def reworded(*arguments):
        if isinstance((trial := attempt(*arguments)).error, TypeError):
            trial.error.args = ("in other words",)
        return trial

    monkeypatch.setattr(Bench, "attempt", reworded)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("self.inner(x, x, x)", "self.inner(x, x, x.shape(0))"),
        ("self.inner(x, x, x)", "self.inner(x)"),
        ("self.inner(x, x, x)", "self.inner(x, x, x[: x.size[0]])"),
    ],
)
def test_a_crash_is_told_by_its_frames_whatever_its_message(old, new, tmp_path, reworded_errors):
    with bound(tmp_path, TIME_FIRST.replace(old, new)) as binding:
        assert binding.options == {"certain": True}


def test_a_name_that_was_not_loaded_is_no_crash_whatever_the_message(tmp_path, reworded_errors):
    source = ATTENTION.replace(", use_root):", ", use_root=True):").replace("softmax(-1)", "softmax(-1, dtype=KIND)")
    with bound(tmp_path, source + "KIND = open('settings.txt').read()") as outcome:
        assert isinstance(outcome, Unbound)
