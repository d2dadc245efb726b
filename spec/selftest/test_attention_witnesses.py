"""A fault of an attention says what an experiment measured, and cites each line that could be mended."""

import pytest

from planted import cases, check, reported
from test_kinds_of_code import rewritten

PLANTS = {str(case): case for case in cases("attention")}
EXPERIMENTS = {
    "separate:scale-d-model": "With the paper's scores",
    "sdpa:qkv-mixed-up_input": "With the right sequences",
    "separate:scale-after-softmax": "With the softmax's own weights",
    "separate:heads-split": "Shuffling a sample",
    "interleaved:projection-nonlinear": "With Q as its map gives it",
    "head_unbatched:softmax-axis": "With a softmax over the keys",
    "function_plain:mask-ignored": "a real query must not see",
}
TAGGER = """\
import torch
from torch import nn


class Tagger(nn.Module):
    def __init__(self, vocab_size, d_model, n_heads, max_len):
        super().__init__()
        self.words, self.places = nn.Embedding(vocab_size, d_model), nn.Embedding(max_len, d_model)
        self.lower = nn.TransformerEncoderLayer(d_model, n_heads, 32, batch_first=True)
        self.upper = nn.TransformerEncoderLayer(d_model, n_heads, 32)

    def forward(self, tokens):
        x = self.lower(self.words(tokens) + self.places(torch.arange(tokens.size(1))))
        return self.upper(x)
"""
BUILDER = """

def padding_mask(tokens):
    return (tokens == 0)[:, None, None, :]
"""
TURN = """

def turn(x):
    angles = torch.arange(x.size(2))[:, None] / torch.arange(1, x.size(3) // 2 + 1)
    a, b = x.chunk(2, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], -1)
"""


def only_fault(result):
    (fault,) = (finding for finding in result.findings if finding.level == "fault")
    return fault


@pytest.mark.parametrize("plant", EXPERIMENTS)
def test_the_message_gives_how_far_the_output_moved(plant, tmp_path):
    fault = only_fault(check(PLANTS[f"attention/{plant}"].write(tmp_path)))
    assert fault.witness.moved > 0.01
    assert EXPERIMENTS[plant] in fault.message
    assert f"{fault.witness.moved:.2g} of " in fault.message


def test_a_key_that_is_wrongly_hidden_is_shown_to_move_nothing(tmp_path):
    edits = [["layer(memory, src_mask)", "layer(memory, src_mask.expand(-1, 1, src.size(1), -1).tril())"]]
    fault = only_fault(rewritten({"program": "translator", "only": "Translator", "edits": edits}, tmp_path))
    assert fault.cause == "encoder-masked"
    assert "should see moves its head by 0 of its size" in fault.witness.experiment


def test_the_targets_mask_is_said_to_show_what_its_witness_moves(tmp_path):
    edits = [
        ["layer(y, memory, src_mask, tgt_mask)", "layer(y, memory, (tgt != self.pad_id)[:, None, None], tgt_mask)"]
    ]
    fault = only_fault(rewritten({"program": "translator", "only": "Translator", "edits": edits}, tmp_path))
    assert fault.cause == "cross-attention-mask"
    assert "that it should hide. Changing a key that a real query must not see" in fault.message


def test_rotating_keys_and_values_is_one_fault_on_the_line_that_asks_for_it(tmp_path):
    edits = [
        ["        scores = q @", "        k, v = turn(k), turn(v)\n        scores = q @"],
        ["self.positions(vectors * self.scale)", "vectors * self.scale"],
    ]
    rewrite = {"program": "translator", "only": "Translator", "edits": edits, "append": TURN}
    fault = only_fault(rewritten(rewrite, tmp_path))
    assert fault.source == "k, v = turn(k), turn(v)"
    assert "turns K and V by position" in fault.message


def test_an_inverted_builder_cites_the_line_that_applies_the_mask(tmp_path):
    case = PLANTS["attention/function_plain:correct"]
    path = case.write(tmp_path)
    path.write_text(case.source + BUILDER, "utf-8")
    applied = next(number for number, line in enumerate(case.source.splitlines(), 1) if "masked_fill" in line)
    fault = only_fault(check(path))
    assert (fault.cause, fault.component) == ("mask-inverted", "padding_mask")
    assert f"function_plain.py:{applied}." in fault.message


def test_the_wrong_batch_axis_cites_the_constructor_and_the_data(tmp_path):
    (tmp_path / "tagger.py").write_text(TAGGER, "utf-8")
    fault = only_fault(check(tmp_path / "tagger.py"))
    assert (fault.cause, fault.line) == ("attention-batch-axis", 14)
    assert "tagger.py:10" in fault.message
    assert "tagger.py:13" in fault.message


def test_a_padding_mask_that_is_applied_in_vain_is_no_missing_one(tmp_path):
    edits = [
        ["scores = scores.masked_fill", "scores.masked_fill"],
        [
            "src_mask = (src != self.pad_id)[:, None, None, :]",
            "real = (src != 0)[:, None, None, :]\n        src_mask = real",
        ],
    ]
    result = rewritten({"program": "translator", "only": "Translator", "edits": edits}, tmp_path)
    assert only_fault(result).cause == "mask-ignored"
    assert "no-padding-mask" not in reported(result, "hazard")
