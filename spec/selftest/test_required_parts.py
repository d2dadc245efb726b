"""`--require` and `--by-hand`, which judge the "requirement" kind of part; and what is in the way of a check."""

import json

import pytest

from attnspec.checker import check_or_explain
from attnspec.parts.required import REQUIRABLE
from attnspec.result import Options
from attnspec.settings import UsageError, find_settings, required_kinds
from planted import PROGRAMS, reported
from records import GOOD, write

ATTEND = "scores.softmax(-1) @ v"
FUSED = GOOD.replace(ATTEND, "nn.functional.scaled_dot_product_attention(q, k, v)")
WRAPPER = """from torch import nn

class Handwritten(nn.Module):
    def __init__(self, d_model, n_heads):
        super().__init__()
        self.inner = nn.MultiheadAttention(d_model, n_heads, batch_first=True)

    def forward(self, x):
        return self.inner(x, x, x)[0]
"""
SUBCLASS = """from torch import nn

class Mine(nn.MultiheadAttention):
    def __init__(self, d_model, n_heads):
        super().__init__(d_model, n_heads, batch_first=True)

    def forward(self, x):
        return super().forward(x, x, x)[0]
"""
FROM_REFERENCE = WRAPPER.replace(
    "nn.MultiheadAttention(d_model, n_heads, batch_first=True)", "Theirs(d_model, n_heads)"
)
FROM_REFERENCE = FROM_REFERENCE.replace("import nn", "import nn; from attnref import MultiHeadAttention as Theirs")
CROSS = GOOD.replace("(self, x)", "(self, x, memory)").replace(
    "w(x).view(B, L, self.h, self.d_k).transpose(1, 2) for w in (self.w_q, self.w_k, self.w_v)",
    "w(y).view(B, -1, self.h, self.d_k).transpose(1, 2)"
    " for w, y in ((self.w_q, x), (self.w_k, memory), (self.w_v, memory))",
)
BODY = GOOD[GOOD.index("        B, L") :]


def program(name):
    return (PROGRAMS / f"{name}.py").read_text("utf-8")


@pytest.fixture
def check(tmp_path, monkeypatch):
    def check(source, *kinds, by_hand=False, select=("model.runs",)):
        write(tmp_path, source if isinstance(source, dict) else {"model.py": source})
        target = "." if isinstance(source, dict) else "model.py"
        return check_or_explain(target, Options(select=select, require=kinds, by_hand=by_hand))

    monkeypatch.chdir(tmp_path)
    return check


def test_a_whole_model_has_every_kind_and_only_its_norm_is_torchs(check):
    result = check(program("models/tutorial"), *REQUIRABLE, by_hand=True)
    assert result.required == dict.fromkeys(REQUIRABLE, "present") | {"norm": "borrowed"}
    assert set(reported(result, "fault")) == {"not-by-hand"}
    assert "`torch.nn.LayerNorm`" in result.findings[0].message


def test_torchs_layers_lend_all_that_is_inside_them(check):
    result = check(program("models/torch_layers"), *REQUIRABLE, by_hand=True)
    others = {"cross-attention": "missing", "embedding": "present", "positions": "present"}
    assert result.required == dict.fromkeys(REQUIRABLE, "borrowed") | others


@pytest.mark.parametrize(
    ("source", "kind", "presence"),
    [
        (GOOD, "multi-head", "present"),
        (GOOD.replace("Attention", "Anything"), "attention", "present"),
        (GOOD.replace("n_heads, d_model // n_heads", "1, d_model"), "multi-head", "missing"),
        (GOOD.replace("class Attention", "class Transformer"), "model", "missing"),
        (GOOD.replace("class Attention", "class CrossAttention"), "cross-attention", "missing"),
        (program("attention/separate"), "cross-attention", "missing"),
        (CROSS, "cross-attention", "present"),
        (program("models/encoder_layer"), "stack", "missing"),
        (program("models/layer_norm"), "norm", "present"),
        ("x = 1", "attention", "missing"),
        ({"notes.txt": ""}, "attention", "missing"),
    ],
    ids=range(11),
)
def test_a_part_is_known_by_what_ran(check, source, kind, presence):
    result = check(source, kind, by_hand=True)
    assert result.required == {kind: presence}
    assert reported(result, "fault") == (["part-missing"] if presence == "missing" else [])
    assert result.verdict == ("fail" if presence == "missing" else "pass")


@pytest.mark.parametrize(
    ("source", "line", "lender"),
    [
        (FUSED, 16, "torch.nn.functional.scaled_dot_product_attention"),
        (WRAPPER, 9, "torch.nn.MultiheadAttention"),
        (SUBCLASS, 8, "torch.nn.MultiheadAttention"),
        (FROM_REFERENCE.replace("(x, x, x)[0]", "(x)"), 9, "attnref.MultiHeadAttention"),
        (WRAPPER.replace("[0]", "[0]  # attnspec: allow not-by-hand: please"), 9, "torch.nn.MultiheadAttention"),
    ],
    ids=range(5),
)
def test_borrowed_mathematics_is_a_fault_only_by_hand(check, source, line, lender):
    assert check(source, "multi-head").verdict == "pass"
    result = check(source, "multi-head", by_hand=True)
    [finding] = result.findings
    assert (result.verdict, finding.cause, finding.file, finding.line) == ("fail", "not-by-hand", "model.py", line)
    assert f"`{lender}`" in finding.message


def test_a_baseline_beside_the_handwritten_part_is_only_noted(check):
    result = check(GOOD + WRAPPER, "multi-head", by_hand=True)
    assert result.verdict == "pass" and any("torch.nn.MultiheadAttention" in note for note in result.notes)


def notebook(*cells):
    return json.dumps({"cells": [{"cell_type": "code", "source": cell} for cell in cells]})


@pytest.mark.parametrize(
    ("source", "obstacle"),
    [
        (GOOD.replace(BODY, "        raise NotImplementedError\n"), "unfinished"),
        (GOOD.replace(BODY, "        pass  # TODO\n"), "unfinished"),
        (GOOD.replace("q @ k.transpose(-2, -1) / math.sqrt(self.d_k)", "..."), "unfinished"),
        (GOOD.replace("q @ k.transpose(-2, -1) / math.sqrt(self.d_k)", "None"), "unfinished"),
        (GOOD.replace(BODY, "        return x\n"), "unfinished"),
        ("def attention(q, k, v):\n    pass\n", "unfinished"),
        (GOOD.replace(BODY, "        # TODO\n"), "unparsable"),
        ({"model.py": GOOD.replace("):", ")")}, "unparsable"),
        ({"model.ipynb": notebook("x = 1", GOOD.replace("):", ")"))}, "unparsable"),
        (GOOD.replace("self.w_o(", "self.w_0("), None),
        (GOOD.replace("return self.w_o(", "self.kept = None\n        return self.w_0("), None),
    ],
    ids=range(11),
)
def test_a_part_that_may_be_in_what_did_not_run_is_not_called_missing(check, source, obstacle):
    result = check(source, "multi-head")
    assert (result.obstacle, result.required) == (obstacle, {"multi-head": "not checked"})
    assert result.verdict != "pass" and "part-missing" not in reported(result, "fault")


def test_the_settings_hold_both(tmp_path):
    write(tmp_path, {"pyproject.toml": '[tool.attnspec]\nrequire = ["model", "norm, layer"]\nby-hand = true\n'})
    settings = find_settings(tmp_path)
    assert (settings.require, settings.by_hand) == (("model", "norm", "layer"), True)
    for table, message in [('require = "model"', "list of strings"), ('require = ["multihead"]', "mean multi-head")]:
        write(tmp_path, {"pyproject.toml": f"[tool.attnspec]\n{table}\n"})
        with pytest.raises(UsageError, match=message):
            find_settings(tmp_path)
    with pytest.raises(UsageError, match="name them"):
        required_kinds([], by_hand=True)


OWN_LAYER = """
class Layer(nn.Module):
    def __init__(self, d_model, n_heads, d_ff):
        super().__init__()
        self.attention, self.norm = Attention(d_model, n_heads), nn.LayerNorm(d_model)
        self.network = nn.Sequential(nn.Linear(d_model, d_ff), nn.ReLU(), nn.Linear(d_ff, d_model))

    def forward(self, x):
        x = self.norm(x + self.attention(x))
        return self.norm(x + self.network(x))
"""
OWN_MODEL = """
class Model(nn.Module):
    def __init__(self, vocab, d_model, n_heads, d_ff):
        super().__init__()
        self.words, self.places = nn.Embedding(vocab, d_model), attnref.PositionalEncoding(d_model)
        self.layers = nn.Sequential(*(Layer(d_model, n_heads, d_ff) for _ in range(2)))

    def forward(self, tokens):
        return self.layers(self.places(self.words(tokens)))
"""
SEQUENTIAL = "nn.Sequential(nn.Linear(d_model, d_ff), nn.ReLU(), nn.Linear(d_ff, d_model))"
ATTENTIONS = {"attention", "multi-head", "layer"}


@pytest.mark.parametrize(
    ("source", "borrowed"),
    [
        (GOOD + OWN_LAYER, set()),
        (GOOD.replace(ATTEND, "attnref.attention(q, k, v)[0]") + OWN_LAYER, ATTENTIONS),
        (
            GOOD.replace(ATTEND, "mine(q, k, v)") + OWN_LAYER + "mine = nn.functional.scaled_dot_product_attention",
            ATTENTIONS,
        ),
        (GOOD + OWN_LAYER.replace(SEQUENTIAL, "attnref.FeedForward(d_model, d_ff)"), {"feed-forward", "layer"}),
        (GOOD + OWN_LAYER + OWN_MODEL, {"positions", "model"}),
    ],
    ids=range(5),
)
def test_only_what_holds_the_borrowed_step_is_borrowed(check, source, borrowed):
    result = check(f"import attnref\n{source}", *(kind for kind in REQUIRABLE if kind != "norm"), by_hand=True)
    assert {kind for kind, presence in result.required.items() if presence == "borrowed"} == borrowed
    assert "not checked" not in result.required.values()
