"""What binding and the plain run establish, where one finding is not all that there is to see."""

import pytest

from attnspec.bind import names
from attnspec.bind.trials import Bench
from planted import reported
from test_kinds_of_code import rewritten

TAKES_MASKS = [
    ["def forward(self, src, tgt):", "def forward(self, src, tgt, src_mask=None, tgt_mask=None):"],
    ["        src_mask = (src != self.pad_id)[:, None, None, :]\n", ""],
    ["        tgt_mask = torch.ones(tgt.size(1), tgt.size(1), dtype=torch.bool, device=tgt.device).tril()\n", ""],
]


def checked(folder, *edits, **more):
    return rewritten({"program": "translator", "edits": edits, **more}, folder)


def test_a_crash_is_witnessed_by_plain_torch_and_says_what_it_hides(tmp_path):
    result = checked(tmp_path, ["weights @ v", "weights @ undefined"], only="Attention")
    (crash,) = (finding for finding in result.findings if finding.level == "fault")
    assert "in plain torch, it raises NameError" in crash.witness.experiment
    assert "out of reach" in crash.message


def test_a_crash_behind_a_view_is_reported_with_it(tmp_path):
    merge = "self.w_o(heads.transpose(1, 2).view(*x.shape)) + undefined"
    result = checked(tmp_path, ["self.w_o(heads.transpose(1, 2).flatten(2))", merge], only="Attention")
    assert reported(result, "fault") == ["crash", "view-after-transpose"]


def test_masks_go_to_the_sequences_that_they_are_named_for(tmp_path):
    swap = ["layer(y, memory, src_mask, tgt_mask)", "layer(y, memory, tgt_mask, src_mask)"]
    assert reported(checked(tmp_path, *TAKES_MASKS, swap), "fault") == ["masks-swapped"]


@pytest.mark.parametrize(("axes", "faults"), [("[:, None, None]", []), ("[:, None]", ["crash"])])
def test_a_mask_has_the_axes_that_the_project_gives_it(axes, faults, tmp_path):
    script = f"""
def padding_mask(tokens):
    return (tokens != 1){axes}


def step(model, src, tgt, tgt_mask):
    src_mask = padding_mask(src)
    return model(src, tgt, src_mask, tgt_mask)
"""
    assert reported(checked(tmp_path, *TAKES_MASKS, append=script), "fault") == faults


def test_an_undefined_name_is_not_blamed_on_the_order_of_arguments(tmp_path):
    swap = ["self.attention = Attention(d_model, n_heads)", "self.attention = Attention(n_heads, d_model)"]
    result = checked(tmp_path, swap, ["q = self.split(self.w_q(x))", "q = undefined"], only="EncoderLayer")
    assert [finding.source for finding in result.findings if finding.cause == "crash"] == ["q = undefined"]


def test_an_optional_memory_that_nothing_reads_is_left_out_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr("attnspec.bind.trials.BUDGET", 8)
    takes_memory = ["def forward(self, x, mask):", "def forward(self, x, memory=None, mask=None):"]
    result = checked(tmp_path, takes_memory, only="EncoderLayer")
    assert result.verdict == "pass"
    assert "memory" not in result.components[0].assumed


@pytest.mark.parametrize(
    ("fill", "warns"), [("-1e9", True), ("-1e4 if scores.dtype == torch.float16 else -1e9", False)]
)
def test_a_fill_that_goes_by_the_type_is_no_hazard(fill, warns, tmp_path):
    result = checked(tmp_path, ["mask == 0, -1e9", f"mask == 0, {fill}"])
    assert ("fill-overflows-half" in reported(result, "hazard")) == warns


def test_no_other_sizes_are_tried_after_a_certain_crash(tmp_path, monkeypatch):
    built, build = set(), Bench.build
    monkeypatch.setattr(Bench, "build", lambda bench, guess: built.add(guess.sizes.d_model) or build(bench, guess))
    result = checked(tmp_path, ["weights @ v", "weights @ undefined"], only="Attention")
    assert reported(result, "fault") == ["crash"]
    assert len(built) == 1


def test_a_number_of_steps_is_no_epsilon():
    assert [names.meaning(name) for name in ("max_timesteps", "layernormeps")] == ["max_len", "epsilon"]
