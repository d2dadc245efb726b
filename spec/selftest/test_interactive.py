"""`attnspec.check`, in a Python that goes on running afterwards."""

import linecache
import random
import sys
from copy import deepcopy
from itertools import count
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_info

import attnspec
from planted import PROGRAMS, reported
from records import BAD, GOOD

TUTORIAL = (PROGRAMS / "models" / "tutorial.py").read_text("utf-8")


@pytest.fixture
def cell(monkeypatch):
    """Run code as a notebook does: in one lasting module, with its source in linecache alone."""
    module, numbers = ModuleType("notebook"), count(1)
    monkeypatch.setitem(sys.modules, module.__name__, module)

    def run(source, name=None):
        name = name or f"<cell-{next(numbers)}>"
        monkeypatch.setitem(linecache.cache, name, (len(source), None, source.splitlines(True), name))
        exec(compile(source, name, "exec"), vars(module))
        return module

    return run


def keeping_its_weights(source):
    kept = source.replace(
        "        return self.w_o(", "        self.attn = scores.softmax(-1)\n        return self.w_o("
    )
    return kept.replace("(scores.softmax(-1) @ v)", "(self.attn @ v)")


def trained(module, *inputs):
    for _ in range(3):
        module.zero_grad()
        module(*inputs).square().mean().backward()
        with torch.no_grad():
            for parameter in module.parameters():
                parameter -= 0.01 * parameter.grad
    return module


def state(module):
    """All that a check could disturb."""
    tensors = [*module.parameters(), *module.buffers()]
    return {
        "tensors": [(id(t), t.dtype, t.tolist(), t.requires_grad) for t in tensors],
        "grads": [None if t.grad is None else t.grad.tolist() for t in tensors],
        "modules": [(id(m), m.training, sorted(vars(m)), len(m._forward_hooks)) for m in module.modules()],
        "seeds": (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "torch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_dtype()),
        "pools": {pool["prefix"]: pool["num_threads"] for pool in threadpool_info()},
    }


def test_a_class_is_judged_afresh_after_it_is_redefined(cell):
    assert attnspec.check(cell(GOOD).Attention).verdict == "pass"
    [finding] = attnspec.check(cell(BAD).Attention).findings
    assert (finding.cause, finding.line, finding.source) == ("scale-d-model", 15, BAD.splitlines()[14].strip())
    assert attnspec.check(cell(GOOD).Attention).verdict == "pass"


def test_an_instance_keeps_the_class_that_it_was_made_from(cell):
    old = cell(BAD).Attention(16, 2)
    new = cell(GOOD).Attention(16, 2)
    assert [attnspec.check(each).verdict for each in (old, new)] == ["fail", "pass"]


def test_a_model_is_judged_afresh_after_a_part_is_redefined(cell):
    model = cell(TUTORIAL).Transformer
    cell(TUTORIAL.partition("class FeedForward")[0].replace(" / math.sqrt(self.d_k)", ""))
    assert reported(attnspec.check(model), "fault") == ["scale-missing"]


def test_a_trained_model_is_left_as_it_was(cell):
    ids = torch.randint(2, 30, (2, 5))
    model = trained(cell(TUTORIAL).Transformer(30, 30, 16, 2, 1, 32), ids, ids)
    model.encoder.eval()
    model.src_embedding.requires_grad_(False)
    before = state(model)
    report = attnspec.check(model)
    assert report.verdict == "pass", report
    assert state(model) == before


@pytest.mark.parametrize(("source", "faults"), [(GOOD, []), (BAD, ["scale-d-model"])], ids=["right", "wrong"])
def test_a_trained_instance_may_keep_its_attention_weights(cell, source, faults):
    module = trained(cell(keeping_its_weights(source)).Attention(16, 2), torch.randn(2, 5, 16))
    with pytest.raises(RuntimeError, match="deepcopy"):
        deepcopy(module)
    kept, before = module.attn, state(module)
    report = attnspec.check(module)
    assert (report.verdict, reported(report, "fault")) == ("fail" if faults else "pass", faults)
    assert module.attn is kept and state(module) == before


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_grad_mode_neither_matters_nor_changes(cell, mode):
    module = cell(GOOD).Attention(16, 2).to(torch.bfloat16)
    with mode():
        before = state(module)
        assert attnspec.check(module).clauses["gradients.whole"] == "passed"
        assert state(module) == before


def test_a_class_that_seeds_and_prints_disturbs_nothing(cell, capsys):
    noisy = "super().__init__(); torch.manual_seed(1); random.seed(1); numpy.random.seed(1); print('built')"
    notebook = cell("import numpy, random, torch\n" + GOOD.replace("super().__init__()", noisy))
    bystander = torch.nn.Linear(2, 2)
    before, names = state(bystander), dict(vars(notebook))
    assert attnspec.check(notebook.Attention).verdict == "pass"
    assert state(bystander) == before and vars(notebook) == names and capsys.readouterr().out == ""


def test_the_report_shows_itself_as_text_and_as_html(cell):
    report = attnspec.check(cell(BAD.replace("sqrt(d_model)", "sqrt(d_model)  # <u>scale</u>")).Attention)
    assert ":15  fault  scale-d-model" in str(report) and "# <u>scale</u>" in repr(report)
    page = report._repr_html_()
    assert "scale-d-model" in page and "&lt;u&gt;scale" in page
    assert "<u>" not in page and "<html" not in page and "<script" not in page


def test_in_jupyter_a_finding_cites_the_cells_number(cell, monkeypatch, tmp_path):
    name = str(tmp_path / "ipykernel_1" / "2.py")
    shell = SimpleNamespace(compile=SimpleNamespace(format_code_name={name: ("Cell", "In[3]")}.get))
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.chdir(tmp_path)
    report = attnspec.check(cell(BAD, name).Attention)
    assert str(report).startswith("In[3]:15  fault") and "ipykernel" not in report._repr_html_()


def test_select_and_strict(cell):
    assert attnspec.check(cell(BAD).Attention, select="heads.split").clauses == {"heads.split": "passed"}
    network = cell(TUTORIAL.replace("torch.relu(", "nn.functional.gelu(")).FeedForward
    assert [attnspec.check(network, strict=strict).verdict for strict in (False, True)] == ["pass", "fail"]


def test_an_internal_error_says_that_it_is_ours(cell, monkeypatch):
    monkeypatch.setattr("attnspec.interactive.check_inventory", lambda *arguments: 1 / 0)
    with pytest.raises(ZeroDivisionError, match="internal error in attnspec"):
        attnspec.check(cell(GOOD).Attention)


def test_what_is_no_part_of_a_transformer_does_not_pass():
    assert attnspec.check(torch.nn.Flatten()).verdict == "incomplete"
    with pytest.raises(TypeError, match="not int"):
        attnspec.check(3)


def test_a_path_is_read_afresh_and_leaves_no_module_behind(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "lesson.py"
    path.write_text(BAD + "open('ran.txt', 'w')\n")
    assert str(attnspec.check("lesson.py")).startswith("lesson.py:15  fault  scale-d-model")
    path.write_text(GOOD)
    assert attnspec.check(path).verdict == "pass"
    assert reported(attnspec.check("lesson.py:Attention", require="norm"), "fault") == ["part-missing"]
    path.write_text("def (")
    assert attnspec.check(path).obstacle == "unparsable"
    assert "there is no file" in attnspec.check("gone.py").reason
    assert list(tmp_path.iterdir()) == [path] and not [name for name in sys.modules if name.startswith("lesson")]


MASKED_MODEL = """
class Model(nn.Module):
    def __init__(self, vocab, d_model, n_heads):
        super().__init__()
        self.words, self.places = nn.Embedding(vocab, d_model), nn.Embedding(64, d_model)
        self.attention, self.norm = Attention(d_model, n_heads), nn.LayerNorm(d_model)

    def forward(self, tokens, mask):
        x = self.words(tokens) + self.places.weight[: tokens.size(1)]
        return self.norm(x + self.attention(x, mask))
"""
BUILDER = "import torch\ndef causal_mask(length):\n    return torch.ones(length, length).bool().{}\n"


@pytest.mark.parametrize(
    ("triangle", "later", "faults"),
    [
        ("tril()", "", []),
        ("tril(1)", "", ["causal-sees-future"]),
        ("triu(1)", "", ["mask-inverted"]),
        ("triu(1)", "mask = ~causal_mask(5)", []),
        ("triu(1)", "class Baseline(nn.TransformerEncoderLayer): pass", []),
    ],
)
def test_the_mask_builders_beside_a_model_are_checked_with_it(cell, triangle, later, faults):
    masked = GOOD.replace("scores.softmax", "scores.masked_fill(mask == 0, -1e9).softmax")
    cell(masked.replace("(self, x)", "(self, x, mask)") + MASKED_MODEL)
    cell(BUILDER.format(triangle))
    report = attnspec.check(cell(later).Model, select="mask.builder")
    assert reported(report, "fault") == faults and "causal_mask" in [each.name for each in report.components]


def test_a_frozen_models_positions_are_still_learned():
    class Frozen(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.places = torch.nn.Embedding(37, 24), torch.nn.Embedding(64, 24)
            self.layer = torch.nn.TransformerEncoderLayer(24, 4, 44, batch_first=True)

        def forward(self, tokens):
            return self.layer(self.words(tokens) + self.places.weight[: tokens.size(1)])

    report = attnspec.check(Frozen().requires_grad_(False))
    assert report.verdict == "pass"
    assert "pe-learned" in {finding.cause for finding in report.findings}
