"""A fault outlives the guesses behind it, has a witness, and can be waived on its line."""

import pytest

from attnspec.cli.bind import _adapter
from attnspec.settings import Settings
from planted import check, reported

LAYER = """
from torch import nn

class Layer(nn.Module):
    def __init__(self, d_model, n_heads, d_ff, shortcut: bool):
        super().__init__()
        self.shortcut = shortcut is True
        self.attention = nn.MultiheadAttention(d_model, n_heads, batch_first=True)
        self.widen, self.narrow = nn.Linear(d_model, d_ff), nn.Linear(d_ff, d_model)
        self.first, self.second = nn.LayerNorm(d_model), nn.LayerNorm(d_model)

    def forward(self, x):
        x = self.first(x + self.attention(x, x, x)[0])
        y = self.narrow(self.widen(x).relu())
        return self.second(x + y if self.shortcut else y)
"""
HEAD = """
from torch import nn

class Head(nn.Module):
    def __init__(self, d_model):
        super().__init__()
        self.w_q, self.w_k, self.w_v = (nn.Linear(d_model, d_model) for _ in range(3))

    def forward(self, x):
        scores = self.w_q(x) @ self.w_k(x).mT / x.size(-1)
        return scores.softmax(-1) @ self.w_v(x)
"""


def checked(folder, source):
    (folder / "model.py").write_text(source, "utf-8")
    return check(folder / "model.py")


@pytest.mark.parametrize("right", ["True", "False"])
def test_a_guessed_flag_is_read_so_that_the_code_is_right(right, tmp_path):
    result = checked(tmp_path, LAYER.replace("is True", f"is {right}"))
    assert result.verdict == "pass"
    assert f"shortcut={right}" in result.components[0].assumed
    (tmp_path / "adapter.py").write_text(_adapter(str(tmp_path / "model.py"))[0], "utf-8")
    assert check(tmp_path / "adapter.py").verdict == "pass"


def test_a_fault_under_every_value_of_the_flag_stands(tmp_path):
    result = checked(tmp_path, LAYER.replace(".relu()", ""))
    assert reported(result, "fault") == ["ffn-no-activation"]


def test_the_projects_own_call_is_no_guess(tmp_path):
    (tmp_path / "train.py").write_text("from model import Layer\nlayer = Layer(64, 4, 128, False)\n", "utf-8")
    assert reported(checked(tmp_path, LAYER), "fault") == ["residual-missing"]


def test_a_fault_has_a_witness_with_numbers(tmp_path):
    (finding,) = checked(tmp_path, HEAD).findings
    assert any(map(str.isdigit, finding.witness.experiment))


@pytest.mark.parametrize(
    ("comment", "reason"),
    [
        ("# attnspec: allow scale-wrong: as in μP", "as in μP"),
        ("# noqa: E501  #attnspec: allow pre-norm: no  # attnspec: allow scale-wrong: it's meant ", "it's meant"),
        ("# attnspec: allow scale-wrong", None),
        ("# attnspec: allow scale-wrong:  ", None),
        ("# attnspec: allow scale-missing: another cause", None),
    ],
)
def test_a_comment_on_the_cited_line_waives_its_cause_if_it_gives_a_reason(comment, reason, tmp_path):
    result = Settings(tmp_path).waive(checked(tmp_path, HEAD.replace("x.size(-1)", f"x.size(-1)  {comment}")))
    (finding,) = result.findings
    assert (finding.waived, result.verdict) == (reason, "pass" if reason else "fail")
    assert ("does not waive it" in finding.help) == (reason is None)


def test_a_comment_on_another_line_waives_nothing(tmp_path):
    source = HEAD.replace("@ self.w_v(x)", "@ self.w_v(x)  # attnspec: allow scale-wrong: misplaced")
    assert checked(tmp_path, source).verdict == "fail"


def test_a_pass_that_is_too_large_to_record_is_not_checked(tmp_path, monkeypatch):
    monkeypatch.setattr("attnspec.trace.tape.MOST_NUMBERS", 10)
    result = checked(tmp_path, HEAD)
    assert result.verdict == "incomplete"
    assert "too many to record" in result.components[0].reason


def test_a_softmax_by_hand_is_no_norm(tmp_path):
    source = "def softmax(x):\n    powers = (x - x.amax(-1, True)).exp()\n    return powers / powers.sum(-1, True)\n"
    source += "from torch import nn\nclass Norm(nn.Module):\n    def forward(self, x):\n        return softmax(x)\n"
    assert reported(checked(tmp_path, source), "fault") == []
