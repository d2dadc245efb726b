"""Causes in the masks and the layout of a real batch."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from attnspec.causes.cause import ANY_FAULT, Cause, Sign
from attnspec.causes.general import unexplained
from attnspec.causes.mask_code import complement_of, is_triangle, padding_ids
from attnspec.causes.mask_signs import FAULTS_THAT_HIDE_WRONG_KEYS
from attnspec.causes.watched_signs import REAL_MASK_CLAUSES, changing_in_the_real_pass, cured_signs, uncured_look_ahead
from attnspec.parts.watched import Batch, Sentence

if TYPE_CHECKING:
    from attnspec.mending.code import Code, Edit

mask_added = Cause(
    "mask-added",
    "fault",
    summary="A mask of 0 and 1 is added to the scores, as torch's layers do with any float mask, so it hides nothing.",
    help="pass a boolean mask, or one of 0 and −inf. For nn.Transformer, True means hidden.",
    wrong="mask = torch.triu(torch.ones(n, n), 1)",
    right="mask = torch.triu(torch.ones(n, n), 1).bool()",
    explains=("mask-fill-near-zero", "mask-fill-positive"),
    worsens=FAULTS_THAT_HIDE_WRONG_KEYS,
)


@mask_added.recogniser(*REAL_MASK_CLAUSES, alongside=True)
def _works_with_minus_infinity(part: Batch | Sentence) -> Iterator[Sign]:
    return cured_signs(
        part, "added", "makes a mask of 0 and 1 that is added to the scores", "0 and −1e9 in their place"
    )


@mask_added.mend
def _make_it_boolean(code: Code) -> Iterator[Edit]:
    if is_triangle(code):
        yield code.followed_by(".bool()")
        yield complement_of(code) + code.followed_by(".bool()")


padding_id_wrong = Cause(
    "padding-id-wrong",
    "fault",
    summary="The padding mask looks for another id than the one that the batch is padded with.",
    help="compare the tokens with the id that pads them.",
    wrong="keep = source != 0  # the batch is padded with 1",
    right="keep = source != pad_id",
)


@padding_id_wrong.recogniser("batch.padding", alongside=True)
def _works_with_the_true_id(batch: Batch) -> Iterator[Sign]:
    return cured_signs(batch, "other id", "masks another id than the padding's", "that id in the comparison")


@padding_id_wrong.mend
def _compare_with_the_padding(code: Code) -> Iterator[Edit]:
    if code.comparison:
        yield from (code.sides[1].becomes(name) for name in padding_ids(code))


@unexplained.recogniser("batch.future", "decoding.causal")
def _sees_later_by_another_way(part: Batch | Sentence) -> Sign | None:
    if not (sight := uncured_look_ahead(part)):
        return None
    says = "has a causal mask, and yet some other step carries later tokens back."
    return Sign(
        sight.attention_at, says, unless=ANY_FAULT, experiment=changing_in_the_real_pass("those tokens", sight.moved)
    )


@unexplained.recogniser("batch.samples")
def _mixes_samples(batch: Batch) -> Sign | None:
    sight = batch.sight
    experiment = changing_in_the_real_pass("the other samples", sight.moved) if sight else None
    return Sign(batch.place, "mixes the samples of a batch.", unless=ANY_FAULT, experiment=experiment)


@unexplained.recogniser("batch.finite")
def _gives_nan(batch: Batch) -> Sign | None:
    if batch.nan_mend:
        return None
    return Sign(batch.first_nan_at or batch.place, "gives the first value that is not a number.", unless=ANY_FAULT)
