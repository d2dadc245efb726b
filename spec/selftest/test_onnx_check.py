"""An ONNX graph is held to the same clauses as its source, and nothing that an exporter does is held against it."""

import copy

import pytest
import torch
from torch import nn

onnx = pytest.importorskip("onnx")

from attnspec.checker import check_target  # noqa: E402
from attnspec.comparison.targets import compare_targets  # noqa: E402
from attnspec.exported.model import OnnxModel  # noqa: E402
from attnspec.exported.offers import adapter_text  # noqa: E402
from attnspec.loader import LoadError  # noqa: E402
from attnspec.report.text import verdict  # noqa: E402
from attnspec.result import Options  # noqa: E402
from commands import attnspec, results  # noqa: E402
from graphs import IDS, check, definitions, exported, faults, translator  # noqa: E402

WRONG_SCALE = ("math.sqrt(self.d_k)", "math.sqrt(self.d_k * self.n_heads)")
NO_SCALE = (" / math.sqrt(self.d_k)", "")
X = torch.randn(3, 5, 24, generator=torch.Generator().manual_seed(0))


class Decoder(nn.Module):
    """As decoders are exported for serving: with a mask, positions and a cache among the inputs."""

    def __init__(self, causal=True, keeps=1):
        super().__init__()
        self.causal, self.keeps = causal, keeps
        self.words, self.places = nn.Embedding(37, 24), nn.Embedding(16, 24)
        self.qkv, self.out, self.norm = nn.Linear(24, 72), nn.Linear(24, 24), nn.LayerNorm(24)

    def forward(self, ids, mask, positions, past_k, past_v):
        x = self.words(ids) + self.places(positions)
        q, k, v = (part.reshape(x.size(0), -1, 4, 6).transpose(1, 2) for part in self.qkv(x).split(24, -1))
        k, v = torch.cat([past_k, k], 2), torch.cat([past_v, v], 2)
        sees = (mask == self.keeps)[:, None, None]
        if self.causal:
            sees = sees & (torch.arange(k.size(2)) <= torch.arange(past_k.size(2), k.size(2))[:, None])
        weights = (q @ k.transpose(2, 3) / 6**0.5).masked_fill(~sees, -1e9).softmax(-1)
        return self.norm(x + self.out((weights @ v).transpose(1, 2).flatten(2))), k, v


def served(path, **options):
    inputs = {"input_ids": IDS, "attention_mask": torch.ones(3, 7).long(), "position_ids": IDS}
    free = {name: {0: "batch", 1: "length"} for name in inputs} | {"attention_mask": {0: "batch", 1: "total"}}
    for name in ("past_key_values.0.key", "past_key_values.0.value"):
        inputs[name], free[name] = torch.zeros(3, 4, 2, 6), {0: "batch", 2: "past"}
    return exported(Decoder(**options), inputs, path, dynamic_axes=free)


def attention(*edits):
    torch.manual_seed(0)
    return definitions("models/tutorial", *edits)["MultiHeadAttention"](24, 4)


def lone(model, path):
    return exported(model, {"q": X, "k": X.clone(), "v": X.clone()}, path)


@pytest.fixture(scope="module")
def right(tmp_path_factory):
    return exported(*translator(), tmp_path_factory.mktemp("graphs") / "right.onnx")


@pytest.fixture(scope="module")
def wrong(tmp_path_factory):
    return exported(*translator(WRONG_SCALE), tmp_path_factory.mktemp("graphs") / "wrong.onnx")


def test_the_papers_model_passes_and_is_told_what_does_not_apply(right):
    result = check(right)
    assert (result.verdict, result.findings) == ("pass", [])
    assert {"mask.causal", "positions.sinusoids", "stack.cross-attention", "model.padding"} <= result.clauses.keys()
    assert not [id_ for id_ in result.clauses if id_.startswith(("dropout", "gradients", "stack.own", "model.any"))]
    assert any("dropout, gradients" in note and "do not apply" in note for note in result.notes)


def test_the_command_reports_a_fault_of_three_attentions_once_at_its_node(wrong):
    done = attnspec(wrong.parent, "check", wrong.name, "--format", "json")
    [fault] = results(done)[wrong.name]["findings"]
    assert done.returncode == 1
    assert (fault["cause"], fault["file"], fault["line"]) == ("scale-d-model", wrong.name, None)
    assert fault["node"] == "/encoder.0/attn/Div" and fault["node"] in fault["message"]


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (("tril()", "tril(1)"), "causal-sees-future"),
        (("math.log(10000.0)", "math.log(1000.0)"), "pe-base"),
        (("-(math.log", "(math.log"), "pe-exponent"),
        (("self.ln2(h + self.drop(self.ffn(h)))", "self.ln2(self.ffn(h))"), "residual-missing"),
    ],
)
def test_a_fault_is_named_in_a_constant_too(tmp_path, edit, cause):
    assert [fault.cause for fault in faults(check(exported(*translator(edit), tmp_path / "m.onnx")))] == [cause]


TRACEBACKS = {
    "pkg.torch.onnx.stack_trace": 'File "net.py", line 80, in forward\n    x = self.attn(x)\n'
    '  File "net.py", line 20, in forward\n    scores = qk / d\n'
    '  File "/lib/site-packages/torch/_tensor.py", line 1, in div\n    return a / b\n',
    "pkg.jax2onnx.jax_traceback": "/lib/site-packages/jax/core.py:7 (bind)\nnet.py:20 (Attention)\nnet.py:80 (Layer)",
}


@pytest.mark.parametrize(("key", "source"), list(zip(TRACEBACKS, ["scores = qk / d", None], strict=True)))
def test_the_source_line_is_the_one_that_the_exporter_kept(tmp_path, key, source):
    model = onnx.load(path := lone(attention(WRONG_SCALE), tmp_path / "m.onnx"))
    next(node for node in model.graph.node if node.name == "/Div").metadata_props.add(key=key, value=TRACEBACKS[key])
    onnx.save(model, path)
    [fault] = faults(check(path))
    assert (fault.node, fault.file, fault.line, fault.source) == ("/Div", "net.py", 20, source)


def test_a_scale_that_is_folded_into_the_weights_is_no_fault(tmp_path):
    model = attention(NO_SCALE)
    assert [fault.cause for fault in faults(check(lone(model, tmp_path / "missing.onnx")))] == ["scale-missing"]
    for weight in model.w_q.parameters():
        weight.data /= 6**0.5
    result = check(lone(model, tmp_path / "folded.onnx"))
    assert result.verdict == "pass" and "may be folded" in result.findings[0].message


def test_untrained_copies_that_the_exporter_merges_are_no_fault(tmp_path):
    stack = nn.TransformerEncoder(nn.TransformerEncoderLayer(24, 4, 44, batch_first=True), 2)
    assert check(exported(stack, {"x": X}, tmp_path / "layers.onnx")).verdict == "pass"
    model = attention()
    model.w_k, model.w_v = copy.deepcopy(model.w_q), copy.deepcopy(model.w_q)
    result = check(lone(model, tmp_path / "maps.onnx"))
    assert result.verdict == "incomplete" and "untrained copies" in result.components[0].reason


def test_weights_that_start_at_zero_are_no_fault(tmp_path):
    model = attention()
    nn.init.zeros_(model.w_o.weight)
    assert check(lone(model, tmp_path / "m.onnx")).verdict == "pass"
    result = check(exported(*translator(("pe.unsqueeze(0)", "0 * pe.unsqueeze(0)")), tmp_path / "positions.onnx"))
    assert [finding.cause for finding in result.findings] == ["pe-learned"]


def test_a_number_that_is_listed_as_a_parameter_is_learned(tmp_path):
    model = attention(("math.sqrt(self.d_k)", "self.temperature"))
    model.temperature = nn.Parameter(torch.tensor(0.7))
    graph = onnx.load(path := lone(model, tmp_path / "m.onnx"))
    assert [fault.cause for fault in faults(check(path))] == ["scale-wrong"]
    graph.graph.metadata_props.add(key="signature", value="p_temperature: PARAMETER target='temperature'")
    onnx.save(graph, path)
    assert check(path).verdict == "pass"


@pytest.mark.parametrize(
    ("options", "causes"), [({}, []), ({"causal": False}, ["causal-missing"]), ({"keeps": 0}, ["mask-inverted"])]
)
def test_a_decoder_with_a_cache_is_run_from_an_empty_one(tmp_path, options, causes):
    result = check(served(tmp_path / "m.onnx", **options))
    assert [fault.cause for fault in faults(result)] == causes
    assert result.verdict == ("fail" if causes else "pass")


@pytest.mark.parametrize(("position", "expected"), [("[-1]", "pass"), ("[0]", "incomplete")])
def test_the_logits_of_a_causal_models_first_position_do_not_pass(tmp_path, position, expected):
    program = definitions("models/gpt", ("x[:, [-1]]), None", f"x[:, {position}])"))
    model = program["GPT"](program["GPTConfig"](16, 37, 1, 4, 24))
    assert check(exported(model, {"ids": IDS}, tmp_path / "m.onnx")).verdict == expected


@pytest.mark.parametrize("shape", [(1, 8), (4, 6), (2, 24)])
def test_a_graph_is_run_at_its_fixed_sizes(tmp_path, shape):
    model, _ = translator()
    ids = torch.full(shape, 2)
    result = check(exported(model, {"a": ids, "b": ids.clone()}, tmp_path / "m.onnx"))
    assert result.verdict == "pass" and f"B={shape[0]}, L={shape[1]}" in result.components[0].assumed


def test_a_batch_as_large_as_the_length_is_refused(tmp_path):
    with pytest.raises(LoadError, match="a batch and a length of 3"):
        check(exported(nn.Sequential(nn.TransformerEncoderLayer(24, 4, 44)), {"x": X[:, :3]}, tmp_path / "m.onnx"))


def test_a_feature_map_is_not_taken_for_an_image_with_its_channels_last(tmp_path):
    attend = definitions("images/feature_map", ("GroupNorm(4, ", "BatchNorm2d("))["SpatialAttention"]
    assert check(exported(attend(8), {"x": torch.ones(3, 8, 10, 10)}, tmp_path / "plain.onnx")).verdict == "pass"
    with pytest.raises(LoadError, match="knows no call"):
        check(exported(nn.Sequential(nn.ReLU(), attend(24)), {"x": torch.ones(3, 24, 6, 5)}, tmp_path / "either.onnx"))


@pytest.mark.parametrize(
    ("edits", "causes"), [([], []), ([("mixed.transpose(1, 2).reshape", "mixed.reshape")], ["heads-merge"])]
)
def test_a_group_norm_is_one_step_and_shows_where_the_channels_are(tmp_path, edits, causes):
    attend, x = definitions("images/feature_map", *edits)["SpatialAttention"](24), X.view(3, 24, 5, 1) * torch.arange(7)
    result = check(path := exported(attend, {"x": x}, tmp_path / "m.onnx"))
    assert [fault.cause for fault in faults(result)] == causes
    assert result.verdict == ("fail" if causes else "pass")
    torch.testing.assert_close(OnnxModel(onnx.load(path), path)(x)[0], attend(x))


def test_another_instance_norm_between_reshapes_is_not_taken_for_a_group_norm(tmp_path):
    norm = nn.Sequential(nn.Flatten(2), nn.InstanceNorm1d(8, affine=True), nn.Unflatten(2, (10, 10)))
    nn.init.normal_(norm[1].weight)
    with pytest.raises(LoadError, match="InstanceNormalization"):
        check(exported(norm, {"x": torch.ones(3, 8, 10, 10)}, tmp_path / "m.onnx"))


@pytest.mark.parametrize("activation", [nn.GELU(), nn.GELU("tanh"), nn.SiLU()], ids=str)
def test_an_activation_that_is_written_out_is_no_gate(tmp_path, activation):
    block = definitions("images/convolved")["Block"](24, 4)
    block.mlp[1] = activation
    path = exported(block, {"x": X}, tmp_path / "between.onnx")
    assert check(path).verdict == "pass"
    torch.testing.assert_close(OnnxModel(onnx.load(path), path)(X)[0], block(X))
    block.mlp.append(activation)
    assert [f.cause for f in faults(check(exported(block, {"x": X}, tmp_path / "m.onnx")))] == ["ffn-activation-last"]
    model = attention()
    model.w_o = nn.Sequential(model.w_o, activation)
    assert [fault.cause for fault in faults(check(lone(model, tmp_path / "lone.onnx")))] == ["projection-nonlinear"]


@pytest.mark.parametrize(
    ("edit", "causes"),
    [
        (("layer(y, memory, src_mask, tgt_mask)", "layer(y, memory, tgt_mask, src_mask)"), ["masks-swapped"]),
        (("(x, memory, memory, src_mask)", "(memory, memory, x, src_mask)"), ["cross-attention-wiring"]),
        (("self.w_v(v)", "self.w_v(self.query)"), ["qkv-mixed-up"]),
    ],
)
def test_swapped_arguments_are_known_by_their_values(tmp_path, edit, causes):
    """The last edit is no swap, though it gives a cross-attention a wrong sequence too."""
    model, _ = translator(edit, ("mask=None):\n", "mask=None):\n        self.query = q\n"))
    result = check(exported(model, {"src": IDS, "tgt": IDS.clone()}, tmp_path / "m.onnx"))
    assert sorted(fault.cause for fault in faults(result)) == causes


@pytest.mark.parametrize(
    ("edits", "causes"), [([], []), ([(", memory_key_padding_mask=padding", "")], ["padding-leaks"])]
)
def test_frames_are_padded_by_their_lengths(tmp_path, edits, causes):
    model = definitions("images/speech", *edits)["Recogniser"](37, 24, 4)
    inputs = {"mels": torch.ones(3, 52, 40), "mel_lengths": torch.tensor([52, 34, 46]), "text": IDS}
    result = check(exported(model, inputs, tmp_path / "m.onnx"))
    assert [fault.cause for fault in faults(result)] == causes
    assert result.verdict == ("fail" if causes else "pass")


@pytest.mark.parametrize(
    ("edits", "causes"),
    [([], []), ([("scores.masked_fill(attn_mask == 0, -math.inf)", "scores * attn_mask")], ["mask-multiplied"])],
)
def test_a_mask_in_which_true_hides_does_not_cover_another(tmp_path, edits, causes):
    attend = nn.Module()
    attend.forward = definitions("kinds/functions", *edits)["masked_attention"]
    inputs = {name: torch.ones(3, 5 if name == "q" else 7, 4, 6) for name in "qkv"}
    inputs |= {"attn_mask": torch.ones(3, 1, 5, 7).bool(), "key_padding_mask": torch.zeros(3, 7).bool()}
    result = check(exported(attend, inputs, tmp_path / "m.onnx"))
    assert [fault.cause for fault in faults(result)] == causes
    assert result.verdict == ("fail" if causes else "pass")


@pytest.mark.parametrize("lengths", [(5, 7), (5, 5), (4, 4)])
@pytest.mark.parametrize(("power", "causes"), [(-0.5, []), (0, ["scale-missing"])])
def test_heads_may_come_after_the_positions(tmp_path, lengths, power, causes):
    class Attend(nn.Module):
        def forward(self, q, k, v):
            weights = (torch.einsum("bqhd,bkhd->bhqk", q, k) * 6**power).softmax(-1)
            return torch.einsum("bhqk,bkhd->bqhd", weights, v)

    inputs = {name: torch.ones(3, lengths[name != "q"], 4, 6) for name in "qkv"}
    result = check(exported(Attend(), inputs, tmp_path / "m.onnx"))
    assert [fault.cause for fault in faults(result)] == causes
    assert result.verdict == ("fail" if causes else "pass")


@pytest.mark.parametrize("for_each_sample", [False, True])
def test_a_class_token_that_is_stored_for_each_sample_is_one_weight(tmp_path, for_each_sample):
    model = definitions("images/convolved")["VisionTransformer"](20, 4, 3, 24, 1, 4)
    model.cls = nn.Parameter(torch.randn(3 if for_each_sample else 1, 1, 24).expand(3, 1, 24).clone())
    result = check(exported(model, {"x": torch.ones(3, 3, 20, 20)}, tmp_path / "m.onnx"))
    assert [fault.cause for fault in faults(result)] == ["pe-per-sample"] * for_each_sample
    assert result.verdict == ("fail" if for_each_sample else "pass")


def test_experts_are_not_passed_over(tmp_path):
    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention, self.router, self.experts = attention(), nn.Linear(24, 4), nn.Linear(24, 4 * 24)

        def forward(self, x):
            x = x + self.attention(x, x, x)
            scores, chosen = self.router(x).topk(2)
            outputs = self.experts(x).unflatten(-1, (4, 24)).gather(2, chosen[..., None].expand(-1, -1, -1, 24))
            return x + (outputs * scores.softmax(-1)[..., None]).sum(2)

    result = check(exported(Routed(), {"x": X}, tmp_path / "m.onnx"))
    assert result.verdict == "incomplete" and "chooses experts at node `/TopK`" in result.components[0].reason


def test_a_rotation_is_judged_and_its_precision_is_not(tmp_path):
    model = definitions("decoders/set_up")["Transformer"](37, 24, 4, 1)
    model.setup_caches(3, 16)
    for layer in model.layers:
        layer.attention.slots = None
    result = check(exported(model, {"tokens": IDS, "input_pos": torch.arange(5)}, tmp_path / "m.onnx"))
    assert result.clauses["rotary.distance"] == "passed" and "rotary.precision" not in result.clauses


def test_a_graph_shows_its_parts_and_not_who_wrote_them(right):
    results = (check_target(str(right), Options(require=("model",), by_hand=by_hand)) for by_hand in (False, True))
    assert [(r.verdict, r.required["model"]) for r in results] == [("pass", "present"), ("incomplete", "not checked")]


def test_the_adapter_that_bind_prints_gives_the_same_verdict(wrong, tmp_path):
    (tmp_path / "adapter.py").write_text(adapter_text(wrong), "utf-8")
    assert faults(check(tmp_path / "adapter.py")) == faults(check(wrong)) != []


def test_two_graphs_are_compared(right, wrong):
    assert compare_targets(str(right), str(right)).verdict == "pass"
    result = compare_targets(str(right), str(wrong))
    assert result.findings[0].node == result.findings[0].counterpart.node == "/encoder.0/attn/Div"
    assert "wrong.onnx, node /encoder.0/attn/Div  fault" in verdict(result)


def test_a_graph_is_compared_with_its_module_on_either_side(right, wrong):
    model = translator()[0].eval()
    assert [compare_targets(*pair).verdict for pair in ((model, str(right)), (str(right), model))] == ["pass", "pass"]
    assert compare_targets(model, str(wrong)).findings[0].node == "/encoder.0/attn/Div"
