"""Rotary positions (Su et al. 2021)."""

from collections.abc import Iterator

from attnspec.causes.cause import Cause, Sign
from attnspec.causes.positions import TABLE_CLAUSES, pictured
from attnspec.parts.attention import Attention
from attnspec.parts.embeddings import Embedding

pe_rotary = Cause(
    "pe-rotary",
    "variant",
    summary="Positions rotate the queries and the keys.",
    help="to match the paper, add sinusoids to the embeddings instead.",
    wrong="q, k = rotate(q, angles), rotate(k, angles)",
    right="x = embedded + self.pe[:L]",
)


@pe_rotary.recogniser("heads.projections", before=("projection-missing",), alongside=True)
def _turns_q_and_k(attention: Attention) -> Iterator[Sign]:
    q, k, _ = attention.projections
    if q.is_rotated and k.is_rotated and (q.is_linear or q.is_clipped):
        yield Sign(q.places.change, "turns its queries and keys by their positions.")


@pe_rotary.recogniser(*TABLE_CLAUSES, before=("embedding-scale-wrong",))
def _rotates_embeddings(embedding: Embedding) -> Sign | None:
    if embedding.rotated:
        return pictured(embedding, embedding.place, "turns its embeddings, not its queries and keys, by position.")
    return None
