"""Models of images and frames, and mixtures of experts: correct ones pass, and each mistake is named on its line."""

import tomllib

import pytest

from planted import PROGRAMS, cases, check, miss, reported

REWRITES = tomllib.loads((PROGRAMS / "signals_and_experts.toml").read_text("utf-8"))
ADAPTER = """import attnspec

model = attnspec.load("model.py")


@attnspec.component(lambda s: model.{build}, sizes=attnspec.Sizes(S=52, F=40))
def whole(module, {inputs}):
    return module({inputs})
"""


@pytest.mark.parametrize("case", [*cases("images"), *cases("experts")], ids=str)
def test_the_verdict_is_the_planted_one(case, tmp_path):
    assert not miss(case, check(case.write(tmp_path)))


@pytest.mark.parametrize("rewrite", REWRITES.values(), ids=REWRITES)
def test_a_correct_rewrite_is_not_accused(rewrite, tmp_path):
    source = (PROGRAMS / f"{rewrite['program']}.py").read_text("utf-8")
    for old, new in rewrite["edits"]:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    path = tmp_path / "model.py"
    path.write_text(source, "utf-8")
    result = check(f"{path}:{rewrite['only']}" if "only" in rewrite else path)
    reasons = [component.reason for component in result.components if not component.checked]
    assert [(f.cause, f.source, f.message) for f in result.findings if f.level == "fault"] == []
    if "incomplete" in rewrite:
        assert rewrite["incomplete"] in reasons[0]
    else:
        assert (reasons, result.verdict) == ([], "pass")


@pytest.mark.parametrize(
    ("plant", "build", "inputs"),
    [
        ("images/convolved:pe-shared", "VisionTransformer(s.H, s.P, s.C, s.d_model, s.N, s.h)", "images"),
        ("images/speech:padding-leaks", "Recogniser(s.vocab, s.d_model, s.h)", "source_frames, source_lengths, tokens"),
    ],
)
def test_an_adapter_asks_for_images_or_frames(plant, build, inputs, tmp_path):
    case = next(case for case in cases("images") if str(case) == plant)
    (tmp_path / "model.py").write_text(case.source, "utf-8")
    (tmp_path / "adapter.py").write_text(ADAPTER.format(build=build, inputs=inputs), "utf-8")
    assert reported(check(tmp_path / "adapter.py"), "fault") == case.faults


def test_the_square_that_counts_patches_is_not_taken_for_the_sinusoids_power(tmp_path):
    source = (PROGRAMS / "images" / "unfolded.py").read_text("utf-8").replace("10000 **", "1000 **")
    grid = "torch.cat([waves(cells // side, d // 2), waves(cells % side, d // 2)], dim=1)"
    path = tmp_path / "model.py"
    path.write_text(source.replace(grid, "waves(torch.arange(side**2), d).view(-1, 2, d // 2).mT.flatten(1)"), "utf-8")
    assert [(f.cause, "1000 **" in f.source) for f in check(path).findings if f.level == "fault"] == [("pe-base", True)]
