"""Kinds of code that people really write: none is accused falsely, and none passes without being checked."""

import tomllib
from dataclasses import replace

import pytest

from planted import PROGRAMS, Case, cases, check, miss, reported

KINDS = PROGRAMS / "kinds"
FILES = (
    "rewrites",
    "calls",
    "forms",
    "modes",
    "accounts",
    "wholes",
    "guesses",
    "attention",
    "designs",
    "reach",
    "inside",
    "rotations",
)
REWRITES = [tomllib.loads((KINDS / f"{name}.toml").read_text("utf-8")) for name in FILES]
PARTS = {  # what must be checked in each program, however it is rewritten
    "cached": {"CachedAttention"},
    "constructors": {"TypedAttention", "NestedAttention", "KeptAttention", "Aufmerksamkeit", "SelfAttention"},
    "functions": {"scaled_attention", "sized_attention", "projected_attention", "masked_attention"},
    "halves": {"Encoder", "Decoder"},
    "series": {"SeriesTransformer", "Block"},
    "turning": {"Turning"},
    "translator": {"Translator", "EncoderLayer", "DecoderLayer", "Attention", "Positions"},
}


def each(group):
    named = {name: rewrite for file in REWRITES for name, rewrite in file.get(group, {}).items()}
    rewrites = [{"name": name, "program": "translator"} | rewrite for name, rewrite in named.items()]
    return pytest.mark.parametrize("rewrite", rewrites, ids=list(named))


def rewritten(rewrite, folder, strict=False):
    source = (KINDS / f"{rewrite['program']}.py").read_text("utf-8")
    for old, new in rewrite.get("edits", []):
        assert source.count(old) == 1, f"{old!r} occurs {source.count(old)} times"
        source = source.replace(old, new)
    path = Case(rewrite["program"], "", source + rewrite.get("append", ""), {}).write(folder)
    return check(f"{path}:{rewrite['only']}" if "only" in rewrite else path, strict)


def parts_of(rewrite):
    return {rewrite["only"]} if "only" in rewrite else PARTS[rewrite["program"]]


def cause_of(rewrite):
    return rewrite["name"].partition("_")[0]


def unchecked(result):
    return {component.name: component.reason for component in result.components if not component.checked}


def assert_passes(result, parts):
    assert [(f.cause, f.source, f.message) for f in result.findings if f.level == "fault"] == []
    assert unchecked(result) == {}
    assert result.verdict == "pass"
    assert parts <= {component.name for component in result.components}


@pytest.mark.parametrize("case", list(cases("kinds")), ids=str)
def test_the_verdict_is_the_planted_one(case, tmp_path):
    result = check(case.write(tmp_path))
    assert not miss(case, result)
    if not case.lines:
        assert_passes(result, PARTS[case.program.removeprefix("kinds/")])
    if "crash" in case.lines:  # the classes around a crash are not reported as well
        assert unchecked(result) == {}


@each("correct")
def test_a_correct_rewrite_passes(rewrite, tmp_path):
    result = rewritten(rewrite, tmp_path)
    assert_passes(result, parts_of(rewrite))
    assert set(rewrite.get("finds", [])) <= set(reported(result, "hazard"))
    assert rewrite.get("note", "") in " ".join(result.notes)


@each("variant")
def test_a_variant_is_named_and_fails_only_a_strict_check(rewrite, tmp_path):
    result = rewritten(rewrite, tmp_path, strict=True)
    assert_passes(replace(result, strict=False), parts_of(rewrite))
    assert cause_of(rewrite) in {f.cause for f in result.findings if f.level == "variant" and result.fails(f)}
    assert result.verdict == "fail"


@each("incomplete")
def test_what_cannot_be_judged_is_incomplete(rewrite, tmp_path):
    result = rewritten(rewrite, tmp_path)
    assert reported(result, "fault") == []
    assert result.verdict == "incomplete"
    assert rewrite["says"] in unchecked(result)[rewrite["stops"]]


@each("fault")
def test_a_fault_is_named_once(rewrite, tmp_path):
    result = rewritten(rewrite, tmp_path)
    assert reported(result, "fault") == [cause_of(rewrite)]
    if cause_of(rewrite) == "crash":  # what stops at the same line is not left over
        assert unchecked(result) == {}


def test_an_import_is_found_in_another_source_folder_of_the_project(tmp_path):
    layers, start, model = (KINDS / "series.py").read_text("utf-8").partition("class SeriesTransformer")
    (tmp_path / "pyproject.toml").touch()
    for folder in ("library", "experiments"):
        (tmp_path / folder).mkdir()
    (tmp_path / "library" / "layers.py").write_text(layers, "utf-8")
    imports = "import torch\nfrom torch import nn\nfrom layers import Block\n"
    (tmp_path / "experiments" / "model.py").write_text(imports + start + model, "utf-8")
    assert_passes(check(tmp_path / "experiments" / "model.py"), PARTS["series"])
