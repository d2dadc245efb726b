"""`attnspec.compare` on instances, with the weights that they hold. The live tests download distilgpt2."""

from copy import deepcopy
from pathlib import Path

import pytest
import torch
from torch import nn

import attnspec
from compared.gpt2_weights import port_of
from compared.short_gpt2 import ShortGPT2

SOURCE = Path(__file__).parent / "compared" / "short_gpt2.py"


@pytest.fixture(scope="module")
def original():
    """Its table of words is large enough to be lent, and not copied."""
    torch.manual_seed(0)
    model = ShortGPT2(5000, 24, 4, 2, 64)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.1)
    return model


def transposed(model):
    weight = model.blocks[1].k.weight
    weight.data = weight.data.T.contiguous()


def from_another_layer(model):
    model.blocks[1].up.weight.data = model.blocks[0].up.weight.data.clone()


def never_loaded(model):
    nn.init.ones_(model.blocks[0].second.weight)


def one_row_changed(model):
    model.positions.weight.data[60] += 1


def other_epsilon(model):
    model.blocks[1].second.eps = 1e-6


@pytest.mark.parametrize(
    ("mistake", "kind", "says", "at"),
    [
        (transposed, "weight-transposed", "B's `blocks.1.k.weight`", "self.k"),
        (from_another_layer, "weight-misplaced", "`blocks.1.up.weight` holds A's `blocks.0.up.weight`", "self.up("),
        (never_loaded, "weight-differs", "`blocks.0.second.weight`. It is 1 throughout", "self.second("),
        (one_row_changed, "weight-differs", "The first is row 60", "self.positions("),
        (other_epsilon, "other-epsilon", "1e-05 in A and 1e-06 in B", "eps="),
    ],
)
def test_a_mistake_in_loading_is_named(original, mistake, kind, says, at):
    port = deepcopy(original)
    mistake(port)
    (finding,) = attnspec.compare(original, port).findings
    assert finding.cause == kind and says in finding.message and at in finding.source


def test_rounding_is_no_difference_and_hides_none(original):
    port = deepcopy(original).bfloat16()
    assert attnspec.compare(original, port).verdict == "pass"
    transposed(port)
    assert [finding.cause for finding in attnspec.compare(original, port).findings] == ["weight-transposed"]


def test_weights_that_were_rounded_and_widened_again_are_the_same(original):
    result = attnspec.compare(original, deepcopy(original).bfloat16().float())
    assert result.verdict == "pass" and "bfloat16" in " ".join(result.notes)


def test_two_weights_that_have_changed_places_are_told_once_for_all_layers(original):
    port = deepcopy(original)
    for block in port.blocks:
        block.q, block.k = block.k, block.q
    findings = attnspec.compare(original, port).findings
    assert [finding.cause for finding in findings] == ["weight-misplaced"] * 2
    assert "`blocks.0.q.weight` holds A's `blocks.0.k.weight`" in findings[0].message
    assert "`blocks.1.q.weight`" in findings[0].message


def test_nan_is_never_the_same(original):
    late, everywhere = deepcopy(original), deepcopy(original)
    late.register_forward_hook(lambda _, __, logits: logits * torch.nan if logits.size(1) > 20 else logits)
    everywhere.last.weight.data[0] = torch.nan
    assert attnspec.compare(original, late).verdict == "fail"
    assert attnspec.compare(everywhere, original).verdict == "incomplete"


def test_code_is_built_at_the_sizes_of_an_instance_and_given_its_weights():
    model = ShortGPT2(50, 30, 3, 3, 48)
    assert attnspec.compare(SOURCE, model).verdict == "pass"
    model.blocks[2].n_heads = 5
    assert attnspec.compare(SOURCE, model).verdict == "fail"


def test_the_instances_are_left_as_they_were(original):
    port = deepcopy(original).train()
    port.words.max_norm = 0.5  # a call would shorten the rows that it reads
    before, seed = deepcopy(port.state_dict()), torch.get_rng_state()
    result = attnspec.compare(original, port)
    assert result.verdict == "incomplete" and "changes its own weights" in repr(result)
    assert all(weight.equal(before[name]) for name, weight in port.state_dict().items())
    assert port.training and all(weight.requires_grad for weight in port.parameters())
    assert torch.get_rng_state().equal(seed)


@pytest.fixture(scope="module")
def distilgpt2():
    from transformers import GPT2LMHeadModel

    return GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")


@pytest.mark.live
def test_a_short_gpt2_is_the_same_as_distilgpt2(distilgpt2):
    assert attnspec.compare(distilgpt2, port_of(distilgpt2, ShortGPT2)).verdict == "pass"


@pytest.mark.live
@pytest.mark.parametrize(
    ("mistake", "kind", "at"), [(transposed, "weight-transposed", "self.k"), (other_epsilon, "other-epsilon", "eps=")]
)
def test_a_mistake_in_a_port_of_distilgpt2_is_placed(distilgpt2, mistake, kind, at):
    port = port_of(distilgpt2, ShortGPT2)
    mistake(port)
    (finding,) = attnspec.compare(distilgpt2, port).findings
    assert finding.cause == kind and at in finding.source and "transformers" in finding.counterpart.file


@pytest.mark.live
def test_the_other_gelu_in_a_port_of_distilgpt2_is_placed(distilgpt2, tmp_path):
    path = tmp_path / "exact_gpt2.py"
    path.write_text(SOURCE.read_text("utf-8").replace(', approximate="tanh"', ""), "utf-8")
    (finding,) = attnspec.compare(distilgpt2, port_of(distilgpt2, attnspec.load(path).ShortGPT2)).findings
    assert "tanh approximation in A and the exact GELU in B" in finding.message
    assert finding.source == "hidden = F.gelu(hidden)"
