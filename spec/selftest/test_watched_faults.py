"""The clauses on a real run name planted faults on their lines, and pass correct rewrites."""

import pytest

from attnspec.checker import check_target
from attnspec.report.text import verdict
from attnspec.result import Options
from attnspec.rules import catalogue
from planted_scripts import CORRECT, FAULTS, SCRIPTS, faults_of, is_as_planted, source_of, watched

CLAUSES = {
    id for id, clause in catalogue().items() if clause.kind in ("batch", "labels", "updates", "sentence", "script")
}
# The model's own clauses take longer, and are run only where the case is about them too.
IN_THE_MODEL = {"scale", "scale, in a call that is guessed", "heads not merged", "weak fill", "float mask"}
IN_THE_MODEL |= {"as it is", "additive mask", "a closure over a layer", "softmax written out", "classification"}
IN_THE_MODEL |= {"frozen but for the head"}
BREAKS = {
    ("translation", "wrong shape"): "script.runs",
    ("by_hand", "other polarity"): "batch.finite",
    ("translation", "time-first layers"): "batch.samples",
    ("translation", "no mask"): "batch.future",
    ("translation", "padding of 0"): "batch.padding",
    ("language_model", "view for transpose"): "labels.rows",
    ("translation", "raw scores"): "labels.logarithm",
    ("translation", "no shift"): "labels.shift",
    ("translation", "labels transposed"): "labels.order",
    ("translation", "padding scored"): "labels.padding",
    ("translation", "end ignored"): "labels.end",
    ("translation", "no backward"): "update.gradients",
    ("translation", "never cleared"): "update.cleared",
    ("language_model", "cleared while accumulating"): "update.every-batch",
    ("translation", "core alone"): "update.every-weight",
    ("translation", "eval from epoch 2"): "update.mode",
    ("translation", "never scheduled"): "update.schedule",
    ("translation", "small base"): "update.rate",
    ("translation", "no eval"): "decoding.dropout",
    ("translation", "first position"): "decoding.newest",
    ("translation", "other start"): "decoding.start",
    ("translation", "last token alone"): "decoding.context",
    ("language_model", "cache from 0"): "decoding.cache",
    ("translation", "decoded unmasked"): "decoding.causal",
    ("translation", "no source positions"): "decoding.as-trained",
}


def names(table):
    return [(script, name) for script, cases in table.items() for name in cases]


def selected(name):
    return () if name in IN_THE_MODEL else tuple(CLAUSES)


@pytest.mark.parametrize(("script", "name"), names(FAULTS))
def test_a_fault_is_named_on_its_line_with_a_witness(script, name):
    cause, text, edits = FAULTS[script][name]
    result = watched(source_of(script, edits), selected(name))
    assert is_as_planted(result, cause, text), verdict(result)
    assert faults_of(result)[0].witness.experiment
    if (script, name) in BREAKS:
        assert result.clauses[BREAKS[script, name]] == "broken"


@pytest.mark.parametrize(("script", "name"), names(CORRECT))
def test_a_correct_script_passes(script, name):
    result = watched(source_of(script, CORRECT[script][name]), selected(name))
    assert result.verdict == "pass", verdict(result)
    assert ("attention.scale" in result.clauses) == (name in IN_THE_MODEL)
    assert ("decoding.newest" in result.clauses) == (script != "encoder")


def test_every_clause_has_a_fault_that_breaks_it():
    assert set(BREAKS.values()) == CLAUSES and BREAKS.keys() <= set(names(FAULTS))


def test_the_references_own_loop_is_held_to_every_clause():
    result = check_target(str(SCRIPTS.parents[1] / "attnspec/adapters/reference/loop.py"), Options(strict=True))
    assert result.clauses == dict.fromkeys(CLAUSES, "passed") and result.verdict == "pass", verdict(result)


def test_frozen_sinusoids_are_still_held_to_the_paper():
    edits = {
        "torch.randn(12, WIDTH)": "torch.outer(torch.arange(12.0), torch.arange(WIDTH)).cos()",
        **CORRECT["encoder"]["frozen but for the head"],
    }
    assert watched(source_of("encoder", edits), ("positions",)).clauses["positions.sinusoids"] == "broken"


def test_a_forward_need_not_call_its_module_self():
    source = source_of("encoder", {}).replace("self", "net") + "model = None\n"
    result = watched(source, ("attention.scale",))
    assert result.clauses.get("attention.scale") == "passed", verdict(result)


def test_a_batch_with_no_padding_mask_is_a_hazard():
    result = watched(source_of("translation", {", src == PAD": ""}), ("batch",))
    assert [(each.level, each.cause) for each in result.findings] == [("hazard", "no-padding-mask")]


@pytest.mark.parametrize(
    ("edits", "causes"), [({}, []), ({"logits.transpose": "logits.softmax(-1).transpose"}, ["softmax-before-loss"])]
)
def test_check_calls_a_loss_inside_forward(edits, causes, tmp_path):
    (tmp_path / "model.py").write_text(source_of("language_model", edits), "utf-8")
    result = check_target(f"{tmp_path / 'model.py'}:GPT", Options(select=("labels",)))
    assert [fault.cause for fault in faults_of(result)] == causes and "labels.logarithm" in result.clauses
    assert "loss" not in {each.kind for each in result.not_covered}
