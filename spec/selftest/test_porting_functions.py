"""Plain functions: the NumPy example passes, and each mistake planted in it is named once, from outputs alone."""

import subprocess
import sys
from itertools import combinations

import numpy as np
import pytest

import attnspec
from attnspec.causes import causes, deviations
from attnspec.causes.engine import causes_of
from attnspec.causes.fitting import Comparison, best_theories, predicted
from attnspec.causes.functions import FORMULAS_IN
from attnspec.checker import check_subject, check_target
from attnspec.paper import oracle
from attnspec.paper.tolerance import PORTABLE
from attnspec.porting.cases import LATER, cases_of
from attnspec.result import Options
from attnspec.rules import catalogue
from ports import EXAMPLES, check_edited, named

SCALE = " / np.sqrt(q.shape[-1])"
HIDE = "np.where(mask, scores, -np.inf)"
SPLIT = "x.reshape(len(x), x.shape[1], h, -1).swapaxes(1, 2)"
TRIANGLE = "np.tril(np.ones((length, length), bool))"
FFN = "np.maximum(0, x @ w_1 + b_1) @ w_2 + b_2"
GELU = "(lambda y: y / 2 * (1 + np.tanh(0.7978845608 * (y + 0.044715 * y**3))))(x @ w_1 + b_1) @ w_2 + b_2"
ATTEND = "layer_norm(x + multi_head(x, x, x, mask, w.attention, h), *w.norms[0])"
FEED = "layer_norm(y + feed_forward(y, *w.feed_forward), *w.norms[1])"
PRE_NORM = [
    (ATTEND, "x + multi_head(*[layer_norm(x, *w.norms[0])] * 3, mask, w.attention, h)"),
    (FEED, "y + feed_forward(layer_norm(y, *w.norms[1]), *w.feed_forward)"),
]
ON_BRANCH = [
    (ATTEND, "x + layer_norm(multi_head(x, x, x, mask, w.attention, h), *w.norms[0])"),
    (FEED, "y + layer_norm(feed_forward(y, *w.feed_forward), *w.norms[1])"),
]
SLICED = [(f"split({n} @ w.w_{n} + w.b_{n})", f"split({n}) @ w.w_{n}[:4, :4] + w.b_{n}[:4]") for n in "qkv"]

# By clause, then by component: the cause, and the edits that plant it.
PLANTED = {
    ("answers", "multi_head"): [("crash", ("len(x), x.shape[1], h, -1", "len(x), q.shape[1], h, q.shape[2] // h"))],
    ("attention", "attention"): [
        ("scale-missing", (SCALE, "")),
        ("scale-d-model", (SCALE, " / np.sqrt(q.shape[1] * q.shape[-1])")),
        ("scale-wrong", (SCALE, " / q.shape[-1]")),
        ("scale-wrong", (SCALE, " / np.sqrt(v.shape[-1])")),
        ("scale-wrong", (SCALE, " / np.sqrt(k.shape[2])")),
        ("scale-wrong", (SCALE, SCALE + " / 1.01")),
        ("scale-after-softmax", (SCALE, ""), ("weights @ v", "weights @ v" + SCALE)),
        ("softmax-axis", ("max(-1,", "max(-2,"), ("sum(-1,", "sum(-2,")),
        ("softmax-axis", ("max(-1,", "max(1,"), ("sum(-1,", "sum(1,"), ("-np.inf", "-1e9")),
        ("dk-dv-confused", ("weights @ v", "weights @ v[..., : q.shape[-1]]")),
        ("key-dropped", (HIDE, HIDE + "[..., :-1]"), ("weights @ v", "weights @ v[:, :, :-1]")),
        ("mask-inverted", (HIDE, "np.where(mask, -1e9, scores)")),
        ("unexplained", ("weights @ v", "weights @ v + 0.01")),
        ("unexplained", ("weights @ v", "weights @ v * np.nan")),
    ],
    ("mask", "attention"): [
        ("mask-ignored", (HIDE, "scores")),
        ("mask-fill-near-zero", ("-np.inf", "-1e-9")),
        ("mask-multiplied", (HIDE, "scores * mask")),
        ("mask-after-softmax", (HIDE, "scores"), ("weights @ v", "weights * mask @ v")),
        ("mask-wrong-sample", ("where(mask,", "where(mask[:1] if mask.ndim == 4 else mask,")),
    ],
    ("multi-head", "multi_head"): [
        ("qkv-mixed-up", ("v @ w.w_v + w.b_v", "v @ w.w_k + w.b_k")),
        ("qkv-mixed-up", ("v @ w.w_v", "k @ w.w_v")),
        ("heads-split", (SPLIT, "x.reshape(len(x), h, x.shape[1], -1)")),
        ("heads-merge", ("heads.swapaxes(1, 2)", "heads")),
        ("heads-share-projection", *SLICED),
        ("output-projection-missing", ("joined @ w.w_o + w.b_o", "joined")),
        ("projection-nonlinear", (SPLIT, f"np.maximum(0, {SPLIT})")),
    ],
    ("causal", "causal_mask"): [
        ("causal-missing", (TRIANGLE, "np.ones((length, length), bool)")),
        ("causal-sees-future", ("bool))", "bool), 1)")),
        ("causal-hides-self", ("bool))", "bool), -1)")),
        ("causal-flipped", ("tril", "triu")),
        ("mask-inverted", (TRIANGLE, "~" + TRIANGLE)),
    ],
    ("feed-forward", "feed_forward"): [
        ("ffn-no-activation", ("np.maximum(0, x", "(x")),
        ("ffn-activation-last", (FFN, "np.maximum(0, (x @ w_1 + b_1) @ w_2 + b_2)")),
        ("ffn-other-activation", (FFN, GELU)),
        ("ffn-no-bias", (" + b_1", ""), (" + b_2", "")),
        ("unexplained", (" + b_2", "")),
    ],
    ("norm", "layer_norm"): [
        ("norm-axis", ("mean(-1", "mean(1"), ("var(-1", "var(1")),
        ("norm-unbiased-std", ("np.sqrt(x.var(-1, keepdims=True) + 1e-5)", "(x.std(-1, ddof=1)[..., None] + 1e-6)")),
        ("rms-norm", ("(x - x.mean(-1, keepdims=True))", "x"), ("x.var(", "(x * x).mean("), (" + bias", "")),
    ],
    ("embedding", "embedding"): [
        ("embedding-unscaled", (" * np.sqrt(table.shape[1])", "")),
        ("embedding-scale-wrong", ("np.sqrt(table.shape[1])", "np.sqrt(len(table))")),
    ],
    ("positions", "positions"): [
        ("pe-exponent", ("(np.arange(0,", "(2 * np.arange(0,")),
        ("pe-base", ("10000", "1000")),
        ("pe-base", ("10000", "10e4")),
        ("pe-batch-axis", ("_, length,", "length, _,"), ("table[:, :", "table[:, None, :")),
        ("pe-not-added", ("x + table[:, :d_model]", "x")),
        ("pe-concatenated", ("np.stack", "np.concatenate")),
    ],
    ("encoder-layer", "encoder_layer"): [
        ("residual-missing", ("(y + feed_forward", "(feed_forward")),
        ("residual-wrong-input", ("(y + feed_forward", "(x + feed_forward")),
        ("norm-missing", (FEED, "y + feed_forward(y, *w.feed_forward)")),
        ("norm-shared", (FEED, FEED.replace("[1]", "[0]"))),
        ("norm-on-branch", *ON_BRANCH),
        ("pre-norm", *PRE_NORM),
    ],
    ("decoder-layer", "decoder_layer"): [
        ("causal-missing", ("causal_mask(x.shape[1])", "True")),
        ("cross-attention-wiring", ("y, memory, memory,", "y, y, y,")),
        ("cross-attention-mask", ("memory, memory_mask, w.c", "memory, causal_mask(x.shape[1]), w.c")),
        ("padding-leaks", ("memory, memory_mask, w.c", "memory, True, w.c")),
        ("attention-shared", ("w.cross_attention", "w.attention")),
    ],
    ("large-scores", "attention"): [("softmax-unstable", (" - scores.max(-1, keepdims=True)", ""))],
    ("no-variance", "layer_norm"): [("norm-no-epsilon", (" + 1e-5", ""))],
    ("odd-width", "positions"): [("pe-odd-width", ("table[:, :d_model]", "table"))],
}

TURNED_Q, TURNED_K = "rotary(q, positions[-q.shape[2] :], base)", "rotary(k, positions, base)"
GATED = "silu(x @ w_gate) * (x @ w_up)"
TILED = {name: (f"{name}.repeat(repeats, axis=1)", f"np.tile({name}, (1, repeats, 1, 1))") for name in "kv"}
MIXED = [(f"{n}.repeat(repeats, axis=1)", f"{n}.repeat(repeats, axis=2).reshape(2, 6, -1, 4)") for n in "kv"]
# The same, for the example with the parts of later models.
LATER_PLANTED = {
    ("rotary", "rotary"): [
        ("rope-pairs", ("np.concatenate([angles, angles], axis=-1)", "angles.repeat(2, axis=-1)")),
        ("rope-sign", ("-second", "second")),
        ("rope-frequencies-equal", ("(-np.arange(0, d_k, 2) / d_k)", "-(np.arange(0, d_k, 2) // d_k)")),
        ("rope-frequencies-grow", ("(-np.arange", "(np.arange")),
        ("rope-other-base", ("float(base)", "5e5")),
        ("unexplained", ("x * np.cos(angles)", "x")),
    ],
    ("rotary-attention", "rotary_attention"): [
        ("rope-one-sided", (TURNED_K, "k")),
        ("rope-on-values", (f"{TURNED_K}, v", f"{TURNED_K}, rotary(v, positions, base)")),
        ("rope-axis", (TURNED_Q, "q"), (TURNED_K, "k")),
        ("cache-position-offset", ("-q.shape[2] :", ": q.shape[2]")),
        ("scale-wrong", (TURNED_Q, f"{TURNED_Q} / q.shape[-1] ** 0.5")),
    ],
    ("grouped-attention", "grouped_attention"): [("groups-differ", TILED["v"]), ("groups-mix-positions", *MIXED)],
    ("rms-norm", "rms_norm"): [
        ("rms-wrong", ("x / np.sqrt((x", "x * np.sqrt((x")),
        ("rms-wrong", ("x).mean(", "x).sum(")),
        ("norm-axis", ("x).mean(-1", "x).mean(1")),
    ],
    ("gated-feed-forward", "gated_feed_forward"): [
        ("gate-added", (GATED, "silu(x @ w_gate) + x @ w_up")),
        ("gate-one-branch", ("(x @ w_up)", "(x @ w_gate)")),
        ("gate-activation-misplaced", (GATED, "silu((x @ w_gate) * (x @ w_up))")),
        ("gate-swapped", (GATED, "(x @ w_gate) * silu(x @ w_up)")),
        ("gate-other-activation", ("x / (1 + np.exp(-x))", "np.maximum(0, x)")),
    ],
    ("no-variance", "rms_norm"): [("norm-no-epsilon", (" + 1e-5", ""))],
}
BY_EXAMPLE = {"numpy_port.py": PLANTED, "numpy_modern.py": LATER_PLANTED}


def check(folder, *edits, **options):
    return check_edited("numpy_port.py", folder, *edits, **options)


def check_functions(options=None, **functions):
    options = options or Options()
    return check_subject("port", attnspec.functions(**functions).subject(options), options)


def test_the_examples_pass_every_function_clause_and_each_has_a_planted_fault():
    results = [check_target(str(EXAMPLES / example), Options(strict=True)) for example in BY_EXAMPLE]
    clauses = {clause.id for clause in catalogue().values() if clause.kind == "function"}
    assert [result.verdict for result in results] == ["pass", "pass"]
    assert {clause for result in results for clause in result.clauses} == clauses
    assert clauses == {f"function.{clause}" for clause, _ in PLANTED | LATER_PLANTED}


@pytest.mark.parametrize(
    ("example", "clause", "component", "cause", "edits"),
    [
        pytest.param(example, *key, cause, edits, id=cause)
        for example, plants in BY_EXAMPLE.items()
        for key, planted in plants.items()
        for cause, *edits in planted
    ],
)
def test_a_planted_mistake_is_named_once(tmp_path, example, clause, component, cause, edits):
    result = check_edited(example, tmp_path, *edits)
    assert [(f.cause, f.component, f.clause) for f in result.findings] == [(cause, component, f"function.{clause}")]
    assert result.verdict == ("fail" if causes()[cause].level == "fault" else "pass")


@pytest.mark.parametrize(
    "edits",
    [
        [(SCALE, ""), ("scores = q @", "scores = q * q.shape[-1] ** -0.5 @")],
        [("-np.inf", "-1e4")],
        [(f" + w.b_{name}", "") for name in "qkvo"],
        [(f" + w.b_{name}", "") for name in "qkv"],
        [("1e-5", "1e-3")],
        [("1e-5", "1e-12")],
        [("return x + table", "x *= np.sqrt(d_model)\n    return x + table")],
        [("    scores = q @", "    assert v.shape[-1] == q.shape[-1]\n    scores = q @")],
        [("weights @ v", "weights.astype('float32') @ v.astype('float32')")],
    ],
)
def test_a_choice_that_the_paper_leaves_open_passes(tmp_path, edits):
    assert check(tmp_path, *edits, strict=True).verdict == "pass"


@pytest.mark.parametrize(
    "edits",
    [
        [("[-second, first]", "[second, -first]")],
        [*TILED.values()],
        [("1e-5", "1e-3")],
        [("    positions = np", "    assert q.shape == k.shape\n    positions = np")],
    ],
)
def test_a_choice_that_later_models_leave_open_passes(tmp_path, edits):
    assert check_edited("numpy_modern.py", tmp_path, *edits, strict=True).verdict == "pass"


def test_a_clause_lists_every_cause_that_it_names():
    for (clause, _), planted in (PLANTED | LATER_PLANTED).items():
        listed = {cause.name for cause in causes_of(f"function.{clause}")}
        assert {cause for cause, *_ in planted} - {"unexplained"} <= listed
    assert "heads-split" not in {cause.name for cause in causes_of("function.attention")}


def test_two_mistakes_in_one_function_are_both_named(tmp_path):
    assert named(check(tmp_path, (SCALE, ""), (HIDE, "scores"))) == ["mask-ignored", "scale-missing"]


def test_a_fault_is_named_under_two_variants(tmp_path):
    result = check(tmp_path, *PRE_NORM, (FFN, GELU), ("* 3, mask,", "* 3, True,"))
    assert named(result) == ["ffn-other-activation", "mask-ignored", "pre-norm"]


def test_a_measured_factor_is_stated(tmp_path):
    assert "by 1.41·√d_k" in check(tmp_path, (SCALE, SCALE + " / 2**0.5")).findings[0].message
    assert "base 1000," in check(tmp_path, ("10000", "1000")).findings[0].message


def test_rivals_that_the_outputs_cannot_tell_apart_are_not_chosen_between(tmp_path):
    (finding,) = check(tmp_path, ("-np.inf", "-1e-9"), ("weights @ v", "(weights @ v).astype('float32')")).findings
    assert finding.cause == "unexplained"
    assert "mask-multiplied" in finding.message
    assert "mask-fill-near-zero" in finding.message


def test_a_crash_cites_the_line_that_raised(tmp_path):
    (finding,) = check(tmp_path, PLANTED["answers", "multi_head"][0][1]).findings
    assert finding.source.startswith("return x.reshape(")


def declines(q, k, v, mask):
    if q.shape != k.shape:
        raise ValueError("self-attention only")
    return oracle.attention(q, k, v, mask)


def declines_on_one_line(q, k, v, mask):
    if q.shape != k.shape: raise ValueError("self-attention only")  # noqa: E701  # fmt: skip
    return oracle.attention(q, k, v, mask)


@pytest.mark.parametrize(
    ("attention", "reason"),
    [
        (lambda q, k, v: v, "attention(q, k, v, mask)"),
        (lambda q, k, v, mask: (v, mask), "returns tuple"),
        (lambda q, k, v, mask: None, "returns NoneType"),
        (lambda q, k, v, mask: q.size(-1), "TypeError"),
        (lambda *inputs: oracle.attention(*inputs).swapaxes(1, 2), "returns the shape (2, 5, 3, 4)"),
        (lambda *inputs: sys.exit(0), "SystemExit"),
        (declines, "self-attention only"),
        (declines_on_one_line, "self-attention only"),
    ],
)
def test_in_doubt_a_function_is_not_checked(attention, reason):
    result = check_functions(attention=attention)
    assert (result.verdict, result.findings) == ("incomplete", [])
    assert reason in result.components[-1].reason


@pytest.mark.parametrize("given", [{}, {"attn": declines}, {"attention": 1}, {"attention": declines, "supports": {}}])
def test_a_malformed_offer_is_refused(given):
    with pytest.raises(TypeError):
        attnspec.functions(**given)


def test_the_type_reaches_every_function_and_numpy_stays_on_the_cpu():
    seen = set()

    def norm(x, gain, bias):
        seen.add(x.dtype.name)
        return oracle.layer_norm(x, gain, bias, 1e-3)

    assert check_functions(Options(dtype="float16"), layer_norm=norm).verdict == "pass"
    assert seen == {"float16"}
    assert check_functions(Options(device="cuda"), layer_norm=norm).verdict == "incomplete"


@pytest.mark.parametrize(
    "name", ["attention", "multi_head", "feed_forward", "layer_norm", "positions", "causal_mask", *LATER]
)
def test_the_cases_tell_every_cause_from_every_other(name):
    possible, cases = deviations.deviations(*FORMULAS_IN[name]), [case for case in cases_of(name) if case.clause]
    for deviation in possible:
        if name != "attention" and "√d_v" in deviation.says:  # there d_v is d_k
            continue
        outputs = {case: predicted(case.predict, deviations.applied([deviation])) for case in cases}
        comparisons = [Comparison(case.id, case.predict, out) for case, out in outputs.items() if out is not None]
        theories = best_theories(comparisons, possible, (), PORTABLE)
        assert [[found.cause for found in theory] for theory in theories] == [[deviation.cause]], deviation


def test_every_deviation_has_a_catalogued_cause_and_says_something_of_its_own():
    everything = {deviation for formulas in FORMULAS_IN.values() for deviation in deviations.deviations(*formulas)}
    assert {deviation.cause for deviation in everything} - {None} <= causes().keys()
    assert not [one for one, other in combinations(everything, 2) if one.says == other.says]


def test_a_function_may_overwrite_its_inputs():
    def positions(x):
        x += oracle.sinusoids(*x.shape[1:])
        return x

    before = cases_of("positions")[0].inputs["x"].copy()
    assert check_functions(positions=positions).verdict == "pass"
    assert np.array_equal(cases_of("positions")[0].inputs["x"], before)


def test_checking_numpy_functions_does_not_import_torch():
    script = (
        "import runpy, sys; sys.modules['torch'] = None\n"
        "from attnspec.checker import check_subject\n"
        "from attnspec.result import Options\n"
        "subject = runpy.run_path(sys.argv[1])['port'].subject(Options())\n"
        "print(check_subject('port', subject, Options()).verdict)"
    )
    run = subprocess.run([sys.executable, "-c", script, EXAMPLES / "numpy_port.py"], capture_output=True, text=True)
    assert run.stdout == "pass\n", run.stderr
