"""`attnspec explain`."""

from attnspec.causes import causes
from attnspec.cli import main
from attnspec.rules import catalogue


def explain(capsys, *name):
    assert main(["explain", *name]) == 0
    return capsys.readouterr().out


def test_a_clause_comes_with_its_source_its_test_and_wrong_and_right_code(capsys):
    out = explain(capsys, "attention.scale")
    assert out.startswith("attention.scale  [§3.2.1 Eq. 1]\n  The scores are QKᵀ/√d_k")
    assert "    def test_" in out and "@clause" not in out and '"""' not in out
    assert explain(capsys, "scale-d-model") in out


def test_a_cause_comes_with_wrong_and_right_code(capsys):
    assert explain(capsys, "heads-split").splitlines()[2:6] == [
        "  wrong:",
        "    q = q.view(B, h, L, d_k)",
        "  right:",
        "    q = q.view(B, L, h, d_k).transpose(1, 2)",
    ]


def test_a_variant_is_not_called_wrong(capsys):
    assert "wrong" not in explain(capsys, "pre-norm")


def test_the_list_holds_every_name_and_a_topic_its_own(capsys):
    listed = [line.split()[0] for line in explain(capsys).splitlines() if line.startswith(" ")]
    assert sorted(listed) == sorted([*catalogue(), *causes()])
    of_masks = [line.split()[0] for line in explain(capsys, "mask").splitlines()]
    assert of_masks == [name for name in listed if name.startswith("mask.")]


def test_an_unknown_name_gets_the_nearest(capsys):
    assert main(["explain", "scale_d_model"]) == 2
    assert "did you mean scale-d-model" in capsys.readouterr().err


def test_recognisers_name_only_clauses_and_causes_that_exist():
    recognisers = [recogniser for cause in causes().values() for recogniser in cause.recognisers]
    assert {clause for recogniser in recognisers for clause in recogniser.clauses} <= set(catalogue())
    assert {name for recogniser in recognisers for name in recogniser.before} <= set(causes())
    assert {name for cause in causes().values() for name in cause.explains} <= set(causes())


def test_a_cause_is_recognised_in_the_module_that_declares_it():
    for cause in causes().values():
        if cause.name not in ("crash", "unexplained"):
            assert {recogniser.recognise.__code__.co_filename for recogniser in cause.recognisers} <= {
                cause.written_at[0]
            }
