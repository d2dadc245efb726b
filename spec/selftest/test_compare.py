"""`attnspec compare` on code: the weights are paired, and each difference is told once, on its line."""

import json
from html import unescape

import pytest

from attnspec.comparison.difference import HELP
from attnspec.comparison.targets import compare_targets
from attnspec.report import Run, render
from commands import ROOT, attnspec
from planted import PROGRAMS, cases

CASES = {str(case): case for case in cases()}
ATTENTION = (PROGRAMS / "attention" / "separate.py").read_text("utf-8")


def written(folder, name, text):
    path = folder / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(text, "utf-8")
    return str(path)


def against_itself(folder, source, edits, only=""):
    """Two files of one name."""
    edited = source
    for old, new in edits.items():
        assert edited.count(old) == 1, old
        edited = edited.replace(old, new)
    return compare_targets(written(folder, "a/model.py", source) + only, written(folder, "b/model.py", edited) + only)


def program(name):
    return str(PROGRAMS / f"{name}.py")


def reasons(result):
    return " ".join(filter(None, [result.reason, *(component.reason for component in result.components)]))


@pytest.mark.parametrize(
    ("plant", "kinds"),
    [
        ("attention/separate:scale-d-model+heads-merge", ["other-factor", "other-order"]),
        ("attention/separate:dropout-in-eval", ["other-dropout"]),
        ("attention/separate:crash_no-transpose", ["raises"]),
        ("attention/fused_config:causal-sees-future", ["other-mask"]),  # in a buffer of the state_dict
        ("attention/function_plain:mask-ignored", ["other-mask"]),
        ("models/module_globals:pe-base", ["other-constant"]),  # in a frozen parameter
        ("models/bert:no-padding-mask", ["other-mask"]),
        ("models/tutorial:cross-attention-mask", ["other-mask"]),  # it raises unless the lengths are equal
        ("experts/grouped:experts-mismatched_first-weight", ["other-order"]),
        ("kinds/series:crash_no-super-init", ["raises"]),
        ("models/gpt:layers-shared", ["weight-shared"]),
        ("models/bert:residual-wrong-input", ["other-input"]),
        ("models/bert:ffn-no-activation", ["other-activation"]),
        ("models/gpt:ffn-activation-last", ["other-activation"]),  # its weights have other numbers in a Sequential
        ("decoders/held:cache-mask-wrong", ["other-mask"]),
    ],
)
def test_each_mistake_is_one_difference_on_its_line(plant, kinds, tmp_path):
    case = CASES[plant]
    result = compare_targets(program(case.program), str(case.write(tmp_path)))
    assert sorted(finding.cause for finding in result.findings) == kinds
    for lines in case.lines.values():
        assert any(finding.line in lines for finding in result.findings)
    for finding in result.findings:
        assert finding.file.startswith(str(tmp_path)) and finding.counterpart.file.endswith(f"{case.program}.py")


@pytest.mark.parametrize("name", ["heads_list", "interleaved", "conv1d", "time_first"])
def test_weights_go_by_role_into_any_layout(name):
    result = compare_targets("attnref", program(f"attention/{name}"))
    assert result.verdict == "pass" and any("by role" in note for note in result.notes)


def test_a_difference_is_found_across_layouts(tmp_path):
    case = CASES["attention/interleaved:scale-missing"]
    (finding,) = compare_targets("attnref", str(case.write(tmp_path))).findings
    assert "scores are 2.449 times" in finding.message and finding.line in case.lines["scale-missing"]
    assert "math.sqrt(d_k)" in finding.counterpart.source


def test_a_missing_bias_does_not_hide_a_norm_before_it():
    finding = compare_targets("attnref", program("models/factory")).findings[0]
    assert "B applies several steps, from `mean`" in finding.message and "x.mean" in finding.source


ROPE = """
import torch
from torch import nn

def turned(x):
    angles = torch.arange(x.size(2))[:, None] * 10000.0 ** -(torch.arange(0, x.size(-1), 2) / x.size(-1))
    a, b = x.chunk(2, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], -1)

class Attention(nn.Module):
    def __init__(self, d_model, n_heads):
        super().__init__()
        self.d_k = d_model // n_heads
        self.q, self.o = nn.Linear(d_model, d_model), nn.Linear(d_model, d_model)
        self.k, self.v = nn.Linear(d_model, d_model // 2), nn.Linear(d_model, d_model // 2)

    def forward(self, x):
        q, k, v = (f(x).unflatten(-1, (-1, self.d_k)).transpose(1, 2) for f in (self.q, self.k, self.v))
        k, v = turned(k).repeat_interleave(2, 1), v.repeat_interleave(2, 1)
        near = torch.ones(x.size(1), x.size(1), dtype=torch.bool).tril().triu(-6)
        heads = nn.functional.scaled_dot_product_attention(turned(q), k, v, near)
        return self.o(heads.transpose(1, 2).flatten(2))
"""
NEIGHBOURS = {"x.chunk(2, -1)": "x[..., 0::2], x[..., 1::2]"}
TILED = {
    "turned(k).repeat_interleave(2, 1), v.repeat_interleave(2, 1)": "turned(k).repeat(1, 2, 1, 1), v.repeat(1, 2, 1, 1)"
}


@pytest.mark.parametrize(
    ("edits", "says", "at"),
    [
        ({"10000.0": "500000.0"}, "The rotary base is 10000 in A and 500000 in B.", "500000.0"),
        ({"triu(-6)": "triu(-7)"}, "is 7 positions in A and 8 positions in B", "triu(-7)"),
        ({"** -(": "** ("}, "frequencies grow from pair to pair only in B", "** ("),
        (NEIGHBOURS, "`q.weight` with its rows in the order 0, 3, 1, 4, 2, 5, 6,", "0::2"),
        (TILED, "`q.weight` with its blocks of 6 rows in the order 0, 2, 1, 3", ".repeat("),
    ],
)
def test_a_choice_is_named_with_the_permutation_that_undoes_it(edits, says, at, tmp_path):
    (finding,) = against_itself(tmp_path, ROPE, edits).findings
    assert says in finding.message and at in finding.source


def test_a_mask_is_not_blamed_for_what_comes_before_it(tmp_path):
    findings = against_itself(tmp_path, ROPE, {"10000.0": "500.0", "triu(-6)": "triu(-2)"}).findings
    assert sorted(finding.cause for finding in findings) == ["other-design", "other-mask"]


def test_with_other_names_the_permutation_is_made(tmp_path):
    renamed = {"self.q, self.o = ": "self.wq, self.wo = ", "self.k, self.v = ": "self.wk, self.wv = "}
    renamed |= {"(self.q, self.k, self.v)": "(self.wq, self.wk, self.wv)", "self.o(": "self.wo("}
    result = against_itself(tmp_path, ROPE, renamed | NEIGHBOURS | TILED)
    assert result.verdict == "pass" and "in the order 0, 3, 1, 4, 2, 5, 12," in " ".join(result.notes)


def test_a_weight_that_was_renamed_is_not_blamed_beside_a_difference(tmp_path):
    edits = {"self.q, self.o = ": "self.q, self.out = ", "self.o(": "self.out(", "10000.0": "500.0"}
    assert [finding.cause for finding in against_itself(tmp_path, ROPE, edits).findings] == ["other-design"]


OPTIONALLY_GROUPED = {
    "d_model, n_heads):": "d_model, n_heads, n_kv_heads=None):",
    "self.k, self.v = nn.Linear(d_model, d_model // 2), nn.Linear(d_model, d_model // 2)": (
        "self.n = n_heads // (n_kv_heads or n_heads); "
        "self.wk, self.wv = nn.Linear(d_model, d_model // self.n), nn.Linear(d_model, d_model // self.n)"
    ),
    "(self.q, self.k, self.v)": "(self.q, self.wk, self.wv)",
    "turned(k).repeat_interleave(2, 1)": "turned(k).repeat_interleave(self.n, 1)",
}


@pytest.mark.parametrize(
    ("values", "verdict"), [("v.repeat_interleave(self.n, 1)", "pass"), ("v.repeat(1, self.n, 1, 1)", "fail")]
)
def test_key_heads_are_shared_in_both_if_they_are_in_one(values, verdict, tmp_path):
    result = against_itself(tmp_path, ROPE, OPTIONALLY_GROUPED | {"v.repeat_interleave(2, 1)": values})
    assert result.verdict == verdict


def test_a_library_class_is_built_with_the_key_heads_of_the_other():
    result = compare_targets("transformers:LlamaForCausalLM", "transformers:MistralForCausalLM")
    (finding,) = result.findings
    assert finding.cause == "other-mask" and "none in A and 4 positions in B" in finding.message


def test_a_last_position_that_is_padding_does_not_count(tmp_path):
    source = (ROOT / "spec" / "selftest" / "compared" / "short_gpt2.py").read_text("utf-8")
    padded = {
        "def forward(self, x):": "def forward(self, x, mask):",
        "is_causal=True": "mask",
        "def forward(self, tokens):": "def forward(self, tokens, attention_mask):",
        "block(x)": "block(x, attention_mask.bool()[:, None, None].expand(-1, 1, x.size(1), -1).tril())",
    }
    original = source
    for old, new in padded.items():
        original = original.replace(old, new)
    port = source.replace("self.last(x)", "self.last(x[:, -1:])")
    result = compare_targets(written(tmp_path, "a.py", original), written(tmp_path, "b.py", port))
    assert result.verdict == "pass" and "only the last position" in " ".join(result.notes)


def test_a_rewrite_is_the_same(tmp_path):
    edits = {
        "torch.matmul(Q, K.transpose(-2, -1)) / math.sqrt(self.d_k)": "(K @ (Q * self.d_k**-0.5).mT).mT",
        "-1e9": "-1e4",
        "torch.softmax(scores, dim=-1)": "(scores - scores.logsumexp(-1, keepdim=True)).exp()",
    }
    assert against_itself(tmp_path, ATTENTION, edits).verdict == "pass"


def test_a_setting_that_was_guessed_is_not_blamed(tmp_path):
    norm = """
import torch

class {}(torch.nn.Module):
    def __init__(self, d_model, eps{}):
        super().__init__()
        self.{}, self.eps = torch.nn.Parameter(torch.ones(d_model)), eps

    def forward(self, x):
        return x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt() * self.{}
""".format
    original = written(tmp_path, "a.py", norm("RMSNorm", "=1e-5", "gain", "gain"))
    port = written(tmp_path, "b.py", norm("MyNorm", "", "weight", "weight"))
    guessed = compare_targets(original, port)
    assert guessed.verdict == "incomplete" and "was a guess" in reasons(guessed)
    assert compare_targets(original, f"{port}:MyNorm(24, 1e-5)").verdict == "pass"
    assert compare_targets(original, f"{port}:MyNorm(24, 1e-6)").verdict == "fail"


def test_neighbours_of_one_name_are_not_shared(tmp_path):
    source = "from settings import POWER\n" + ATTENTION.replace("math.sqrt(self.d_k)", "self.d_k**POWER")
    written(tmp_path, "a/settings.py", "POWER = 0.5")
    written(tmp_path, "b/settings.py", "POWER = 1")
    assert [finding.cause for finding in against_itself(tmp_path, source, {}).findings] == ["other-factor"]


def test_only_the_class_that_is_named_stands_for_b(tmp_path):
    other = ATTENTION.replace("class MultiHeadAttention", "class Port").replace("math.sqrt(self.d_k)", "self.d_k")
    path = written(tmp_path, "model.py", ATTENTION + other)
    (finding,) = compare_targets(f"{path}:MultiHeadAttention", f"{path}:Port").findings
    assert finding.component == "Port"


def test_what_was_not_compared_is_never_the_same(tmp_path):
    original = program("attention/separate")
    with_more = ATTENTION + (PROGRAMS / "models" / "feed_forward.py").read_text("utf-8")
    results = {
        "A has nothing that takes the same inputs": compare_targets(original, written(tmp_path, "more.py", with_more)),
        "B has nothing that takes the same inputs": compare_targets(written(tmp_path, "more.py", with_more), original),
        "B could not be loaded": compare_targets(original, written(tmp_path, "broken.py", "def (")),
        "h is 4 in A and 2 in B": compare_targets(
            f"{original}:MultiHeadAttention(24, 4)", f"{program('attention/conv1d')}:ConvAttention(24, 2)"
        ),
        "no steps to compare": compare_targets(original, str(ROOT / "examples" / "numpy_port.py")),
    }
    for reason, result in results.items():
        assert result.verdict == "incomplete" and reason in reasons(result)


def test_the_command_reports_on_b_and_changes_no_file(tmp_path):
    writes = ATTENTION.replace("super().__init__()", 'super().__init__(); open("log.txt", "w").close()')
    written(tmp_path, "a.py", writes)
    written(tmp_path, "b.py", writes.replace("math.sqrt(self.d_k)", "math.sqrt(self.d_model)"))
    done = attnspec(tmp_path, "compare", "a.py", "b.py", "--format", "json")
    (entry,) = json.loads(done.stdout)["targets"]
    (finding,) = entry["findings"]
    assert (done.returncode, entry["target"], entry["against"], entry["verdict"]) == (1, "b.py", "a.py", "fail")
    assert (finding["file"], finding["line"]) == ("b.py", 29) and finding["witness"]["moved"] > 0.1
    assert (finding["counterpart"]["file"], finding["counterpart"]["line"]) == ("a.py", 29)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.py", "b.py"]

    missing = attnspec(tmp_path, "compare", "a.py", "c.py")
    assert missing.returncode == 2 and "no file or folder named c.py" in missing.stdout


def test_the_page_draws_each_stage_of_each_layer(tmp_path):
    source = (PROGRAMS / "models" / "gpt.py").read_text("utf-8")
    result = against_itself(tmp_path, source, {"nn.GELU()": "nn.ReLU()"})
    assert [(each.layer, each.stage) for each in result.errors if each.differs] == [
        ("blocks.0", "mlp.1 relu"),
        ("blocks.1", "mlp.1 relu"),
    ]
    assert max(each.error for each in result.errors if not each.differs) < 1e-5
    page = unescape(render(Run([result]), "html"))
    assert page.count('<td class="fault"') == 2 and "<th>blocks.1</th>" in page and "In A:" in page


def test_the_manual_lists_every_kind_of_difference():
    manual = (ROOT / "docs" / "porting.md").read_text("utf-8")
    assert [kind for kind in HELP if f"`{kind}`" not in manual] == []
