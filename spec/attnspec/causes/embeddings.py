"""Causes in the embeddings and the logits."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import isclose, sqrt
from typing import TYPE_CHECKING

from attnspec.causes.cause import Cause, Sign
from attnspec.causes.positions import TABLE_CLAUSES, table_sign
from attnspec.causes.size_code import root_of, square_roots_at
from attnspec.parts.embeddings import Embedding, Logits
from attnspec.result import Witness

if TYPE_CHECKING:
    from attnspec.mending.code import Code, Edit

embedding_unscaled = Cause(
    "embedding-unscaled",
    "variant",
    summary="The embeddings are not multiplied by √d_model.",
    help="to match the paper, multiply the embeddings by √d_model.",
    wrong="x = self.embedding(tokens)",
    right="x = self.embedding(tokens) * math.sqrt(d_model)",
)
embedding_unscaled.deviation("embedding", "does not multiply by √d_model", embedding_scale=lambda d: 1)


@embedding_unscaled.recogniser("embedding.scale")
def _has_no_gain(embedding: Embedding) -> Sign | None:
    if not embedding.shift and isclose(embedding.gain or 0, 1, rel_tol=1e-4):
        return Sign(embedding.place, "does not multiply its embeddings by √d_model.")
    return None


embedding_scale_wrong = Cause(
    "embedding-scale-wrong",
    "fault",
    summary="The embeddings are scaled by neither √d_model nor 1.",
    help="multiply the embeddings once by √d_model, before the positions are added.",
    wrong="x = self.embedding(tokens) / math.sqrt(d_model)",
    right="x = self.embedding(tokens) * math.sqrt(d_model)",
    published="Granite and μP",
)
embedding_scale_wrong.deviation("embedding", "multiplies by d_model, not by √d_model", embedding_scale=lambda d: d)
embedding_scale_wrong.deviation("embedding", "divides by √d_model", embedding_scale=lambda d: d**-0.5)
embedding_scale_wrong.family(
    "embedding",
    lambda c: (f"multiplies by {c:.3g}, not √d_model", {"embedding_scale": lambda d: c}),
    low=1e-3,
    high=1e3,
)


@embedding_scale_wrong.recogniser("embedding.scale")
def _has_another_gain(embedding: Embedding) -> Sign:
    root = f"√d_model = {sqrt(embedding.d_model):.4g}"
    experiment = partial(_with_papers_gain, embedding)
    if embedding.shift:
        says = f"adds {embedding.shift:.4g} to its embeddings; the paper multiplies them by {root}."
        return Sign(embedding.place, says, experiment=experiment, is_never_meant=True)
    says = f"multiplies its embeddings by {embedding.gain:.4g}; the paper multiplies by {root}."
    return Sign(embedding.gain_at(), says, experiment=experiment, meant=partial(_why_another_gain, embedding))


def _with_papers_gain(embedding: Embedding) -> Witness | None:
    papers = sqrt(embedding.d_model) * embedding.embedded + embedding.table
    return embedding.total.tried_as(papers, "√d_model as the only factor")


def _why_another_gain(embedding: Embedding) -> str | None:
    """The evidence that the gain is meant: a setting gives it. A wrong power of d_model is a slip even then."""
    if any(isclose(embedding.gain or 0, embedding.d_model**power, rel_tol=1e-4) for power in (1, -0.5, -1)):
        return None
    setting = embedding.gain_setting()
    return f"`{setting}` sets it" if setting else None


@embedding_scale_wrong.recogniser(*TABLE_CLAUSES)
def _scales_the_positions_too(embedding: Embedding) -> Sign | None:
    if embedding.adds(sqrt(embedding.d_model) * embedding.papers_table):
        says = "multiplies the positions by √d_model along with the embeddings."
        return replace(table_sign(embedding, embedding.place, says), is_never_meant=True)
    return None


@embedding_scale_wrong.mend
def _multiply_by_the_root(code: Code) -> Iterator[Edit]:
    if code.is_operation(ast.Div) and square_roots_at(code):
        yield code.with_operator("/", "*")
    elif code.is_operation(ast.Add) and square_roots_at(code):
        yield code.with_operator("+", "*")
    elif code.is_variable:
        yield code.becomes(root_of(code, str(code)))
    elif code.is_operation(ast.Mult) and not square_roots_at(code):
        yield code.sides[1].becomes(root_of(code, str(code.sides[1])))


embedding_norm = Cause(
    "embedding-norm",
    "variant",
    summary="A norm follows the embeddings.",
    help="to match the paper, pass embeddings plus positions straight to the first layer.",
    wrong="x = self.norm(embedded + positions)",
    right="x = embedded + positions",
)


@embedding_norm.recogniser("embedding.no-norm")
def _normalises_embeddings(embedding: Embedding) -> Sign:
    return Sign(embedding.norm or embedding.place, "normalises its embeddings before the first layer.")


embedding_untied = Cause(
    "embedding-untied",
    "variant",
    summary="The embeddings and the map to logits do not share one matrix.",
    help="to match the paper, use the embedding matrix for the logits too.",
    wrong="self.to_logits = nn.Linear(d_model, vocabulary)",
    right="self.to_logits = nn.Linear(d_model, vocabulary, bias=False)\n"
    "self.to_logits.weight = self.embedding.weight\n",
)


@embedding_untied.recogniser("embedding.tied")
def _has_several_matrices(logits: Logits) -> Sign:
    return Sign(logits.place, f"has {logits.matrices} matrices for its embeddings and logits.")


logits_scaled = Cause(
    "logits-scaled",
    "variant",
    summary="The logits are multiplied by a constant, such as 1/√d_model.",
    help="to match the paper, leave the logits unscaled.",
    wrong="logits = self.to_logits(x) / math.sqrt(d_model)",
    right="logits = self.to_logits(x)",
)


@logits_scaled.recogniser("embedding.logits")
def _scales_logits(logits: Logits) -> Sign:
    return Sign(logits.scaled_at or logits.place, "multiplies its logits by a constant.")


output_is_probabilities = Cause(
    "output-is-probabilities",
    "hazard",
    summary="The model returns probabilities, which cross_entropy would put through a second softmax.",
    help="return logits, or log-probabilities.",
    wrong="return self.to_logits(x).softmax(dim=-1)",
    right="return self.to_logits(x)",
)


@output_is_probabilities.recogniser("embedding.no-softmax")
def _ends_in_softmax(logits: Logits) -> Sign:
    return Sign(logits.last_place, "returns probabilities; cross-entropy would take the softmax of them again.")
