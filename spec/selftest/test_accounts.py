"""What a report says of the code that was not run, and of runs that were cut short."""

import json

import pytest

from attnspec.report import Run, render
from attnspec.report.text import verdict
from commands import attnspec, results
from planted import PROGRAMS, check, reported
from test_kinds_of_code import rewritten, unchecked

AROUND = """

class Smoothed(nn.Module):
    def forward(self, logits, labels):
        return -(logits.log_softmax(-1) * labels).sum()


def train(model, batches):
    for source, target in batches:
        nn.functional.cross_entropy(model(source, target).mT, target).backward()


def translate(model, source, target):
    for _ in range(20):
        target = torch.cat([target, model(source, target)[:, -1:].argmax(-1)], 1)
    return target
"""
LAYER = """

class Model(nn.Module):
    def __init__(self, vocab_size, d_model, n_heads, max_len):
        super().__init__()
        self.words, self.places = nn.Embedding(vocab_size, d_model), nn.Embedding(max_len, d_model)
        self.attention, self.norm = CachedAttention(d_model, n_heads), nn.LayerNorm(d_model)

    def forward(self, tokens, attention_mask=None, caches=None):
        past = caches[0] if caches else None
        start = 0 if past is None else past[0].size(2)
        x = self.words(tokens) + self.places(torch.arange(start, start + tokens.size(1)))
        y, present = self.attention(x, past)
        if caches is not None:
            caches[:] = [present]
        return self.norm(x + y)
"""


def program(name, folder, edits=(), more=""):
    source = (PROGRAMS / f"{name}.py").read_text("utf-8") + more
    for old, new in edits:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    (folder / "model.py").write_text(source, "utf-8")
    return check(folder / "model.py"), source.split("\n")


def test_losses_and_loops_are_named_on_one_line_and_leave_the_verdict_alone(tmp_path):
    result, lines = program("kinds/translator", tmp_path, more=AROUND)
    assert result.verdict == "pass"
    found = {(each.kind, each.name): lines[each.line - 1].strip() for each in result.not_covered}
    assert found.keys() == {("loss", "Smoothed.forward"), ("training loop", "train"), ("decoding loop", "translate")}
    assert found["training loop", "train"].endswith(".backward()")
    assert found["decoding loop", "translate"] == "for _ in range(20):"
    (said,) = (line for line in verdict(result).split("\n") if line.startswith("not covered:"))
    assert all(f"model.py:{each.line})" in said for each in result.not_covered)
    assert said.endswith(f"attnspec run {tmp_path / 'model.py'}")


def test_the_lines_that_never_ran_are_listed_in_json_and_html(tmp_path):
    never = (
        "        if len(src) > 100:\n            src = src[:100]\n            tgt = tgt[:100]\n        src_mask = (src"
    )
    result, lines = program("kinds/translator", tmp_path, [("        src_mask = (src", never)])
    first = lines.index("            src = src[:100]") + 1
    (listed,) = json.loads(render(Run([result]), "json"))["targets"][0]["not_run"]
    assert (listed["name"], listed["line"], listed["last"]) == ("Translator.forward", first, first + 1)
    assert f"model.py:{first}-{first + 1}" in render(Run([result]), "html")


def test_an_adapter_lists_the_lines_that_its_call_leaves_out(tmp_path):
    _, lines = program("attention/cached", tmp_path)
    (tmp_path / "adapter.py").write_text(
        "import attnspec\nmodel = attnspec.load('model.py')\n"
        "@attnspec.component(lambda s: model.CachedAttention(s.d_model, s.h))\n"
        "def attention(module, x):\n    return module(x)\n"
    )
    result = check(tmp_path / "adapter.py")
    assert result.verdict == "pass"
    assert ["torch.cat([past[0], k]" in lines[each.line - 1] for each in result.not_run] == [True]


@pytest.mark.parametrize("more", ["", LAYER], ids=["returned", "passed in"])
def test_a_cache_is_exercised(more, tmp_path):
    result, _ = program("attention/cached", tmp_path, more=more)
    assert (result.verdict, result.not_run) == ("pass", [])


def test_a_cache_whose_step_differs_from_the_whole_pass_fails(tmp_path):
    result, _ = program("attention/cached", tmp_path, [("torch.arange(start, start + ", "torch.arange(")], LAYER)
    assert reported(result, "fault") == ["cache-position-offset"]


def test_a_cache_that_no_call_fills_is_no_pass(tmp_path):
    result, _ = program("attention/cached", tmp_path, [("past[0]", "past.keys_so_far")])
    assert "the cache `past`" in unchecked(result)["CachedAttention"]


KEPT = [
    ("def __init__(self, n_state, n_head):", "def __init__(self, n_state, n_head, use_cache=False):"),
    ("self.n_head = n_head", "self.n_head, self.use_cache, self.kept = n_head, use_cache, None"),
    ("def forward(self, x, past=None):", "def forward(self, x):"),
    (
        "if past is not None:\n            k, v = torch.cat([past[0], k], dim=2), torch.cat([past[1], v], dim=2)",
        "if self.kept is not None:\n"
        "            k, v = torch.cat([self.kept[0], k], dim=2), torch.cat([self.kept[1], v], dim=2)\n"
        "        if self.use_cache:\n"
        "            self.kept = k, v",
    ),
]


def test_a_cache_that_the_constructor_switches_on_is_exercised(tmp_path):
    result, _ = program("attention/cached", tmp_path, KEPT)
    assert (result.verdict, result.not_run) == ("pass", [])
    result, _ = program("attention/cached", tmp_path, [*KEPT, ("self.kept = k, v", "self.kept = v, k")])
    assert reported(result, "fault") == ["cache-corrupted"]


def test_a_cache_in_an_attribute_that_no_call_fills_is_no_pass(tmp_path):
    result, _ = program("attention/cached", tmp_path, [*KEPT, ("if self.use_cache:", "if x is None:")])
    assert "the cache `self.kept`" in unchecked(result)["CachedAttention"]


def test_a_causal_mask_does_not_hide_that_the_padding_mask_is_dropped(tmp_path):
    edits = [
        ("def forward(self, x, past=None):", "def forward(self, x, past=None, mask=None):"),
        ("attn_mask=visible", "attn_mask=visible if mask is None else visible & mask[:, None, None]"),
    ]
    assert reported(program("attention/cached", tmp_path, edits, LAYER)[0], "fault") == ["padding-leaks"]
    edits += [("self.attention(x, past)", "self.attention(x, past, attention_mask)")]
    assert reported(program("attention/cached", tmp_path, edits, LAYER)[0], "fault") == []


def test_a_bug_of_ours_is_reported_as_ours_and_costs_one_definition(tmp_path, monkeypatch):
    monkeypatch.setattr("attnspec.account.examiner.run_as_another_network", lambda search: {}["no such key"])
    pictures = (
        "class Pictures(nn.Module):\n    def forward(self, x):\n        return F.avg_pool3d(x, 2)[:, :, :, :, 0]\n"
    )
    result, _ = program("attention/cached", tmp_path, more=pictures)
    assert unchecked(result).keys() == {"Pictures"}
    assert unchecked(result)["Pictures"].startswith("Internal error in attnspec")
    assert result.clauses["attention.scale"] == "passed"


def test_a_clause_with_nothing_to_try_is_not_counted_as_passed():
    clauses = check(PROGRAMS / "attention" / "function_einsum.py").clauses
    assert clauses["attention.scale"] == "passed"
    assert not {"dropout.evaluation", "dropout.training", "gradients.registered", "model.view"} & clauses.keys()


@pytest.mark.parametrize(
    ("edits", "word"),
    [
        ([], "pass"),
        ([("/ math.sqrt(self.d_k)", "")], "fail"),
        ([("        heads = ", "        assert 0\n        heads = ")], "incomplete"),
    ],
)
def test_the_last_line_gives_the_verdict_in_words(edits, word, tmp_path):
    result = rewritten({"program": "translator", "only": "Attention", "edits": edits}, tmp_path)
    assert verdict(result).split("\n")[-1].startswith(f"{word}: 1 component, ")


def test_a_missing_package_is_to_be_installed(tmp_path):
    edits = [
        ("import math\n", "import math\nimport no_such_package\n"),
        ("torch.arange(max_len)", "no_such_package.arange(max_len)"),
    ]
    reason = unchecked(rewritten({"program": "translator", "only": "Positions", "edits": edits}, tmp_path))["Positions"]
    assert "needs the package `no_such_package`" in reason and "Install it" in reason
    assert "constructor call" not in reason


def test_a_folder_that_runs_out_of_time_keeps_its_results_and_names_the_files_left(tmp_path):
    source = (PROGRAMS / "kinds" / "translator.py").read_text("utf-8")
    (tmp_path / "first.py").write_text(source.replace("/ math.sqrt(self.d_k)", ""), "utf-8")
    hangs = "from torch import nn\nclass Slow(nn.Module):\n    def forward(self, x):\n        while True: pass\n"
    (tmp_path / "slow.py").write_text(hangs)
    (tmp_path / "unreached.py").write_text(hangs)
    (result,) = results(attnspec(tmp_path, "check", ".", "--timeout", "6", "--format", "json")).values()
    assert result["verdict"] == "fail"
    assert [finding["cause"] for finding in result["findings"] if finding["level"] == "fault"] == ["scale-missing"]
    assert result["reason"].startswith("timed out") and result["reason"].endswith(": slow.py, unreached.py.")


@pytest.mark.parametrize(
    "write", ["io.FileIO(__file__ + '.log', 'w')", "subprocess.run(['mkdir', __file__ + '.logs'], check=True)"]
)
def test_a_refused_write_in_forward_is_no_crash(write, tmp_path):
    source = (
        (PROGRAMS / "attention" / "cached.py")
        .read_text("utf-8")
        .replace("import torch\n", "import io, subprocess, torch\n")
    )
    (tmp_path / "model.py").write_text(source.replace("        new, total", f"        {write}\n        new, total"))
    (result,) = results(attnspec(tmp_path, "check", "model.py", "--format", "json")).values()
    assert (result["verdict"], result["findings"]) == ("incomplete", [])
    assert "A check can change no file of yours" in result["components"][0]["reason"]
