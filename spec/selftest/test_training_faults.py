"""The training and decoding clauses name planted faults, and pass correct rewrites."""

from functools import cache

import pytest

from attnspec.causes import causes
from attnspec.rules import catalogue
from edits import checked_program

SHIFT, CRITERION = "tgt[:, :-1], tgt[:, 1:]", "criterion(logits.transpose(1, 2), tgt_out)"
UNREDUCED = {"label_smoothing=0.1": "label_smoothing=0.1, reduction='none'"}
EQ_3 = "size**-0.5 * min(step**-0.5, step * warmup**-1.5)"
RANK = "total / ((5 + len(seq)) / 6) ** 0.6"
ALL_ENDED = "all(seq[-1] == EOS for seq, _ in beams)"
BOUND = "finished and max(finished)[0] >= scores.max() / penalty(limit)"
PENALTY = "(5 + n) ** alpha / 6**alpha"
FOLLOW = "[(k[rows], v[rows]) for k, v in past]"

# For each program under offered/: the causes that should be reported, and the edits that plant them.
CASES = {
    "loss_builtin": [
        ("", {}),
        ("", {"logits.transpose": "logits.log_softmax(-1).transpose"}),
        ("", {"label_smoothing=0.1": "label_smoothing=0.1, reduction='sum'"}),
        ("", {**UNREDUCED, CRITERION: f"({CRITERION}.sum(1) / (tgt_out != PAD).sum(1)).mean().item()"}),
        ("", {SHIFT: "nn.functional.pad(tgt[:, :-1], (1, 0)), tgt"}),
        ("", {", label_smoothing=0.1": "", "=batch_loss": "=batch_loss, smoothing=0"}),
        ("softmax-before-loss", {"logits.transpose": "logits.softmax(-1).transpose"}),
        ("target-shift", {SHIFT: "tgt, tgt"}),
        ("target-shift", {SHIFT: "tgt[:, 1:], tgt[:, 1:]"}),
        ("target-shift", {SHIFT: "nn.functional.pad(tgt[:, :-2], (1, 0)), tgt[:, 1:]"}),
        ("padding-in-loss", {"ignore_index=PAD, ": ""}),
        ("padding-in-loss", {**UNREDUCED, CRITERION: f"{CRITERION}.mean()"}),
        ("padding-in-loss", {**UNREDUCED, CRITERION: f"{CRITERION}.sum() / tgt.numel()"}),
        ("smoothing-mass", {"=0.1": "=0.9"}),
        ("smoothing-amount", {", label_smoothing=0.1": ""}),
        ("padding-in-loss target-shift", {SHIFT: "tgt, tgt", "ignore_index=PAD, ": ""}),
        ("unexplained", {CRITERION: f"{CRITERION} ** 2"}),
        ("unexplained", {CRITERION: f"-{CRITERION}"}),
        ("unexplained", {SHIFT: "tgt[:, 1:-1], tgt[:, 2:]"}),
        ("unexplained", {CRITERION: f"{CRITERION} * float('nan')"}),
    ],
    "loss_by_hand": [
        ("", {}),
        ("", {"(size - 2)": "(size - 1)", "    dist[..., BLANK] = 0\n": ""}),
        ("", {"/ keep.sum()": "/ len(y)"}),
        ("softmax-before-loss", {"scores.log_softmax(-1)": "scores.softmax(-1).log_softmax(-1)"}),
        ("softmax-before-loss", {"scores.log_softmax(-1)": "scores.softmax(-1)"}),
        ("target-shift", {"y[:, 1:]": "y[:, :-1]"}),
        ("target-shift", {"BLANK)[:, :-1]": "BLANK)[:, :-2]", "y[:, 1:]": "y[:, 2:]"}),
        ("padding-in-loss", {"keep.sum()": "keep.numel()"}),
        ("padding-in-loss", {"keep = gold": "keep = y[:, :-1]"}),
        ("padding-in-loss", {"(each * keep)": "each"}),
        ("smoothing-mass", {"(size - 2)": "(size - 1)"}),
        ("smoothing-mass", {"(size - 2)": "size"}),
        ("smoothing-mass", {"(size - 2)": "size", "    dist[..., BLANK] = 0\n": ""}),
        ("smoothing-mass", {"    dist[..., BLANK] = 0\n": ""}),
        ("smoothing-mass softmax-before-loss", {"(size - 2)": "(size - 1)", "scores.log_": "scores."}),
    ],
    "schedule_function": [
        ("", {}),
        ("", {"    return": "    step += 1\n    return"}),
        ("", {"    return": "    step = max(step, 1)\n    return"}),
        ("schedule-wrong", {"min(": "max("}),
        ("schedule-wrong", {"-1.5": "-0.5"}),
        ("schedule-wrong", {"step * warmup": "(step * warmup)"}),
        ("schedule-wrong", {"size**-0.5": "size**0.5"}),
        ("schedule-wrong", {"size**": "512**"}),
        ("schedule-wrong", {"return ": "return 1e-3 * "}),
        ("unexplained", {EQ_3: "1e-4"}),
    ],
    "schedule_object": [
        ("", {}),
        ("", {"ramp, 0": "ramp, -1", "self.count /": "max(self.count, 1) /"}),
        ("schedule-wrong", {"ramp, 0": "ramp, -1"}),
        ("schedule-wrong", {"ramp, 0": "ramp, 1"}),
        ("schedule-wrong", {"+= 1": "+= 2"}),
        ("schedule-wrong", {"width * ramp": "ramp"}),
        ("unexplained", {"1 / math.sqrt(done)": "1 / done"}),
    ],
    "search_lists": [
        ("", {}),
        ("", {"len(seq)": "len(seq[1:-1])", "k=4": "k=6"}),
        ("", {RANK: "total", "pad_id=1": "alpha=0, pad_id=1"}),
        ("length-penalty", {RANK: "total"}),
        ("length-penalty", {"total / ((": "total * (("}),
        ("length-penalty", {"((5 + len(seq)) / 6)": "(5 + len(seq) / 6)"}),
        ("length-penalty-other", {RANK: "total / len(seq)"}),
        ("length-penalty-other", {"** 0.6": "** 0.7"}),
        ("beam-stops-early", {ALL_ENDED: "beams[0][0][-1] == EOS"}),
        ("beam-stops-early", {ALL_ENDED: "ended := [b for b in beams if b[0][-1] == EOS]", "max(beams": "max(ended"}),
        ("length-cap-other", {"range(src.size(1) + 50)": "range(20)"}),
        ("length-cap-other", {"range(src.size(1) + 50)": "range(10**9)"}),
        ("search-runs-to-cap", {"if ys[-1] == EOS": "if False"}),
        (
            "length-cap-other unexplained",
            {"model(torch.tensor([ys]))": "model(torch.tensor([ys[:3]]))", "if ys[-1] == EOS": "if len(ys) > 3"},
        ),
        ("unexplained", {"total + float(p)": "float(p)"}),
        ("unexplained", {"k=4": "k=1"}),
    ],
    "search_tensors": [
        ("", {}),
        ("", {"width=5": "width=4", "penalty(t)": "penalty(t - 1)"}),
        ("", {"alpha=0.6": "alpha=1.0", "=translate": "=translate, alpha=1.0"}),
        ("length-penalty", {PENALTY: "1"}),
        ("length-penalty", {"/ penalty(t)": "* penalty(t)"}),
        (
            "length-penalty",
            {"float(scores[i]) / penalty(t)": "float(scores[i])", ".view(-1)": ".div(penalty(t)).view(-1)"},
        ),
        ("length-penalty-other", {PENALTY: "n**alpha"}),
        ("beam-stops-early", {BOUND: "finished"}),
        ("beam-stops-early", {"penalty(limit)": "penalty(t)"}),
        ("beam-stops-when-full", {BOUND: "len(finished) >= width"}),
        ("cache-not-reordered", {"state = state[parent]": "pass"}),
        ("search-runs-to-cap", {BOUND: "False"}),
        ("unexplained", {"seqs[parent]": "seqs"}),
    ],
    "cache_tuples": [
        ("", {}),
        ("", {"attn_mask=allowed": "is_causal=not past", ", chunks=True": ""}),
        ("cache-position-offset", {"seen + torch.arange": "torch.arange"}),
        ("cache-causal-top-left", {"attn_mask=allowed": "is_causal=True"}),
        ("cache-causal-top-left", {"attn_mask=allowed": "is_causal=q.size(1) > 1"}),
        ("cache-causal-top-left cache-position-offset", {"past[0][0].size(1) if past else 0": "0"}),
        ("cache-not-reordered", {FOLLOW: "past"}),
        ("cache-not-reordered", {"v[rows]": "v"}),
        ("unexplained", {"attn_mask=allowed": "is_causal=not past"}),
        ("unexplained", {"[past[i][1], v]": "[past[i][0], v]"}),
        ("unexplained", {"v[rows]": "v[rows.flip(0)]"}),
    ],
    "cache_buffers": [
        ("", {}),
        ("cache-position-offset", {"WAVES[t]": "WAVES[0]"}),
        ("cache-position-offset", {"WAVES[t]": "WAVES[max(t - 1, 0)]"}),
        ("cache-causal-top-left", {"scores[:, t + 1 :]": "scores[:, token.size(1) :]"}),
        ("cache-not-reordered", {"memo[name] = memo[name]": "memo[name]"}),
        ("unexplained", {"x @ W_V, t + 1": "x @ W_V, t"}),
        ("unexplained", {"WAVES[t]": "WAVES[t + 1]"}),
    ],
}
NUMBERED = [(program, number) for program, cases in CASES.items() for number in range(len(cases))]


@cache
def result_of(program, number):
    return checked_program(program, CASES[program][number][1])


@pytest.mark.parametrize(("program", "number"), NUMBERED)
def test_just_the_planted_causes_are_reported(program, number):
    planted, result = CASES[program][number][0].split(), result_of(program, number)
    assert sorted(finding.cause for finding in result.findings) == planted, result.findings
    assert result.verdict == ("fail" if any(causes()[cause].level == "fault" for cause in planted) else "pass")
    assert all(finding.file.endswith(f"{program}.py") and finding.line for finding in result.findings)


def test_every_clause_fails_for_some_fault():
    broken = {id for case in NUMBERED for id, status in result_of(*case).clauses.items() if status == "broken"}
    assert broken == {
        id for id, clause in catalogue().items() if clause.kind in ("schedule", "loss", "cache", "search")
    }


@pytest.mark.parametrize(
    ("program", "edits", "words"),
    [
        ("loss_by_hand", {"scores.log_softmax(-1)": "scores"}, "ends in log_softmax"),
        ("loss_builtin", UNREDUCED, "one number"),
        ("loss_builtin", {"    logits =": "    model(src, tgt_in)\n    logits ="}, "2 times"),
        ("loss_builtin", {"    logits =": "    assert src is None\n    logits ="}, "loss_builtin.py:12"),
        ("schedule_function", {"step, size, warmup": "step"}, "schedule(step, d_model, warmup)"),
        ("search_lists", {", start_id=BOS": ", start_id=2"}, "start_id=2"),
        ("search_tensors", {"max(finished)[1] if finished else seqs[:1]": "seqs"}, "one output"),
        ("cache_tuples", {".eval()": ""}, "eval()"),
        ("cache_tuples", {".eval()": ".eval().bfloat16()"}, "use float32"),
        ("cache_tuples", {"x + F.": "x + 1e-6 * F."}, "larger random weights"),
    ],
)
def test_what_cannot_be_judged_is_incomplete(program, edits, words):
    result = checked_program(program, edits)
    assert result.verdict == "incomplete", result.findings
    assert any(words in component.reason for component in result.components if not component.checked)
