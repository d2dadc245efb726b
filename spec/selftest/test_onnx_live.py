"""A published ONNX file, and the exporters that are too slow for `make test`. The first two download MiniLM."""

import runpy
import sys

import pytest
import torch

from attnspec.comparison.targets import compare_targets
from commands import ROOT, run
from graphs import check, faults, translator

pytestmark = pytest.mark.live


@pytest.fixture(scope="module")
def minilm():
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def test_minilm_passes_as_published_and_as_onnxruntime_fuses_it(minilm, tmp_path):
    from onnxruntime import InferenceSession
    from onnxruntime.transformers.optimizer import optimize_model

    fused = optimize_model(minilm, "bert", num_heads=12, hidden_size=384, opt_level=0)
    assert fused.get_fused_operator_statistics()["Attention"] == 6
    fused.convert_float_to_float16()
    fused.save_model_to_file(str(tmp_path / "fused.onnx"), use_external_data_format=True)
    for result in map(check, (minilm, tmp_path / "fused.onnx")):
        assert result.verdict == "pass"
        assert {finding.cause for finding in result.findings} >= {"pe-learned", "ffn-other-activation"}

    # The fused embedding turns the mask into lengths. So the two do differ, and onnxruntime agrees.
    [difference] = compare_targets(minilm, str(tmp_path / "fused.onnx")).findings
    assert difference.cause == "other-mask" and "padding on the left" in difference.message
    sessions = [
        InferenceSession(path, providers=["CPUExecutionProvider"]) for path in (minilm, tmp_path / "fused.onnx")
    ]
    for mask, differs in (([1, 1, 1, 0], False), ([0, 1, 1, 1], True)):
        inputs = {"input_ids": [[101, 7592, 2088, 102]], "attention_mask": [mask], "token_type_ids": [[0] * 4]}
        a, b = (session.run(None, inputs)[0][0, 1] for session in sessions)
        assert (abs(a - b).max() > 0.1) == differs


def test_minilm_is_the_same_as_its_original(minilm):
    from huggingface_hub import snapshot_download

    original = snapshot_download(
        "sentence-transformers/all-MiniLM-L6-v2", allow_patterns=["config.json", "model.safetensors"]
    )
    assert compare_targets(original, minilm).verdict == "pass"


def test_a_fault_is_found_on_its_line_after_torchs_own_export(tmp_path):
    source = (ROOT / "spec/selftest/programs/models/tutorial.py").read_text("utf-8")
    (tmp_path / "model.py").write_text(source.replace("dim=-1", "dim=-2"), "utf-8")
    model = runpy.run_path(str(tmp_path / "model.py"))["Transformer"](37, 37, 24, 4, 1, 44).eval()
    torch.onnx.export(model, tuple(translator()[1].values()), tmp_path / "model.onnx", dynamo=True)
    [fault] = faults(check(tmp_path / "model.onnx"))
    assert (fault.cause, fault.source) == ("softmax-axis", "heads = scores.softmax(dim=-2) @ v")


@pytest.mark.parametrize(
    ("old", "new", "causes"), [("", "", []), ("sqrt(d_k)", "sqrt(x.shape[-1])", ["scale-d-model"])]
)
def test_a_whole_flax_model(tmp_path, old, new, causes):
    source = (ROOT / "examples/flax_model.py").read_text("utf-8").replace(old, new)
    (tmp_path / "model.py").write_text(source, "utf-8")
    tracebacks = {"JAX2ONNX_ENABLE_STACKTRACE_METADATA": "1", "JAX2ONNX_STACKTRACE_DETAIL": "full"}
    assert run(tmp_path, sys.executable, "model.py", **tracebacks).returncode == 0
    result = check(tmp_path / "model.onnx")
    assert result.verdict == ("fail" if causes else "pass")
    assert [fault.cause for fault in faults(result)] == causes
    assert all(new in source.splitlines()[fault.line - 1] for fault in faults(result))
