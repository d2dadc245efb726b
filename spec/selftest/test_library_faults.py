"""Each clause on a library's interface, and the one on learning, fails for some fault."""

from importlib import import_module
from inspect import getfile
from types import SimpleNamespace

import pytest
import torch

import attnref
import attnspec
from attnspec.checker import ADAPTERS
from attnspec.result import Options
from attnspec.rules import catalogue
from attnspec.verify.judge import judge
from edits import checked, edited

MODEL = getfile(attnref.Transformer)
FAULTS = {
    "interface.script": {"nn.Linear(n_heads * self.d_v, d_model)": "nn.Linear(n_heads * self.d_v, d_model, False)"},
    "interface.default-widths": {"d_v or d_model // n_heads": "d_v or d_k or d_model // n_heads"},
    "interface.free-widths": {".flatten(2)": ".reshape(len(heads), heads.size(2), self.d_model)"},
    "interface.weights-before-dropout": {"kept @ v, weights": "kept @ v, kept"},
    "interface.fused": {" and l_q == l_k": ""},
    "interface.causal": {"else mask & earlier": "else mask"},
    "interface.mask-shapes": {
        "attention(q, k, v, mask, self": "attention(q, k, v, mask if mask is None else mask[:1], self"
    },
    "interface.ambiguous-mask": {"        l_q, l_k =": "        mask = mask[None]\n        l_q, l_k ="},
    "interface.errors": {"{end} positions": "too many positions"},
    "interface.messages": {"give d_k and d_v": "state d_k and d_v"},
    "interface.small-model": {"F.linear(x, self.embedding.weight)": "x"},
    "contiguity.inputs": {"self.w_q(query))": "self.w_q(query.view(-1, self.d_model).view_as(query)))"},
    "parameters.table-3": {"self.w_1 = nn.Linear(d_model, d_ff)": "self.w_1 = nn.Linear(d_model, d_ff, False)"},
}


def status(id, offer, **fixtures):
    clause = catalogue()[id]
    test = getattr(import_module(clause.module), clause.test)
    fixtures = {name: value for name, value in fixtures.items() if name in clause.parameters}
    return judge(clause, test, offer.subject(Options()).of(clause.kind), **fixtures).status


@pytest.fixture(scope="module")
def messages():
    from attnspec.clauses.test_interface import mistakes, refusal

    [library] = attnspec.library(attnref).subject(Options()).of("library")
    return {mistake: refusal(attempt) for mistake, attempt, _ in mistakes(library)}


@pytest.mark.parametrize("id", [id for id, clause in catalogue().items() if clause.kind == "library"])
def test_each_library_clause_fails_for_a_fault(id, messages):
    right, wrong = (attnspec.library(edited(MODEL, edits), same_messages=True) for edits in ({}, FAULTS[id]))
    assert [status(id, offer, snapshot=messages, vocab_size=37000) for offer in (right, wrong)] == ["passed", "broken"]


def test_a_library_may_have_attention_alone_and_its_own_words():
    module = edited(MODEL, {"is not a multiple of": "cannot be shared out among"})
    result = checked(attnspec.library(SimpleNamespace(MultiHeadAttention=module.MultiHeadAttention)))
    assert result.verdict == "pass"
    assert "interface.small-model" not in result.clauses


def test_a_model_that_is_never_updated_does_not_learn():
    edits = {"        optimizer.zero_grad()": "        return"}
    offer = edited(ADAPTERS / "reference" / "training.py", edits).training
    assert status("training.learns", offer, record_property=lambda *_: None) == "broken"


def test_check_does_not_count_a_learner_as_checked():
    result = checked(attnspec.training(learner=lambda vocab_size: (print, print)))
    assert (result.verdict, result.components) == ("incomplete", [])


@pytest.mark.parametrize(
    ("offer", "words"),
    [
        (lambda: attnspec.library(torch), "no MultiHeadAttention"),
        (lambda: attnspec.training(loss=print, pad_id=-100), "pad_id=-100"),
        (lambda: attnspec.training(loss=print, smoothing=10), "smoothing=10"),
        (lambda: attnspec.training(schedule=0.1), "schedule=0.1"),
        (lambda: attnspec.decoding(greedy=print, end_id=50256), "end_id=50256"),
        (lambda: attnspec.decoding(beam=print, alpha=-1), "alpha=-1"),
        (lambda: attnspec.decoding(cached=print), "both uncached= and cached="),
    ],
)
def test_a_bad_offer_is_refused(offer, words):
    with pytest.raises((TypeError, ValueError), match=words):
        offer()
