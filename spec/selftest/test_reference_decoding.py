"""What the clauses leave open about attnref's training and decoding: other settings, batches and a real model."""

from itertools import product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import attnref

START, END = 1, 2


def tiny(seed, vocab_size=9, **options):
    torch.manual_seed(seed)
    model = attnref.Transformer(vocab_size, d_model=8, n_heads=2, n_layers=1, d_ff=8, **options)
    for parameter in model.decoder.parameters():
        torch.nn.init.normal_(parameter)
    return model


@settings(max_examples=15)
@given(st.integers(0, 1000), st.sampled_from([0, 0.6, 2]))
def test_a_wide_beam_equals_exhaustive_search(seed, alpha):
    model, source = tiny(seed, vocab_size=4, max_seq_len=3).eval(), torch.tensor([[3, 1, 0]])

    def score(words):
        target = torch.tensor([[START, *words, END][:4]])  # the longest are cut off, without an end token
        log_p = model(source, target[:, :-1]).log_softmax(-1).gather(2, target[:, 1:, None])
        return log_p.sum().item() / attnref.length_penalty(log_p.size(1), alpha)

    best = max((list(words) for n in range(4) for words in product((0, 1, 3), repeat=n)), key=score)
    assert attnref.beam_search(model, source, beam=64, alpha=alpha) == [best]


@pytest.mark.parametrize("search", [attnref.greedy, attnref.beam_search])
@pytest.mark.parametrize("seed", range(3))
def test_a_padded_batch_decodes_as_its_sentences_do_alone(search, seed):
    model, sentences = tiny(seed, dropout=0.5), [[3, 4, 5, 6], [7], [8, 3]]
    model.encoder.eval()
    source = torch.tensor([row + [0] * (4 - len(row)) for row in sentences])
    outputs = search(model, source)
    assert outputs == [search(model, torch.tensor([row]))[0] for row in sentences]
    assert all(len(output) <= len(row) + 50 for output, row in zip(outputs, sentences, strict=True))
    assert model.decoder.training and not model.encoder.training


def test_adam_has_the_papers_settings_and_starts_at_step_1():
    optimizer, schedule = attnref.adam([torch.zeros(1, requires_grad=True)])
    [group] = optimizer.param_groups
    assert (group["betas"], group["eps"]) == ((0.9, 0.98), 1e-9)
    for step in 1, 2, 3:
        assert group["lr"] == pytest.approx(step * 1.7469e-7, rel=1e-4)
        optimizer.step()
        schedule.step()
