"""The clauses on a real run name planted faults on their lines, and pass correct rewrites."""

from functools import cache

import pytest

from attnspec.checker import check_target
from attnspec.report.text import verdict
from attnspec.result import Options
from attnspec.rules import catalogue
from planted_scripts import CORRECT, FAULTS, SCRIPTS, faults_of, is_as_planted, source_of, watched

CLAUSES = {
    id for id, clause in catalogue().items() if clause.kind in ("batch", "labels", "updates", "sentence", "script")
}
# The model's own clauses take longer, and are run only where they name the fault or could give it another name.
IN_THE_MODEL = {"scale", "scale, in a call that is guessed", "heads not merged", "weak fill", "float mask"}


def names(table):
    return [(script, name) for script, cases in table.items() for name in cases]


@cache
def planted(script, name):
    return watched(source_of(script, FAULTS[script][name][2]), () if name in IN_THE_MODEL else tuple(CLAUSES))


@pytest.mark.parametrize(("script", "name"), names(FAULTS))
def test_a_fault_is_named_on_its_line_with_a_witness(script, name):
    cause, text, _ = FAULTS[script][name]
    result = planted(script, name)
    assert is_as_planted(result, cause, text), verdict(result)
    assert faults_of(result)[0].witness.experiment


@pytest.mark.parametrize(("script", "name"), names(CORRECT))
def test_a_correct_script_passes(script, name):
    result = watched(source_of(script, CORRECT[script][name]))
    assert result.verdict == "pass" and "attention.scale" in result.clauses, verdict(result)


def test_every_clause_is_broken_by_some_fault():
    statuses = (planted(*case).clauses for case in names(FAULTS))
    assert {id for each in statuses for id, status in each.items() if status == "broken"} >= CLAUSES


def test_the_references_own_loop_is_held_to_every_clause():
    result = check_target(str(SCRIPTS.parents[1] / "attnspec/adapters/reference/loop.py"), Options(strict=True))
    assert result.clauses == dict.fromkeys(CLAUSES, "passed") and result.verdict == "pass", verdict(result)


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
