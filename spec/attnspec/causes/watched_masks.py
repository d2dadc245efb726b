"""Causes in the masks and the layout of a real batch."""

from collections.abc import Callable, Iterator

from attnspec.causes.causality import causal_missing, causal_sees_future
from attnspec.causes.cause import ANY_FAULT, Cause, Sign
from attnspec.causes.general import unexplained
from attnspec.causes.heads import attention_batch_axis
from attnspec.causes.masks import mask_inverted
from attnspec.causes.padding import no_padding_mask, padding_leaks
from attnspec.parts.watched import Batch, Mend, MendKind, Padding, Sentence, Sight
from attnspec.result import Witness

ON_MASKS = ("batch.finite", "batch.future", "batch.padding", "decoding.causal")
# Faults inside an attention, which the model's own clauses name, and which let through what a right mask hides.
IN_THE_ATTENTION = (
    *("mask-ignored", "mask-fill-near-zero", "mask-fill-positive", "mask-multiplied", "mask-after-softmax"),
    *("mask-wrong-sample", "softmax-axis", "heads-split", "heads-merge", "norm-axis"),
)


def _changing(what: str, moved: float) -> Callable[[], Witness]:
    return lambda: Witness(f"In the real pass, changing {what} moves the result by {moved:.2g} of its size.", moved)


def _mends(part: Batch | Sentence, kind: MendKind) -> Iterator[tuple[Mend, str]]:
    """Each with what it cures."""
    if part.sight and part.sight.mend and part.sight.mend.kind == kind:
        yield part.sight.mend, f"position {part.sight.position} sees {len(part.sight.later)} later ones"
    if isinstance(part, Batch):
        if part.nan_mend and part.nan_mend.kind == kind:
            yield part.nan_mend, f"the loss is {part.loss}"
        for padding in part.padding:
            if padding.mend and padding.mend.kind == kind:
                yield padding.mend, f"{padding.seen} padded positions, of id {padding.id}, are seen"


def _mended(part: Batch | Sentence, kind: MendKind, says: str, cure: str) -> Iterator[Sign]:
    for mend, trouble in _mends(part, kind):
        yield Sign(mend.place, f"{says}: {trouble}. With {cure}, that ends.")


@mask_inverted.recogniser(*ON_MASKS, alongside=True)
def _works_when_inverted(part: Batch | Sentence) -> Iterator[Sign]:
    return _mended(part, "inverted", "makes a mask that the attention reads the other way round", "the mask inverted")


mask_added = Cause(
    "mask-added",
    "fault",
    summary="A mask of 0 and 1 is added to the scores, as torch's layers do with any float mask, so it hides nothing.",
    help="pass a boolean mask, or one of 0 and −inf. For nn.Transformer, True means hidden.",
    wrong="mask = torch.triu(torch.ones(n, n), 1)",
    right="mask = torch.triu(torch.ones(n, n), 1).bool()",
    explains=("mask-fill-near-zero", "mask-fill-positive"),
)


@mask_added.recogniser(*ON_MASKS, alongside=True)
def _works_with_minus_infinity(part: Batch | Sentence) -> Iterator[Sign]:
    return _mended(part, "added", "makes a mask of 0 and 1 that is added to the scores", "0 and −1e9 in their place")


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
    return _mended(batch, "other id", "masks another id than the padding's", "that id in the comparison")


def _unmended(part: Batch | Sentence) -> Sight | None:
    return part.sight if part.sight and part.sight.later and not part.sight.mend else None


def _sees_later(part: Batch | Sentence, sight: Sight) -> Sign:
    when = "in training" if isinstance(part, Batch) else "in decoding, though it did not in training"
    count = f"{len(sight.later)} of the {sight.length - sight.position - 1} later tokens"
    says = f"lets position {sight.position} see {count} {when}."
    if sight.mask == "none":
        says += " The attention is given no mask."
    return Sign(sight.mask_at, says, unless=IN_THE_ATTENTION, experiment=_changing("those tokens", sight.moved))


@causal_missing.recogniser("batch.future", "decoding.causal")
def _sees_to_the_end(part: Batch | Sentence) -> Sign | None:
    sight = _unmended(part)
    return _sees_later(part, sight) if sight and sight.mask in ("none", "no triangle") else None


@causal_sees_future.recogniser("batch.future", "decoding.causal")
def _sees_past_its_triangle(part: Batch | Sentence) -> Sign | None:
    sight = _unmended(part)
    return _sees_later(part, sight) if sight and sight.mask == "high triangle" else None


@unexplained.recogniser("batch.future", "decoding.causal")
def _sees_later_by_another_way(part: Batch | Sentence) -> Sign | None:
    if not (sight := _unmended(part)):
        return None
    says = "has a causal mask, and yet some other step carries later tokens back."
    return Sign(sight.attention_at, says, unless=ANY_FAULT, experiment=_changing("those tokens", sight.moved))


def _sees_padding(padding: Padding, says: str) -> Sign:
    seen = f"{padding.seen} of {padding.cells} padded positions, of id {padding.id}, reach the scored logits."
    return Sign(padding.place, f"{says}: {seen}", unless=IN_THE_ATTENTION, experiment=_changing("them", padding.moved))


@padding_leaks.recogniser("batch.padding", alongside=True)
def _leaks_past_its_mask(batch: Batch) -> Iterator[Sign]:
    leaking = (each for each in batch.padding if each.seen and each.is_masked and not each.mend)
    return (_sees_padding(each, "has an attention that the padding mask does not reach") for each in leaking)


@no_padding_mask.recogniser("batch.padding", alongside=True)
def _has_no_mask(batch: Batch) -> Iterator[Sign]:
    unmasked = (each for each in batch.padding if each.seen and not each.is_masked)
    return (_sees_padding(each, "gives a padded batch no padding mask") for each in unmasked)


@attention_batch_axis.recogniser("batch.samples")
def _attends_along_the_batch(batch: Batch) -> Sign | None:
    sight = batch.sight
    if not sight or not sight.is_along_the_batch:
        return None
    says = (
        f"attends along the batch: position {sight.position} sees that position of {sight.other_samples} other "
        "samples, and nothing else of its own. The layers take batch and time in the other order than the data has."
    )
    return Sign(sight.attention_at, says, experiment=_changing("the other samples", sight.moved))


@unexplained.recogniser("batch.samples")
def _mixes_samples(batch: Batch) -> Sign | None:
    sight = batch.sight
    experiment = _changing("the other samples", sight.moved) if sight else None
    return Sign(batch.place, "mixes the samples of a batch.", unless=ANY_FAULT, experiment=experiment)


@unexplained.recogniser("batch.finite")
def _gives_nan(batch: Batch) -> Sign | None:
    if batch.nan_mend:
        return None
    return Sign(batch.first_nan_at or batch.place, "gives the first value that is not a number.", unless=ANY_FAULT)
